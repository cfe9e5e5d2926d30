//! The reference's conditions for health: Redis has answered, and the rules are there.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::Env;
use crate::{
    rules::RuleSet,
    serve::Readiness,
    store::{Control, RedisAddress},
};

const PING_INTERVAL: Duration = Duration::from_millis(250);

pub struct Health {
    pub readiness: Readiness,
    pub starts_without_rules: bool,
    needs_a_domain: bool,
    /// Otherwise Redis need only have answered once, which shows that its address and password are right.
    follows_store: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_rules: bool,
    has_store: bool,
}

impl Health {
    pub fn new(env: &Env) -> anyhow::Result<Self> {
        let this = Self {
            readiness: Readiness::default(),
            starts_without_rules: env.is_on("FORCE_START_WITHOUT_INITIAL_CONFIG")?,
            needs_a_domain: env.is_on("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")?,
            follows_store: env.is_on("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")?,
            state: Mutex::default(),
        };
        this.readiness.set(false);
        Ok(this)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.readiness.set(state.has_rules && state.has_store);
    }

    /// `rules` are those in force.
    pub fn note(&self, rules: &RuleSet) {
        let has_started = self.starts_without_rules || !rules.is_pending();
        self.update(|state| state.has_rules = has_started && !(self.needs_a_domain && rules.domains().is_empty()));
    }

    pub async fn watch_store(self: Arc<Self>, address: RedisAddress) {
        let (control, mut was_up) = (Control::new(&address), true);
        loop {
            let answer = control.query::<()>(&redis::cmd("PING")).await;
            if let (Err(error), true) = (&answer, was_up) {
                tracing::warn!(error = format!("{error:#}"), "unhealthy until Redis answers");
            }
            was_up = answer.is_ok();
            self.update(|state| state.has_store = was_up);
            if was_up && !self.follows_store {
                return;
            }
            sleep(PING_INTERVAL).await;
        }
    }
}
