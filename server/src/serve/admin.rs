//! The admin port, and the upkeep of overrides and of `top`.

use std::{
    convert::Infallible,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use http::{HeaderMap, Request, header::AUTHORIZATION};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, oneshot},
    time::{sleep, timeout},
};
use tonic::{Status, service::Routes};
use tower::ServiceExt;
use weirgate_proto::{ADMIN_DESCRIPTORS, v1::admin_server::AdminServer};

use crate::{
    api::{MAX_MESSAGE_BYTES, admin::Admin},
    engine::{Engine, Overrides},
    store::RedisAddress,
};

pub const DEFAULT_ADDR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6070);

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the start waits for the overrides. A Redis that is down says so sooner.
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: usize = 256;
const MAX_STREAMS: u32 = 16;
/// A connection that has made no call with the token by then is closed, and so is one that answers no ping.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    pub addr: SocketAddr,
    /// Nobody asked for this address, so the server runs without an admin port if it is taken.
    pub is_default: bool,
    pub token: Option<Token>,
}

/// It holds a digest, so that a comparison tells nothing of the token's length either.
#[derive(Clone, Copy)]
pub struct Token([u8; 32]);

impl Token {
    pub fn new(token: &[u8]) -> Self {
        Self(Sha256::digest(token).into())
    }

    fn admits(self, headers: &HeaderMap) -> bool {
        let offered = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
        let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
        offered.is_some_and(|(_, token)| Self::new(token).0.ct_eq(&self.0).into())
    }
}

/// Loads the overrides, and goes on in the background. Returns the bound address, or `None` if the default is taken.
pub async fn start(
    settings: Settings,
    engine: Arc<Engine>,
    redis: Option<&RedisAddress>,
) -> anyhow::Result<Option<SocketAddr>> {
    let Settings { addr, is_default, token } = settings;
    anyhow::ensure!(
        token.is_some() || addr.ip().to_canonical().is_loopback(),
        "the admin address {addr} is not on loopback, so it needs a token; set --admin-token-file or WEIRGATE_ADMIN_TOKEN"
    );
    let listener = match TcpListener::bind(addr).await {
        Err(error) if is_default && error.kind() == ErrorKind::AddrInUse => {
            tracing::warn!(%addr, "the admin address is taken, so this instance has none; set another --admin-addr");
            None
        }
        bound => Some(bound.with_context(|| format!("cannot listen on {addr}; set another --admin-addr"))?),
    };

    let overrides = Arc::new(Overrides::new(engine.shared().clone(), redis));
    let (loaded, is_loaded) = oneshot::channel();
    tokio::spawn(follow(overrides.clone(), loaded));
    let _ = timeout(LOAD_TIMEOUT, is_loaded).await;
    let shared = engine.shared().clone();
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(1)).await;
            shared.tick_top();
        }
    });

    let Some(listener) = listener else { return Ok(None) };
    let addr = listener.local_addr()?;
    let reflection =
        || tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(ADMIN_DESCRIPTORS);
    let routes =
        Routes::new(AdminServer::new(Admin { engine, overrides }).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
    tokio::spawn(serve(listener, routes.prepare(), token));
    Ok(Some(addr))
}

async fn follow(overrides: Arc<Overrides>, loaded: oneshot::Sender<()>) {
    let (mut loaded, mut was_current) = (Some(loaded), true);
    loop {
        let polled = overrides.poll().await;
        drop(loaded.take());
        let result = polled.and(overrides.sweep().await);
        match &result {
            Err(error) if was_current => {
                tracing::warn!(error = format!("{error:#}"), "cannot poll for overrides; those in force stay")
            }
            Ok(()) if !was_current => tracing::info!("overrides are current again"),
            _ => {}
        }
        was_current = result.is_ok();
        sleep(POLL_INTERVAL).await;
    }
}

async fn serve(listener: TcpListener, routes: Routes, token: Option<Token>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, peer)) = listener.accept().await else {
            // Usually the process is out of file descriptors, and trying again at once would only spin.
            sleep(POLL_INTERVAL).await;
            continue;
        };
        let routes = routes.clone();
        tokio::spawn(async move {
            if let Err(error) = serve_connection(socket, peer, routes, token).await {
                tracing::debug!(%error, "an admin connection ended");
            }
            drop(place);
        });
    }
}

async fn serve_connection(
    socket: TcpStream,
    peer: SocketAddr,
    routes: Routes,
    token: Option<Token>,
) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let is_operator = AtomicBool::new(false);
    let service = service_fn(|mut request: Request<Incoming>| {
        let is_admitted = token.is_none_or(|token| token.admits(request.headers()));
        is_operator.fetch_or(is_admitted, Ordering::Relaxed);
        request.extensions_mut().insert(peer);
        let routes = routes.clone();
        async move {
            if !is_admitted {
                return Ok::<_, Infallible>(Status::unauthenticated("the admin token is missing or wrong").into_http());
            }
            routes.oneshot(request).await
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS);
    builder.keep_alive_interval(6 * SILENCE_TIMEOUT).keep_alive_timeout(SILENCE_TIMEOUT);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    match timeout(SILENCE_TIMEOUT, &mut connection).await {
        Err(_) if is_operator.load(Ordering::Relaxed) => Ok(connection.await?),
        ended => Ok(ended??),
    }
}
