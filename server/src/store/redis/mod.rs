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
use meters::Meters;
use node::Mode;
use router::Router;
use topology::Topology;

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
    _following: AbortOnDropHandle<()>,
}

impl RedisStore {
    /// Connects in the background, on the current runtime, until the store is dropped.
    pub fn new(address: &RedisAddress, timeout: Duration, clock: Clock) -> Self {
        let (topology, meters, health_changed) = (address.topology(), Meters::new(), Notify::new());
        let link = Link { address: address.clone(), topology, timeout, clock, meters, health_changed };
        let router = Arc::new(Router::new(link));
        Self { _following: AbortOnDropHandle::new(tokio::spawn(router.clone().follow())), router }
    }

    /// How many instances shared this Redis when it was last reached: 1 without a [`Heartbeat`].
    pub fn instances(&self) -> u64 {
        self.router.link.address.instances.load(Ordering::Relaxed)
    }

    /// Waits for at most the store's timeout, or `patience` if that is shorter.
    pub async fn run(&self, checks: &[Check], patience: Option<Duration>) -> Result<Outcome, StoreError> {
        let Self { router, .. } = self;
        let deadline = Instant::now() + patience.unwrap_or(Duration::MAX).min(router.link.timeout);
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
