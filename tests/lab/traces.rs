//! Jaeger, and an OTLP receiver in front of it: conda-forge's Jaeger predates OTLP, but takes Zipkin's JSON.

use anyhow::Result;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::{Span, status::StatusCode};
use serde_json::{Map, Value, json};
use tonic::{Request, Response, Status};

use crate::{Lab, Run};

pub const JAEGER_PAGE: &str = "127.0.0.1:16686";
/// Not 4317, which a newer Jaeger takes for itself.
pub const OTLP_RECEIVER: &str = "127.0.0.1:4319";
const ZIPKIN_RECEIVER: &str = "127.0.0.1:9411";

impl Lab {
    pub(crate) fn start_jaeger(&self) -> Result<()> {
        let mut jaeger = self.command("jaeger-all-in-one");
        jaeger.arg(format!("--collector.zipkin.host-port={ZIPKIN_RECEIVER}")).env("JAEGER_DISABLED", "true");
        self.daemon("jaeger").start(&mut jaeger)?;
        self.daemon("jaeger")
            .wait_until(|| self.curl().arg(format!("http://{JAEGER_PAGE}/api/services")).run())
            .map(drop)
    }

    /// A trace as Jaeger's API has it now, with `spans` and `processes`, read through the host's loopback.
    pub fn trace(&self, id: &str) -> Result<Value> {
        let url = format!("{}/api/traces/{id}", self.jaeger_url()?);
        let answer = std::process::Command::new("curl").args(["-fsS", "--noproxy", "*", &url]).run()?;
        Ok(serde_json::from_str::<Value>(&answer)?["data"][0].clone())
    }
}

pub(crate) async fn receive(lab: Lab) -> Result<()> {
    let service = TraceServiceServer::new(Receiver(lab));
    Ok(tonic::transport::Server::builder().add_service(service).serve(OTLP_RECEIVER.parse()?).await?)
}

struct Receiver(Lab);

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut spans = Vec::new();
        for batch in request.into_inner().resource_spans {
            let resource = batch.resource.unwrap_or_default().attributes;
            spans
                .extend(batch.scope_spans.iter().flat_map(|scope| &scope.spans).map(|span| to_zipkin(span, &resource)));
        }
        let mut post = self.0.curl();
        post.args(["-HContent-Type: application/json", "--data-binary", "@-"]);
        post.arg(format!("http://{ZIPKIN_RECEIVER}/api/v2/spans"));
        tokio::task::block_in_place(|| post.run_with(Value::from(spans).to_string())).map_err(|error| {
            eprintln!("Jaeger refused spans: {error:#}");
            Status::unavailable(error.to_string())
        })?;
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn to_zipkin(span: &Span, resource: &[KeyValue]) -> Value {
    let mut tags: Map<_, _> =
        resource.iter().chain(&span.attributes).map(|pair| (pair.key.clone(), text(pair).into())).collect();
    let service = tags.remove("service.name").unwrap_or_else(|| "unknown".into());
    if let Some(status) = span.status.as_ref().filter(|status| status.code() == StatusCode::Error) {
        tags.insert("error".into(), status.message.as_str().into());
    }
    let events = span.events.iter().map(|event| json!({"timestamp": event.time_unix_nano / 1000, "value": event.name}));
    let mut converted = json!({
        "traceId": hex(&span.trace_id),
        "id": hex(&span.span_id),
        "name": span.name,
        "timestamp": span.start_time_unix_nano / 1000,
        "duration": (span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano) / 1000).max(1),
        "localEndpoint": {"serviceName": service},
        "annotations": events.collect::<Vec<_>>(),
        "tags": tags,
    });
    if span.parent_span_id.iter().any(|byte| *byte != 0) {
        converted["parentId"] = hex(&span.parent_span_id).into();
    }
    converted
}

fn text(pair: &KeyValue) -> String {
    match pair.value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        Some(any_value::Value::BoolValue(flag)) => flag.to_string(),
        Some(any_value::Value::IntValue(number)) => number.to_string(),
        Some(any_value::Value::DoubleValue(number)) => number.to_string(),
        Some(other) => format!("{other:?}"),
        None => String::new(),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
