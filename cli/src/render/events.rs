//! Events as `-o json` and `-o yaml` give them. Scripts rely on these names; `docs/cli.md` lists them.

use okdctl_proto::{
    rfc3339,
    v1::{CheckResult, Operation, event::Body},
};
use serde_json::{Value, json};

pub fn seconds(start_ms: i64, end_ms: Option<i64>) -> Option<f64> {
    end_ms.map(|end| end.saturating_sub(start_ms) as f64 / 1000.0)
}

pub fn describe(operation: &Operation, event: &Body) -> Value {
    let (kind, details) = match event {
        Body::Operation(operation) => ("operation", describe_operation(operation)),
        Body::Node(run) => (
            "node",
            json!({
                "node": run.node,
                "state": run.state().word(),
                "summary": run.summary,
                "seconds": run.started_ms.and_then(|start| seconds(start, run.finished_ms)),
                "failure": run.failure,
            }),
        ),
        Body::Step(step) => (
            "step",
            json!({
                "node": step.node,
                "step": step.step,
                "state": step.state().word(),
                "started": rfc3339(step.started_ms),
                "offset_seconds": seconds(operation.started_ms, Some(step.started_ms)),
                "seconds": seconds(step.started_ms, step.finished_ms),
                "summary": step.summary,
                "changes": step.changes,
                "checks": step.checks.iter().map(describe_check).collect::<Vec<_>>(),
            }),
        ),
        Body::Phase(name) => ("phase", json!({"phase": name})),
        Body::Progress(progress) => {
            ("progress", json!({"node": progress.node, "step": progress.step, "text": progress.text}))
        }
    };
    let mut all = json!({"event": kind, "operation": operation.id, "trace_id": operation.trace_id});
    if let (Some(all), Value::Object(details)) = (all.as_object_mut(), details) {
        all.extend(details);
    }
    all
}

pub fn describe_operation(operation: &Operation) -> Value {
    json!({
        "operation": operation.id,
        "kind": operation.kind,
        "state": operation.state().word(),
        "dry_run": operation.dry_run,
        "nodes": operation.nodes,
        "requested_by": operation.requested_by,
        "cluster": operation.cluster,
        "started": rfc3339(operation.started_ms),
        "seconds": seconds(operation.started_ms, operation.finished_ms),
        "trace_id": operation.trace_id,
        "trace_url": Some(&operation.trace_url).filter(|url| !url.is_empty()),
    })
}

fn describe_check(check: &CheckResult) -> Value {
    json!({"id": check.id, "verdict": check.verdict().word(), "found": check.found, "remedy": check.remedy})
}
