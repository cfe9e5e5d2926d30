//! From the limits that a call reaches to the counters that it is charged to.

use std::{borrow::Cow, mem};

use smallvec::SmallVec;

use super::{Hit, Matcher};
use crate::{
    limit::{Demand, Effect, Key, MAX_USED, Quota},
    rules::{Call, Charge, Intent, PartSet, Rule, Selection, TooManyMatches, matching::Counted},
};

impl Matcher {
    pub(in crate::rules) fn select<'a>(&self, rules: &'a [Rule], call: &Call) -> Result<Selection<'a>, TooManyMatches> {
        let hits = self.hits(call)?;
        // Quotas deny only when all of them do, so one among several cannot stop the others from being charged.
        let has_several_quotas = hits.iter().filter(|hit| hit.limit.is_quota && hit.rate.is_some()).count() > 1;
        let mut selection = Selection { charges: Vec::with_capacity(hits.len()), ..Selection::default() };
        for hit in &hits {
            let rule = &rules[hit.limit.rule];
            let quota = match hit.rate {
                None => {
                    selection.unlimited.push((rule, hit.part));
                    continue;
                }
                Some(rate) if hit.limit.rate.is_none() => Cow::Owned(rule.allowance.quota.at_rate(rate)),
                Some(_) => Cow::Borrowed(&rule.allowance.quota),
            };
            let intent = call.parts[hit.part].intent;
            let Some(mut demand) = rule.demand(intent, None, call) else { continue };
            // The reference's peek passes at the limit, where a native look does not.
            if call.is_from_envoy && intent == Intent::Spend(0) {
                demand.need = Some(0);
            }
            demand.shadow = hit.limit.is_shadow || call.is_from_envoy && hit.limit.is_quota && has_several_quotas;
            let (key, parts) = (self.key_of(call, hit, rule, &quota), PartSet::of(hit.part));
            selection.charges.push(Charge { rule, quota, key, demand, parts, needs_permit_name: false });
        }
        if hits.len() > 1 {
            selection.charges.sort_by_key(|charge| charge.key);
            selection.charges.dedup_by(|repeat, kept| {
                let is_same = repeat.key == kept.key;
                // A native call's `key` may also be among its attributes, which does not make it two.
                if is_same && call.is_from_envoy {
                    add(kept, repeat);
                }
                is_same
            });
            selection.unlimited.sort_by_key(|(rule, part)| (rule.id, *part));
            selection.unlimited.dedup_by_key(|(rule, part)| (rule.id, *part));
        }
        Ok(selection)
    }

    /// As in the reference, the entries identify a counter and the rule does not, so counts outlast an edit to the tree.
    fn key_of(&self, call: &Call, hit: &Hit, rule: &Rule, quota: &Quota) -> Key {
        let mut counted = SmallVec::<[Counted; 6]>::new();
        for (key, value, node) in self.steps(call, hit) {
            let value = node.filter(|node| node.is_shared).map_or(value, |node| node.value.as_bytes());
            counted.extend([key.as_bytes(), value].map(Counted::bytes));
        }
        rule.seed.key(quota, counted.iter())
    }

    /// The entries that pick a charge's counter: all that led to it, but those under `share_threshold`.
    pub fn caller<'call>(&self, call: &Call<'call>, charge: &Charge) -> SmallVec<[(&'call str, &'call [u8]); 4]> {
        let hits = self.reach(call, &mut |_| {}).unwrap_or_default();
        let is_its = |hit: &Hit| hit.limit.rule == charge.rule.id && charge.parts.contains(hit.part);
        let Some(hit) = hits.into_iter().find(is_its) else { return SmallVec::new() };
        let own = self.steps(call, &hit).filter(|(.., node)| node.is_none_or(|node| !node.is_shared));
        own.map(|(key, value, _)| (key, value)).collect()
    }
}

/// Makes one charge of two descriptors that reach a counter in turn. It fits if each does, against its own limit.
fn add<'a>(kept: &mut Charge<'a>, repeat: &mut Charge<'a>) {
    let signed = |effect| match effect {
        Effect::Add(amount) => amount.min(MAX_USED) as i64,
        Effect::Remove(amount) => -(amount.min(MAX_USED) as i64),
        _ => 0,
    };
    let sum = |first, second| match signed(first) + signed(second) {
        net @ 0.. => Effect::Add(net as u64),
        net => Effect::Remove(net.unsigned_abs()),
    };
    repeat.demand.need = repeat.demand.need.map(|need| need.saturating_add_signed(signed(kept.demand.on_pass)));
    let capacity = kept.quota.capacity.max(repeat.quota.capacity);
    let claim = |Charge { demand, quota, .. }: &Charge| {
        (
            demand.need.is_some() && !demand.shadow,
            demand.need.map(|need| need.saturating_add(capacity - quota.capacity)),
        )
    };
    let (has_say, need) = claim(kept).max(claim(repeat));
    kept.demand = Demand {
        need,
        on_pass: sum(kept.demand.on_pass, repeat.demand.on_pass),
        on_deny: sum(kept.demand.on_deny, repeat.demand.on_deny),
        shadow: !has_say,
        ..kept.demand
    };
    if kept.quota.capacity < capacity {
        mem::swap(&mut kept.quota, &mut repeat.quota);
    }
    if kept.rule.shadow {
        kept.rule = repeat.rule;
    }
    kept.parts.join(repeat.parts);
}
