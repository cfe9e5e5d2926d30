//! `ShouldRateLimitBatch`: independent calls in one message.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::task::coop::consume_budget;
use tonic::Status;
use weirgate_proto::v1::{BatchAnswer, BatchResponse, CallError, batch_answer::Answer};

use super::{decode, native, outline};
use crate::engine::Engine;

/// A `BatchRequest` whose calls are still encoded, so that a bad one fails alone.
#[derive(Message)]
struct Calls {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    calls: Vec<Bytes>,
}

pub async fn should_rate_limit(
    engine: &Engine,
    message: Bytes,
    patience: Option<Duration>,
) -> Result<BatchResponse, Status> {
    outline::check_batch(&message)?;
    let Calls { calls } = decode(message)?;
    outline::TooMany::Calls.check(calls.len())?;
    let answer = |call: Bytes| async move {
        // A long batch lets the worker's other calls have their turn.
        consume_budget().await;
        let decide = async {
            outline::check_native(&call)?;
            native::should_rate_limit(engine, &decode(call)?, patience).await
        };
        let answer = match decide.await {
            Ok(decision) => Answer::Decision(decision),
            Err(status) => Answer::Error(CallError { code: status.code().into(), message: status.message().into() }),
        };
        BatchAnswer { answer: Some(answer) }
    };
    if engine.has_redis() {
        return Ok(BatchResponse { answers: join_all(calls.into_iter().map(answer)).await });
    }
    let mut answers = Vec::with_capacity(calls.len());
    for call in calls {
        answers.push(answer(call).await);
    }
    Ok(BatchResponse { answers })
}
