//! A place under a `concurrency` rule.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use weirgate_proto::v1::{self, PermitRequest, RenewResponse, ShouldRateLimitRequest};

use crate::{
    Error,
    connection::Grpc,
    decision::duration,
    pool::{Home, PATIENCE, Pool},
};

/// A place under a `concurrency` rule. It is renewed while it is held, and given back when it is dropped.
///
/// ```no_run
/// # async fn example(client: weirgate_client::Client) -> Result<(), weirgate_client::Error> {
/// # let build_report = async || ();
/// let mut decision = client.should_rate_limit("tenant:acme", 1).attribute("path", "/reports").await?;
/// if decision.allowed() {
///     let _permit = decision.take_permit();
///     build_report().await;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a permit is given back when it is dropped"]
pub struct Permit {
    is_held: watch::Receiver<bool>,
    holder: JoinHandle<Result<bool, Error>>,
}

impl Permit {
    /// `None` if the answer grants none.
    pub(crate) fn hold(
        answer: &v1::Decision,
        call: ShouldRateLimitRequest,
        pool: &Arc<Pool>,
        home: Home,
    ) -> Option<Self> {
        let ttl = duration(answer.permit_ttl)?;
        let ShouldRateLimitRequest { key, domain, attributes, .. } = call;
        let request = PermitRequest { key, permit: answer.permit.clone(), domain, attributes };
        let (sender, is_held) = watch::channel(true);
        let holder = Holder { pool: pool.clone(), request, home, ttl };
        Some(Self { is_held, holder: tokio::spawn(holder.run(sender)) })
    }

    /// False once the server has said that the permit is gone, or could not be reached for a whole `ttl`.
    pub fn is_held(&self) -> bool {
        *self.is_held.borrow()
    }

    /// Waits until [`is_held`](Self::is_held) is false, for work that must then stop.
    pub async fn lost(&self) {
        let _ = self.is_held.clone().wait_for(|is_held| !is_held).await;
    }

    /// Gives the permit back, and says whether it was still held.
    ///
    /// Dropping it does the same in the background, which a process that is about to exit cannot wait for.
    pub async fn release(self) -> Result<bool, Error> {
        drop(self.is_held);
        self.holder.await.map_err(|_| Error::Stopped)?
    }
}

struct Holder {
    pool: Arc<Pool>,
    request: PermitRequest,
    /// While the store is down, only the server that granted a permit knows of it.
    home: Home,
    ttl: Duration,
}

impl Holder {
    async fn run(self, is_held: watch::Sender<bool>) -> Result<bool, Error> {
        let keep = async {
            self.renew_until_lost().await;
            is_held.send_replace(false);
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            _ = keep => {}
            () = is_held.closed() => {}
        }
        // Even a lost permit may still have its place under another rule.
        let release = |mut grpc: Grpc, request| async move { grpc.release(request).await };
        Ok(self.pool.send(self.request, PATIENCE, Some(self.home), release).await?.released)
    }

    async fn renew_until_lost(&self) {
        // A silent server leaves time to try another.
        let timeout = PATIENCE.min(self.ttl / 4);
        let (mut expires, mut pause) = (Instant::now() + self.ttl, self.ttl / 3);
        loop {
            let renewal = async {
                sleep(pause).await;
                let renew = |mut grpc: Grpc, request| async move { grpc.renew(request).await };
                (Instant::now(), self.pool.send(self.request.clone(), timeout, Some(self.home), renew).await)
            };
            match timeout_at(expires, renewal).await {
                Ok((sent, Ok(RenewResponse { renewed: true, .. }))) => {
                    (expires, pause) = (sent + self.ttl, self.ttl / 3)
                }
                Ok((_, Ok(RenewResponse { degraded: false, .. }))) | Err(_) => return,
                Ok(_) => pause = self.ttl / 10,
            }
        }
    }
}
