//! One listener at work: it hands each connection to a worker.

use std::{io, sync::Arc};

use anyhow::Context;
use metrics::{Counter, Gauge, counter, gauge};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Address, Listen, STALL_TIMEOUT, grpc,
    http::{self, Access},
    listener::{Accepted, Listener, Stream},
    tls::{self, ClientAuth},
    worker::{Services, Worker},
};
use crate::api::Site;

/// Connections that a full HTTP listener still takes, for probes alone. A failed probe would have the process killed.
const PROBE_PLACES: usize = 64;

#[derive(Clone)]
pub enum Protocol {
    Grpc,
    Http(Arc<dyn Site>),
}

pub struct Port {
    listener: Listener,
    dispatch: Dispatch,
}

struct Dispatch {
    protocol: Protocol,
    tls: Option<Arc<tls::Acceptor>>,
    max_connections: usize,
    /// Each worker, with the connections that it has from this listener.
    workers: Vec<(Worker, TaskTracker)>,
    open: Gauge,
    opened: Counter,
    refused: Counter,
}

impl Port {
    pub fn bind(
        listen: Listen,
        protocol: Protocol,
        max_connections: usize,
        workers: &[Worker],
    ) -> anyhow::Result<Self> {
        let Listen { address, tls, setting } = listen;
        let (alpn, client_auth) = match protocol {
            Protocol::Grpc => ("h2", ClientAuth::Required),
            Protocol::Http(_) => ("http/1.1", ClientAuth::Optional),
        };
        let tls = tls.map(|files| tls::Acceptor::start(files, alpn, client_auth, setting)).transpose()?;
        let listener =
            Listener::bind(&address).with_context(|| format!("cannot listen on {address}; set another {setting}"))?;
        let workers = workers.iter().map(|worker| (worker.clone(), TaskTracker::new())).collect();
        let open = gauge!(description: "Open connections.", "weirgate_open_connections", "listener" => setting);
        let opened = counter!(description: "Connections taken.", "weirgate_connections_total", "listener" => setting);
        let refused = counter!(description: "Connections closed because there were too many.", "weirgate_refused_connections_total");
        Ok(Self { listener, dispatch: Dispatch { protocol, tls, max_connections, workers, open, opened, refused } })
    }

    pub fn address(&self) -> io::Result<Address> {
        self.listener.address()
    }

    /// Accepts until `draining`, and returns once its connections have ended.
    pub async fn run(self, draining: CancellationToken) {
        let Self { listener, dispatch } = self;
        while let Some(accepted) = draining.run_until_cancelled(listener.accept()).await {
            dispatch.assign(accepted);
        }
        listener.close().into_iter().for_each(|accepted| dispatch.assign(accepted));
        for (_, connections) in &dispatch.workers {
            connections.close();
            connections.wait().await;
        }
    }
}

impl Dispatch {
    /// Hands a connection to the worker that has the fewest, or closes it if there are too many.
    fn assign(&self, accepted: Accepted) {
        let open: usize = self.workers.iter().map(|(_, connections)| connections.len()).sum();
        let is_full = open >= self.max_connections;
        let spare = if matches!(self.protocol, Protocol::Http(_)) { PROBE_PLACES } else { 0 };
        if open >= self.max_connections.saturating_add(spare) {
            return self.refused.increment(1);
        }
        let (worker, connections) =
            self.workers.iter().min_by_key(|(_, connections)| connections.len()).expect("there is at least one worker");
        let (protocol, tls, services) = (self.protocol.clone(), self.tls.clone(), worker.services.clone());
        let peer = accepted.peer();
        let serve = async move {
            // Boxed, so that a connection does not keep the room for its handshake.
            let (stream, is_trusted) = Box::pin(secure(accepted, tls, &services)).await?;
            let Protocol::Http(site) = protocol else { return grpc::serve_connection(stream, services).await };
            let access = match (is_full, is_trusted) {
                (true, _) => Access::ListenerFull,
                (_, false) => Access::NoCertificate,
                _ => Access::Whole,
            };
            http::serve_connection(stream, &services, &*site, peer, access).await
        };
        self.opened.increment(1);
        self.open.increment(1);
        let open = self.open.clone();
        let logged = async move {
            serve.await.unwrap_or_else(|error| tracing::debug!(%error, %peer, "a connection ended"));
            open.decrement(1);
        };
        connections.spawn_on(logged, &worker.runtime);
    }
}

/// The stream, and whether its peer showed all the credentials that the listener asks for.
async fn secure(
    accepted: Accepted,
    tls: Option<Arc<tls::Acceptor>>,
    services: &Services,
) -> anyhow::Result<(Box<dyn Stream>, bool)> {
    let stream = accepted.into_stream()?;
    let Some(tls) = tls else { return Ok((stream, true)) };
    services.lifetime.unless_drained(timeout(STALL_TIMEOUT, tls.accept(stream))).await??
}
