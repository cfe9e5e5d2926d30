//! Metrics and logs of decisions that belong to no rule.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use metrics::{Counter, Histogram, counter, histogram};

use crate::{limit::SECOND, store::Clock};

/// By the ending of the metric's name.
pub const HISTOGRAM_BUCKETS: [(&str, &[f64]); 2] = [
    ("_seconds", &[0.000_01, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0]),
    ("_calls", &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0]),
];

/// Lets one event a second through, so that a flood of calls is not a flood of logs.
#[derive(Default)]
pub struct Sampler(AtomicU64);

impl Sampler {
    pub fn admits(&self) -> bool {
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
