//! A single-threaded runtime for each core. Work stealing between them would halve throughput.

use std::{
    io,
    sync::{Arc, atomic::AtomicUsize},
    thread,
};

use metrics::Counter;
use tokio::{runtime, sync::Semaphore};

use super::{Readiness, intake::Intake, lifetime::Lifetime, standard::StandardServices};
use crate::engine::Engine;

/// They render metrics and look up names. tokio would start 512, for as many scrapes at once.
const MAX_BLOCKING_THREADS: usize = 16;

/// What one worker's connections share.
pub struct Services {
    pub engine: Arc<Engine>,
    pub readiness: Readiness,
    pub standard: StandardServices,
    /// A permit for each byte of large messages that may be held at once, over all workers.
    pub large_messages: Arc<Semaphore>,
    /// Over all workers.
    pub backlog_bytes: Arc<AtomicUsize>,
    pub intake: Intake,
    pub dropped_connections: Counter,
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
        let runtime =
            runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build()?;
        let handle = runtime.handle().clone();
        let services = {
            let _entered = handle.enter();
            Arc::new(services())
        };
        handle.spawn(services.engine.clone().keep_leases());
        let run = move || runtime.block_on(std::future::pending::<()>());
        thread::Builder::new().name(format!("worker-{index}")).spawn(run)?;
        Ok(Self { runtime: handle, services })
    }
}
