//! Metrics and logs of decisions. Handles are made once, and every label comes from the rules.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use metrics::{Counter, Histogram, counter, histogram};

use super::{Decision, Ruling};
use crate::{
    limit::SECOND,
    rules::{Charge, Domain, FailurePolicy, Rule, Selection},
    store::Clock,
};

/// By the ending of the metric's name.
pub const HISTOGRAM_BUCKETS: [(&str, &[f64]); 2] = [
    ("_seconds", &[0.000_01, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0]),
    ("_calls", &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0]),
];

const POLICIES: [FailurePolicy; 4] =
    [FailurePolicy::Local, FailurePolicy::Allow, FailurePolicy::Deny, FailurePolicy::Error];

/// Lets one event a second through, so that a flood of calls is not a flood of logs.
#[derive(Default)]
struct Sampler(AtomicU64);

impl Sampler {
    fn admits(&self) -> bool {
        let second = Clock::Store.now() / SECOND;
        self.0.load(Ordering::Relaxed) != second && self.0.swap(second, Ordering::Relaxed) != second
    }
}

pub struct Telemetry {
    seconds: Histogram,
    unknown_domains: Counter,
    unknown_domain_log: Sampler,
}

impl Telemetry {
    pub fn new() -> Self {
        Self {
            seconds: histogram!(description: "Time to decide a call, including the store's.", "weirgate_decision_seconds"),
            unknown_domains: counter!(description: "Calls to a domain that has no rules file.", "weirgate_unknown_domain_total"),
            unknown_domain_log: Sampler::default(),
        }
    }

    pub fn decided(&self, took: Duration) {
        self.seconds.record(took);
    }

    pub fn unknown_domain(&self, name: &str) {
        self.unknown_domains.increment(1);
        if self.unknown_domain_log.admits() {
            tracing::warn!(domain = ?&name[..name.floor_char_boundary(100)], "call to an unknown domain");
        }
    }
}

pub struct DomainMetrics {
    name: Arc<str>,
    /// By rule id.
    rules: Vec<RuleMetrics>,
    unmatched: Counter,
    degraded: [Counter; POLICIES.len()],
    pub ignored_rates: Counter,
}

struct RuleMetrics {
    allowed: Counter,
    denied: Counter,
    charged: Counter,
    near_limit: Counter,
    denial_log: Sampler,
}

impl DomainMetrics {
    pub fn new(domain: &Domain) -> Self {
        let name = &domain.name;
        Self {
            name: name.clone(),
            rules: domain.rules.iter().map(|rule| RuleMetrics::new(name, rule)).collect(),
            unmatched: counter!(
                description: "Calls that no rule applied to.", "weirgate_unmatched_total", "domain" => name.clone()
            ),
            degraded: POLICIES.map(|policy| {
                counter!(
                    description: "Calls answered by on_store_failure.",
                    "weirgate_degraded_total", "domain" => name.clone(), "policy" => policy.name()
                )
            }),
            ignored_rates: counter!(
                description: "Envoy limit overrides that could not be used, so that the rule's limit stood.",
                "weirgate_ignored_overrides_total", "domain" => name.clone()
            ),
        }
    }

    pub fn degraded(&self, charges: &[Charge]) {
        for (policy, counter) in POLICIES.iter().zip(&self.degraded) {
            counter.increment(charges.iter().any(|charge| charge.rule.on_store_failure == *policy).into());
        }
    }

    /// A rule that had room for a call which another denied counts it as neither allowed nor denied.
    pub fn record(&self, selection: &Selection, decision: &Decision, is_question: bool) {
        let passed = is_question && decision.allowed();
        for ruling @ Ruling { rule, verdict, capacity, .. } in &decision.rulings {
            let metrics = &self.rules[rule.id];
            if verdict.charged > 0 {
                metrics.charged.increment(verdict.charged);
            }
            if !verdict.fits {
                metrics.denied.increment(1);
                if metrics.denial_log.admits() {
                    self.log_denial(ruling);
                }
            } else if passed {
                metrics.allowed.increment(1);
                if verdict.remaining <= capacity / 5 {
                    metrics.near_limit.increment(1);
                }
            }
        }
        if passed {
            selection.unlimited.iter().for_each(|rule| self.rules[rule.id].allowed.increment(1));
            if selection.charges.is_empty() && selection.unlimited.is_empty() {
                self.unmatched.increment(1);
            }
        }
        if selection.ignored_rates > 0 {
            self.ignored_rates.increment(selection.ignored_rates);
        }
    }

    fn log_denial(&self, Ruling { rule, key, .. }: &Ruling) {
        let caller = format!("{:012x}", key.0 >> 80);
        tracing::info!(domain = &*self.name, rule = &*rule.name, caller, shadow = rule.shadow, "denied");
    }
}

impl RuleMetrics {
    fn new(domain: &Arc<str>, rule: &Rule) -> Self {
        let labels = [("domain", domain.clone()), ("rule", rule.name.clone())];
        let decisions = |result: &'static str| {
            counter!(
                description: "Calls that a rule allowed or denied.",
                "weirgate_decisions_total", "domain" => domain.clone(), "rule" => rule.name.clone(), "result" => result
            )
        };
        Self {
            allowed: decisions("allowed"),
            denied: decisions(if rule.shadow { "shadow_denied" } else { "denied" }),
            charged: counter!(description: "Cost charged to a rule's counters.", "weirgate_charged_total", &labels),
            near_limit: counter!(
                description: "Allowed calls that left a fifth of the limit or less.", "weirgate_near_limit_total", &labels
            ),
            denial_log: Sampler::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::*;

    #[test]
    fn three_milliseconds_are_observed_as_seconds() {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, Telemetry::new).decided(Duration::from_millis(3));
        assert!(recorder.handle().render().contains("weirgate_decision_seconds_sum 0.003\n"));
    }
}
