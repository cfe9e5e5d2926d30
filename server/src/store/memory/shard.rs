//! A bounded table of counters, and the choice of which one to drop.

use std::mem;

use indexmap::{IndexMap, map::Entry};

use crate::{
    limit::{Gate, Key, Micros, Reading, State},
    store::Check,
};

/// How many counters an eviction compares.
const SAMPLE: usize = 32;

struct Slot {
    state: State,
    /// How much a caller would gain if this were dropped: the share used, out of `FULL`, plus one for each denial
    /// since it was last admitted. New keys therefore never outrank a caller who is being denied.
    worth: u16,
}

const FULL: u16 = 255;

pub struct Shard {
    slots: IndexMap<Key, Slot, foldhash::fast::RandomState>,
    capacity: usize,
    /// No counter expires before this.
    earliest_expiry: Micros,
    hand: usize,
}

impl Shard {
    pub fn new(capacity: usize) -> Self {
        Self { slots: IndexMap::default(), capacity, earliest_expiry: Micros::MAX, hand: 0 }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Lends out a counter's state until `put`.
    pub fn take(&mut self, key: Key) -> State {
        self.slots.get_mut(&key).map(|slot| mem::take(&mut slot.state)).unwrap_or_default()
    }

    /// Returns whether a live counter had to make room.
    pub fn put(&mut self, check: &Check, state: State, reading: &Reading, now: Micros) -> bool {
        let expires = state.expires();
        let worth = |before: u16| match check.step.gate {
            Gate::UpTo(_) if !reading.fits => before.max(FULL).saturating_add(1),
            Gate::UpTo(room) => {
                let used = reading.usage.level(check.step.meter, now).rounded_up();
                (used.saturating_mul(FULL.into()) / (room.whole + 1)).min(FULL.into()) as u16
            }
            Gate::Open | Gate::Closed => before,
        };
        match self.slots.entry(check.key) {
            Entry::Occupied(entry) if expires <= now => drop(entry.swap_remove()),
            Entry::Vacant(_) if expires <= now => {}
            Entry::Occupied(mut entry) => *entry.get_mut() = Slot { state, worth: worth(entry.get().worth) },
            Entry::Vacant(entry) => drop(entry.insert(Slot { state, worth: worth(FULL).min(FULL) })),
        }
        if expires > now {
            self.earliest_expiry = self.earliest_expiry.min(expires);
        }
        self.slots.len() > self.capacity && self.evict(now)
    }

    /// Never picks the newest counter, or a full store would stop counting new callers.
    fn evict(&mut self, now: Micros) -> bool {
        let older = self.slots.len() - 1;
        let rank = |slot: &Slot| match slot.state {
            State::Empty => (true, u16::MAX),
            ref state => (state.expires() > now, slot.worth),
        };
        let sample = (self.hand..self.hand + SAMPLE).map(|index| index % older.max(1));
        let victim = sample.min_by_key(|&index| rank(&self.slots[index])).unwrap_or_default();
        self.hand = (self.hand + SAMPLE + 1) % older.max(1);
        self.slots.swap_remove_index(victim).is_some_and(|(_, slot)| slot.state.expires() > now)
    }

    pub fn sweep(&mut self, now: Micros) {
        if now < self.earliest_expiry {
            return;
        }
        self.earliest_expiry = Micros::MAX;
        for index in (0..self.slots.len()).rev() {
            match self.slots[index].state.expires() {
                expires if expires <= now => drop(self.slots.swap_remove_index(index)),
                expires => self.earliest_expiry = self.earliest_expiry.min(expires),
            }
        }
        if self.slots.len() < self.slots.capacity() / 8 {
            self.slots.shrink_to(2 * self.slots.len());
        }
    }
}
