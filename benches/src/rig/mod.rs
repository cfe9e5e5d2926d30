//! Starts servers on loopback, each pinned to a core, and stops them again.

mod distance;
mod server;
mod store;

use rustix::thread::{CpuSet, sched_setaffinity};

pub use server::Server;
pub use store::{Store, StoreKind};

/// The server under test has this core to itself.
const SERVER_CORE: usize = 0;
/// Redis, a gateway and the load share this one.
const LOAD_CORE: usize = 1;

/// Threads that this one starts afterwards are there too.
pub fn move_to_load_core() -> anyhow::Result<()> {
    let mut core = CpuSet::new();
    core.set(LOAD_CORE);
    Ok(sched_setaffinity(None, &core)?)
}
