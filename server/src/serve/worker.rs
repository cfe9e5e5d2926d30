//! A single-threaded runtime for each core. Work stealing between them would halve throughput.

use std::{io, sync::Arc, thread};

use tokio::{runtime, sync::Semaphore};

use super::{Readiness, lifetime::Lifetime, standard::StandardServices};
use crate::engine::Engine;

/// What one worker's connections share.
pub struct Services {
    pub engine: Arc<Engine>,
    pub readiness: Readiness,
    pub standard: StandardServices,
    /// A permit for each byte of large messages that may be held at once, over all workers.
    pub large_messages: Arc<Semaphore>,
    pub lifetime: Lifetime,
}

#[derive(Clone)]
pub struct Worker {
    pub runtime: runtime::Handle,
    pub services: Arc<Services>,
}

impl Worker {
    /// What `services` spawns runs on the new thread, which lasts until the process ends.
    pub fn start(index: usize, services: impl FnOnce() -> Services) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let services = {
            let _entered = handle.enter();
            Arc::new(services())
        };
        let run = move || runtime.block_on(std::future::pending::<()>());
        thread::Builder::new().name(format!("worker-{index}")).spawn(run)?;
        Ok(Self { runtime: handle, services })
    }
}
