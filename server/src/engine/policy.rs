//! A rule set in force.

use std::sync::Arc;

use metrics_exporter_prometheus::PrometheusBuilder;

use super::{latency::Latency, tallies::Tallies};
use crate::rules::{Domain, RuleSet};

pub struct Policy {
    pub(super) rules: RuleSet,
    /// By domain id.
    pub(super) tallies: Vec<Tallies>,
    pub(super) latency: Arc<Latency>,
}

impl Policy {
    /// Domains that keep their names keep their tallies.
    pub(super) fn new(rules: RuleSet, previous: Option<&Self>) -> Self {
        let tallies = |domain: &Domain| {
            let before = previous.and_then(|old| old.domain(&domain.name).map(|same| (same, &old.tallies[same.id])));
            Tallies::new(domain, before)
        };
        let latency = previous.map(|old| old.latency.clone()).unwrap_or_default();
        Self { tallies: rules.domains().into_iter().map(tallies).collect(), latency, rules }
    }

    pub fn rules(&self) -> &RuleSet {
        &self.rules
    }

    pub fn domain(&self, name: &str) -> Option<&Domain> {
        self.rules.domain(name)
    }

    /// The tallies and the latency, in Prometheus's text format.
    pub fn render_metrics(&self) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            self.rules.domains().into_iter().zip(&self.tallies).for_each(|(domain, tallies)| tallies.publish(domain));
        });
        recorder.handle().render() + &self.latency.render()
    }
}
