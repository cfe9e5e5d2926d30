//! Counters in this process, shared by its workers and bounded in number.

mod shard;
mod slots;

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicUsize, Ordering},
};

use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Check, Clock, Outcome};
use crate::limit::{self, State};
use shard::Shard;

/// Shards are locked whole while swept, so there are enough to keep each small.
const MAX_SHARDS: usize = 1024;
/// Fewer keys in a shard would leave eviction little choice.
const MIN_SHARD_KEYS: usize = 4096;
const SHARDS_PER_SWEEP: usize = 64;

/// Most calls meet only a few rules, and then need no allocation.
type Few<T> = SmallVec<[T; 3]>;

pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    /// Seeded, so that callers cannot choose values that crowd one shard.
    hasher: foldhash::fast::RandomState,
    clock: Clock,
    next_to_sweep: AtomicUsize,
    evictions: Counter,
    keys: Gauge,
}

impl MemoryStore {
    pub fn new(max_keys: usize, clock: Clock) -> Self {
        let count = (max_keys / MIN_SHARD_KEYS).clamp(1, MAX_SHARDS);
        Self {
            shards: (0..count).map(|_| Mutex::new(Shard::new(max_keys / count))).collect(),
            hasher: Default::default(),
            clock,
            next_to_sweep: AtomicUsize::new(0),
            evictions: counter!(
                description: "Live counters dropped because the memory store was full.",
                "weirgate_memory_evictions_total"
            ),
            keys: gauge!(description: "Counters in the memory store.", "weirgate_memory_keys"),
        }
    }

    pub fn run(&self, checks: &[Check]) -> Outcome {
        let homes: Few<usize> =
            checks.iter().map(|check| self.hasher.hash_one(check.key) as usize % self.shards.len()).collect();
        // Every call locks in the same order, so none can deadlock.
        let mut order = homes.clone();
        order.sort_unstable();
        order.dedup();
        let mut locked: Few<_> = order.iter().map(|&home| self.shards[home].lock()).collect();
        let lock_of = |home: &usize| order.partition_point(|other| other < home);

        let now = self.clock.now();
        let mut states: Few<State> =
            checks.iter().zip(&homes).map(|(check, home)| locked[lock_of(home)].take(check.key)).collect();
        let readings = limit::run(checks.iter().map(|check| &check.step), &mut states, now);
        for (((check, home), state), reading) in checks.iter().zip(&homes).zip(states).zip(&readings) {
            if locked[lock_of(home)].put(check, state, reading, now) {
                self.evictions.increment(1);
            }
        }
        Outcome { now, readings }
    }

    /// Drops the expired counters of the next few shards, and returns how many counters the store has left.
    pub fn sweep(&self) -> usize {
        let first = self.next_to_sweep.fetch_add(SHARDS_PER_SWEEP, Ordering::Relaxed);
        for index in first..first + SHARDS_PER_SWEEP.min(self.shards.len()) {
            self.shards[index % self.shards.len()].lock().sweep(self.clock.now());
        }
        let keys = self.shards.iter().map(|shard| shard.lock().len()).sum();
        self.keys.set(keys as f64);
        keys
    }
}
