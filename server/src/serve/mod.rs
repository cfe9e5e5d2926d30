//! The running server: listeners, workers, upkeep and shutdown.
//!
//! The calling thread accepts connections, serves HTTP and does the upkeep. Each worker thread serves its own gRPC
//! connections on its own runtime, with its own link to Redis.

pub mod admin;
mod grpc;
mod http;
mod reload;
mod socket;
mod standard;
mod unary;
mod worker;
pub mod xds;

use std::{net::SocketAddr, num::NonZero, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    engine::{HISTOGRAM_BUCKETS, Shared},
    rules::{RuleSet, Source},
    store::{Clock, RedisAddress},
};
use standard::StandardServices;
use worker::Workers;

/// How long a handshake, a request's head or its body may take to arrive.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// An open stream, such as a health watch, would otherwise hold up the exit for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

pub struct Settings {
    pub rules: RuleSet,
    /// The path to watch, and what `rules` was compiled from.
    pub watch: Option<(PathBuf, Vec<Source>)>,
    pub redis: Option<RedisAddress>,
    pub store_timeout: Duration,
    pub max_keys: NonZero<usize>,
    pub workers: NonZero<usize>,
    pub grpc_addr: SocketAddr,
    pub http_addr: SocketAddr,
}

/// Serves until SIGTERM or SIGINT. `listening` gets the gRPC and HTTP addresses once both take calls.
pub async fn run(settings: Settings, listening: impl FnOnce(SocketAddr, SocketAddr)) -> anyhow::Result<()> {
    let Settings { rules, watch, redis, store_timeout, max_keys, workers, grpc_addr, http_addr } = settings;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    raise_open_file_limit();
    let metrics = install_metrics()?;
    let shared = Shared::new(rules, max_keys.get(), Clock::Store);
    let draining = CancellationToken::new();
    let standard = StandardServices::new().await?;
    let workers =
        Workers::start(workers, &shared, redis.as_ref().map(|redis| (redis, store_timeout)), &standard, &draining)?;

    let grpc = listen(grpc_addr).with_context(|| format!("cannot listen on {grpc_addr}; set another --grpc-addr"))?;
    let http = listen(http_addr).with_context(|| format!("cannot listen on {http_addr}; set another --http-addr"))?;
    listening(grpc.local_addr()?, http.local_addr()?);
    tokio::spawn(http::serve(http, shared.clone(), metrics.clone(), draining.clone()));
    tokio::spawn(upkeep(shared.clone(), metrics));
    if let Some((path, sources)) = watch {
        reload::spawn(path, sources, shared)?;
    }
    loop {
        tokio::select! {
            socket = accept(&grpc) => workers.assign(socket),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }

    tracing::info!("shutting down");
    drop(grpc);
    standard.set_serving(false).await;
    draining.cancel();
    if timeout(DRAIN_TIMEOUT, workers.drained()).await.is_err() {
        tracing::warn!("closing connections that are still open");
    }
    Ok(())
}

/// The usual soft limit of 1,024 is far below the cap on connections.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    let mut builder = PrometheusBuilder::new();
    for (suffix, buckets) in HISTOGRAM_BUCKETS {
        builder = builder.set_buckets_for_metric(Matcher::Suffix(suffix.to_owned()), buckets)?;
    }
    Ok(builder.install_recorder()?)
}

async fn upkeep(shared: Arc<Shared>, metrics: PrometheusHandle) {
    loop {
        shared.memory.sweep();
        // Histograms queue every sample until this drains them.
        metrics.run_upkeep();
        sleep(UPKEEP_INTERVAL).await;
    }
}

/// The backlog is long enough for a fleet of proxies that all reconnect at once.
fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            Err(error) => {
                // Usually the process is out of file descriptors, and trying again at once would only spin.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
