//! `weirgate serve`.

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    num::NonZero,
    path::PathBuf,
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::anyhow;
use clap::{ArgGroup, Args, ValueEnum};
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, prelude::*};

use super::{ask::DEFAULT_ADDR, block_on, counted, parse_duration, print};
use crate::{
    rules::{DEFAULT_DOMAIN, RuleSet, Source, read_sources},
    serve::{self, Settings},
    store::RedisAddress,
};

#[derive(Args)]
#[command(group = ArgGroup::new("rules").required(true))]
pub struct Serve {
    /// One limit for each key, like 100/min, with no rules file.
    #[arg(long, env = "WEIRGATE_LIMIT", group = "rules")]
    limit: Option<String>,
    /// The algorithm of --limit [default: token_bucket].
    #[arg(long, env = "WEIRGATE_ALGORITHM", conflicts_with = "config")]
    algorithm: Option<String>,
    /// A rules file, or a folder of them. Changes apply without a restart.
    #[arg(long, env = "WEIRGATE_CONFIG", group = "rules", value_name = "PATH")]
    config: Option<PathBuf>,
    /// Keep counters in Redis (redis:// or redis+unix://), not in memory.
    // Text, because clap would repeat a bad value, password and all.
    #[arg(long, env = "WEIRGATE_REDIS", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,
    /// The longest wait for Redis before on_store_failure answers.
    #[arg(long, env = "WEIRGATE_STORE_TIMEOUT", default_value = "250ms", value_parser = parse_duration, value_name = "TIME")]
    store_timeout: Duration,
    /// The most counters kept in memory.
    #[arg(long, env = "WEIRGATE_MAX_KEYS", default_value = "10000000", value_name = "N")]
    max_keys: NonZero<usize>,
    /// Threads that serve calls [default: the CPUs that this process may use].
    #[arg(long, env = "WEIRGATE_WORKERS", value_name = "N")]
    workers: Option<NonZero<usize>>,
    /// Serves the native API, Envoy's, health and reflection.
    #[arg(long, env = "WEIRGATE_GRPC_ADDR", default_value = DEFAULT_ADDR, value_name = "IP:PORT")]
    grpc_addr: SocketAddr,
    /// Serves /healthz, /readyz and /metrics.
    #[arg(long, env = "WEIRGATE_HTTP_ADDR", default_value = "127.0.0.1:8080", value_name = "IP:PORT")]
    http_addr: SocketAddr,
    /// Reserved for an admin API. Nothing listens there.
    #[arg(long, env = "WEIRGATE_ADMIN_ADDR", default_value = "127.0.0.1:6070", value_name = "IP:PORT", hide = true)]
    admin_addr: SocketAddr,
    #[arg(long, env = "WEIRGATE_LOG_FORMAT", default_value = "text", ignore_case = true, value_name = "FORMAT")]
    log_format: LogFormat,
    /// off, error, warn, info or debug.
    #[arg(long, env = "WEIRGATE_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Serve {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::ensure!(!self.store_timeout.is_zero(), "--store-timeout: Redis needs more than no time; try 250ms");
        let redis = self
            .redis
            .as_deref()
            .map(str::parse::<RedisAddress>)
            .transpose()
            .map_err(|error| anyhow!("--redis: {error}"))?;
        let (rules, watch) = match &self.config {
            Some(path) => {
                let sources = read_sources(path)?;
                (RuleSet::compile(&sources)?, Some((path.clone(), sources)))
            }
            None => (self.rules_from_flags()?, None),
        };
        let store = redis.as_ref().map_or("memory".to_owned(), |address| format!("Redis at {address}"));
        let summary = format!("{}, counted in {store}", counted(rules.rule_count(), "rule"));
        let domain_flag = match rules.domains().first() {
            Some(domain) if rules.domain(DEFAULT_DOMAIN).is_none() => format!(" --domain {}", shell_word(&domain.name)),
            _ => String::new(),
        };
        let _flush_on_exit = self.start_logging();
        let settings = Settings {
            rules,
            watch,
            redis,
            store_timeout: self.store_timeout,
            max_keys: self.max_keys,
            workers: self.workers.map_or_else(thread::available_parallelism, Ok)?,
            grpc_addr: self.grpc_addr,
            http_addr: self.http_addr,
        };
        block_on(serve::run(settings, |grpc, http| {
            // The server is no less useful if nobody reads this.
            let _ = print(&banner(&summary, grpc, http, &domain_flag));
        }))?;
        Ok(ExitCode::SUCCESS)
    }

    fn rules_from_flags(&self) -> anyhow::Result<RuleSet> {
        let mut rule = json!({"name": "per-key", "per": "key", "limit": self.limit});
        if let Some(algorithm) = &self.algorithm {
            rule["algorithm"] = json!(algorithm);
        }
        let source = Source { name: String::new(), bytes: json!({"rules": [rule]}).to_string().into() };
        RuleSet::compile(&[source]).map_err(|mut error| {
            (error.file, error.line) = ("--limit".into(), None);
            error.message = error.message.replace("`algorithm: ", "`--algorithm ");
            error.into()
        })
    }

    /// Lines that the reader of stderr is too slow for are dropped, so that logging never holds up a call.
    fn start_logging(&self) -> WorkerGuard {
        let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(4096).finish(io::stderr());
        let layer = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        let layer = match self.log_format {
            LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        // Libraries' debug logs would show callers' values.
        let targets =
            Targets::new().with_target("weirgate", self.log_level).with_default(self.log_level.min(LevelFilter::WARN));
        tracing_subscriber::registry().with(layer).with(targets).init();
        guard
    }
}

fn banner(summary: &str, grpc: SocketAddr, http: SocketAddr, domain_flag: &str) -> String {
    let program = shell_word(&std::env::args_os().next().unwrap_or_default().to_string_lossy());
    let addr_flag = if grpc.to_string() == DEFAULT_ADDR { String::new() } else { format!(" --addr {grpc}") };
    format!(
        "Weirgate is listening: {summary}.\n  gRPC  {grpc}\n  HTTP  {http}  /healthz /readyz /metrics\n\
         Try: {program} ask alice{domain_flag}{addr_flag}\n"
    )
}

fn shell_word(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
