//! One HTTP/1.1 connection.

use std::{
    convert::Infallible,
    net::IpAddr,
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::CONNECTION};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use opentelemetry::trace::FutureExt;
use tokio::{
    io,
    time::{Instant, sleep, timeout},
};

use super::{
    STALL_TIMEOUT,
    listener::Stream,
    message::{Message, TooLarge},
    worker::Services,
};
use crate::{
    api::{Site, Visit},
    engine::trace,
};

/// Forward auth passes on a browser's headers, cookies and all, and a proxy takes a refusal here for an error.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Longer than proxies keep an idle connection (nginx 60 s, Traefik 90 s, Caddy 120 s), so that they close it, and never
/// send a request into our close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(130);

/// How long the rest of a refused request is read and thrown away. Closing on unread bytes would reset the connection,
/// and a peer that is still writing would never see why.
const DISCARD_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Whole,
    /// Only probes.
    NoCertificate,
    /// Only one probe.
    ListenerFull,
}

struct Connection<'a> {
    services: &'a Services,
    site: &'a dyn Site,
    peer: IpAddr,
    access: Access,
    /// Goes up when a request's head has arrived and when it is answered, so it is odd in between.
    steps: AtomicU64,
    /// The next answer is the last. Saying so in an answer cannot cross with a request, as closing when idle can.
    is_retired: AtomicBool,
    has_refused: AtomicBool,
}

pub async fn serve_connection(
    mut stream: Box<dyn Stream>,
    services: &Services,
    site: &dyn Site,
    peer: IpAddr,
    access: Access,
) -> anyhow::Result<()> {
    let is_retired = (access == Access::ListenerFull).into();
    let connection =
        Connection { services, site, peer, access, steps: 0.into(), is_retired, has_refused: false.into() };
    let ended = connection.run(&mut *stream).await;
    if connection.has_refused.into_inner() || ended.as_ref().is_err_and(hyper::Error::is_parse) {
        timeout(DISCARD_TIME, io::copy(&mut stream, &mut io::sink())).await??;
    }
    Ok(ended?)
}

impl Connection<'_> {
    async fn run(&self, stream: &mut dyn Stream) -> hyper::Result<()> {
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None).writev(false);
        let service = service_fn(|request| self.serve(request));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        let retire = async {
            self.services.lifetime.retirement().await;
            self.is_retired.store(true, Relaxed);
            self.services.lifetime.drained().await;
        };
        tokio::select! {
            biased;
            ended = &mut connection => return ended,
            () = self.silence() => return Ok(()),
            () = retire => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }

    /// Waits until the peer has for too long neither sent a whole head nor taken its answer. Looking now and then costs
    /// a request less than a timer of its own would.
    async fn silence(&self) {
        let (mut seen, mut since) = (0, Instant::now());
        loop {
            sleep(STALL_TIMEOUT).await;
            match self.steps.load(Relaxed) {
                0 => return,
                steps if steps != seen || steps % 2 == 1 => (seen, since) = (steps, Instant::now()),
                _ if since.elapsed() >= IDLE_TIMEOUT => return,
                _ => {}
            }
        }
    }

    async fn serve(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        self.steps.fetch_add(1, Relaxed);
        let mut response = self.answer(request).await.unwrap_or_else(|(status, reason)| {
            self.has_refused.store(true, Relaxed);
            self.site.refuse(status, reason)
        });
        if self.is_retired.load(Relaxed) || self.has_refused.load(Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.steps.fetch_add(1, Relaxed);
        Ok(response.map(Full::new))
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Bytes>, Refusal> {
        if self.access != Access::Whole && !self.site.is_probe(request.uri().path()) {
            return Err(match self.access {
                Access::ListenerFull => (StatusCode::SERVICE_UNAVAILABLE, "this listener has too many connections"),
                _ => (StatusCode::FORBIDDEN, "this path needs a client certificate"),
            });
        }
        let (head, body) = request.into_parts();
        let mut message = Message::new(&self.services.large_messages);
        // A probe has no use for a body, and its sender may be anybody.
        if self.access == Access::Whole && !body.is_end_stream() {
            let late = |_| (StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive in time");
            timeout(STALL_TIMEOUT, read(body, &mut message)).await.map_err(late)??;
        }
        let Services { engine, readiness, .. } = self.services;
        let visit = Visit { engine, peer: self.peer, is_ready: readiness.is_ready() };
        let request = Request::from_parts(head, message.take());
        let span = (!self.site.is_probe(request.uri().path())).then(|| trace::start("HTTP", &request)).flatten();
        let answer = self.site.answer(request, visit);
        Ok(if let Some(span) = span { answer.with_context(span).await } else { answer.await })
    }
}

type Refusal = (StatusCode, &'static str);

async fn read(mut body: Incoming, message: &mut Message<'_>) -> Result<(), Refusal> {
    let too_large = |TooLarge(reason)| (StatusCode::PAYLOAD_TOO_LARGE, reason);
    message.expect(body.size_hint().lower().try_into().unwrap_or(usize::MAX)).map_err(too_large)?;
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|_| (StatusCode::BAD_REQUEST, "the request's body is malformed or cut short"))?;
        let chunk = frame.into_data().unwrap_or_default();
        message.expect(message.bytes().len() + chunk.len()).map_err(too_large)?;
        message.push(chunk);
    }
    Ok(())
}
