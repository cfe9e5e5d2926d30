//! The `weirgate` command.

mod admin;
mod ask;
mod ratelimit;
mod redis;
mod serve;
pub mod traces;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::{Parser, Subcommand};

use crate::rules::{RuleSet, json_schema, read_sources};

/// An exact, fast rate-limit decision service for gRPC and Envoy.
#[derive(Parser)]
#[command(name = "weirgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server.
    Serve(Box<serve::Serve>),
    /// Ask a running server about one call. Exits 0 if allowed, 1 if denied, and 2 on an error.
    Ask(ask::Ask),
    /// Check a rules file or folder. Exits 0 if valid, and 1 if not.
    Check { path: PathBuf },
    /// Run the server in place of envoyproxy/ratelimit, with that service's environment variables and ports.
    Ratelimit,
    /// Print the JSON Schema of a rules file, for editors.
    Schema,
}

pub fn run() -> ExitCode {
    let is_named_ratelimit = std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with("ratelimit"));
    let (result, failure) = match if is_named_ratelimit { Command::Ratelimit } else { Cli::parse().command } {
        Command::Ratelimit => (ratelimit::run(), 1),
        Command::Serve(serve) => (serve.run(), 1),
        Command::Ask(ask) => (ask.run(), 2),
        Command::Check { path } => (check(&path), 1),
        Command::Schema => (print(&json_schema()).map(|()| ExitCode::SUCCESS).map_err(Into::into), 1),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(failure)
    })
}

fn check(path: &Path) -> anyhow::Result<ExitCode> {
    let rules = RuleSet::compile(&read_sources(path)?)?;
    for domain in rules.domains() {
        print(&format!("ok: domain {} has {}\n", domain.name, counted(domain.rules.len(), "rule")))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Unlike `print!`, it does not panic when the reader has gone.
fn print(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    duration.ok_or("write a duration like 250ms or 2s")
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
