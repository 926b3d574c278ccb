//! One node's part of a support bundle.

use okdctl_proto::{
    text::{HIDDEN, printable, printable_json, redact},
    v1::SupportFile,
};
use serde::Serialize;
use serde_json::Value;

use super::{boot_units, examine, journal};
use crate::{Controller, fleet::Agent};

const JOURNAL_LINES: u32 = 5000;

/// No config file and no key is ever read, and every text passes the redactor.
pub async fn bundle(controller: &Controller, agent: &Agent) -> anyhow::Result<Vec<SupportFile>> {
    let (diagnosis, sight) = examine(controller, agent).await;
    let mut files = vec![
        ("diagnosis.json".to_string(), json(&diagnosis)?),
        ("agent.json".into(), json(&*sight.agent)?),
        ("units.json".into(), json(&[&sight.kubelet, &sight.runtime])?),
        ("node.json".into(), json(&sight.node.as_deref())?),
        ("pending-csrs.txt".into(), text(&sight.pending_csrs)),
    ];
    if let Some((operation, node)) = &sight.agent.last_run {
        let run = controller.store.run(operation, node).await?.map(|run| run.status);
        let steps = controller.store.steps_of_node(operation, node).await?;
        let steps: Vec<_> = steps.into_iter().map(|step| step.record).collect();
        files.push((
            "last-operation.json".into(),
            json(&serde_json::json!({"id": operation, "run": run, "steps": steps}))?,
        ));
    }
    if sight.is_online {
        let boot_units = boot_units::list_unit_names().filter(|_| sight.agent.facts.coreos);
        for unit in [&*sight.kubelet.name, &sight.runtime.name, "okdctl-agent.service"]
            .into_iter()
            .chain(boot_units.map(|name| name as &str))
        {
            files.push((
                format!("journal/{unit}.log"),
                text(&journal(agent, &[unit.into()], false, JOURNAL_LINES).await),
            ));
        }
        for (name, previous) in [("this-boot", false), ("previous-boot", true)] {
            files.push((format!("journal/{name}.log"), text(&journal(agent, &[], previous, JOURNAL_LINES).await)));
        }
    }
    // A host chooses its own name, so only a valid one may be a folder's.
    let is_plain = sight.name.parse::<okdctl_proto::names::NodeName>().is_ok();
    let folder = format!("{}-{}", if is_plain { &sight.name } else { "node" }, agent.short_id());
    Ok(files
        .into_iter()
        .map(|(name, content)| SupportFile { path: format!("{folder}/{name}"), content: content + "\n" })
        .collect())
}

fn text(lines: &[String]) -> String {
    redact(&lines.join("\n")).split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

/// Redacted string by string, since the redactor would cut through JSON's quotes and commas.
fn json(value: &impl Serialize) -> anyhow::Result<String> {
    let mut value = serde_json::to_value(value)?;
    hide_secrets("", &mut value);
    Ok(printable_json(&serde_json::to_string_pretty(&value)?))
}

fn hide_secrets(key: &str, value: &mut Value) {
    match value {
        Value::String(text) if redact(&format!("\"{key}\": x")).contains(HIDDEN) => *text = HIDDEN.into(),
        Value::String(text) => *text = redact(text),
        Value::Array(items) => items.iter_mut().for_each(|item| hide_secrets(key, item)),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| hide_secrets(key, field)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn redacted_json_is_still_json() {
        let written =
            super::json(&json!({"token": null, "lines": ["msg=\"password=CANARY\""], "db_password": "CANARY"}));
        let read: serde_json::Value = serde_json::from_str(&written.unwrap()).unwrap();
        assert_eq!(read, json!({"token": null, "lines": ["msg=\"password=<hidden>\""], "db_password": "<hidden>"}));
    }
}
