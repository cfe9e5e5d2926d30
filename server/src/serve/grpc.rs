//! One gRPC connection.
//!
//! Decisions are served straight on h2, without the layers of hyper and tonic, which would cost more than deciding does.

use std::{pin::pin, sync::Arc};

use tokio::{net::TcpStream, sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{STALL_TIMEOUT, socket::Gathering, standard::StandardServices, unary};
use crate::{api::Method, engine::Engine};

const MAX_STREAMS: u32 = 1024;
/// A stall behind Envoy queues a reset for every call that timed out, and h2 ends a connection at 20 by default.
const MAX_RESETS_BEFORE_ACCEPT: usize = 16 * 1024;
const WINDOW_BYTES: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;

/// What one worker's connections share.
pub struct Services {
    pub engine: Engine,
    pub standard: StandardServices,
    /// A permit for each byte of large messages that may be held at once, over all workers.
    pub buffers: Arc<Semaphore>,
    pub draining: CancellationToken,
}

pub async fn serve_connection(socket: TcpStream, services: Arc<Services>) -> anyhow::Result<()> {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_RESETS_BEFORE_ACCEPT)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .handshake(Gathering(socket));
    let Some(connection) = services.draining.run_until_cancelled(timeout(STALL_TIMEOUT, handshake)).await else {
        return Ok(());
    };
    let mut connection = connection??;
    let mut draining = pin!(services.draining.cancelled());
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
            () = &mut draining, if !is_closing => {
                is_closing = true;
                connection.graceful_shutdown();
            }
        }
    }
}
