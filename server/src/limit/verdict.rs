//! The figures that callers see, derived from a reading in the same way for every store.

use super::{Algorithm, Demand, Effect, Gate, Level, Meter, Micros, Quota, Reading, Step, Usage};

/// Ordered by length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    For(Micros),
    /// The cost can never fit.
    Forever,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub fits: bool,
    /// What the step added to the counter.
    pub charged: u64,
    /// The counter's usage as the step left it, rounded up. It may be past the limit.
    pub used: u64,
    /// How many calls of cost 1 would pass now.
    pub remaining: u64,
    /// Until the same demand would fit, from the counter as this call left it.
    pub retry_after: Wait,
    pub reset_after: Micros,
    /// The wait for the queue ahead in a leaky bucket.
    pub delay: Micros,
    /// The permit to renew or release was there.
    pub held: bool,
}

impl Verdict {
    /// `passed` is whether the call as a whole did.
    pub fn new(quota: &Quota, demand: &Demand, step: &Step, reading: &Reading, passed: bool, now: Micros) -> Self {
        let level = reading.usage.level(step.meter, now);
        let charged = if let Effect::Add(amount) = reading.effect(step, passed) { amount } else { 0 };
        let resets_at = match (reading.usage, step.meter) {
            (Usage::Window(window), Meter::FixedWindow { .. }) => window.ends,
            (Usage::Log(log), _) => log.expires,
            _ => reading.time_of(Level::EMPTY, step.meter, now),
        };
        let delay = match reading.usage {
            Usage::Bucket(bucket) if quota.algorithm == Algorithm::LeakyBucket && demand.need.is_some() => {
                let ahead = quota.drain.subtract(bucket.level, Level::whole(charged));
                quota.drain.time_between(ahead, Level::EMPTY)
            }
            _ => 0,
        };
        Self {
            fits: reading.fits,
            charged,
            used: level.rounded_up(),
            remaining: match quota.gate(&Demand { need: Some(1), ..*demand }) {
                Gate::UpTo(room) if level <= room => {
                    room.whole - level.whole + u64::from(level.fraction <= room.fraction)
                }
                _ => 0,
            },
            retry_after: reading.wait(step, now),
            reset_after: resets_at.saturating_sub(now),
            delay,
            held: matches!(reading.usage, Usage::Log(log) if log.held),
        }
    }
}

impl Reading {
    /// Until `step` would fit.
    pub fn wait(&self, step: &Step, now: Micros) -> Wait {
        match step.gate {
            Gate::Open => Wait::For(0),
            Gate::UpTo(room) => Wait::For(self.time_of(room, step.meter, now).saturating_sub(now)),
            Gate::Closed => Wait::Forever,
        }
    }

    /// When the usage is down to `room`.
    fn time_of(&self, room: Level, meter: Meter, now: Micros) -> Micros {
        match (self.usage, meter) {
            (Usage::Bucket(bucket), Meter::Bucket { drain, .. }) => bucket.time_of(room, drain),
            _ if self.usage.level(meter, now) <= room => 0,
            (Usage::Window(window), Meter::SlidingWindow { period, limit }) => {
                window.sliding_time_of(room.whole, period, limit)
            }
            (Usage::Window(window), _) => window.ends,
            (Usage::Log(log), _) => log.admits_at,
            (Usage::Bucket(bucket), _) => bucket.expires,
        }
    }
}
