//! An operator's look at counters, and their reset. Nothing here is counted as a decision.

use foldhash::HashSet;

use super::{Decision, Engine, checks, fallback, verdicts};
use crate::{
    limit::{Effect, Gate, Key, MAX_LIMIT},
    rules::{
        Call, Charge, Domain, Rule, Selection, TooManyMatches,
        overrides::{Block, Id, Limit, Override},
    },
    store::{RedisStore, StoreError},
};

/// The most counters in one visit to the store.
const BATCH: usize = 256;
/// More than any counter holds, debt included.
const EVERYTHING: Effect = Effect::Remove(8 * MAX_LIMIT);

/// A counter that has to do with a call or its caller.
pub struct Subject<'a> {
    pub charge: Charge<'a>,
    /// The call reaches it, or would if it were not blocked.
    pub is_reached: bool,
    pub is_shared: bool,
    /// The override that sets its limit.
    pub set_by: Option<Id>,
}

pub struct Survey<'a> {
    /// Their keys are distinct.
    pub subjects: Vec<Subject<'a>>,
    pub block: Option<Box<Block<'a>>>,
    /// Those that match the call.
    pub overrides: Vec<Override>,
}

impl Engine {
    /// The counters that a call reaches. Given `others`, also those: as they are, and as overrides would have them.
    pub fn survey<'a>(
        &self,
        domain: &'a Domain,
        call: &Call,
        others: Vec<Charge<'a>>,
    ) -> Result<Survey<'a>, TooManyMatches> {
        let index = self.shared.overrides.load();
        let laid = index.matching(domain, call, || self.shared.clock.now());
        let mut selection = domain.select(call)?;
        let own: Vec<_> = selection.charges.iter().chain(&others).cloned().collect();
        let mut rest = Selection { charges: others, ..Selection::default() };
        let block = laid.as_ref().and_then(|laid| {
            laid.apply(domain, &mut rest);
            laid.apply(domain, &mut selection)
        });
        if block.is_some() {
            selection.charges.append(&mut selection.spared);
        }

        let own_keys: HashSet<Key> = own.iter().map(|charge| charge.key).collect();
        let (reached, overridden) = (selection.charges.len(), selection.charges.len() + rest.charges.len());
        let subject = |(at, charge): (usize, Charge<'a>)| {
            let chosen = laid.as_ref().and_then(|laid| laid.choose(domain, &charge));
            Subject {
                is_reached: at < reached,
                is_shared: own_keys.contains(&charge.key) && domain.is_shared(call, &charge),
                set_by: chosen.filter(|chosen| at < overridden && chosen.limit != Limit::Block).map(Override::id),
                charge,
            }
        };
        let charges = selection.charges.into_iter().chain(rest.charges).chain(own).chain(rest.spared);
        let mut seen = HashSet::default();
        let mut subjects: Vec<_> =
            charges.enumerate().filter(|(_, charge)| seen.insert(charge.key)).map(subject).collect();
        subjects.sort_by_key(|subject| subject.charge.rule.id);
        let overrides = laid.iter().flat_map(|laid| laid.overrides()).cloned().collect();
        Ok(Survey { subjects, block, overrides })
    }

    /// What the counters would say. It writes nothing.
    pub async fn look<'a>(&self, subjects: &[Subject<'a>]) -> Result<Decision<'a>, StoreError> {
        let mut decision = Decision::default();
        for subjects in subjects.chunks(BATCH) {
            let mut charges = charges(subjects);
            for Charge { demand, .. } in &mut charges {
                (demand.on_pass, demand.on_deny) = (Effect::None, Effect::None);
            }
            let mut checks = checks(&charges, &self.shared.clock);
            let outcome = match &self.redis {
                Some(redis) => redis.run(&checks, None).await,
                None => Ok(self.shared.memory.run(&checks)),
            };
            match outcome {
                Ok(outcome) => decision.add_verdicts(verdicts(&charges, &checks, &outcome)),
                Err(error) => {
                    let instances = self.redis.as_ref().map_or(1, RedisStore::instances);
                    fallback::decide(&mut decision, &charges, &mut checks, &self.shared.memory, error, instances)?;
                }
            }
        }
        Ok(decision)
    }

    /// Empties the counters in the store, and those that stand in for them here. The latter go even if the store fails.
    pub async fn reset(&self, subjects: &[Subject<'_>]) -> Result<(), StoreError> {
        let mut checks = checks(&charges(subjects), &self.shared.clock);
        for check in &mut checks {
            (check.step.gate, check.step.on_pass) = (Gate::Open, EVERYTHING);
        }
        checks.chunks(BATCH).for_each(|checks| drop(self.shared.memory.run(checks)));
        let mut result = Ok(());
        if let Some(redis) = &self.redis {
            for checks in checks.chunks(BATCH) {
                result = result.and(redis.run(checks, None).await.map(drop));
            }
        }
        self.shared.refunds.note(&checks);
        result
    }
}

fn charges<'a>(subjects: &[Subject<'a>]) -> Vec<Charge<'a>> {
    subjects.iter().map(|subject| subject.charge.clone()).collect()
}

impl<'a> Subject<'a> {
    pub fn rule(&self) -> &'a Rule {
        self.charge.rule
    }
}
