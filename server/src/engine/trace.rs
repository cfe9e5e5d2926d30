//! OpenTelemetry spans. Until a tracer is installed, each function here is one load of a flag.

use std::sync::OnceLock;

use http::{HeaderMap, Request};
use opentelemetry::{
    Context, KeyValue,
    propagation::{Extractor, TextMapPropagator},
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracer};

use super::{DecideError, Decision};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub fn install(tracer: SdkTracer) {
    TRACER.get_or_init(|| tracer);
}

/// Starts a request's span, within the caller's trace if it has one. The span ends when the context is dropped.
///
/// `name` must not hold a caller's text.
pub fn start<Body>(name: &'static str, request: &Request<Body>) -> Option<Context> {
    let tracer = TRACER.get()?;
    let caller = TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(request.headers()));
    let span = tracer.span_builder(name).with_kind(SpanKind::Server).start_with_context(tracer, &caller);
    Some(caller.with_span(span)).filter(|context| context.span().is_recording())
}

/// Notes a decision on the span of its request. In a batch, the last call's stands.
pub(super) fn record(domain: &str, result: &Result<Decision, DecideError>) {
    if TRACER.get().is_none() {
        return;
    }
    Context::map_current(|context| match (context.span(), result) {
        (span, _) if !span.is_recording() => {}
        (span, Err(error)) => span.set_status(Status::error(error.to_string())),
        (span, Ok(decision)) => {
            span.set_attributes([
                KeyValue::new("weirgate.domain", domain.to_owned()),
                KeyValue::new("weirgate.allowed", decision.allowed()),
                KeyValue::new("weirgate.degraded", decision.degraded),
            ]);
            span.set_attributes(
                decision.tightest().map(|ruling| KeyValue::new("weirgate.rule", ruling.rule.name.clone())),
            );
        }
    });
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}
