//! `ShouldRateLimitBatch`: independent calls in one message.

use std::{mem, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::task::yield_now;
use tonic::Status;
use weirgate_proto::v1::{CallError, ShouldRateLimitRequest};

use super::{
    ANSWER_BYTES, Frame,
    answer::{Answer, nested},
    decode, malformed, native, outline,
};
use crate::engine::{Engine, Policy};

/// Field numbers, in `BatchResponse` and in `BatchAnswer`.
const ANSWERS: u8 = 1;
const DECISION: u8 = 1;
const ERROR: u8 = 2;
/// Enough calls for their cache misses to overlap, and few enough to lock little of the memory store.
const TOGETHER: usize = 16;
/// After this many, a long batch lets the worker's other calls have their turn.
const CHUNKS_IN_TURN: usize = 16;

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
    let turn = engine.take_turn(calls.len(), patience).await;
    let (policy, mut response) = (&engine.policy(), Frame::new(calls.len() * ANSWER_BYTES));
    if let Some(turn) = &turn {
        let patience = Some(turn.patience);
        let apart = async |call| {
            let (mut request, mut out) = (ShouldRateLimitRequest::default(), Vec::with_capacity(ANSWER_BYTES));
            let ask = async {
                read(call, &mut request)?;
                native::ask(engine, policy, &request, patience, |answer| write(Ok(&answer), &mut out)).await
            };
            if let Err(status) = ask.await {
                write(Err(&status), &mut out);
            }
            out
        };
        join_all(calls.iter().map(apart)).await.iter().for_each(|out| response.0.extend_from_slice(out));
    } else {
        let mut requests = vec![ShouldRateLimitRequest::default(); calls.len().min(TOGETHER)];
        for (index, calls) in calls.chunks(TOGETHER).enumerate() {
            if index % CHUNKS_IN_TURN == CHUNKS_IN_TURN - 1 {
                yield_now().await;
            }
            answer_together(engine, policy, calls, &mut requests, &mut response.0);
        }
    }
    Ok(response.finish())
}

/// `requests` only lend their buffers.
fn answer_together(
    engine: &Engine,
    policy: &Policy,
    calls: &[Bytes],
    requests: &mut [ShouldRateLimitRequest],
    out: &mut Vec<u8>,
) {
    let (mut valid, mut questions) = (Vec::with_capacity(calls.len()), Vec::with_capacity(calls.len()));
    let flush = |valid: &[_], questions: &[_], out: &mut Vec<u8>| {
        engine.decide_together(policy, questions, |index, decision| match decision {
            Ok(decision) => write(Ok(&Answer::to(valid[index], decision)), out),
            Err(error) => write(Err(&error.into()), out),
        });
    };
    for (call, request) in calls.iter().zip(requests) {
        let (read, request) = (read(call, request), &*request);
        match read.and_then(|()| native::question(request)) {
            Ok(question) => {
                valid.push(request);
                questions.push((&*request.domain, question));
            }
            Err(status) => {
                flush(&mem::take(&mut valid), &mem::take(&mut questions), out);
                write(Err(&status), out);
            }
        }
    }
    flush(&valid, &questions, out);
}

fn read(call: &Bytes, request: &mut ShouldRateLimitRequest) -> Result<(), Status> {
    outline::check_native(call)?;
    request.clear();
    request.merge(&call[..]).map_err(malformed)
}

fn write(answer: Result<&Answer, &Status>, out: &mut Vec<u8>) {
    nested(ANSWERS, out, |out| match answer {
        Ok(answer) => nested(DECISION, out, |out| answer.encode(out)),
        Err(status) => {
            let error = CallError { code: status.code().into(), message: status.message().into() };
            nested(ERROR, out, |out| error.encode_raw(out));
        }
    });
}
