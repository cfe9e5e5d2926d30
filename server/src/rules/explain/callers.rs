//! From counters back to callers, and from a caller to all of its counters.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::{
    limit::Key,
    rules::{
        Call, Charge, Domain, Intent, MAX_MATCHES, PartSet, Rule, Selection,
        matching::{Counted, Observed},
    },
};

pub type Attributes<'a> = SmallVec<[(&'a str, &'a [u8]); 4]>;

impl Domain {
    /// Whether values are counted as they come, with no normalising.
    pub fn is_literal(&self) -> bool {
        self.reference.is_some()
    }

    /// The attributes that pick a counter. It has none if all callers share it.
    pub fn caller<'a>(&self, call: &Call<'a>, charge: &Charge) -> Attributes<'a> {
        if let Some(matcher) = &self.reference {
            return matcher.caller(call, charge);
        }
        let own = call.parts.iter().enumerate().find(|(at, _)| charge.parts.contains(*at)).map(|(_, part)| part);
        let attributes = || own.into_iter().chain(&call.parts).flat_map(|part| &part.attributes).copied();
        charge
            .rule
            .per
            .iter()
            .filter_map(|&id| attributes().find(|(name, _)| self.vocabulary.id(name) == Some(id)))
            .collect()
    }

    /// Whether the counter is other callers' as much as this one's. A limit whose entries all have fixed values may be
    /// either, so it is taken for shared unless the call has no other attribute.
    pub fn is_shared(&self, call: &Call, charge: &Charge) -> bool {
        let picked_by = self.caller(call, charge).len();
        let is_fixed = self.reference.as_ref().is_some_and(|matcher| !matcher.counts_each_value(charge.rule));
        picked_by == 0 || is_fixed && picked_by < call.parts.iter().map(|part| part.attributes.len()).sum()
    }

    /// The counters that a call would reach, were it not that the file makes it exempt or unlimited.
    pub fn uncounted<'a>(&'a self, call: &Call, selection: &Selection<'a>) -> Vec<Charge<'a>> {
        if !self.is_literal() {
            return self.uncounted_native(call);
        }
        let charge = |&(rule, part): &(&'a Rule, usize)| {
            let (quota, parts) = (Cow::Borrowed(&rule.allowance.quota), PartSet::of(part));
            let demand = rule.demand(call.parts[part].intent, None, call)?;
            let charge = Charge { rule, quota, key: Key(0), demand, parts, needs_permit_name: false };
            let entries = self.caller(call, &charge).into_iter().flat_map(|(name, value)| [name.as_bytes(), value]);
            let values: Vec<_> = [rule.name.as_bytes()].into_iter().chain(entries).map(Counted::bytes).collect();
            Some(Charge { key: Key(rule.seed.digest(&values)), ..charge })
        };
        selection.unlimited.iter().filter_map(charge).collect()
    }

    fn uncounted_native(&self, call: &Call) -> Vec<Charge<'_>> {
        let (observed, mut charges) = (Observed::new(&self.vocabulary, call), Vec::new());
        for (index, part) in call.parts.iter().enumerate() {
            let view = observed.view(index);
            let is_exempt = self.exempt.first(view.facts()).is_some();
            for rule in self.applying(&view).into_iter().take(MAX_MATCHES - charges.len()) {
                let allowance = rule.allowance_for(&view);
                if let Some(demand) =
                    rule.demand(part.intent, view.permit(), call).filter(|_| is_exempt || allowance.unlimited)
                {
                    charges.push(self.charge(rule, Cow::Borrowed(&allowance.quota), demand, &view, index));
                }
            }
        }
        charges
    }

    /// Looks at the counters which the values of a call of one part pick, but which the call does not reach: those of
    /// rules whose conditions it does not meet, and those kept for the periods of the file's other quotas.
    pub fn other_counters<'a>(&'a self, call: &Call, named: Option<&Rule>) -> Vec<Charge<'a>> {
        let observed = Observed::new(&self.vocabulary, call);
        let view = observed.view(0);
        let is_picked = |rule: &&Rule| {
            let is_wanted = named.map_or(!rule.per.is_empty(), |named| named.id == rule.id);
            is_wanted && !self.is_literal() && rule.per.iter().all(|&attribute| view.value(attribute).is_some())
        };
        let mut charges = Vec::new();
        for rule in self.rules.iter().filter(is_picked) {
            let demand = rule.demand(Intent::Spend(0), None, call).expect("no rule skips a look");
            let allowances = [rule.allowance_for(&view), &rule.allowance].into_iter().chain(&rule.overrides);
            let limited = allowances.filter(|allowance| !allowance.unlimited);
            charges
                .extend(limited.map(|allowance| self.charge(rule, Cow::Borrowed(&allowance.quota), demand, &view, 0)));
        }
        charges
    }
}
