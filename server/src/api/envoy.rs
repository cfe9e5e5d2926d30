//! Envoy's `RateLimitService`.

use std::time::Duration;

use prost_types::{Struct, Value};
use tonic::Status;
use weirgate_proto::envoy::{
    self as wire, HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse,
    rate_limit_descriptor::RateLimitOverride,
    rate_limit_response::{Code, DescriptorStatus, RateLimit},
};

use super::{duration, headers, outline::TooMany};
use crate::{
    engine::{DecideError, Decision, Engine, Ruling},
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
    let RateLimitRequest { domain, descriptors, hits_addend } = request;
    if descriptors.is_empty() {
        return Err(Status::invalid_argument("the request has no descriptors"));
    }
    let most_entries = descriptors.iter().map(|descriptor| descriptor.entries.len()).max().unwrap_or(0);
    if let Err(too_many) = TooMany::Descriptors.check(descriptors.len()).and(TooMany::Entries.check(most_entries)) {
        return Ok(refusal(&too_many.to_string()));
    }
    let policy = engine.policy();
    let call =
        Call { parts: descriptors.iter().map(|descriptor| part(descriptor, *hits_addend)).collect(), max_delay: 0 };
    for _ in descriptors.iter().zip(&call.parts).filter(|(sent, part)| sent.limit.is_some() && part.rate.is_none()) {
        engine.ignored_rate(&policy, domain);
    }
    match engine.decide(&policy, domain, &call, patience).await {
        Ok(decision) => Ok(describe(&decision, descriptors.len())),
        Err(DecideError::UnknownDomain) => Ok(describe(&Decision::default(), descriptors.len())),
        Err(DecideError::TooManyMatches(error)) => Ok(refusal(&error.to_string())),
        Err(error) => Err(error.into()),
    }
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

fn part(descriptor: &RateLimitDescriptor, request_hits: u32) -> Part<'_> {
    let attributes = descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value));
    let cost = descriptor.hits_addend.unwrap_or(request_hits.max(1).into());
    let intent = if descriptor.is_negative_hits {
        // A release comes at the end of every stream, even a denied one, so it must not refund the rate rules too.
        if attributes.clone().any(|(name, _)| name == PERMIT) {
            Intent::Release
        } else {
            Intent::RefundAndRelease(cost)
        }
    } else if attributes.clone().any(|entry| entry == ("op", b"adjust")) {
        Intent::Adjust(cost)
    } else {
        Intent::Spend(cost)
    };
    Part { attributes: attributes.collect(), intent, rate: descriptor.limit.as_ref().and_then(rate) }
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
        response_headers_to_add: Vec::with_capacity(8),
        ..RateLimitResponse::default()
    };
    headers::render(decision, |key, value| {
        response.response_headers_to_add.push(HeaderValue { key: key.into(), value })
    });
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
    let saturated = |value: u64| value.try_into().unwrap_or(u32::MAX);
    let Rate { limit, period } = ruling.rate;
    let unit = UNITS.iter().find(|(_, unit)| *unit == period.unit() && ruling.algorithm != Algorithm::Concurrency);
    DescriptorStatus {
        code: if ruling.verdict.fits { Code::Ok } else { Code::OverLimit }.into(),
        current_limit: Some(RateLimit {
            requests_per_unit: saturated(limit),
            unit: unit.map_or(wire::Unit::Unknown, |(wire, _)| *wire).into(),
            name: headers::header_safe(&ruling.rule.name),
            unit_multiplier: (unit.is_some() && period.count() > 1).then(|| saturated(period.count())),
        }),
        limit_remaining: saturated(ruling.verdict.remaining),
        // Envoy drops the fraction, which would turn a short wait into none.
        duration_until_reset: duration(headers::seconds(ruling.relief_after()) * SECOND),
    }
}
