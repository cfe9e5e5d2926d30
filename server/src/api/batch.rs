//! `ShouldRateLimitBatch`: independent calls in one message.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::task::coop::consume_budget;
use tonic::Status;
use weirgate_proto::v1::CallError;

use super::{
    ANSWER_BYTES, Frame,
    answer::{Answer, nested},
    decode, native, outline,
};
use crate::engine::{Engine, Policy};

/// Field numbers, in `BatchResponse` and in `BatchAnswer`.
const ANSWERS: u8 = 1;
const DECISION: u8 = 1;
const ERROR: u8 = 2;

/// A `BatchRequest` whose calls are still encoded, so that a bad one fails alone.
#[derive(Message)]
struct Calls {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    calls: Vec<Bytes>,
}

/// Returns a framed `BatchResponse`.
pub async fn should_rate_limit(engine: &Engine, message: Bytes, patience: Option<Duration>) -> Result<Bytes, Status> {
    outline::check_batch(&message)?;
    let Calls { calls } = decode(message)?;
    outline::TooMany::Calls.check(calls.len())?;
    let (policy, mut response) = (&engine.policy(), Frame::new(calls.len() * ANSWER_BYTES));
    if engine.has_redis() {
        let apart = |call| async move {
            let mut out = Vec::with_capacity(ANSWER_BYTES);
            answer(engine, policy, call, patience, &mut out).await;
            out
        };
        join_all(calls.iter().map(apart)).await.iter().for_each(|out| response.0.extend_from_slice(out));
    } else {
        for call in &calls {
            answer(engine, policy, call, patience, &mut response.0).await;
        }
    }
    Ok(response.finish())
}

async fn answer(engine: &Engine, policy: &Policy, call: &Bytes, patience: Option<Duration>, out: &mut Vec<u8>) {
    // A long batch lets the worker's other calls have their turn.
    consume_budget().await;
    let ask = async {
        outline::check_native(call)?;
        let reply = |answer: Answer| nested(ANSWERS, out, |out| nested(DECISION, out, |out| answer.encode(out)));
        native::ask(engine, policy, &decode(&call[..])?, patience, reply).await
    };
    if let Err(status) = ask.await {
        let error = CallError { code: status.code().into(), message: status.message().into() };
        nested(ANSWERS, out, |out| nested(ERROR, out, |out| error.encode_raw(out)));
    }
}
