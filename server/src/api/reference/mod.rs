//! The interfaces of envoyproxy/ratelimit, "the reference": its answers to Envoy, and its HTTP endpoints.

pub mod json;
mod metadata;
pub mod resource;
pub mod sites;
mod statuses;

use std::time::{Duration, Instant};

use tonic::Status;
use weirgate_proto::envoy::{
    HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse,
    rate_limit_response::{Code, DescriptorStatus},
};

use super::{envoy, headers::seconds};
use crate::{
    engine::{DecideError, Decision, Engine, Policy, Ruling},
    limit::MAX_LIMIT,
    rules::{
        Call, Intent,
        reference::{Hit, Settings},
    },
};
use statuses::Standing;

pub(super) async fn should_rate_limit(
    engine: &Engine,
    policy: &Policy,
    settings: &Settings,
    request: &RateLimitRequest,
    patience: Option<Duration>,
) -> Result<RateLimitResponse, Status> {
    let timed = settings.stats.as_ref().map(|stats| (stats, Instant::now()));
    let answer = answer(engine, policy, settings, request, patience).await;
    if let Some((stats, started)) = timed {
        stats.answered(started.elapsed());
    }
    answer
}

async fn answer(
    engine: &Engine,
    policy: &Policy,
    settings: &Settings,
    request: &RateLimitRequest,
    patience: Option<Duration>,
) -> Result<RateLimitResponse, Status> {
    let stats = settings.stats.as_ref();
    let failure = |status: Status| {
        stats.inspect(|stats| stats.service_errors.increment(1));
        status
    };
    if request.domain.is_empty() {
        return Err(failure(Status::invalid_argument("the request has no domain")));
    } else if policy.rules().is_pending() {
        return Err(failure(Status::unavailable("no rules have been loaded yet")));
    } else if let Some(refusal) = envoy::screen(request).map_err(failure)? {
        return Ok(refusal);
    }
    let call = envoy::call(engine, policy, request, intent);
    let decision = match engine.decide(policy, &request.domain, &call, patience).await {
        Ok(decision) => decision,
        Err(DecideError::UnknownDomain) => {
            stats.inspect(|stats| stats.unknown_domain(&request.domain, call.parts.len()));
            Decision::default()
        }
        Err(error) => {
            stats.inspect(|stats| stats.store_errors.increment(1));
            return Err(error.into());
        }
    };
    Ok(describe(policy, settings, request, &call, &decision))
}

fn intent(descriptor: &RateLimitDescriptor, hits: u64) -> Intent {
    let hits = hits.min(MAX_LIMIT);
    if descriptor.is_negative_hits { Intent::Refund(hits) } else { Intent::Spend(hits) }
}

fn describe(
    policy: &Policy,
    settings: &Settings,
    request: &RateLimitRequest,
    call: &Call,
    decision: &Decision,
) -> RateLimitResponse {
    let matcher = policy.domain(&request.domain).and_then(|domain| domain.reference.as_ref());
    let hits = matcher.and_then(|matcher| matcher.hits(call).ok()).unwrap_or_default();
    let standings = statuses::standings(call, &hits, decision);
    if let Some((stats, matcher)) = settings.stats.as_ref().zip(matcher) {
        for (hit, change) in standings.iter().filter_map(|standing| standing.hit.zip(standing.change.as_ref())) {
            stats.record(matcher, call, hit, change);
        }
    }

    let mut quotas = standings.iter().filter(|standing| standing.is_quota()).peekable();
    let denier = standings.iter().rfind(|standing| standing.is_over() && !standing.is_quota());
    let is_over = denier.is_some() || quotas.peek().is_some() && quotas.all(Standing::is_over);
    if let Some(stats) = settings.stats.as_ref().filter(|_| is_over && settings.shadow_mode) {
        stats.global_shadow_mode.increment(1);
    }
    let headers = |names: &Option<[String; 3]>| {
        let limited = standings.iter().filter(|standing| standing.status.current_limit.is_some());
        let shown = || denier.or_else(|| limited.min_by_key(|standing| standing.status.limit_remaining));
        names.as_ref().and_then(|names| headers(names, &shown()?.status)).unwrap_or_default()
    };
    let passed = standings.iter().filter(|standing| standing.change.is_some() && !standing.is_over());
    let passed = passed.filter_map(|standing| standing.hit).map(|Hit { limit, .. }| &limit.metadata);
    let mut response = RateLimitResponse {
        overall_code: if is_over && !settings.shadow_mode { Code::OverLimit } else { Code::Ok }.into(),
        response_headers_to_add: headers(&settings.response_headers),
        request_headers_to_add: headers(&settings.request_headers),
        dynamic_metadata: settings.dynamic_metadata.then(|| metadata::describe(request, passed)),
        statuses: standings.into_iter().map(|standing| standing.status).collect(),
        ..RateLimitResponse::default()
    };
    if let Some(block) = decision.tightest().filter(|_| decision.block.is_some()) {
        enforce(block, &mut response);
    }
    response
}

/// An operator's block denies whatever the rules' modes, and says what denied and for how long.
fn enforce(block: &Ruling, response: &mut RateLimitResponse) {
    response.set_overall_code(Code::OverLimit);
    let wait = seconds(block.relief_after()).to_string();
    response.response_headers_to_add.push(HeaderValue { key: "Retry-After".into(), value: wait });
    response.dynamic_metadata.get_or_insert_default().fields.insert("rule".into(), (*block.rule.name).into());
}

fn headers(names: &[String; 3], status: &DescriptorStatus) -> Option<Vec<HeaderValue>> {
    let limit = status.current_limit.as_ref()?.requests_per_unit;
    let values = [limit.into(), status.limit_remaining.into(), status.duration_until_reset?.seconds];
    let header = |(name, value): (&String, i64)| HeaderValue { key: name.clone(), value: value.to_string() };
    Some(names.iter().zip(values).map(header).collect())
}
