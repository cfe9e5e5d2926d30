//! Envoy's `RateLimitService`.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use prost_types::{Struct, Value};
use tonic::Status;
use weirgate_proto::envoy::{
    self as wire, HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse,
    rate_limit_descriptor::RateLimitOverride,
    rate_limit_response::{Code, DescriptorStatus, RateLimit},
};

use super::{ANSWER_BYTES, answer, duration, frame_with, headers, outline::TooMany, reference};
use crate::{
    engine::{DecideError, Decision, Engine, Policy, Ruling},
    limit::{Algorithm, Period, Rate, SECOND, Unit},
    rules::{Call, Intent, PERMIT, Part},
};

const UNITS: [(wire::Unit, Unit); 7] = [
    (wire::Unit::Second, Unit::Second),
    (wire::Unit::Minute, Unit::Minute),
    (wire::Unit::Hour, Unit::Hour),
    (wire::Unit::Day, Unit::Day),
    (wire::Unit::Week, Unit::Week),
    (wire::Unit::Month, Unit::Month),
    (wire::Unit::Year, Unit::Year),
];

pub async fn should_rate_limit(
    engine: &Engine,
    request: &RateLimitRequest,
    patience: Option<Duration>,
) -> Result<RateLimitResponse, Status> {
    let with_headers = |mut response: RateLimitResponse, decision: &Decision| {
        let headers = &mut response.response_headers_to_add;
        headers::render(decision, |key, value| headers.push(HeaderValue { key: key.into(), value: value.into() }));
        response
    };
    ask(engine, request, patience, with_headers).await
}

/// The same message as `should_rate_limit` gives, without copying the headers into it.
pub(super) fn framed(response: RateLimitResponse, decision: &Decision) -> Bytes {
    const RESPONSE_HEADERS: u8 = 3;
    frame_with(ANSWER_BYTES + response.raw_body.len(), |out| {
        response.encode_raw(out);
        answer::encode_headers(RESPONSE_HEADERS, decision, out);
    })
}

/// `reply` gets a response, and the decision whose headers it still lacks.
pub(super) async fn ask<Reply>(
    engine: &Engine,
    request: &RateLimitRequest,
    patience: Option<Duration>,
    reply: impl FnOnce(RateLimitResponse, &Decision) -> Reply,
) -> Result<Reply, Status> {
    let policy = engine.policy();
    let whole = if let Some(settings) = policy.rules().reference_settings(&request.domain) {
        reference::should_rate_limit(engine, &policy, settings, request, patience).await?
    } else if let Some(refusal) = screen(request)? {
        refusal
    } else {
        let call = call(engine, &policy, request, intent);
        match engine.decide(&policy, &request.domain, &call, patience).await {
            Ok(decision) => return Ok(reply(describe(&decision, call.parts.len()), &decision)),
            Err(DecideError::UnknownDomain) => describe(&Decision::default(), call.parts.len()),
            Err(DecideError::TooManyMatches(error)) => refusal(&error.to_string()),
            Err(error) => return Err(error.into()),
        }
    };
    Ok(reply(whole, &Decision::default()))
}

/// The answer to a request that is too large to decide, if it is.
pub(super) fn screen(
    RateLimitRequest { descriptors, .. }: &RateLimitRequest,
) -> Result<Option<RateLimitResponse>, Status> {
    let most_entries = descriptors.iter().map(|descriptor| descriptor.entries.len()).max();
    let most_entries = most_entries.ok_or_else(|| Status::invalid_argument("the request has no descriptors"))?;
    let size = TooMany::Descriptors.check(descriptors.len()).and(TooMany::Entries.check(most_entries));
    Ok(size.err().map(|too_many| refusal(&too_many.to_string())))
}

/// `intent` gets each descriptor and its hits.
pub(super) fn call<'a>(
    engine: &Engine,
    policy: &Policy,
    request: &'a RateLimitRequest,
    intent: impl Fn(&RateLimitDescriptor, u64) -> Intent,
) -> Call<'a> {
    let part = |descriptor: &'a RateLimitDescriptor| {
        let rate = descriptor.limit.as_ref().and_then(rate);
        if descriptor.limit.is_some() && rate.is_none() {
            engine.ignored_rate(policy, &request.domain);
        }
        Part {
            attributes: descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value)).collect(),
            intent: intent(descriptor, descriptor.hits_addend.unwrap_or(request.hits_addend.max(1).into())),
            rate,
        }
    };
    Call { parts: request.descriptors.iter().map(part).collect(), max_delay: 0, is_from_envoy: true }
}

