//! Benchmarks through the interfaces. Each runs its sides in turn, round by round, and reports medians.

mod cases;
mod curves;
mod side;

use std::{num::NonZero, path::PathBuf, thread, time::Duration};

use anyhow::Context;
use clap::{Args, ValueEnum};

use crate::{load::Report, rig::StoreKind};
use side::{Measure, Side, Stack};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// Beside Limitador, on the same workloads.
    Peer,
    /// Each interface on each store.
    Interfaces,
    /// Each algorithm on each store.
    Algorithms,
    /// Small and large rule sets and calls.
    Sizes,
    /// Flooded and leased keys.
    HotKeys,
    /// Bytes for each counter.
    Memory,
    /// CPU for each decision, as keys and connections grow.
    Scaling,
    /// Latency, as the load grows.
    Latency,
}

#[derive(Args)]
pub struct Bench {
    /// The suites to run [default: all, but `peer` only with --limitador].
    suites: Vec<Suite>,
    /// A built limitador-server.
    #[arg(long)]
    limitador: Option<PathBuf>,
    #[arg(long, default_value = "target/release/weirgate")]
    weirgate: PathBuf,
    #[arg(long, default_value = "target/envoy/envoy/_bin/envoy")]
    envoy: PathBuf,
    /// The folder for the plots.
    #[arg(long, default_value = "target")]
    plots: PathBuf,
    #[arg(long, default_value = "3")]
    rounds: NonZero<usize>,
    #[arg(long, default_value = "2")]
    seconds: f64,
}

/// For each round, a measure of each side.
struct Rounds(Vec<Vec<Measure>>);

impl Rounds {
    /// `figure` gets the side's measure, and the first side's in the same round.
    fn median(&self, side: usize, figure: impl Fn(&Measure, &Measure) -> f64) -> f64 {
        let mut figures: Vec<_> = self.0.iter().map(|round| figure(&round[side], &round[0])).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    }
}

impl Bench {
    pub fn run(&self) -> anyhow::Result<()> {
        crate::rig::move_to_load_core()?;
        let is_possible = |suite: &Suite| *suite != Suite::Peer || self.limitador.is_some();
        anyhow::ensure!(self.suites.iter().all(is_possible), "the suite `peer` needs --limitador");
        let suites = if self.suites.is_empty() { Suite::value_variants() } else { &self.suites };
        suites.iter().copied().filter(is_possible).try_for_each(|suite| match suite {
            Suite::Peer => self.tables(cases::peer()),
            Suite::Interfaces => self.tables(cases::interfaces()),
            Suite::Algorithms => self.tables(cases::algorithms()),
            Suite::Sizes => self.tables(cases::sizes()),
            Suite::HotKeys => self.tables(cases::hot_keys()),
            Suite::Memory => self.memory(),
            Suite::Scaling => self.scaling(),
            Suite::Latency => self.latency(),
        })
    }

    fn tables(&self, tables: Vec<(String, Vec<Side>)>) -> anyhow::Result<()> {
        tables.iter().try_for_each(|(title, sides)| self.compare(title, sides).map(drop))
    }

    /// Prints a table of the sides, with ratios to the first.
    fn compare(&self, title: &str, sides: &[Side]) -> anyhow::Result<Rounds> {
        // Filling takes long, so those servers last through the rounds. The rest start afresh in each.
        let filled = |side: &Side| Stack::start(self, side).and_then(|stack| stack.fill().map(|_| stack));
        let kept = sides.iter().map(|side| side.is_filled.then(|| filled(side)).transpose());
        let kept = kept.collect::<anyhow::Result<Vec<_>>>()?;
        let measure = |(side, kept): (&Side, &Option<Stack>)| {
            let fresh = || Stack::start(self, side)?.measure();
            kept.as_ref().map_or_else(fresh, Stack::measure).with_context(|| format!("{title}: {}", side.name))
        };
        let rounds = (0..self.rounds.get()).map(|_| sides.iter().zip(&kept).map(measure).collect());
        let rounds = Rounds(rounds.collect::<anyhow::Result<_>>()?);

        println!(
            "| {title} | Decisions/s | Ratio | Server CPU µs | Redis CPU µs | Redis commands | p50 µs | p99 µs | Allowed |"
        );
        println!("|---|---|---|---|---|---|---|---|---|");
        for (index, Side { name, .. }) in sides.iter().enumerate() {
            let median = |figure: fn(&Report) -> f64| rounds.median(index, |side, _| figure(&side.report));
            println!(
                "| {name} | {} | {:.2} | {:.2} | {:.2} | {:.4} | {} | {} | {} |",
                median(|report| report.per_second),
                rounds.median(index, |side, first| side.report.per_second / first.report.per_second),
                median(|report| report.cpu_us[0]),
                median(|report| report.cpu_us[1..].iter().sum::<f64>().abs()),
                rounds.median(index, |side, _| side.redis_commands),
                median(|report| report.p50_us as f64),
                median(|report| report.p99_us as f64),
                median(|report| report.answers.allowed as f64),
            );
        }
        println!();
        Ok(rounds)
    }

    /// The growth of the server's resident size, or of Redis's `used_memory`.
    fn memory(&self) -> anyhow::Result<()> {
        println!("| A million token buckets | Bytes each |\n|---|---|");
        for side in [StoreKind::Memory, StoreKind::Redis].map(|store| cases::filled(store, 1_000_000, "")) {
            let stack = Stack::start(self, &side)?;
            let size = || {
                if side.store == StoreKind::Memory {
                    stack.server.resident_bytes()
                } else {
                    stack.store.info("used_memory")
                }
            };
            let (before, keys) = (size()?, stack.fill()?);
            // The server gives back the memory of outgrown tables four times a second.
            thread::sleep(Duration::from_secs(1));
            println!("| {} | {:.1} |", side.store.name(), (size()? - before) / keys);
        }
        println!();
        Ok(())
    }
}
