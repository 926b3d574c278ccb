//! The log, and the export of all three programs' spans by OTLP.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use okdctl_proto::{text, trace, v1};
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{SpanId, SpanKind, Status},
};
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::{
    Resource,
    trace::{BatchSpanProcessor, SpanData, SpanProcessor},
};
use tracing_subscriber::{filter::filter_fn, prelude::*};

const FLUSH_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Service {
    Cli,
    Controller,
    Agent,
}

/// A queue for each service. A full queue drops spans, so a missing collector holds nothing up.
#[derive(Clone, Default)]
pub struct Exporter(Arc<Vec<BatchSpanProcessor>>);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// JSON leaves some control characters as they are, and an event may quote an agent. Each write is a whole event.
struct PrintableJson<W>(W);

impl<W: Write> Write for PrintableJson<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0.write_all(text::printable_json(&String::from_utf8_lossy(event)).as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn start(format: LogFormat) -> Result<Exporter> {
    let exporter = Exporter::from_environment()?;
    let own = exporter.clone();
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let log = match format {
        LogFormat::Text => log.fmt_fields(text::log_fields()).boxed(),
        LogFormat::Json => log.json().flatten_event(true).with_writer(|| PrintableJson(io::stderr())).boxed(),
    };
    let is_logged = |meta: &tracing::Metadata<'_>| {
        // The exporter alone has no caller to report to.
        let is_lost_export = meta.target().starts_with("opentelemetry") && *meta.level() == tracing::Level::ERROR;
        meta.is_event() && (meta.target().starts_with("okdctl") || is_lost_export)
    };
    tracing_subscriber::registry()
        .with(log.with_filter(filter_fn(is_logged)))
        .with(trace::layer(move |span| own.export(Service::Controller, span)))
        .try_init()?;
    Ok(exporter)
}

impl Exporter {
    fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let has_endpoint =
            ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"].map(variable) != ["", ""];
        if !has_endpoint
            || variable("OTEL_SDK_DISABLED").eq_ignore_ascii_case("true")
            || variable("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(Self::default());
        }
        Self::to(None)
    }

    /// With no URL, to the collector that the environment names.
    pub fn to(url: Option<&str>) -> Result<Self> {
        let queue = |service: &'static str| {
            let builder = opentelemetry_otlp::SpanExporter::builder().with_tonic();
            let exporter = url
                .into_iter()
                .fold(builder, WithExportConfig::with_endpoint)
                .build()
                .context("the OTEL_* variables")?;
            let mut processor = BatchSpanProcessor::builder(exporter).build();
            processor.set_resource(&Resource::builder().with_service_name(service).build());
            Ok(processor)
        };
        Ok(Self(Arc::new(
            ["okdctl", "okdctl-controller", "okdctl-agent"].into_iter().map(queue).collect::<Result<_>>()?,
        )))
    }

    pub fn export(&self, service: Service, span: v1::Span) {
        let Some(queue) = self.0.get(service as usize) else { return };
        let time = |micros: i64| UNIX_EPOCH + Duration::from_micros(micros.try_into().unwrap_or_default());
        queue.on_end(SpanData {
            span_context: trace::parse(&span.context),
            parent_span_id: SpanId::from_hex(&span.parent_id).unwrap_or(SpanId::INVALID),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: span.name.into(),
            start_time: time(span.start_us),
            end_time: time(span.end_us),
            attributes: span.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: span.error.map_or(Status::Unset, Status::error),
            instrumentation_scope: InstrumentationScope::builder("okdctl").build(),
        });
    }

    pub async fn flush(&self) {
        let flush = |index: usize| {
            let queues = Arc::clone(&self.0);
            tokio::task::spawn_blocking(move || queues.get(index).map(|queue| queue.shutdown_with_timeout(FLUSH_TIME)))
        };
        futures::future::join_all((0..self.0.len()).map(flush)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_log_escapes_what_a_terminal_would_act_on() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = Arc::new(log.reopen().unwrap());
        let format = tracing_subscriber::fmt().json().flatten_event(true).without_time().with_target(false);
        let subscriber = format.with_writer(move || PrintableJson(Arc::clone(&file))).finish();
        tracing::subscriber::with_default(subscriber, || tracing::warn!("{}", "é\u{9b}2J\u{202e}"));
        let expected = r#"{"level":"WARN","message":"é\u009b2J\u202e"}"#;
        assert_eq!(std::fs::read_to_string(&log).unwrap(), format!("{expected}\n"));
    }
}
