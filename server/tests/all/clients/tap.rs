//! Stands between a client and the real server, to see what is sent and to hold answers back.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::Message;
use tokio::{net::TcpListener, sync::watch};
use tonic::{
    body::Body,
    codegen::StdError,
    transport::{Channel, Endpoint},
};
use tower::ServiceExt;
use weirgate::api::FRAME_PREFIX_BYTES;
use weirgate_proto::v1::{BatchRequest, SHOULD_RATE_LIMIT, SHOULD_RATE_LIMIT_BATCH};

use super::Background;
use crate::support::server::Server;

/// Dropping it cuts its connections.
pub struct Tap {
    pub addr: String,
    relay: Relay,
    _runtime: Background,
}

#[derive(Clone)]
struct Relay {
    server: Channel,
    sizes: Arc<Mutex<Vec<usize>>>,
    is_holding: watch::Sender<bool>,
}

impl Tap {
    pub fn before(server: &Server) -> Self {
        Self::on(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), server)
    }

    pub fn on(listener: std::net::TcpListener, server: &Server) -> Self {
        let (runtime, addr) = (Background::start(), listener.local_addr().unwrap().to_string());
        let server = runtime.run(Endpoint::from_shared(format!("http://{}", server.grpc)).unwrap().connect()).unwrap();
        let relay = Relay { server, sizes: Arc::default(), is_holding: watch::Sender::new(false) };
        listener.set_nonblocking(true).unwrap();
        let listener = runtime.run(async { TcpListener::from_std(listener) }).unwrap();
        runtime.spawn(relay.clone().serve(listener));
        Self { addr, relay, _runtime: runtime }
    }

    /// How many calls each request has asked about.
    pub fn sizes(&self) -> Vec<usize> {
        self.relay.sizes.lock().clone()
    }

    /// While it holds, the server still gets every request.
    pub fn hold_answers(&self, is_holding: bool) {
        self.relay.is_holding.send_replace(is_holding);
    }
}

impl Relay {
    async fn serve(self, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let relay = self.clone();
            let service = service_fn(move |request| relay.clone().pass(request));
            tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service));
        }
    }

    async fn pass(self, request: Request<Incoming>) -> Result<Response<Body>, StdError> {
        let (mut head, body) = request.into_parts();
        // The relay's own channel would give up at that deadline.
        head.headers.remove("grpc-timeout");
        let message: Bytes = body.collect().await?.to_bytes();
        let size = match head.uri.path() {
            SHOULD_RATE_LIMIT => 1,
            SHOULD_RATE_LIMIT_BATCH => BatchRequest::decode(&message[FRAME_PREFIX_BYTES..])?.calls.len(),
            _ => 0,
        };
        self.sizes.lock().extend((size > 0).then_some(size));
        let response = self.server.oneshot(Request::from_parts(head, Body::new(Full::new(message)))).await?;
        self.is_holding.subscribe().wait_for(|is_holding| !is_holding).await?;
        Ok(response)
    }
}
