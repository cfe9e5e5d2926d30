//! One server under one load.

use clap::Parser;

use super::Bench;
use crate::{
    load::{Api, Load, Report},
    rig::{Server, Store, StoreKind},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Weirgate,
    BehindEnvoy,
    /// `weirgate ratelimit`.
    Ratelimit,
    Limitador,
}

#[derive(Clone)]
pub struct Side {
    pub name: String,
    pub program: Program,
    pub store: StoreKind,
    pub config: String,
    pub load_flags: String,
    /// Every key has a counter before the load starts.
    pub is_filled: bool,
}

impl Side {
    /// Each rule is the inside of a YAML map. A call that Redis does not decide fails, so none from memory is counted.
    pub fn new(
        name: impl ToString,
        store: StoreKind,
        rules: impl IntoIterator<Item: ToString>,
        load_flags: &str,
    ) -> Self {
        let start = "forward_auth: {attributes: {key: X-Api-Key}}\nrules:\n".to_owned();
        let config = rules
            .into_iter()
            .fold(start, |yaml, rule| yaml + "- {on_store_failure: error, " + &rule.to_string() + "}\n");
        let (name, load_flags) = (name.to_string(), load_flags.to_owned());
        Self { name, program: Program::Weirgate, store, config, load_flags, is_filled: false }
    }
}

/// A side's servers, started and warm.
pub struct Stack {
    load: Load,
    _gateway: Option<Server>,
    pub server: Server,
    pub store: Store,
}

pub struct Measure {
    pub report: Report,
    /// For each decision, with those that scripts ran.
    pub redis_commands: f64,
}

impl Stack {
    pub fn start(bench: &Bench, side: &Side) -> anyhow::Result<Self> {
        let store = Store::start(side.store)?;
        let url = store.url.as_deref();
        let server = match (side.program, &bench.limitador, url) {
            (Program::Limitador, Some(binary), _) => Server::limitador(binary, &side.config, url)?,
            (Program::Ratelimit, _, Some(url)) => Server::ratelimit(&bench.weirgate, &side.config, url)?,
            _ => Server::weirgate(&bench.weirgate, &side.config, url)?,
        };
        let gateway =
            (side.program == Program::BehindEnvoy).then(|| Server::envoy(&bench.envoy, &server)).transpose()?;
        let mut load = Load::try_parse_from(["load"].into_iter().chain(side.load_flags.split_whitespace()))?;
        let own = if matches!(load.workload.api, Api::Json | Api::Auth) { server.http } else { server.addr };
        (load.addr, load.seconds) = (vec![gateway.as_ref().map_or(own, |envoy| envoy.addr)], bench.seconds);
        load.pids = [&server].into_iter().chain(&store.nodes).map(Server::pid).collect();

        let mut warm_up = Load { seconds: 0.3, ..load.clone() };
        warm_up.workload.prefix.push('w');
        warm_up.workload.keys = warm_up.workload.keys.min(1000.try_into()?);
        warm_up.run()?;
        Ok(Self { load, _gateway: gateway, server, store })
    }

    /// Charges each of the load's keys once, and returns how many there are.
    pub fn fill(&self) -> anyhow::Result<f64> {
        let keys = self.load.workload.keys.to_string();
        let flags = ["load", "--api", "batch", "--dist", "once", "--streams", "2", "--seconds", "600", "--keys", &keys];
        let answers = Load { addr: vec![self.server.addr], ..Load::try_parse_from(flags)? }.run()?.answers;
        anyhow::ensure!(answers.allowed == self.load.workload.keys.get(), "the store was not filled");
        Ok(answers.decided())
    }

    pub fn measure(&self) -> anyhow::Result<Measure> {
        let commands = || self.store.info("total_commands_processed");
        let (before, report) = (commands()?, self.load.run()?);
        anyhow::ensure!(report.answers.errors == 0, "{} calls failed", report.answers.errors);
        Ok(Measure { redis_commands: (commands()? - before) / report.answers.decided(), report })
    }
}
