//! An engine in this process, on a clock that the caller sets.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::runtime::Runtime;
use weirgate::{
    engine::{Engine, Shared},
    limit::Micros,
    rules::{RuleSet, Source},
    store::{Clock, RedisStore},
};

pub const ALGORITHMS: [&str; 6] =
    ["token_bucket", "leaky_bucket", "fixed_window", "sliding_window", "sliding_log", "concurrency"];

/// The start of the year 2100: ahead of Redis's own clock, so that Redis expires nothing meanwhile.
const START: Micros = 4_102_444_800_000_000;

/// The fields of a rule that admits `limit` in `period`, or at once for that long.
pub fn limit_fields(algorithm: &str, limit: u64, period: &str) -> String {
    let joint = if algorithm == "concurrency" { ", ttl: " } else { "/" };
    format!("algorithm: {algorithm}, limit: {limit}{joint}{period}")
}

pub struct Simulation {
    pub engine: Engine,
    pub runtime: Runtime,
    now: Arc<AtomicU64>,
}

impl Simulation {
    pub fn new(yaml: &str, redis: Option<&str>) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let now = Arc::new(AtomicU64::new(START));
        let clock = Clock::Manual(now.clone());
        let rules = RuleSet::compile(&[Source { name: "rules".into(), bytes: yaml.into() }])?;
        let address = redis.map(str::parse).transpose().map_err(anyhow::Error::msg)?;
        let link = address.map(|address| {
            let _entered = runtime.enter();
            RedisStore::new(&address, Duration::from_secs(10), clock.clone())
        });
        Ok(Self { engine: Engine::new(Shared::new(rules, 10_000_000, clock), link), runtime, now })
    }

    pub fn set_elapsed(&self, elapsed: Micros) {
        self.now.store(START + elapsed, Ordering::Relaxed);
    }
}
