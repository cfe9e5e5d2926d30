//! Benchmarks through the APIs. Each runs its sides in turn, round by round, and reports medians.

use std::{
    num::NonZero,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use clap::{Args, Parser};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::json;

use crate::{
    load::{Load, Report},
    rig::{LOAD_CORE, Server},
    simulation::{ALGORITHMS, limit_fields},
};

#[derive(Args)]
pub struct Suite {
    #[arg(long, default_value = "target/release/weirgate")]
    weirgate: PathBuf,
    #[arg(long, default_value = "5")]
    rounds: NonZero<usize>,
    #[arg(long, default_value = "3")]
    seconds: f64,
}

/// One server under one load.
struct Side<'a> {
    name: String,
    /// Weirgate, unless this is set.
    limitador: Option<&'a Path>,
    config: String,
    load_flags: String,
}

impl Side<'_> {
    fn weirgate(name: impl ToString, rules: impl Iterator<Item = String>, load_flags: impl ToString) -> Self {
        let config = rules.fold("rules:\n".to_owned(), |yaml, rule| yaml + "- {" + &rule + "}\n");
        Self { name: name.to_string(), limitador: None, config, load_flags: load_flags.to_string() }
    }
}

impl Suite {
    pub fn peer(&self, limitador: &Path) -> anyhow::Result<()> {
        for (workload, on_redis, names, limit, flags) in [
            ("spread", true, "user", 1000, ""),
            ("three", true, "user,org,ip", 1000, ""),
            ("hot", true, "user", 1_000_000_000, "--keys 1"),
            ("flood", true, "user", 1000, "--keys 1"),
            ("paced", true, "user", 1000, "--rate 10000"),
            ("memory", false, "user", 1000, ""),
        ] {
            let flags = format!("--names {names} {flags}");
            let rules = names.split(',').map(|name| format!("name: {name}, per: {name}, limit: {limit}/hour"));
            let limits = names.split(',').enumerate().map(|(index, name)| {
                let variables = [format!("descriptors[{index}].{name}")];
                json!({"namespace": "default", "max_value": limit, "seconds": 3600, "conditions": [], "variables": variables})
            });
            let config = json!(limits.collect::<Vec<_>>()).to_string();
            let peer = Side { name: "Limitador".into(), limitador: Some(limitador), config, load_flags: flags.clone() };
            self.compare(workload, on_redis, &[peer, Side::weirgate("Weirgate", rules, flags)])?;
        }
        Ok(())
    }

    pub fn algorithms(&self) -> anyhow::Result<()> {
        let side = |name, fields, flags| {
            Side::weirgate(name, [format!("name: r, per: key, {fields}")].into_iter(), format!("--api native {flags}"))
        };
        let sides = |period, flags| ALGORITHMS.map(|name| side(name, limit_fields(name, 1000, period), flags));
        let mut spread = Vec::from(sides("1h", ""));
        spread.push(side(
            "fixed_window, calendar",
            limit_fields("fixed_window", 1000, "month, timezone: Europe/Berlin"),
            "",
        ));
        self.compare("Redis", true, &spread)?;
        self.compare("memory", false, &spread)?;
        // Logs then hold dozens of entries, which expire as fast as they come.
        self.compare("Redis, busy keys", true, &sides("1s", "--keys 3000"))
    }

    pub fn sizes(&self) -> anyhow::Result<()> {
        let always = || ["name: r, per: key, limit: 1000/hour".to_owned()].into_iter();
        let others = |count| (0..count).map(|n| format!("name: r{n}, when: {{key: [x{n}, 'y{n}-*']}}, limit: 1/s"));
        let overrides =
            (0..10_000).map(|n| format!("{{when: {{key: x{n}}}, limit: 1/s}}")).collect::<Vec<_>>().join(", ");
        let many_names = (1..64).fold("key".to_owned(), |names, n| format!("{names},name{n}"));
        for api in ["envoy", "native"] {
            let flags = |more: &str| format!("--api {api} {more}");
            let sides = [
                Side::weirgate("10 rules", always().chain(others(9)), flags("")),
                Side::weirgate("10,000 rules", always().chain(others(9_999)), flags("")),
                Side::weirgate(
                    "10,000 overrides",
                    always().map(|rule| format!("{rule}, overrides: [{overrides}]")),
                    flags(""),
                ),
                Side::weirgate("10 million keys", always(), flags("--keys 10000000")),
                Side::weirgate("8 KiB key", always(), flags(&format!("--prefix {}", "k".repeat(8192)))),
                Side::weirgate("64 attributes", always(), flags(&format!("--names {many_names}"))),
                Side::weirgate("1 call in flight", always(), flags("--conns 1 --streams 1")),
            ];
            self.compare(api, true, &sides)?;
        }
        Ok(())
    }

    /// Prints a table of the sides, with ratios to the first.
    fn compare(&self, title: &str, on_redis: bool, sides: &[Side]) -> anyhow::Result<()> {
        let round = |_| sides.iter().map(|side| self.measure(side, on_redis)).collect();
        let rounds = (0..self.rounds.get()).map(round).collect::<anyhow::Result<Vec<Vec<Report>>>>()?;
        println!("| {title} | Decisions/s | Ratio | CPU µs, server + Redis | p50 µs | p99 µs | Allowed |");
        println!("|---|---|---|---|---|---|---|");
        for (index, Side { name, .. }) in sides.iter().enumerate() {
            let median = |figure: &dyn Fn(&Report, &Report) -> f64| {
                let mut figures: Vec<_> = rounds.iter().map(|round| figure(&round[index], &round[0])).collect();
                figures.sort_by(f64::total_cmp);
                figures[figures.len() / 2]
            };
            let cpu =
                (0..=usize::from(on_redis)).map(|process| format!("{:.1}", median(&|side, _| side.cpu_us[process])));
            println!(
                "| {name} | {} | {:.2} | {} | {} | {} | {} |",
                median(&|side, _| side.per_second),
                median(&|side, first| side.per_second / first.per_second),
                cpu.collect::<Vec<_>>().join(" + "),
                median(&|side, _| side.p50_us as f64),
                median(&|side, _| side.p99_us as f64),
                median(&|side, _| side.allowed as f64),
            );
        }
        println!();
        Ok(())
    }

    fn measure(&self, side: &Side, on_redis: bool) -> anyhow::Result<Report> {
        let redis = on_redis.then(Server::redis).transpose()?;
        let server = match side.limitador {
            Some(binary) => Server::limitador(binary, &side.config, redis.as_ref())?,
            None => Server::weirgate(&self.weirgate, &side.config, redis.as_ref())?,
        };
        let mut core = CpuSet::new();
        core.set(LOAD_CORE);
        sched_setaffinity(None, &core)?;

        let mut load = Load::try_parse_from(["load"].into_iter().chain(side.load_flags.split_whitespace()))?;
        (load.addr, load.seconds) = (vec![server.addr], self.seconds);
        load.pids = [&server].into_iter().chain(&redis).map(Server::pid).collect();
        let mut warm_up = Load { seconds: 0.5, ..load.clone() };
        warm_up.workload.prefix.push('w');
        warm_up.run()?;
        let report = load.run()?;
        ensure!(report.errors == 0, "{} failed {} calls", side.name, report.errors);
        Ok(report)
    }
}
