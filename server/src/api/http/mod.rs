//! The HTTP port: `/healthz`, `/readyz` and `/metrics`.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use metrics_exporter_prometheus::PrometheusHandle;

use super::{Site, Visit};

pub struct NativeSite {
    metrics: PrometheusHandle,
}

impl NativeSite {
    pub fn new(metrics: PrometheusHandle) -> Self {
        Self { metrics }
    }

    /// Neither probe depends on Redis: restarting or unrouting an instance would not bring Redis back.
    async fn probe(&self, request: Request<Bytes>, visit: Visit<'_>) -> Response<Bytes> {
        let (status, text) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/readyz" if visit.is_ready => (StatusCode::OK, "ready\n".into()),
            "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".into()),
            "/metrics" => {
                let (metrics, policy) = (self.metrics.clone(), visit.engine.policy());
                match tokio::task::spawn_blocking(move || metrics.render() + &policy.render_metrics()).await {
                    Ok(text) => (StatusCode::OK, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                }
            }
            _ => (StatusCode::NOT_FOUND, "this port serves /healthz, /readyz and /metrics\n".into()),
        };
        let mut response = Response::new(text.into());
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }
}

impl Site for NativeSite {
    fn answer<'a>(&'a self, request: Request<Bytes>, visit: Visit<'a>) -> BoxFuture<'a, Response<Bytes>> {
        Box::pin(self.probe(request, visit))
    }

    fn is_probe(&self, path: &str) -> bool {
        matches!(path, "/healthz" | "/readyz" | "/metrics")
    }
}
