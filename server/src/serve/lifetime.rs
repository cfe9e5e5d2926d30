//! When connections end: by age, or because the server stops.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

/// Once the server drains, a quiet connection has this long to send the call that may already be on its way.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Lifetime {
    /// Zero is no limit.
    pub age: Duration,
    pub grace: Duration,
    pub draining: CancellationToken,
}

impl Lifetime {
    /// A copy whose token has a lock of its own, so that workers do not contend for one.
    pub fn for_worker(&self) -> Self {
        Self { draining: self.draining.child_token(), ..*self }
    }

    /// When a connection that opens now is old. Within a tenth either way, so that those which opened together do not
    /// all return together.
    fn old_at(&self) -> Option<Instant> {
        let age = Duration::try_from_secs_f64(self.age.as_secs_f64() * (0.9 + 0.2 * fastrand::f64())).ok()?;
        Instant::now().checked_add(age).filter(|_| !age.is_zero())
    }

    /// Waits until a connection that opens now should be asked to close.
    pub async fn retirement(&self) {
        let old = async {
            match self.old_at() {
                Some(at) => sleep_until(at).await,
                None => pending().await,
            }
        };
        self.draining.run_until_cancelled(old).await;
    }

    /// Waits for as long as a retired connection may stay. A drain has a deadline of its own.
    pub async fn end_of_grace(&self) {
        if self.draining.is_cancelled() { pending().await } else { sleep(self.grace).await }
    }

    /// Waits until a quiet connection should be closed.
    pub async fn drained(&self) {
        self.draining.cancelled().await;
        sleep(LINGER).await;
    }

    pub async fn unless_drained<T>(&self, handshake: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            done = handshake => Ok(done),
            () = self.drained() => anyhow::bail!("the server is stopping"),
        }
    }
}
