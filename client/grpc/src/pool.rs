//! A connection to each address, kept in the background, so that calls go only where a server is known to answer.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tonic::{Request, Response, Status, codegen::StdError};
use weirgate_proto::v1::BatchRequest;

use crate::{
    Error,
    connection::{Address, Grpc},
    error::{causes, is_transport_failure, was_never_processed},
};

/// How long a silent server gets when no caller is waiting: for a probe, a permit, or a call past its deadline.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// An address's place in the pool.
pub(crate) type Home = usize;

#[derive(Clone)]
enum State {
    /// Calls wait for the outcome, if no other address is up.
    Checking,
    /// Each request in flight holds a clone, so the count of clones is the load.
    Up(Arc<Grpc>),
    Down(Status),
}

pub(crate) struct Pool {
    states: watch::Sender<Vec<State>>,
    turn: AtomicUsize,
    _keepers: JoinSet<()>,
}

impl Pool {
    pub fn start(addresses: &[Address]) -> Self {
        let states = watch::Sender::new(vec![State::Checking; addresses.len()]);
        let keepers = addresses.iter().enumerate().map(|(home, address)| keep(address.clone(), home, states.clone()));
        Self { _keepers: keepers.collect(), states, turn: AtomicUsize::new(0) }
    }

    /// Sends one message, to `preferred` if that is up.
    pub async fn send<Message: Clone, Answer, Exchange>(
        &self,
        message: Message,
        time_limit: Duration,
        preferred: Option<Home>,
        method: impl Fn(Grpc, Request<Message>) -> Exchange,
    ) -> Result<Answer, Error>
    where
        Exchange: Future<Output = Result<Response<Answer>, Status>>,
    {
        let deadline = Instant::now() + time_limit;
        let exchange =
            self.exchange(deadline, preferred, |grpc| method(grpc, with_deadline(message.clone(), deadline)));
        let (response, _) = timeout_at(deadline, exchange).await.map_err(|_| Error::timed_out())??;
        Ok(response.into_inner())
    }

    /// Runs `attempt` once, and again only if no server can have acted on it. An answer may come after `deadline`.
    pub async fn exchange<Answer, Attempt: Future<Output = Result<Answer, Status>>>(
        &self,
        deadline: Instant,
        preferred: Option<Home>,
        mut attempt: impl FnMut(Grpc) -> Attempt,
    ) -> Result<(Answer, Home), Error> {
        while Instant::now() < deadline {
            let (home, grpc) = timeout_at(deadline, self.pick(preferred)).await.map_err(|_| Error::timed_out())??;
            let mut answer = pin!(attempt(Grpc::clone(&grpc)));
            let result = match timeout_at(deadline, &mut answer).await {
                Ok(result) => result,
                Err(_) => {
                    self.doubt(home, &grpc);
                    timeout(PATIENCE, answer).await.map_err(|_| Error::timed_out())?
                }
            };
            if let Err(status) = &result
                && is_transport_failure(status)
            {
                self.doubt(home, &grpc);
                if was_never_processed(status) {
                    continue;
                }
            }
            return Ok((result?, home));
        }
        Err(Error::timed_out())
    }

    /// The least busy of the addresses that are up. It fails at once if all are known to be down.
    async fn pick(&self, preferred: Option<Home>) -> Result<(Home, Arc<Grpc>), Error> {
        let is_settled = |states: &Vec<State>| {
            states.iter().any(|state| matches!(state, State::Up(_)))
                || states.iter().all(|state| matches!(state, State::Down(_)))
        };
        let mut changes = self.states.subscribe();
        let states = changes.wait_for(is_settled).await.map_err(|_| Error::Stopped)?;
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % states.len();
        let up = (first..states.len()).chain(0..first).filter_map(|home| match &states[home] {
            State::Up(grpc) => Some((home, grpc)),
            _ => None,
        });
        match (up.min_by_key(|&(home, grpc)| (Some(home) != preferred, Arc::strong_count(grpc))), &states[first]) {
            (Some((home, grpc)), _) => Ok((home, grpc.clone())),
            (None, State::Down(cause)) => Err(Error::Unreachable(cause.clone())),
            (None, _) => unreachable!("no address is up, so all are down"),
        }
    }

    /// Takes a connection out of use until its keeper has checked it.
    fn doubt(&self, home: Home, grpc: &Arc<Grpc>) {
        self.states.send_if_modified(|states| {
            let is_in_use = matches!(&states[home], State::Up(current) if Arc::ptr_eq(current, grpc));
            if is_in_use {
                states[home] = State::Checking;
            }
            is_in_use
        });
    }
}

pub(crate) fn with_deadline<Message>(message: Message, deadline: Instant) -> Request<Message> {
    let mut request = Request::new(message);
    request.set_timeout(deadline.saturating_duration_since(Instant::now()));
    request
}

async fn keep(address: Address, home: Home, states: watch::Sender<Vec<State>>) {
    let (mut changes, mut last, mut retry) = (states.subscribe(), None, FIRST_RETRY);
    loop {
        let proven = timeout(PATIENCE, prove(&address, last.take())).await;
        match proven.unwrap_or_else(|_| Err(format!("no answer in {PATIENCE:?}").into())) {
            Ok(grpc) => {
                if retry > FIRST_RETRY {
                    tracing::info!(address = address.url, "Weirgate is reachable again");
                }
                (last, retry) = (Some(grpc.clone()), FIRST_RETRY);
                states.send_modify(|states| states[home] = State::Up(grpc.into()));
                let _ = changes.wait_for(|states| matches!(states[home], State::Checking)).await;
            }
            Err(error) => {
                if retry == FIRST_RETRY {
                    tracing::warn!(address = address.url, error, "Weirgate is unreachable");
                }
                let cause = Status::unavailable(format!("{}: {error}", address.url));
                states.send_modify(|states| states[home] = State::Down(cause));
                sleep(retry.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
                retry = LONGEST_RETRY.min(retry * 2);
            }
        }
    }
}

/// The last connection if it still answers, or else a new one that does.
async fn prove(address: &Address, last: Option<Grpc>) -> Result<Grpc, StdError> {
    if let Some(grpc) = last
        && let Ok(grpc) = probe(grpc).await
    {
        return Ok(grpc);
    }
    probe(address.connect().await?).await
}

/// An empty batch charges nothing. A server that rejects it is there, and calls should hear why it rejects them.
async fn probe(mut grpc: Grpc) -> Result<Grpc, StdError> {
    match grpc.should_rate_limit_batch(BatchRequest::default()).await.map_err(Error::from) {
        Err(Error::Unreachable(status)) => {
            Err(causes(&status).last().map_or(status.message().into(), ToString::to_string).into())
        }
        _ => Ok(grpc),
    }
}
