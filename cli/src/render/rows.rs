//! What `okdctl get` lists, as a table's cells and as data.

use okdctl_proto::{
    now_ms, rfc3339,
    text::some_of,
    v1::{self, NodeInfo},
};
use serde_json::{Value, json};

use super::{age, duration, events};

/// What can be listed. The first cell is its name.
pub trait Row {
    const PLURAL: &str;
    const COLUMNS: &[&str];
    /// How many of the columns are shown without `-o wide`.
    const NARROW: usize;
    fn cells(&self) -> Vec<String>;
    fn data(&self) -> Value;
}

impl Row for NodeInfo {
    const PLURAL: &str = "nodes";
    const COLUMNS: &[&str] = &[
        "NAME",
        "STATUS",
        "AGENT",
        "POOL",
        "VERSION",
        "ADDRESS",
        "OPERATION",
        "AGENT-ID",
        "AGENT-VERSION",
        "OS",
        "LABELS",
    ];
    const NARROW: usize = 7;

    fn cells(&self) -> Vec<String> {
        let fact =
            |pick: fn(&v1::Facts) -> Option<&String>| self.facts.as_ref().and_then(pick).cloned().unwrap_or_default();
        let is_own = |key: &&String| !key.starts_with("kubernetes.io/") && !key.starts_with("beta.kubernetes.io/");
        let labels = self.labels.iter().filter(|(key, _)| is_own(key)).map(|(key, value)| format!("{key}={value}"));
        vec![
            self.name.clone(),
            self.status.clone(),
            self.last_seen_ms.map_or_else(|| self.agent.clone(), |seen| format!("{}({})", self.agent, age(seen))),
            self.pool.clone(),
            self.kubelet_version.clone(),
            fact(|facts| facts.addresses.first()),
            self.operation.clone(),
            self.agent_id.clone(),
            fact(|facts| Some(&facts.agent_version)),
            fact(|facts| Some(&facts.os_name)),
            labels.collect::<Vec<_>>().join(","),
        ]
    }

    fn data(&self) -> Value {
        let facts = self.facts.as_ref();
        json!({
            "name": self.name,
            "status": self.status,
            "agent": self.agent,
            "agent_id": self.agent_id,
            "agent_version": facts.map(|facts| &facts.agent_version),
            "last_seen": self.last_seen_ms.map(rfc3339),
            "pool": self.pool,
            "kubelet_version": self.kubelet_version,
            "operation": self.operation,
            "labels": self.labels,
            "addresses": facts.map(|facts| &facts.addresses),
            "os": facts.map(|facts| &facts.os_name),
            "architecture": facts.map(|facts| &facts.architecture),
            "machine_id": facts.map(|facts| &facts.machine_id),
            "boot_id": facts.map(|facts| &facts.boot_id),
        })
    }
}

impl Row for v1::Operation {
    const PLURAL: &str = "operations";
    const COLUMNS: &[&str] = &["ID", "STATE", "AGE", "TOOK", "BY", "NODES", "TRACE"];
    const NARROW: usize = 6;

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            format!("{}{}", self.state().word(), if self.dry_run { "(dry-run)" } else { "" }),
            age(self.started_ms),
            self.finished_ms.map(|end| duration(end - self.started_ms)).unwrap_or_default(),
            self.requested_by.clone(),
            some_of(&self.nodes, 3),
            self.trace_id.clone(),
        ]
    }

    fn data(&self) -> Value {
        events::describe_operation(self)
    }
}

impl Row for v1::TokenInfo {
    const PLURAL: &str = "tokens";
    const COLUMNS: &[&str] =
        &["ID", "STATE", "EXPIRES", "USED", "LEFT", "AUTO-JOIN", "NAMES", "EPHEMERAL", "BY", "LABELS"];
    const NARROW: usize = 8;

    fn cells(&self) -> Vec<String> {
        let grant = self.grant.clone().unwrap_or_default();
        vec![
            self.id.clone(),
            self.defect().unwrap_or("valid").into(),
            self.expires_ms.map_or("never".into(), rfc3339),
            self.used.to_string(),
            self.uses_left.map_or("unlimited".into(), |uses| uses.to_string()),
            grant.auto_join,
            grant.name_pattern,
            grant
                .ephemeral_ms
                .map(|ms| humantime::format_duration(std::time::Duration::from_millis(ms)).to_string())
                .unwrap_or_default(),
            self.created_by.clone(),
            grant.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
        ]
    }

    fn data(&self) -> Value {
        let grant = self.grant.clone().unwrap_or_default();
        json!({
         "id": self.id,
         "state": self.defect().unwrap_or("valid"),
         "created": rfc3339(self.created_ms),
         "created_by": self.created_by,
         "expires": self.expires_ms.map(rfc3339),
         "used": self.used,
         "uses_left": self.uses_left,
         "labels": grant.labels,
         "name_pattern": grant.name_pattern,
         "auto_join": grant.auto_join,
         "ephemeral_seconds": grant.ephemeral_ms.map(|ms| ms / 1000),
        })
    }
}

fn user_state(user: &v1::UserInfo) -> &'static str {
    match (user.is_revoked, user.expires_ms <= now_ms()) {
        (true, _) => "revoked",
        (false, true) => "expired",
        (false, false) => "valid",
    }
}

impl Row for v1::UserInfo {
    const PLURAL: &str = "users";
    const COLUMNS: &[&str] = &["NAME", "ROLE", "STATE", "EXPIRES", "KEY-ID"];
    const NARROW: usize = 5;

    fn cells(&self) -> Vec<String> {
        vec![self.name.clone(), self.role.clone(), user_state(self).into(), rfc3339(self.expires_ms), self.id.clone()]
    }

    fn data(&self) -> Value {
        json!({"name": self.name, "role": self.role, "state": user_state(self), "expires": rfc3339(self.expires_ms), "id": self.id})
    }
}

impl Row for v1::AuditEntry {
    const PLURAL: &str = "entries";
    const COLUMNS: &[&str] = &["TIME", "WHO", "ACTION", "SUBJECT"];
    const NARROW: usize = 4;

    fn cells(&self) -> Vec<String> {
        vec![rfc3339(self.at_ms), self.who.clone(), self.action.clone(), self.subject.chars().take(200).collect()]
    }

    fn data(&self) -> Value {
        json!({"time": rfc3339(self.at_ms), "who": self.who, "action": self.action, "subject": self.subject})
    }
}
