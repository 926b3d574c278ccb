//! What the tests of commands for joined nodes share: pods to drain, and ways to see what a command did.

use anyhow::{Context, Result, ensure};
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::file_listing;

pub fn joined_nodes(lab: &Lab, names: &[&str]) -> Result<Vec<Node>> {
    let nodes = lab.add_nodes(names, NodeOptions::default())?;
    lab.okdctl(&["join"]).args(names).run()?;
    Ok(nodes)
}

pub fn joined_node(lab: &Lab, name: &str) -> Result<Node> {
    Ok(joined_nodes(lab, &[name])?.remove(0))
}

/// A pod that sleeps, with the label `app`.
pub fn pod_template(lab: &Lab, app: &str) -> Result<Value> {
    let container = json!({"name": "main", "image": lab.images()?.shell, "args": ["sleep 100000"]});
    Ok(json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]},
    }))
}

/// Starts a Deployment with a disruption budget, both named `app`, and waits until the budget counts every pod.
pub fn deploy(lab: &Lab, app: &str, replicas: u32, min_available: u32) -> Result<()> {
    let selector = json!({"matchLabels": {"app": app}});
    lab.apply(&[
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app},
            "spec": {"replicas": replicas, "selector": selector, "template": pod_template(lab, app)?},
        }),
        json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app},
            "spec": {"minAvailable": min_available, "selector": selector},
        }),
    ])?;
    wait_for("the Deployment's pods", || {
        let status = &lab.get(&format!("/apis/policy/v1/namespaces/default/poddisruptionbudgets/{app}"))?["status"];
        (status["currentHealthy"] == replicas).then_some(()).with_context(|| status.to_string())
    })
}

pub fn items(lab: &Lab, path: &str) -> Result<Vec<Value>> {
    lab.get(path)?["items"].as_array().cloned().context("the list has no items")
}

/// Of a pod or a Node.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

/// The names of the pods that are Ready, and not on their way out.
pub fn ready_pods(lab: &Lab, app: &str) -> Result<Vec<String>> {
    let pods = items(lab, &format!("/api/v1/namespaces/default/pods?labelSelector=app%3D{app}"))?;
    let serving = pods.iter().filter(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null());
    Ok(serving.map(|pod| pod["metadata"]["name"].as_str().unwrap().into()).collect())
}

/// A profile in a file, which lasts as long as this does.
pub struct ProfileFile(NamedTempFile);

impl ProfileFile {
    pub fn new(text: &str) -> Result<Self> {
        let file = NamedTempFile::with_suffix(".yaml")?;
        std::fs::write(&file, text)?;
        Ok(Self(file))
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

/// Runs a command that must succeed with no change to the host or its Node, and returns what it printed.
pub fn changing_nothing(lab: &Lab, node: &Node, arguments: &[&str]) -> Result<String> {
    let state = || -> Result<Vec<String>> {
        let object = node.object().unwrap_or_default();
        let host = node.sh("cat /var/log/boot-ids; systemctl show --property=InvocationID kubelet origin-node
             find /var/lib/kubelet -maxdepth 2 -name 'kubelet-client-*' -printf '%p %i\\n'")?;
        // The node controller sets and lifts these taints in its own time.
        let mut spec = object["spec"].as_object().cloned().unwrap_or_default();
        let taints = spec.remove("taints").unwrap_or_default();
        let taints = taints.as_array().into_iter().flatten();
        let passing = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
        let taints: Vec<_> = taints.filter(|taint| !passing.iter().any(|key| taint["key"] == *key)).collect();
        let object = json!([spec, taints, object["metadata"]["uid"], object["metadata"]["annotations"]]);
        Ok(format!("{object}\n{host}\n{}", file_listing(node)?).lines().map(String::from).collect())
    };
    let before = state()?;
    let outcome = lab.okdctl(arguments).outcome()?;
    ensure!(outcome.code == Some(0), "okdctl {arguments:?} failed:\n{}", outcome.text());
    assert_same_lines(&before, &state()?);
    Ok(outcome.text())
}

#[track_caller]
pub fn assert_same_lines(before: &[String], after: &[String]) {
    let only_in = |these: &[String], those: &[String]| -> Vec<String> {
        these.iter().filter(|line| !those.contains(line)).cloned().collect()
    };
    assert!(before == after, "gone: {:#?}\nnew: {:#?}", only_in(before, after), only_in(after, before));
}

/// Where in `events` the node's step is first heard of.
pub fn position(events: &[Value], node: &str, step: &str) -> Option<usize> {
    events.iter().position(|event| event["event"] == "step" && event["node"] == node && event["step"] == step)
}

/// Where in `events` the node is last heard of.
pub fn last_position(events: &[Value], node: &str) -> Option<usize> {
    events.iter().rposition(|event| event["event"] == "step" && event["node"] == node)
}