/// Envoy allows a request whose check fails, so one that is past an input limit is denied instead.
pub fn refusal(reason: &str) -> RateLimitResponse {
    let mut response = RateLimitResponse::default();
    deny(&mut response, headers::body(&format!("Refused: {reason}."), None, None));
    response
}

fn deny(response: &mut RateLimitResponse, body: String) {
    response.set_overall_code(Code::OverLimit);
    response.response_headers_to_add.push(HeaderValue { key: "Content-Type".into(), value: "application/json".into() });
    response.raw_body = body.into();
}

fn intent(descriptor: &RateLimitDescriptor, cost: u64) -> Intent {
    let mut entries = descriptor.entries.iter();
    if descriptor.is_negative_hits {
        // A release comes at the end of every stream, even a denied one, so it must not refund the rate rules too.
        if entries.any(|entry| entry.key == PERMIT) { Intent::Release } else { Intent::RefundAndRelease(cost) }
    } else if entries.any(|entry| entry.key == "op" && entry.value == "adjust") {
        Intent::Adjust(cost)
    } else {
        Intent::Spend(cost)
    }
}

fn rate(limit: &RateLimitOverride) -> Option<Rate> {
    let &(_, unit) = UNITS.iter().find(|(wire, _)| *wire == limit.unit())?;
    let period = Period::new(limit.unit_multiplier.unwrap_or(1).into(), unit)?;
    Some(Rate { limit: limit.requests_per_unit.into(), period })
}

fn describe(decision: &Decision, descriptors: usize) -> RateLimitResponse {
    let tightest =
        |part| decision.enforced().filter(|ruling| ruling.parts.contains(part)).min_by_key(|each| each.looseness());
    let unlimited = || DescriptorStatus { code: Code::Ok.into(), ..DescriptorStatus::default() };
    let mut response = RateLimitResponse {
        overall_code: Code::Ok.into(),
        statuses: (0..descriptors).map(|part| tightest(part).map_or_else(unlimited, status)).collect(),
        ..RateLimitResponse::default()
    };
    let mut metadata = Struct::default();
    if let Some((body, ruling)) = headers::denial_body(decision).and_then(|body| Some((body, decision.tightest()?))) {
        deny(&mut response, body);
        metadata.fields.insert("rule".into(), Value::from(&*ruling.rule.name));
    }
    if decision.degraded {
        metadata.fields.insert("degraded".into(), Value::from(true));
    }
    response.dynamic_metadata = Some(metadata).filter(|metadata| !metadata.fields.is_empty());
    response
}

fn status(ruling: &Ruling) -> DescriptorStatus {
    let period = Some(ruling.rate.period).filter(|_| ruling.algorithm != Algorithm::Concurrency);
    DescriptorStatus {
        code: if ruling.verdict.fits { Code::Ok } else { Code::OverLimit }.into(),
        current_limit: Some(current_limit(ruling.rate.limit, period, headers::header_safe(&ruling.rule.name))),
        limit_remaining: saturated(ruling.verdict.remaining),
        // Envoy drops the fraction, which would turn a short wait into none.
        duration_until_reset: duration(headers::seconds(ruling.relief_after()) * SECOND),
    }
}

pub(super) fn current_limit(limit: u64, period: Option<Period>, name: String) -> RateLimit {
    let on_wire = |period: Period| Some((UNITS.iter().find(|(_, unit)| *unit == period.unit())?.0, period.count()));
    let (unit, count) = period.and_then(on_wire).unwrap_or((wire::Unit::Unknown, 1));
    let unit_multiplier = (count > 1).then(|| saturated(count));
    RateLimit { requests_per_unit: saturated(limit), unit: unit.into(), name, unit_multiplier }
}

pub(super) fn saturated(value: u64) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}
