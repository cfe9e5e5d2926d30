//! One unary call: its deadline, its message and its reply.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header::CONTENT_TYPE};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::{
    STALL_TIMEOUT,
    message::{Message, TooLarge},
    worker::Services,
};
use crate::api::{FRAME_PREFIX_BYTES, Method};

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
        let mut message = Message::new(&services.large_messages);
        let answer = match timeout_at(arrived + STALL_TIMEOUT, read(&mut body, &mut message)).await {
            Ok(Ok(message)) => {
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

/// Reads the one message of a request, and returns it bare.
async fn read(body: &mut RecvStream, message: &mut Message<'_>) -> Result<Bytes, Unread> {
    let malformed = || Unread::Failed(Status::invalid_argument("the request must hold exactly one gRPC message"));
    let mut expected = None;
    while let Some(chunk) = body.data().await {
        let chunk = chunk?;
        body.flow_control().release_capacity(chunk.len())?;
        message.push(chunk);
        if let (None, Some(&[is_compressed, ref length @ ..])) =
            (expected, message.bytes().first_chunk::<FRAME_PREFIX_BYTES>())
        {
            let length = u32::from_be_bytes(*length) as usize;
            if is_compressed != 0 {
                return Err(Unread::Failed(Status::unimplemented("compressed requests are not supported")));
            }
            message.expect(length).map_err(|TooLarge(reason)| Unread::TooLarge(reason))?;
            expected = Some(FRAME_PREFIX_BYTES + length);
        }
        if expected.is_some_and(|expected| message.bytes().len() > expected) {
            return Err(malformed());
        }
    }
    if expected != Some(message.bytes().len()) {
        return Err(malformed());
    }
    let mut bare = message.take();
    bare.advance(FRAME_PREFIX_BYTES);
    Ok(bare)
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
