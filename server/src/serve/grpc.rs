//! One gRPC connection.
//!
//! Decisions are served straight on h2, without the layers of hyper and tonic, which would cost more than deciding does.

use std::{pin::pin, sync::Arc};

use tokio::time::timeout;

use super::{STALL_TIMEOUT, listener::Stream, socket::Gathering, unary, worker::Services};
use crate::api::Method;

const MAX_STREAMS: u32 = 1024;
/// A stall behind Envoy queues a reset for every call that timed out, and h2 ends a connection at 20 by default.
const MAX_RESETS_BEFORE_ACCEPT: usize = 16 * 1024;
const WINDOW_BYTES: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;

pub async fn serve_connection(socket: Box<dyn Stream>, services: Arc<Services>) -> anyhow::Result<()> {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_RESETS_BEFORE_ACCEPT)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .handshake(Gathering(socket));
    let mut connection = services.lifetime.unless_drained(timeout(STALL_TIMEOUT, handshake)).await???;
    let mut retirement = pin!(services.lifetime.retirement());
    let mut is_closing = false;
    loop {
        tokio::select! {
            biased;
            stream = connection.accept() => {
                let Some((request, respond)) = stream.transpose()? else { return Ok(()) };
                match Method::at(request.uri().path()) {
                    Some(method) => drop(tokio::spawn(unary::serve(services.clone(), method, request, respond))),
                    None => drop(tokio::spawn(services.standard.clone().serve(request, respond))),
                }
            }
            () = &mut retirement, if !is_closing => {
                is_closing = true;
                connection.graceful_shutdown();
            }
        }
    }
}
