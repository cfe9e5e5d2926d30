//! Counters in Redis. Each worker has its own `RedisStore`, which batches calls by backlog.

mod address;
mod breaker;
mod control;
mod dialer;
mod heartbeat;
mod lane;
mod script;
mod topology;

use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, mpsc, oneshot};

use super::{Check, Clock, Outcome};
pub use address::RedisAddress;
use breaker::Breaker;
pub use control::Control;
pub use dialer::{Login, RedisOptions};
pub use heartbeat::Heartbeat;
use lane::{Job, Lane};

/// Scripts in flight, so that Redis runs one while the worker answers another's calls and gathers the next. With only
/// two, their replies tend to arrive together, and Redis and the worker then take turns at being idle.
const LANES: usize = 4;
const MAX_QUEUED_CALLS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the store did not answer in time")]
    Timeout,
    #[error("the store is unavailable")]
    Unavailable,
    #[error("too many calls are waiting for the store")]
    Overloaded,
}

pub struct RedisStore {
    queue: mpsc::Sender<Job>,
    breaker: Arc<Breaker>,
    timeout: Duration,
}

impl RedisStore {
    /// Connects in the background, on the current runtime, until the store is dropped.
    pub fn new(address: &RedisAddress, timeout: Duration, clock: Clock) -> Self {
        let (queue, jobs) = mpsc::channel(MAX_QUEUED_CALLS);
        let jobs = Arc::new(Mutex::new(jobs));
        let breaker = Arc::new(Breaker::new());
        for number in 0..LANES {
            tokio::spawn(Lane::new(address.clone(), jobs.clone(), breaker.clone(), timeout, clock.clone()).run(number));
        }
        Self { queue, breaker, timeout }
    }

    pub fn instances(&self) -> u64 {
        1
    }

    /// Waits for at most the store's timeout, or `patience` if that is shorter.
    pub async fn run(&self, checks: &[Check], patience: Option<Duration>) -> Result<Outcome, StoreError> {
        if self.breaker.is_open() {
            return Err(StoreError::Unavailable);
        }
        let (answer, answered) = oneshot::channel();
        self.queue.try_send(Job { checks: checks.to_vec(), answer }).map_err(|_| StoreError::Overloaded)?;
        let wait = patience.map_or(self.timeout, |patience| patience.min(self.timeout));
        tokio::time::timeout(wait, answered)
            .await
            .map_err(|_| StoreError::Timeout)?
            .map_err(|_| StoreError::Unavailable)
    }
}
