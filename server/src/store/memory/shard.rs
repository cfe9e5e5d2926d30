//! A bounded table of counters, and the choice of which one to drop.

use std::{hash::BuildHasher, mem};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::slots::Slots;
use crate::{
    limit::{Gate, Key, Micros, Reading, State},
    store::Check,
};

/// How many counters an eviction compares.
const SAMPLE: usize = 32;
const FULL: u16 = 255;

struct Slot {
    key: Key,
    state: State,
}

/// A hash table is up to half empty, so it holds only these six bytes, and the counters lie densely beside it.
#[derive(Clone, Copy)]
#[repr(Rust, packed(2))]
struct Entry {
    slot: u32,
    /// How much a caller would gain if this were dropped: the share used, out of `FULL`, plus one for each denial
    /// since it was last admitted. New keys therefore never outrank a caller who is being denied.
    worth: u16,
}

pub struct Shard {
    index: HashTable<Entry>,
    slots: Slots<Slot>,
    hasher: RandomState,
    capacity: usize,
    /// No counter expires before this.
    earliest_expiry: Micros,
}

impl Shard {
    pub fn new(capacity: usize) -> Self {
        let (index, slots, hasher) = (HashTable::new(), Slots::new(), RandomState::default());
        Self { index, slots, hasher, capacity: capacity.min(u32::MAX as usize), earliest_expiry: Micros::MAX }
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Lends out a counter's state until `put`.
    pub fn take(&mut self, key: Key) -> State {
        let entry = self.index.find(self.hasher.hash_one(key), |entry| self.slots[entry.slot].key == key);
        entry.map(|entry| mem::take(&mut self.slots[entry.slot].state)).unwrap_or_default()
    }

    /// Returns whether a live counter had to make room.
    pub fn put(&mut self, &Check { key, ref step }: &Check, state: State, reading: &Reading, now: Micros) -> bool {
        let worth = |before: u16| match step.gate {
            Gate::UpTo(_) if !reading.fits => before.max(FULL).saturating_add(1),
            Gate::UpTo(room) => {
                let used = reading.usage.level(step.meter, now).rounded_up();
                (used.saturating_mul(FULL.into()) / (room.whole + 1)).min(FULL.into()) as u16
            }
            Gate::Open | Gate::Closed => before,
        };
        let is_live = state.expires() > now;
        if is_live {
            self.earliest_expiry = self.earliest_expiry.min(state.expires());
        }
        let hash = self.hasher.hash_one(key);
        match self.index.find_mut(hash, |entry| self.slots[entry.slot].key == key) {
            Some(entry) if is_live => (self.slots[entry.slot].state, entry.worth) = (state, worth(entry.worth)),
            Some(&mut Entry { slot, .. }) => self.remove(slot),
            None if is_live => {
                // The new counter always gets a place, or a full store would stop counting new callers.
                let evicted = self.len() >= self.capacity && self.evict(now);
                let entry = Entry { slot: self.slots.len(), worth: worth(FULL).min(FULL) };
                self.slots.push(Slot { key, state });
                self.index.insert_unique(hash, entry, |entry| self.hasher.hash_one(self.slots[entry.slot].key));
                return evicted;
            }
            None => {}
        }
        false
    }

    /// The last counter moves into the gap.
    fn remove(&mut self, slot: u32) {
        if let Ok(entry) = self.index.find_entry(self.hasher.hash_one(self.slots[slot].key), |entry| entry.slot == slot)
        {
            entry.remove();
        }
        let Some(last) = self.slots.pop() else { return };
        let last_slot = self.slots.len();
        if let Some(entry) = self.index.find_mut(self.hasher.hash_one(last.key), |entry| entry.slot == last_slot) {
            (entry.slot, self.slots[slot]) = (slot, last);
        }
    }

    fn evict(&mut self, now: Micros) -> bool {
        let rank = |entry: &Entry| match &self.slots[entry.slot].state {
            // It is lent out to this very call.
            State::Empty => (true, u16::MAX),
            state => (state.expires() > now, entry.worth),
        };
        let first = fastrand::usize(..self.index.num_buckets());
        let buckets = (first..self.index.num_buckets()).chain(0..first);
        let sample = buckets.filter_map(|bucket| self.index.get_bucket(bucket)).take(SAMPLE);
        let ranked = sample.map(|entry| (rank(entry), entry.slot));
        let Some(((was_live, _), victim)) = ranked.min_by_key(|&(rank, _)| rank) else { return false };
        self.remove(victim);
        was_live
    }

    pub fn sweep(&mut self, now: Micros) {
        if now < self.earliest_expiry {
            return;
        }
        self.earliest_expiry = Micros::MAX;
        for slot in (0..self.slots.len()).rev() {
            match self.slots[slot].state.expires() {
                expires if expires > now => self.earliest_expiry = self.earliest_expiry.min(expires),
                _ => self.remove(slot),
            }
        }
        if self.len() < self.index.capacity() / 8 {
            self.index.shrink_to(2 * self.len(), |entry| self.hasher.hash_one(self.slots[entry.slot].key));
        }
    }
}
