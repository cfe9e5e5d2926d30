//! The HTTP port: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use metrics_exporter_prometheus::PrometheusHandle;

use crate::engine::Policy;

/// Neither probe depends on Redis: restarting or unrouting an instance would not bring Redis back.
pub async fn answer<Body>(
    request: Request<Body>,
    metrics: PrometheusHandle,
    policy: Arc<Policy>,
    is_ready: bool,
) -> Response<Full<Bytes>> {
    let (status, text) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        "/readyz" if is_ready => (StatusCode::OK, "ready\n".into()),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".into()),
        "/metrics" => match tokio::task::spawn_blocking(move || metrics.render() + &policy.render_metrics()).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        },
        _ => (StatusCode::NOT_FOUND, "this port serves /healthz, /readyz and /metrics\n".into()),
    };
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
