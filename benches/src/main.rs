use std::path::PathBuf;

use clap::Parser;
use weirgate_bench::{load::Load, plot, suites::Suite};

/// Weirgate's load generator and benchmarks. All traffic stays on loopback.
#[derive(Parser)]
enum Command {
    /// Send load to a running server, and print what was measured as JSON.
    Load(Load),
    /// Run Weirgate and Limitador in turn on the same workloads.
    Peer {
        /// A built limitador-server.
        limitador: PathBuf,
        #[command(flatten)]
        suite: Suite,
    },
    /// Run each algorithm on each store, beside the token bucket.
    Algorithms(Suite),
    /// Run small and large rule sets and calls through each API.
    Sizes(Suite),
    /// Print the plot of what each algorithm admits, as SVG.
    Plot,
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Load(load) => println!("{}", serde_json::to_string(&load.run()?)?),
        Command::Peer { limitador, suite } => suite.peer(&limitador)?,
        Command::Algorithms(suite) => suite.algorithms()?,
        Command::Sizes(suite) => suite.sizes()?,
        Command::Plot => print!("{}", plot::svg()?),
    }
    Ok(())
}
