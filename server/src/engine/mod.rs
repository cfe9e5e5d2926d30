//! One decision: from a call to its counters, through a store, to an answer.

mod decision;
mod examine;
mod fallback;
mod latency;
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
    rules::{Call, Charge, Domain, Selection, TooManyMatches, overrides::Block, permit_digest},
    store::{Check, Clock, Outcome, RedisStore, StoreError, Turn},
};
pub use decision::{Decision, Ruling, fingerprint};
pub use examine::{Subject, Survey};
pub use overrides::{MAX_OVERRIDES, OverrideError, Overrides};
pub use policy::Policy;
pub use shared::Shared;
use shortcuts::Shortcuts;
pub use telemetry::HISTOGRAM_BUCKETS;
use top::Tracker;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecideError {
    #[error("unknown domain")]
    UnknownDomain,
    #[error(transparent)]
    TooManyMatches(#[from] TooManyMatches),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A call that is ready for the store.
struct Pending<'a> {
    domain: &'a Domain,
    selection: Selection<'a>,
    block: Option<Box<Block<'a>>>,
    new_permit: Option<String>,
    /// One for each charge.
    checks: Vec<Check>,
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

    /// Waits until the store has room for a batch. `None` without Redis, where a decision never waits.
    pub async fn take_turn(&self, calls: usize, patience: Option<Duration>) -> Option<Turn<'_>> {
        Some(self.redis.as_ref()?.take_turn(calls, patience).await)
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
        let mut pending = self.prepare(policy, domain, call)?;
        let Pending { selection, checks, .. } = &pending;
        let outcome = match &self.redis {
            _ if checks.is_empty() => Ok(Outcome::default()),
            Some(redis) => self.shortcuts.run(redis, &self.shared.refunds, &selection.charges, checks, patience).await,
            None => Ok(self.shared.memory.run(checks)),
        };
        let decision = self.conclude(policy, call, &mut pending, outcome.as_ref().map_err(|error| *error))?;
        policy.latency.record(started.elapsed(), 1);
        Ok(decision)
    }

    /// Decides a few independent calls, for an engine without Redis. `answer` gets each in order, with its place.
    ///
    /// Much of a decision's time goes in waiting for its counter to come from main memory. Together, they wait once.
    pub fn decide_together<'a>(
        &self,
        policy: &'a Policy,
        calls: &[(&str, Call)],
        mut answer: impl FnMut(usize, Result<&Decision<'a>, DecideError>),
    ) {
        let (started, mut decided) = (Instant::now(), 0);
        let mut prepared: Vec<_> = calls.iter().map(|(domain, call)| self.prepare(policy, domain, call)).collect();
        let checks: Vec<_> = prepared.iter().map(|each| each.as_ref().map_or(&[][..], |it| &it.checks)).collect();
        let outcomes = self.shared.memory.run_all(&checks);
        for (index, ((pending, outcome), (_, call))) in prepared.iter_mut().zip(&outcomes).zip(calls).enumerate() {
            let decision =
                pending.as_mut().map_err(|error| *error).and_then(|it| self.conclude(policy, call, it, Ok(outcome)));
            decided += u64::from(decision.is_ok());
            answer(index, decision.as_ref().map_err(|error| *error));
        }
        policy.latency.record(started.elapsed(), decided);
    }

    #[inline(always)]
    fn prepare<'a>(&self, policy: &'a Policy, domain: &str, call: &Call) -> Result<Pending<'a>, DecideError> {
        let Some(domain) = policy.rules.domain(domain) else {
            self.shared.telemetry.unknown_domain(domain);
            return Err(DecideError::UnknownDomain);
        };
        let mut selection = domain.select(call)?;
        let block = self.shared.apply_overrides(domain, call, &mut selection);
        let new_permit = name_permits(&mut selection.charges);
        Ok(Pending { domain, checks: checks(&selection.charges, &self.shared.clock), selection, block, new_permit })
    }

    #[inline(always)]
    fn conclude<'a>(
        &self,
        policy: &Policy,
        call: &Call,
        Pending { domain, selection, block, new_permit, checks }: &mut Pending<'a>,
        outcome: Result<&Outcome, StoreError>,
    ) -> Result<Decision<'a>, DecideError> {
        let (tallies, charges) = (&policy.tallies[domain.id], &selection.charges);
        let mut decision = Decision { new_permit: new_permit.take(), ..Decision::default() };
        match outcome {
            Ok(outcome) => decision.add_verdicts(verdicts(charges, checks, outcome)),
            Err(error) => {
                tallies.degraded(charges);
                let (memory, instances) = (&self.shared.memory, self.redis.as_ref().map_or(1, RedisStore::instances));
                let stood_in = fallback::decide(&mut decision, charges, checks, memory, error, instances);
                // An error would let a blocked call through a gateway.
                stood_in.or_else(|error| block.as_ref().map(drop).ok_or(error))?;
            }
        }
        if let Some(block) = block {
            decision.add_block(block);
        }
        tallies.record(domain, selection, &decision, call.asks());
        trace::record(&domain.name, &decision);
        self.top.observe(domain, call, selection, &decision);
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
