//! A rule set, with the metric handles that go with it.

use super::telemetry::DomainMetrics;
use crate::rules::RuleSet;

pub struct Policy {
    pub(super) rules: RuleSet,
    /// By domain id.
    pub(super) metrics: Vec<DomainMetrics>,
}

impl Policy {
    pub(super) fn new(rules: RuleSet) -> Self {
        Self { metrics: rules.domains().into_iter().map(DomainMetrics::new).collect(), rules }
    }
}
