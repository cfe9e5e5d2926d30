//! One gRPC connection.
//!
//! Decisions are served straight on h2, without the layers of hyper and tonic, which would cost more than deciding does.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use futures_util::future::BoxFuture;
use h2::{RecvStream, server::SendResponse};
use http::Request;
use opentelemetry::trace::FutureExt;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::{
    STALL_TIMEOUT,
    backlog::{Link, Reply, Share},
    listener::Stream,
    socket::Socket,
    standard, unary,
    worker::Services,
};
use crate::{api::Method, engine::trace};

const MAX_STREAMS: u32 = 1024;
pub const WINDOW_BYTES: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// How much a connection reads before its calls, and other connections, get their turn.
const TURN_BYTES: usize = 64 << 10;
/// A stall behind Envoy queues a reset for every call that timed out, and h2 ends a connection at 20 by default. This is
/// more than a turn can read.
const MAX_RESETS_BEFORE_ACCEPT: usize = 16 * 1024;

pub async fn serve_connection(stream: Box<dyn Stream>, services: Arc<Services>) -> anyhow::Result<()> {
    let Services { lifetime, dropped_connections, intake, .. } = &*services;
    let ration = Arc::new(AtomicUsize::new(usize::MAX));
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_RESETS_BEFORE_ACCEPT)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .handshake(Socket::new(stream, ration.clone()));
    let mut connection = lifetime.unless_drained(timeout(STALL_TIMEOUT, handshake)).await???;
    let link = Link::new(services.clone());
    let mut share = Share::new(&link);
    let mut looks = interval(STALL_TIMEOUT);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut retirement, mut grace) = (pin!(lifetime.retirement()), pin!(lifetime.end_of_grace()));
    let (mut place, mut is_closing) = (intake.place(), false);
    let fault = loop {
        let serve = poll_fn(|context| {
            let turn = place.poll_acquire(context);
            ration.store(if turn.is_ready() { TURN_BYTES } else { 0 }, Relaxed);
            // Each accept also writes what is ready, so no call starts until all are accepted. Their replies then share a write.
            let mut arrived = Vec::new();
            while let Poll::Ready(next) = pin!(connection.accept()).poll(context) {
                let Some(Ok(call)) = next else { return Poll::Ready(Some(next.transpose().map(drop))) };
                arrived.push(call);
            }
            if !share.fits(context.waker()) {
                return Poll::Ready(None);
            }
            let count = arrived.len();
            let started = arrived.into_iter().map(|(request, respond)| dispatch(link.clone(), request, respond));
            let waiting = started.filter(Poll::is_pending).count();
            if let Poll::Ready(Some(turn)) = turn {
                intake.end_turn(turn, count - waiting, waiting);
                // The socket may hold more, and will not say so again.
                if ration.load(Relaxed) == 0 {
                    context.waker().wake_by_ref();
                }
            }
            Poll::Pending
        });
        tokio::select! {
            biased;
            ended = serve => match ended {
                Some(ended) => return Ok(ended?),
                None => break "it holds too many unfinished calls or unread replies",
            },
            _ = looks.tick() => if !share.has_kept_up() {
                break "it does not read its replies";
            },
            () = &mut retirement, if !is_closing => {
                is_closing = true;
                connection.graceful_shutdown();
            }
            () = &mut grace, if is_closing => anyhow::bail!("its calls outlasted the grace"),
        }
    };
    dropped_connections.increment(1);
    anyhow::bail!(fault)
}

/// It is ready if the call has been answered.
fn dispatch(link: Arc<Link>, request: Request<RecvStream>, respond: SendResponse<Reply>) -> Poll<()> {
    let Some(method) = Method::at(request.uri().path()) else {
        tokio::spawn(standard::serve(link, request, respond));
        return Poll::Pending;
    };
    match trace::start(&method.path()[1..], &request) {
        Some(span) => start(Box::pin(unary::serve(link, method, request, respond).with_context(span))),
        None => start(Box::pin(unary::serve(link, method, request, respond))),
    }
}

/// A call that needs no wait, as one on the memory store does not, is spared a task of its own.
fn start(mut call: BoxFuture<'static, ()>) -> Poll<()> {
    let progress = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    if progress.is_pending() {
        tokio::spawn(call);
    }
    progress
}
