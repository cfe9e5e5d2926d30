//! One decision: from a call to its counters, through a store, to an answer.

mod decision;
mod examine;
mod fallback;
mod overrides;
mod policy;
mod shared;
mod shortcuts;
mod tallies;
mod telemetry;
pub mod top;
pub mod trace;

use std::{
    cell::LazyCell,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    limit::{self, Verdict},
    rules::{Call, Charge, TooManyMatches, permit_digest},
    store::{Check, Clock, Outcome, RedisStore, StoreError},
};
pub use decision::{Decision, Ruling, fingerprint};
pub use examine::{Subject, Survey};
pub use overrides::{MAX_OVERRIDES, OverrideError, Overrides};
pub use policy::Policy;
pub use shared::Shared;
use shortcuts::Shortcuts;
pub use telemetry::HISTOGRAM_BUCKETS;
use top::Tracker;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecideError {
    #[error("unknown domain")]
    UnknownDomain,
    #[error(transparent)]
    TooManyMatches(#[from] TooManyMatches),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// One for each worker.
pub struct Engine {
    shared: Arc<Shared>,
    redis: Option<RedisStore>,
    shortcuts: Shortcuts,
    top: Arc<Tracker>,
}

impl Engine {
    pub fn new(shared: Arc<Shared>, redis: Option<RedisStore>) -> Self {
        Self { shortcuts: Shortcuts::new(shared.clock.clone()), top: shared.top.add_tracker(), shared, redis }
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.shared.policy()
    }

    /// Without Redis, a decision never waits.
    pub fn has_redis(&self) -> bool {
        self.redis.is_some()
    }

    /// `patience` is how long the caller can wait for the store.
    pub async fn decide<'a>(
        &self,
        policy: &'a Policy,
        domain: &str,
        call: &Call<'_>,
        patience: Option<Duration>,
    ) -> Result<Decision<'a>, DecideError> {
        let started = Instant::now();
        let Shared { memory, clock, telemetry, .. } = &*self.shared;
        let Some(domain) = policy.rules.domain(domain) else {
            telemetry.unknown_domain(domain);
            return Err(DecideError::UnknownDomain);
        };
        let tallies = &policy.tallies[domain.id];
        let mut selection = domain.select(call)?;
        let block = self.shared.apply_overrides(domain, call, &mut selection);
        let charges = &mut selection.charges[..];
        let mut decision = Decision { new_permit: name_permits(charges), ..Decision::default() };
        if !charges.is_empty() {
            let mut checks = checks(charges, clock);
            let outcome = match &self.redis {
                Some(redis) => self.shortcuts.run(redis, &self.shared.refunds, charges, &checks, patience).await,
                None => Ok(memory.run(&checks)),
            };
            match outcome {
                Ok(outcome) => decision.add_verdicts(verdicts(charges, &checks, &outcome)),
                Err(error) => {
                    tallies.degraded(charges);
                    let instances = self.redis.as_ref().map_or(1, RedisStore::instances);
                    let stood_in = fallback::decide(&mut decision, charges, &mut checks, memory, error, instances);
                    // An error would let a blocked call through a gateway.
                    stood_in.or_else(|error| block.as_ref().map(drop).ok_or(error))?;
                }
            }
        }
        if let Some(block) = &block {
            decision.add_block(block);
        }
        tallies.record(domain, &selection, &decision, call.asks());
        trace::record(&domain.name, &decision);
        self.top.observe(domain, call, &selection, &decision);
        telemetry.decided(started.elapsed());
        Ok(decision)
    }

    /// Takes the leases that hot keys have asked for, and refunds those that have run out of time.
    pub async fn tend_leases(&self) {
        if let Some(redis) = &self.redis {
            self.shortcuts.tend_leases(redis).await;
        }
    }

    /// Runs beside the worker's calls, for as long as they do.
    pub async fn keep_leases(self: Arc<Self>) {
        loop {
            self.shortcuts.leases_are_due().await;
            self.tend_leases().await;
        }
    }

    /// Counts a rate that a caller sent, but that could not be used.
    pub fn ignored_rate(&self, policy: &Policy, domain: &str) {
        if let Some(domain) = policy.rules.domain(domain) {
            policy.tallies[domain.id].domain.ignored_rates.add(1u64);
        }
    }
}

/// Makes up one name for all the permits that the caller has not named.
fn name_permits(charges: &mut [Charge]) -> Option<String> {
    let mut name = None;
    for charge in charges.iter_mut().filter(|charge| charge.needs_permit_name) {
        let name = name.get_or_insert_with(|| uuid::Uuid::new_v4().simple().to_string());
        charge.demand.permit = permit_digest(name).unwrap_or_default();
    }
    name
}

fn checks(charges: &[Charge], clock: &Clock) -> Vec<Check> {
    let today = LazyCell::new(|| clock.now());
    charges.iter().map(|charge| Check { key: charge.key, step: charge.quota.step(&charge.demand, || *today) }).collect()
}

fn verdicts<'a, 'b>(
    charges: &'b [Charge<'a>],
    checks: &'b [Check],
    outcome: &'b Outcome,
) -> impl Iterator<Item = (&'b Charge<'a>, Verdict)> {
    let passed = limit::passes(checks.iter().map(|check| &check.step), &outcome.readings);
    charges.iter().zip(checks).zip(&outcome.readings).map(move |((charge, check), reading)| {
        (charge, Verdict::new(&charge.quota, &charge.demand, &check.step, reading, passed, outcome.now))
    })
}
