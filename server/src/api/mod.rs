//! The APIs. Wire types stop here.

pub mod admin;
mod batch;
pub mod envoy;
pub mod headers;
pub mod http;
pub mod native;
mod outline;
pub mod reference;
mod site;

use std::time::Duration;

use bytes::{BufMut, Bytes};
use prost::Message;
use tonic::Status;
use weirgate_proto as proto;

use crate::{
    engine::{DecideError, Engine},
    limit::Micros,
};
pub use site::{Site, Visit};

pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// gRPC puts a compression flag and a 32-bit length before each message.
pub const FRAME_PREFIX_BYTES: usize = 5;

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
            Self::Envoy => frame(&envoy::should_rate_limit(engine, &decode(message)?, patience).await?),
            Self::ShouldRateLimit => frame(&native::should_rate_limit(engine, &decode(message)?, patience).await?),
            // Boxed, so that the future of every other call stays small.
            Self::Batch => frame(&Box::pin(batch::should_rate_limit(engine, message, patience)).await?),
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

fn decode<Request: Message + Default>(message: Bytes) -> Result<Request, Status> {
    Request::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
}

pub fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(FRAME_PREFIX_BYTES + length);
    framed.put_u8(0);
    framed.put_u32(length as u32);
    message.encode_raw(&mut framed);
    framed.into()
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
