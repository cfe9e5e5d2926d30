//! The APIs. Wire types stop here.

pub mod admin;
mod answer;
mod batch;
pub mod envoy;
pub mod headers;
pub mod http;
pub mod native;
mod outline;
pub mod reference;
mod site;

use std::time::Duration;

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use weirgate_proto as proto;

use crate::{
    engine::{DecideError, Engine},
    limit::Micros,
};
use answer::Answer;
pub use site::{Site, Visit};

pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// gRPC puts a compression flag and a 32-bit length before each message.
pub const FRAME_PREFIX_BYTES: usize = 5;
/// Room for a usual answer that allows.
const ANSWER_BYTES: usize = 160;

/// The gRPC methods that reach the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Envoy,
    ShouldRateLimit,
    Batch,
    Adjust,
    Renew,
    Release,
}

impl Method {
    pub fn at(path: &str) -> Option<Self> {
        let all = [Self::Envoy, Self::ShouldRateLimit, Self::Batch, Self::Adjust, Self::Renew, Self::Release];
        all.into_iter().find(|method| method.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Envoy => proto::envoy::SHOULD_RATE_LIMIT,
            Self::ShouldRateLimit => proto::v1::SHOULD_RATE_LIMIT,
            Self::Batch => proto::v1::SHOULD_RATE_LIMIT_BATCH,
            Self::Adjust => proto::v1::ADJUST,
            Self::Renew => proto::v1::RENEW,
            Self::Release => proto::v1::RELEASE,
        }
    }

    /// Takes a bare request message, and returns a framed response.
    pub async fn call(self, engine: &Engine, message: Bytes, patience: Option<Duration>) -> Result<Bytes, Status> {
        if self != Self::Envoy {
            outline::check_native(&message)?;
        } else if let Err(too_many) = outline::check_envoy(&message) {
            return self.refuse(&too_many.to_string());
        }
        Ok(match self {
            Self::Envoy => envoy::ask(engine, &decode(message)?, patience, envoy::framed).await?,
            Self::ShouldRateLimit => {
                let reply = |answer: Answer| frame_with(ANSWER_BYTES, |out| answer.encode(out));
                native::ask(engine, &engine.policy(), &decode(message)?, patience, reply).await?
            }
            // Boxed, so that the future of every other call stays small.
            Self::Batch => Box::pin(batch::should_rate_limit(engine, message, patience)).await?,
            Self::Adjust => frame(&native::adjust(engine, &decode(message)?, patience).await?),
            Self::Renew => frame(&native::renew(engine, &decode(message)?, patience).await?),
            Self::Release => frame(&native::release(engine, &decode(message)?, patience).await?),
        })
    }

    /// The answer to a message that is too large to read.
    pub fn refuse(self, reason: &str) -> Result<Bytes, Status> {
        if self == Self::Envoy { Ok(frame(&envoy::refusal(reason))) } else { Err(Status::resource_exhausted(reason)) }
    }
}

fn decode<Request: Message + Default>(message: impl Buf) -> Result<Request, Status> {
    Request::decode(message).map_err(malformed)
}

fn malformed(error: prost::DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

pub fn frame(message: &impl Message) -> Bytes {
    frame_with(message.encoded_len(), |out| message.encode_raw(out))
}

fn frame_with(capacity: usize, write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut frame = Frame::new(capacity);
    write(&mut frame.0);
    frame.finish()
}

/// A gRPC message whose length is filled in last.
struct Frame(Vec<u8>);

impl Frame {
    fn new(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(FRAME_PREFIX_BYTES + capacity);
        bytes.extend_from_slice(&[0; FRAME_PREFIX_BYTES]);
        Self(bytes)
    }

    fn finish(mut self) -> Bytes {
        let length = (self.0.len() - FRAME_PREFIX_BYTES) as u32;
        self.0[1..FRAME_PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        self.0.into()
    }
}

impl From<DecideError> for Status {
    fn from(error: DecideError) -> Self {
        match error {
            DecideError::UnknownDomain => Self::not_found("unknown domain: no rules file declares it"),
            DecideError::TooManyMatches(_) => Self::resource_exhausted(error.to_string()),
            DecideError::Store(_) => Self::unavailable(error.to_string()),
        }
    }
}

impl From<outline::TooMany> for Status {
    fn from(too_many: outline::TooMany) -> Self {
        Self::invalid_argument(too_many.to_string())
    }
}

fn duration(micros: Micros) -> Option<prost_types::Duration> {
    Duration::from_micros(micros).try_into().ok()
}
