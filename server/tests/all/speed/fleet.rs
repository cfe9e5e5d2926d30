//! Several instances on one Redis and one clock.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use tokio::runtime::Runtime;
use weirgate::{
    api::native,
    engine::{Engine, Shared},
    limit::Micros,
    store::{Clock, RedisStore},
};
use weirgate_proto::v1::Decision;

use crate::support::{
    PATIENCE, compile,
    redis::Redis,
    requests::call,
    world::{START, runtime},
};

pub struct Fleet {
    pub instances: Vec<Engine>,
    pub runtime: Runtime,
    now: Arc<AtomicU64>,
}

impl Fleet {
    pub fn new(redis: &Redis, count: usize, yaml: &str) -> Self {
        let (runtime, now) = (runtime(), Arc::new(AtomicU64::new(START)));
        let instance = |_| {
            let (_entered, clock) = (runtime.enter(), Clock::Manual(now.clone()));
            let store = RedisStore::new(&redis.url().parse().unwrap(), PATIENCE, clock.clone());
            Engine::new(Shared::new(compile(yaml).unwrap(), 1, clock), Some(store))
        };
        Self { instances: (0..count).map(instance).collect(), runtime, now }
    }

    /// Returns the time since the start.
    pub fn advance(&self, time: Micros) -> Micros {
        self.now.fetch_add(time, Ordering::Relaxed) + time - START
    }

    pub fn spend(&self, instance: usize, attributes: &str, cost: u64) -> Decision {
        let (engine, request) = (&self.instances[instance], call(attributes, cost));
        let decision = self.runtime.block_on(native::should_rate_limit(engine, &request, None)).unwrap();
        assert!(!decision.degraded);
        decision
    }

    pub fn tend_leases(&self) {
        self.instances.iter().for_each(|engine| self.runtime.block_on(engine.tend_leases()));
    }
}
