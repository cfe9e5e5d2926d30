//! An engine on either store, with a clock that the test sets, behind both APIs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::runtime::Runtime;
use weirgate::{
    api::{envoy, native},
    engine::{Engine, Shared},
    limit::Micros,
    store::{Clock, RedisAddress, RedisStore},
};
use weirgate_proto::{
    envoy::{RateLimitDescriptor, RateLimitRequest, RateLimitResponse},
    v1::{AdjustRequest, Decision, ShouldRateLimitRequest},
};

use super::{PATIENCE, compile, redis::Redis, requests, series};

/// Midnight UTC on Friday 1 January 2100: ahead of Redis's own clock, so that Redis expires nothing under a test.
pub const START: Micros = 4_102_444_800_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Memory,
    Redis,
}

pub struct World {
    pub engine: Engine,
    pub shared: Arc<Shared>,
    pub runtime: Runtime,
    pub redis: Option<Redis>,
    now: Arc<AtomicU64>,
    recorder: PrometheusRecorder,
}

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// A rules file of these rules, each the inside of a YAML map.
pub fn rules(rules: &[&str]) -> String {
    format!("rules: [{{{}}}]", rules.join("}, {"))
}

/// A rules file of one rule, `r`, for each `key`.
pub fn per_key(options: &str) -> String {
    rules(&[&format!("name: r, per: key, {options}")])
}

impl World {
    pub fn new(store: Store, yaml: &str) -> Self {
        Self::with_max_keys(store, yaml, 1_000_000)
    }

    /// With `TEST_REDIS_CLUSTER` set, its Redis is a cluster, where most calls to several rules span hash tags.
    pub fn with_max_keys(store: Store, yaml: &str, max_keys: usize) -> Self {
        let (redis, scheme) = match (store, std::env::var_os("TEST_REDIS_CLUSTER")) {
            (Store::Memory, _) => return Self::build(None, yaml, max_keys),
            (Store::Redis, None) => (Redis::start(), "redis"),
            (Store::Redis, Some(_)) => (Redis::start_cluster(|_| String::new()), "redis+cluster"),
        };
        let address = format!("{scheme}://{}", redis.host()).parse().unwrap();
        Self { redis: Some(redis), ..Self::build(Some(&address), yaml, max_keys) }
    }

    /// On servers that the test runs itself.
    pub fn through(address: &RedisAddress, yaml: &str) -> Self {
        Self::build(Some(address), yaml, 1_000_000)
    }

    fn build(address: Option<&RedisAddress>, yaml: &str, max_keys: usize) -> Self {
        let (runtime, recorder) = (runtime(), PrometheusBuilder::new().build_recorder());
        let now = Arc::new(AtomicU64::new(START));
        let clock = Clock::Manual(now.clone());
        let shared =
            metrics::with_local_recorder(&recorder, || Shared::new(compile(yaml).unwrap(), max_keys, clock.clone()));
        let link = address.map(|address| {
            let _entered = runtime.enter();
            metrics::with_local_recorder(&recorder, || RedisStore::new(address, PATIENCE, clock))
        });
        Self { engine: Engine::new(shared.clone(), link), shared, runtime, redis: None, now, recorder }
    }

    pub fn reload(&self, yaml: &str) {
        self.shared.set_rules(compile(yaml).unwrap());
    }

    pub fn now(&self) -> Micros {
        self.now.load(Ordering::Relaxed)
    }

    pub fn set(&self, now: Micros) {
        self.now.store(now, Ordering::Relaxed);
    }

    /// Sets the clock to this long after `START`.
    pub fn at(&self, elapsed: Duration) {
        self.set(START + elapsed.as_micros() as Micros);
    }

    pub fn on(&self, timestamp: &str) {
        self.set(timestamp.parse::<jiff::Timestamp>().unwrap().as_microsecond() as Micros);
    }

    pub fn advance(&self, time: Duration) {
        self.set(self.now() + time.as_micros() as Micros);
    }

    pub fn decide(&self, request: &ShouldRateLimitRequest) -> Decision {
        let decision = self.runtime.block_on(native::should_rate_limit(&self.engine, request, None)).unwrap();
        assert!(!decision.degraded, "the store failed");
        decision
    }

    pub fn spend(&self, attributes: &str, cost: u64) -> Decision {
        self.decide(&requests::call(attributes, cost))
    }

    pub fn ask(&self, attributes: &str) -> Decision {
        self.spend(attributes, 1)
    }

    pub fn look(&self, attributes: &str) -> Decision {
        self.spend(attributes, 0)
    }

    /// How many of `calls` pass.
    pub fn passes(&self, attributes: &str, calls: usize) -> usize {
        (0..calls).filter(|_| self.ask(attributes).allowed).count()
    }

    /// The wait that a denial names.
    #[track_caller]
    pub fn retry_after(&self, attributes: &str) -> Duration {
        requests::time(self.ask(attributes).retry_after)
    }

    pub fn adjust(&self, attributes: &str, cost: i64) -> Decision {
        let request =
            AdjustRequest { attributes: requests::attributes(attributes), cost: Some(cost), ..Default::default() };
        let decision = self.runtime.block_on(native::adjust(&self.engine, &request, None)).unwrap();
        assert!(decision.allowed && !decision.degraded);
        decision
    }

    pub fn renew(&self, attributes: &str, permit: &str) -> bool {
        self.runtime.block_on(native::renew(&self.engine, &requests::permit(attributes, permit), None)).unwrap().renewed
    }

    pub fn release(&self, attributes: &str, permit: &str) -> bool {
        self.runtime
            .block_on(native::release(&self.engine, &requests::permit(attributes, permit), None))
            .unwrap()
            .released
    }

    pub fn envoy_request(&self, request: &RateLimitRequest) -> RateLimitResponse {
        self.runtime.block_on(envoy::should_rate_limit(&self.engine, request, None)).unwrap()
    }

    pub fn envoy(&self, descriptors: impl IntoIterator<Item = RateLimitDescriptor>) -> RateLimitResponse {
        self.envoy_request(&requests::request(descriptors))
    }

    /// How many of `calls` with these descriptors pass.
    pub fn envoy_passes(&self, descriptors: &[RateLimitDescriptor], calls: usize) -> usize {
        (0..calls).filter(|_| requests::is_ok(&self.envoy(descriptors.to_vec()))).count()
    }

    /// The counters that the store holds. The memory store first drops those that have expired.
    pub fn counters(&self) -> usize {
        self.redis.as_ref().map_or_else(|| self.shared.memory.sweep(), |redis| redis.keys().len())
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        series(&(self.recorder.handle().render() + &self.shared.policy().render_metrics()), name) as u64
    }

    #[track_caller]
    pub fn decisions(&self, rule: &str, result: &str) -> u64 {
        self.metric(&format!(r#"weirgate_decisions_total{{domain="default",rule="{rule}",result="{result}"}}"#))
    }
}
