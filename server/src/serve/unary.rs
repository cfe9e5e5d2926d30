//! One unary call: its deadline, its message and its reply.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header::CONTENT_TYPE};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};
use tonic::Status;

use super::{STALL_TIMEOUT, grpc::Services};
use crate::api::{FRAME_PREFIX_BYTES, MAX_MESSAGE_BYTES, Method};

pub const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// A message up to this size is not counted against that, so that large ones cannot crowd out ordinary calls.
const SMALL_MESSAGE_BYTES: usize = 4 << 10;

static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
static GRPC_CONTENT: HeaderValue = HeaderValue::from_static("application/grpc");
static STATUS_OK: HeaderValue = HeaderValue::from_static("0");

enum Unread {
    TooLarge(&'static str),
    Failed(Status),
}

impl From<h2::Error> for Unread {
    fn from(error: h2::Error) -> Self {
        Self::Failed(Status::cancelled(error.to_string()))
    }
}

pub fn serve(
    services: Arc<Services>,
    method: Method,
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
) -> impl Future<Output = ()> {
    let arrived = Instant::now();
    // The last quarter of the caller's time is left for the failure policy's answer to reach it.
    let patience = request.headers().get(&GRPC_TIMEOUT).and_then(parse_timeout).map(|timeout| timeout / 4 * 3);
    let mut body = request.into_body();
    async move {
        let answer = match timeout_at(arrived + STALL_TIMEOUT, read(&mut body, &services.buffers)).await {
            Ok(Ok((message, _room))) => {
                let patience = patience.map(|patience| patience.saturating_sub(arrived.elapsed()));
                method.call(&services.engine, message, patience).await
            }
            Ok(Err(Unread::TooLarge(reason))) => method.refuse(reason),
            Ok(Err(Unread::Failed(status))) => Err(status),
            Err(_) => Err(Status::deadline_exceeded("the request's message did not arrive in time")),
        };
        // This fails only if the caller has gone.
        let _ = reply(respond, answer);
    }
}

fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_hours(1),
        b'M' => Duration::from_mins(1),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count)
}

/// Reads the one message of a request. A large one comes with its share of `buffers`.
async fn read<'a>(
    body: &mut RecvStream,
    buffers: &'a Semaphore,
) -> Result<(Bytes, Option<SemaphorePermit<'a>>), Unread> {
    let malformed = || Unread::Failed(Status::invalid_argument("the request must hold exactly one gRPC message"));
    let (mut received, mut expected, mut room) = (Bytes::new(), None, None);
    while let Some(chunk) = body.data().await {
        let chunk = chunk?;
        body.flow_control().release_capacity(chunk.len())?;
        received = joined(received, chunk);
        if let (None, Some(&[is_compressed, ref length @ ..])) =
            (expected, received.first_chunk::<FRAME_PREFIX_BYTES>())
        {
            let length = u32::from_be_bytes(*length);
            if is_compressed != 0 {
                return Err(Unread::Failed(Status::unimplemented("compressed requests are not supported")));
            } else if length as usize > MAX_MESSAGE_BYTES {
                return Err(Unread::TooLarge("a message is at most 1 MiB"));
            } else if length as usize > SMALL_MESSAGE_BYTES {
                let too_many = |_| Unread::TooLarge("more than 128 MiB of large messages are in flight");
                room = Some(buffers.try_acquire_many(length).map_err(too_many)?);
            }
            expected = Some(FRAME_PREFIX_BYTES + length as usize);
        }
        if expected.is_some_and(|expected| received.len() > expected) {
            return Err(malformed());
        }
    }
    if expected != Some(received.len()) {
        return Err(malformed());
    }
    received.advance(FRAME_PREFIX_BYTES);
    Ok((received, room))
}

/// Most messages come in one chunk, which is not copied. Later chunks extend one buffer in place.
fn joined(received: Bytes, chunk: Bytes) -> Bytes {
    match (received.is_empty(), chunk.is_empty()) {
        (true, _) => chunk,
        (_, true) => received,
        _ => {
            let mut buffer = BytesMut::from(received);
            buffer.extend_from_slice(&chunk);
            buffer.freeze()
        }
    }
}

fn reply(mut respond: SendResponse<Bytes>, answer: Result<Bytes, Status>) -> Result<(), h2::Error> {
    let message = match answer {
        Ok(message) => message,
        Err(status) => return respond.send_response(status.into_http(), true).map(drop),
    };
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT.clone());
    let mut stream = respond.send_response(head, false)?;
    stream.send_data(message, false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert(&GRPC_STATUS, STATUS_OK.clone());
    stream.send_trailers(trailers)
}
