//! The HTTP listener.

use std::{convert::Infallible, sync::Arc};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{STALL_TIMEOUT, accept};
use crate::{api, engine::Shared};

const MAX_CONNECTIONS: usize = 1024;
const MAX_HEAD_BYTES: usize = 16 << 10;

/// Each connection carries one request: probes and scrapes are seconds apart, and its whole life is then bounded.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>, metrics: PrometheusHandle, draining: CancellationToken) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let socket = TokioIo::new(accept(&listener).await);
        let (shared, metrics, draining) = (shared.clone(), metrics.clone(), draining.clone());
        let service = service_fn(move |request| {
            let answer = api::http::answer(request, metrics.clone(), shared.policy(), !draining.is_cancelled());
            async { Ok::<_, Infallible>(answer.await) }
        });
        let mut builder = http1::Builder::new();
        builder
            .keep_alive(false)
            .max_buf_size(MAX_HEAD_BYTES)
            .timer(TokioTimer::new())
            .header_read_timeout(STALL_TIMEOUT);
        let connection = timeout(3 * STALL_TIMEOUT, builder.serve_connection(socket, service));
        tokio::spawn(async move { drop((connection.await, place)) });
    }
}
