//! The running server: listeners, workers, upkeep and shutdown.
//!
//! The calling thread accepts connections and does the upkeep. Each worker thread serves its own gRPC and HTTP
//! connections on its own runtime, with its own link to Redis.

pub mod admin;
mod authority;
mod backlog;
mod grpc;
mod http;
mod intake;
mod lifetime;
mod listener;
mod message;
mod port;
mod readiness;
pub mod reload;
mod settings;
mod signals;
mod socket;
mod standard;
pub mod telemetry;
mod tls;
mod unary;
mod worker;
pub mod xds;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::AtomicUsize},
    thread,
    time::Duration,
};

use metrics::counter;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{signal::unix::SignalKind, sync::Semaphore, time::sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    engine::{Engine, Shared},
    store::{Clock, Heartbeat, RedisStore},
};
use intake::Intake;
use lifetime::Lifetime;
pub use listener::Address;
use port::{Port, Protocol};
pub use readiness::Readiness;
pub use settings::{Listen, Settings, Tls};
use signals::Signals;
use standard::StandardServices;
use worker::{Services, Worker};

/// How long a handshake, a request's head or its body may take to arrive.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

pub struct Server {
    pub grpc: Address,
    /// In the order of the settings.
    pub http: Vec<Address>,
    /// Absent if its default address was taken.
    pub admin: Option<SocketAddr>,
    shared: Arc<Shared>,
    readiness: Readiness,
    draining: CancellationToken,
    ports: TaskTracker,
    heartbeat: Option<Heartbeat>,
    signals: Signals,
    drain_delay: Duration,
    drain_timeout: Duration,
}

impl Server {
    /// Binds every listener and starts to serve. The metrics recorder must already be installed.
    pub async fn start(settings: Settings) -> anyhow::Result<Self> {
        let signals = Signals::new(settings.stop_signals)?;
        raise_open_file_limit();
        reload::log_warnings(&settings.rules);
        let shared = Shared::new(settings.rules, settings.max_keys.get(), Clock::Store);
        let standard = StandardServices::new(settings.health_names, settings.readiness.clone()).await?;
        let large_messages = Arc::new(Semaphore::new(message::MAX_LARGE_BYTES));
        let backlog_bytes = Arc::new(AtomicUsize::new(0));
        let lifetime = Lifetime {
            age: settings.connection_age,
            grace: settings.connection_grace,
            draining: CancellationToken::new(),
        };
        let connect = |address| RedisStore::new(address, settings.store_timeout, Clock::Store);
        let services = || Services {
            engine: Arc::new(Engine::new(shared.clone(), settings.redis.as_ref().map(connect))),
            readiness: settings.readiness.clone(),
            standard: standard.clone(),
            large_messages: large_messages.clone(),
            backlog_bytes: backlog_bytes.clone(),
            intake: Intake::new(),
            dropped_connections: counter!(
                description: "gRPC connections closed for leaving calls unfinished or replies unread.",
                "weirgate_dropped_connections_total"
            ),
            lifetime: lifetime.for_worker(),
        };
        let count = settings.workers.map_or_else(thread::available_parallelism, Ok)?;
        let workers = (0..count.get()).map(|index| Worker::start(index, services)).collect::<Result<Vec<_>, _>>()?;
        // It loads the overrides, which must be in force for the first call.
        let admin = admin::start(settings.admin, workers[0].services.engine.clone(), settings.redis.as_ref()).await?;

        let ports = TaskTracker::new();
        let open = |listen, protocol| {
            let port = Port::bind(listen, protocol, settings.max_connections.get(), &workers)?;
            let address = port.address()?;
            ports.spawn(port.run(lifetime.draining.clone()));
            anyhow::Ok(address)
        };
        let grpc = open(settings.grpc, Protocol::Grpc)?;
        let sites = settings.http.into_iter();
        let http = sites.map(|(listen, site)| open(listen, Protocol::Http(site))).collect::<Result<_, _>>()?;
        ports.close();
        tokio::spawn(sweep(shared.clone()));
        let heartbeat = settings.redis.as_ref().map(Heartbeat::start);
        let Settings { readiness, drain_delay, drain_timeout, .. } = settings;
        Ok(Self {
            grpc,
            http,
            admin,
            shared,
            readiness,
            draining: lifetime.draining,
            ports,
            heartbeat,
            signals,
            drain_delay,
            drain_timeout,
        })
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    /// Serves until it is told to stop. Then it turns unready, serves on for the drain delay, and finishes its calls.
    /// Each further signal cuts one of those waits short.
    pub async fn run_until_signal(mut self) {
        let signal = self.signals.next().await;
        tracing::info!("shutting down");
        self.readiness.stop();
        // SIGINT comes from a person at a terminal, and not from an orchestrator that is moving traffic away.
        if signal != SignalKind::interrupt() {
            tokio::select! {
                () = sleep(self.drain_delay) => {}
                _ = self.signals.next() => {}
            }
        }
        self.draining.cancel();
        tokio::select! {
            () = self.ports.wait() => {}
            () = sleep(self.drain_timeout) => tracing::warn!("closing connections that are still open"),
            _ = self.signals.next() => return,
        }
        if let Some(heartbeat) = self.heartbeat {
            heartbeat.leave().await;
        }
    }
}

/// The usual soft limit of 1,024 is far below the cap on connections.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

async fn sweep(shared: Arc<Shared>) {
    const FEW_KEYS: usize = 10_000;
    // Huge pages stay in use, but a part of one may then be given back. By default only a whole one is.
    mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 1);
    let mut keys_at_last_release = 0;
    loop {
        let keys = shared.memory.sweep();
        // Tables that have grown or shrunk leave their old memory with the allocator, which would keep it while idle.
        if keys.abs_diff(keys_at_last_release) > FEW_KEYS + keys / 16 {
            keys_at_last_release = keys;
            mimalloc::collect(true);
        }
        sleep(UPKEEP_INTERVAL).await;
    }
}
