//! From a call's attributes to the counters that it reaches.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{
    Call, Domain, Intent, PartSet, Rule,
    matching::{Observed, View},
    rule::{Allowance, ChargeMode},
};
use crate::limit::{Algorithm, Demand, Effect, Key, Quota};

/// The most pairs of a rule and a part that one call may make. It bounds the time for which a call holds the store.
pub const MAX_MATCHES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call matches rules more than {MAX_MATCHES} times")]
pub struct TooManyMatches;

/// One counter, and what the call wants of it.
#[derive(Clone)]
pub struct Charge<'a> {
    pub rule: &'a Rule,
    pub quota: Cow<'a, Quota>,
    pub key: Key,
    pub demand: Demand,
    /// The parts through which the counter is reached.
    pub parts: PartSet,
    /// It takes a permit that the caller has not named.
    pub needs_permit_name: bool,
}

#[derive(Default)]
pub struct Selection<'a> {
    /// Their keys are distinct.
    pub charges: Vec<Charge<'a>>,
    /// The rules that apply without a limit, once for each part through which they do.
    pub unlimited: Vec<(&'a Rule, usize)>,
    /// The counters that a run-time override keeps the call from.
    pub spared: Vec<Charge<'a>>,
    /// Parts whose own rate was too large for a rule's algorithm, so that the rule's stood.
    pub ignored_rates: u64,
}

impl Domain {
    pub(super) fn select_native(&self, call: &Call) -> Result<Selection<'_>, TooManyMatches> {
        let observed = Observed::new(&self.vocabulary, call);
        let mut selection = Selection { charges: Vec::with_capacity(call.parts.len()), ..Selection::default() };
        let mut matches = 0;
        for (index, part) in call.parts.iter().enumerate() {
            let view = observed.view(index);
            if self.exempt.first(view.facts()).is_some() {
                continue;
            }
            let rules = self.applying(&view);
            matches += rules.len();
            if matches > MAX_MATCHES {
                return Err(TooManyMatches);
            }
            // One caller's rate must not replace that of a counter which all callers share, unless it can mean no other.
            let rate_is_per_caller = part.rate.is_some() && rules.iter().any(|rule| !rule.per.is_empty());
            for &rule in &rules {
                let Some(demand) = rule.demand(part.intent, view.permit(), call) else { continue };
                let mut rate = part.rate.filter(|_| !rule.takes_permits());
                rate.take_if(|_| rate_is_per_caller && rule.per.is_empty());
                selection.ignored_rates +=
                    u64::from(rate.take_if(|rate| rate.limit > rule.algorithm.max_limit()).is_some());
                let allowance = rule.allowance_for(&view);
                let quota = match rate {
                    Some(rate) => Cow::Owned(allowance.quota.at_rate(rate)),
                    None if allowance.unlimited => {
                        selection.unlimited.push((rule, index));
                        continue;
                    }
                    None => Cow::Borrowed(&allowance.quota),
                };
                selection.charges.push(self.charge(rule, quota, demand, &view, index));
            }
        }
        if call.parts.len() > 1 {
            selection.merge_repeats();
        }
        Ok(selection)
    }

    #[inline(always)]
    pub(super) fn applying(&self, view: &View) -> SmallVec<[&Rule; 8]> {
        let mut rules = SmallVec::new();
        self.applicable.visit(view.facts(), &mut |ids| {
            let applying = ids.iter().map(|&id| &self.rules[id as usize]);
            applying
                .filter(|rule| rule.per.is_empty() || view.carries_any(&rule.per))
                .for_each(|rule| rules.push(rule));
        });
        rules
    }

    #[inline(always)]
    pub(super) fn charge<'a>(
        &self,
        rule: &'a Rule,
        quota: Cow<'a, Quota>,
        demand: Demand,
        view: &View,
        part: usize,
    ) -> Charge<'a> {
        let mut key = rule.seed.key(&quota, rule.per.iter().filter_map(|&attribute| view.value(attribute)));
        if let Some(value) = self.shard_by.filter(|by| rule.per.contains(by)).and_then(|by| view.value(by)) {
            key = key.with_tag(value.tag());
        }
        let takes_permit = rule.takes_permits() && matches!(demand.on_pass, Effect::Add(_));
        let needs_permit_name = takes_permit && view.permit().is_none();
        Charge { rule, quota, key, demand, parts: PartSet::of(part), needs_permit_name }
    }
}

impl Rule {
    pub(super) fn takes_permits(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
    }

    pub(super) fn allowance_for(&self, view: &View) -> &Allowance {
        self.overridden.first(view.facts()).map_or(&self.allowance, |id| &self.overrides[id as usize])
    }

    /// `None` if a call with this intent skips the rule.
    pub(super) fn demand(&self, intent: Intent, permit: Option<u64>, call: &Call) -> Option<Demand> {
        let takes_permits = self.takes_permits();
        let is_adjustable = !takes_permits && self.cost.is_none();
        let is_refundable = is_adjustable && self.algorithm != Algorithm::LeakyBucket;
        let has_permit = takes_permits && permit.is_some();
        let (need, effect) = match intent {
            Intent::Spend(cost) => {
                let amount = if takes_permits { 1 } else { self.cost.unwrap_or(cost.max(1)) };
                (Some(amount), if cost == 0 { Effect::None } else { Effect::Add(amount) })
            }
            Intent::Adjust(amount) if is_adjustable => (None, Effect::Add(amount)),
            Intent::Refund(amount) | Intent::RefundAndRelease(amount) if is_refundable => {
                (None, Effect::Remove(amount))
            }
            Intent::Release | Intent::RefundAndRelease(_) if has_permit => (None, Effect::Remove(1)),
            Intent::Renew if has_permit => (None, Effect::Renew),
            _ => return None,
        };
        let is_unconditional = need.is_none() || self.charge == ChargeMode::Always;
        Some(Demand {
            need,
            on_pass: effect,
            on_deny: if is_unconditional { effect } else { Effect::None },
            shadow: self.shadow,
            max_delay: call.max_delay,
            permit: permit.unwrap_or_default(),
        })
    }
}

impl Selection<'_> {
    /// Of two quotas for one counter, a part's own rate stands, or else the tighter.
    pub(super) fn merge_repeats(&mut self) {
        let rank = |charge: &Charge| (charge.key, matches!(charge.quota, Cow::Borrowed(_)), charge.quota.capacity);
        let repeats = |charges: &[Charge]| {
            charges
                .iter()
                .enumerate()
                .any(|(index, charge)| charges[..index].iter().any(|other| other.key == charge.key))
        };
        if self.charges.len() > 8 || repeats(&self.charges) {
            self.charges.sort_by_key(rank);
            self.charges.dedup_by(|repeat, kept| {
                let same = repeat.key == kept.key;
                if same {
                    if repeat.demand.on_pass > kept.demand.on_pass {
                        (kept.demand.permit, kept.needs_permit_name) = (repeat.demand.permit, repeat.needs_permit_name);
                    }
                    kept.demand.merge(&repeat.demand);
                    kept.parts.join(repeat.parts);
                }
                same
            });
        }
        self.unlimited.sort_by_key(|(rule, _)| rule.id);
    }
}
