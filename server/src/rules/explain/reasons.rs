//! Why a rule does not apply to a call.

use crate::rules::{
    Call, Domain, Rule,
    matching::{Conditions, Fact, Observed, View, Wording},
};

impl Domain {
    /// For each rule, `None` if it applies, or else why not. The reasons quote the rules, never the call.
    pub fn reasons(&self, call: &Call) -> Vec<Option<String>> {
        if let Some(matcher) = &self.reference {
            return matcher.explain(call);
        }
        let (observed, wording) = (Observed::new(&self.vocabulary, call), self.vocabulary.wording());
        let views: Vec<_> = (0..call.parts.len()).map(|part| observed.view(part)).collect();
        let reason = |rule: &Rule| {
            let reaches = |view: &&View| rule.per.is_empty() || view.carries_any(&rule.per);
            let mut reasons = views.iter().filter(reaches).map(|view| self.reason(rule, view, &wording));
            let first = reasons.next().unwrap_or_else(|| self.reason(rule, views.first()?, &wording))?;
            reasons.all(|other| other.is_some()).then_some(first)
        };
        self.rules.iter().map(reason).collect()
    }

    fn reason(&self, rule: &Rule, view: &View, wording: &Wording) -> Option<String> {
        let holds = |fact: &Fact| view.facts().binary_search(fact).is_ok();
        let Conditions { required, absent } = self.applicable.conditions(rule.id as u32);
        let unmet = required.iter().filter(|facts| !facts.iter().any(holds)).map(|facts| match wording.of(facts) {
            (name, id, _) if !holds(&id) => format!("the call has no `{name}`"),
            (name, _, values) => format!("`{name}` is not {values}"),
        });
        let present = absent.iter().filter(|fact| holds(fact)).map(|&fact| wording.of(&[fact]).0);
        let mut reasons: Vec<_> =
            unmet.chain(present.map(|name| format!("it is for calls without `{name}`"))).collect();
        reasons.sort();
        reasons.dedup();
        if !reasons.is_empty() {
            return Some(reasons.join("; "));
        }
        let exemption = &self.exempt.conditions(self.exempt.first(view.facts())?).required;
        let tests =
            exemption.iter().map(|facts| wording.of(facts)).map(|(name, _, values)| format!("`{name}` is {values}"));
        Some(format!("the call is exempt: {}", tests.collect::<Vec<_>>().join(" and ")))
    }
}
