//! A rule set, with a tally of what its rules have decided.
//!
//! The tallies live here and not in the metrics recorder, which never forgets a series. So a removed rule's series go
//! with it, and every label comes from the rules in force.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;
use metrics::counter;
use metrics_exporter_prometheus::PrometheusBuilder;

use super::{Decision, Ruling, telemetry::Sampler};
use crate::rules::{Charge, Domain, FailurePolicy, Rule, RuleSet, Selection};

const POLICIES: [FailurePolicy; 4] =
    [FailurePolicy::Local, FailurePolicy::Allow, FailurePolicy::Deny, FailurePolicy::Error];

pub struct Policy {
    pub(super) rules: RuleSet,
    /// By domain id.
    pub(super) tallies: Vec<Tallies>,
}

pub(super) struct Tallies {
    pub domain: Arc<DomainTally>,
    /// By rule id.
    rules: Vec<Arc<RuleTally>>,
}

#[derive(Default)]
pub(super) struct DomainTally {
    unmatched: Count,
    degraded: [Count; POLICIES.len()],
    pub ignored_rates: Count,
}

#[derive(Default)]
struct RuleTally {
    allowed: Count,
    denied: Count,
    shadow_denied: Count,
    charged: Count,
    near_limit: Count,
    denial_log: Sampler,
}

#[derive(Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    pub fn add(&self, amount: impl Into<u64>) {
        if let amount @ 1.. = amount.into() {
            self.0.fetch_add(amount, Ordering::Relaxed);
        }
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Policy {
    /// Domains and rules that keep their names keep their tallies.
    pub(super) fn new(rules: RuleSet, previous: Option<&Self>) -> Self {
        let tallies = |domain: &Domain| {
            let before =
                previous.and_then(|old| old.rules.domain(&domain.name).map(|same| (same, &old.tallies[same.id])));
            let by_name: HashMap<_, _> = before
                .iter()
                .flat_map(|(domain, tallies)| domain.rules.iter().map(|rule| &rule.name).zip(&tallies.rules))
                .collect();
            Tallies {
                domain: before.map(|(_, tallies)| tallies.domain.clone()).unwrap_or_default(),
                rules: domain
                    .rules
                    .iter()
                    .map(|rule| by_name.get(&rule.name).copied().cloned().unwrap_or_default())
                    .collect(),
            }
        };
        Self { tallies: rules.domains().into_iter().map(tallies).collect(), rules }
    }

    pub fn rules(&self) -> &RuleSet {
        &self.rules
    }

    pub fn domain(&self, name: &str) -> Option<&Domain> {
        self.rules.domain(name)
    }

    /// The tallies, in Prometheus's text format.
    pub fn render_metrics(&self) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            for (domain, tallies) in self.rules.domains().into_iter().zip(&self.tallies) {
                tallies.domain.publish(domain);
                domain.rules.iter().zip(&tallies.rules).for_each(|(rule, tally)| tally.publish(domain, rule));
            }
        });
        recorder.handle().render()
    }
}

impl Tallies {
    pub fn degraded(&self, charges: &[Charge]) {
        for (policy, count) in POLICIES.iter().zip(&self.domain.degraded) {
            count.add(charges.iter().any(|charge| charge.rule.on_store_failure == *policy));
        }
    }

    /// A rule that had room for a call which another denied counts it as neither allowed nor denied.
    pub fn record(&self, domain: &Domain, selection: &Selection, decision: &Decision, is_question: bool) {
        let passed = is_question && decision.allowed();
        for Ruling { rule, verdict, capacity, key, .. } in &decision.rulings {
            let tally = &self.rules[rule.id];
            tally.charged.add(verdict.charged);
            if verdict.fits {
                tally.allowed.add(passed);
                tally.near_limit.add(passed && verdict.remaining <= capacity / 5);
                continue;
            }
            tally.denied.add(!rule.shadow);
            tally.shadow_denied.add(rule.shadow);
            if tally.denial_log.admits() {
                let caller = format!("{:012x}", key.0 >> 80);
                tracing::info!(domain = &*domain.name, rule = &*rule.name, caller, shadow = rule.shadow, "denied");
            }
        }
        for parts in selection.unlimited.chunk_by(|(one, _), (other, _)| one.id == other.id) {
            self.rules[parts[0].0.id].allowed.add(passed);
        }
        self.domain.unmatched.add(passed && selection.charges.is_empty() && selection.unlimited.is_empty());
        self.domain.ignored_rates.add(selection.ignored_rates);
    }
}

/// Sets a series in the current recorder. `counter!` would describe its metric only on the first scrape.
fn publish(name: &'static str, help: &'static str, labels: &[(&'static str, Arc<str>)], count: &Count) {
    metrics::describe_counter!(name, help);
    counter!(name, labels).absolute(count.get());
}

impl DomainTally {
    fn publish(&self, domain: &Domain) {
        let label = || ("domain", domain.name.clone());
        publish("weirgate_unmatched_total", "Calls that no rule applied to.", &[label()], &self.unmatched);
        let help = "Envoy limit overrides that could not be used, so that the rule's limit stood.";
        publish("weirgate_ignored_overrides_total", help, &[label()], &self.ignored_rates);
        for (policy, count) in POLICIES.iter().zip(&self.degraded) {
            let labels = [label(), ("policy", policy.name().into())];
            publish("weirgate_degraded_total", "Calls answered by on_store_failure.", &labels, count);
        }
    }
}

impl RuleTally {
    fn publish(&self, domain: &Domain, rule: &Rule) {
        let labels =
            |result: &str| [("domain", domain.name.clone()), ("rule", rule.name.clone()), ("result", result.into())];
        let denials = if rule.shadow { ("shadow_denied", &self.shadow_denied) } else { ("denied", &self.denied) };
        for (result, count) in [("allowed", &self.allowed), denials] {
            publish("weirgate_decisions_total", "Calls that a rule allowed or denied.", &labels(result), count);
        }
        let labels = &labels("")[..2];
        publish("weirgate_charged_total", "Cost charged to a rule's counters.", labels, &self.charged);
        publish(
            "weirgate_near_limit_total",
            "Allowed calls that left a fifth of the limit or less.",
            labels,
            &self.near_limit,
        );
    }
}
