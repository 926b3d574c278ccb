//! Carries one trace across the three programs. The CLI's and the agents' spans go to the controller, which alone
//! talks to a collector.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{SpanContext, Status, TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{SdkTracerProvider, SpanData, SpanProcessor},
};
use tracing::Subscriber;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::filter_fn, registry::LookupSpan};

use crate::v1;

const HEADER: &str = "traceparent";

/// Hands each of okdctl's own spans to `sink` as it ends.
pub fn layer<S>(sink: impl Fn(v1::Span) + Send + Sync + 'static) -> impl Layer<S>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    let provider = SdkTracerProvider::builder().with_span_processor(Relay(Box::new(sink))).build();
    tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("okdctl"))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_filter(filter_fn(|meta| meta.is_span() && meta.target().starts_with("okdctl")))
}

pub fn traceparent_of(span: &tracing::Span) -> String {
    format(span.context().span().span_context())
}

/// Makes `span` a child of the span that `traceparent` names.
pub fn adopt(span: &tracing::Span, traceparent: &str) {
    // It fails only where nothing is traced.
    let _ = span.set_parent(Context::new().with_remote_span_context(parse(traceparent)));
}

pub fn mark_failed(span: &tracing::Span, cause: &str) {
    span.set_status(Status::error(cause.to_string()));
}

/// Text that is no traceparent gives a context that is not valid.
pub fn parse(traceparent: &str) -> SpanContext {
    let headers = HashMap::from([(HEADER.to_string(), traceparent.to_string())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers).span().span_context().clone()
}

pub fn format(context: &SpanContext) -> String {
    let mut headers = HashMap::new();
    TraceContextPropagator::new()
        .inject_context(&Context::new().with_remote_span_context(context.clone()), &mut headers);
    headers.remove(HEADER).unwrap_or_default()
}

struct Relay(Box<dyn Fn(v1::Span) + Send + Sync>);

impl fmt::Debug for Relay {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Relay")
    }
}

impl SpanProcessor for Relay {
    fn on_start(&self, _: &mut opentelemetry_sdk::trace::Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        let micros = |time: SystemTime| jiff::Timestamp::try_from(time).unwrap_or_default().as_microsecond();
        (self.0)(v1::Span {
            context: format(&span.span_context),
            parent_id: span.parent_span_id.to_string(),
            name: span.name.into(),
            start_us: micros(span.start_time),
            end_us: micros(span.end_time),
            attributes: span.attributes.iter().map(|pair| (pair.key.to_string(), pair.value.to_string())).collect(),
            error: match span.status {
                Status::Error { description } => Some(description.into()),
                Status::Ok | Status::Unset => None,
            },
        });
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}
