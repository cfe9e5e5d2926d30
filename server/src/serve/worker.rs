//! A single-threaded runtime for each core. Work stealing between them would halve throughput.

use std::{io, num::NonZero, sync::Arc, thread, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{net::TcpStream, runtime, sync::Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    grpc::{self, Services},
    standard::StandardServices,
    unary::MAX_BUFFERED_BYTES,
};
use crate::{
    engine::{Engine, Shared},
    store::{Clock, RedisAddress, RedisStore},
};

const MAX_CONNECTIONS: usize = 10_000;
/// Frees the place of a peer that vanished without closing its connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

struct Worker {
    runtime: runtime::Handle,
    services: Arc<Services>,
    connections: TaskTracker,
}

pub struct Workers(Vec<Worker>);

impl Workers {
    /// The threads run until the process ends.
    pub fn start(
        count: NonZero<usize>,
        shared: &Arc<Shared>,
        redis: Option<(&RedisAddress, Duration)>,
        standard: &StandardServices,
        draining: &CancellationToken,
    ) -> io::Result<Self> {
        let buffers = Arc::new(Semaphore::new(MAX_BUFFERED_BYTES));
        let start = |index| {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let redis = redis.map(|(address, timeout)| {
                let _entered = handle.enter();
                RedisStore::new(address, timeout, Clock::Store)
            });
            thread::Builder::new()
                .name(format!("worker-{index}"))
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            let services = Services {
                engine: Engine::new(shared.clone(), redis),
                standard: standard.clone(),
                buffers: buffers.clone(),
                draining: draining.child_token(),
            };
            Ok(Worker { runtime: handle, services: Arc::new(services), connections: TaskTracker::new() })
        };
        (0..count.get()).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Hands a connection to the worker that has the fewest, or closes it if there are too many.
    pub fn assign(&self, socket: TcpStream) {
        if self.0.iter().map(|worker| worker.connections.len()).sum::<usize>() >= MAX_CONNECTIONS {
            metrics::counter!(description: "Connections closed because there were too many.", "weirgate_refused_connections_total")
                .increment(1);
            return;
        }
        let worker = self.0.iter().min_by_key(|worker| worker.connections.len()).expect("there is at least one worker");
        // The socket must leave this thread's runtime to join the worker's.
        let (socket, services) = (socket.into_std(), worker.services.clone());
        let serve = async move {
            let socket = TcpStream::from_std(socket?)?;
            socket.set_nodelay(true)?;
            SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
            grpc::serve_connection(socket, services).await
        };
        let logged = async { serve.await.unwrap_or_else(|error| tracing::debug!(%error, "a connection ended")) };
        worker.connections.spawn_on(logged, &worker.runtime);
    }

    pub async fn drained(&self) {
        for worker in &self.0 {
            worker.connections.close();
            worker.connections.wait().await;
        }
    }
}
