//! Stores run one call's checks against their counters, atomically and by their own clock.

mod clock;
mod memory;
pub mod overrides;
mod redis;

pub use self::redis::{
    Control, Heartbeat, Login, MIN_SCRIPT_CALLS, RedisAddress, RedisOptions, RedisStore, StoreError, Turn,
};
use crate::limit::{Key, Micros, Reading, Step};
pub use clock::Clock;
pub use memory::MemoryStore;

/// The keys of one call's checks are distinct.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub key: Key,
    pub step: Step,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub now: Micros,
    /// One for each check, in order.
    pub readings: Vec<Reading>,
}
