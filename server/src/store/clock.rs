//! Where a store's time comes from.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use crate::limit::Micros;

#[derive(Clone, Debug)]
pub enum Clock {
    /// The store's own: Redis's `TIME`, or this machine's for the memory store.
    Store,
    /// Set by a test or a simulation. Redis still expires keys by its own clock, so this one should run ahead of it.
    Manual(Arc<AtomicU64>),
}

impl Clock {
    /// The manual time, or this machine's.
    pub fn now(&self) -> Micros {
        match self {
            Self::Store => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros,
            Self::Manual(now) => now.load(Ordering::Relaxed),
        }
    }
}
