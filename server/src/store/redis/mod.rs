//! Counters in Redis. Each worker has its own `RedisStore`, which batches calls by backlog.
//!
//! The router takes a call to the node of the primary that holds its keys, and a node's lanes send it in a script. A
//! command that may have run is never sent again.

mod address;
mod breaker;
mod control;
mod dialer;
mod heartbeat;
mod lane;
mod meters;
mod node;
mod router;
mod script;
mod spanning;
mod topology;
mod turnstile;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Check, Clock, Outcome};
pub use address::RedisAddress;
pub use control::Control;
pub use dialer::{Login, RedisOptions};
pub use heartbeat::Heartbeat;
pub use lane::MIN_SCRIPT_CALLS;
use meters::Meters;
use node::Mode;
use router::Router;
use topology::Topology;
pub use turnstile::Turn;
use turnstile::Turnstile;

/// Scripts in flight, so that Redis runs one while the worker answers another's calls and gathers the next. With only
/// two, their replies tend to arrive together, and Redis and the worker then take turns at being idle.
const LANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the store did not answer in time")]
    Timeout,
    #[error("the store is unavailable")]
    Unavailable,
    #[error("too many calls are waiting for the store")]
    Overloaded,
}

/// What all the parts of one store share.
struct Link {
    address: RedisAddress,
    topology: Arc<Topology>,
    timeout: Duration,
    clock: Clock,
    meters: Meters,
    health_changed: Notify,
}

pub struct RedisStore {
    router: Arc<Router>,
    batches: Turnstile,
    _following: AbortOnDropHandle<()>,
}

impl RedisStore {
    /// Connects in the background, on the current runtime, until the store is dropped.
    pub fn new(address: &RedisAddress, timeout: Duration, clock: Clock) -> Self {
        let (topology, meters, health_changed) = (address.topology(), Meters::new(), Notify::new());
        let link = Link { address: address.clone(), topology, timeout, clock, meters, health_changed };
        let router = Arc::new(Router::new(link));
        let following = AbortOnDropHandle::new(tokio::spawn(router.clone().follow()));
        Self { router, batches: Turnstile::new(), _following: following }
    }

    /// How many instances shared this Redis when it was last reached: 1 without a [`Heartbeat`].
    pub fn instances(&self) -> u64 {
        self.router.link.address.instances.load(Ordering::Relaxed)
    }

    fn longest_wait(&self, patience: Option<Duration>) -> Duration {
        patience.unwrap_or(Duration::MAX).min(self.router.link.timeout)
    }

    /// To be held while a batch of this many calls is `run`. The wait for it counts as part of theirs.
    pub async fn take_turn(&self, calls: usize, patience: Option<Duration>) -> Turn<'_> {
        self.batches.enter(calls, self.longest_wait(patience)).await
    }

    /// Waits for at most the store's timeout, or `patience` if that is shorter.
    pub async fn run(&self, checks: &[Check], patience: Option<Duration>) -> Result<Outcome, StoreError> {
        if patience == Some(Duration::ZERO) {
            return Err(StoreError::Timeout);
        }
        let (router, deadline) = (&self.router, Instant::now() + self.longest_wait(patience));
        if checks.windows(2).all(|pair| router.tag(&pair[0]) == router.tag(&pair[1])) {
            let delivered = timeout_at(deadline, router.deliver(checks, &[], Mode::Shared)).await;
            if let Some(outcome) = delivered.map_err(|_| StoreError::Timeout)?? {
                return Ok(outcome);
            }
        }
        // Boxed, so that it does not enlarge the future of every call.
        Box::pin(spanning::run(router, checks, deadline)).await
    }
}
