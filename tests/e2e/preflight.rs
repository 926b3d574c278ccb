//! What the tests of checks, dry runs, sites and fleets share.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use okdctl_lab::network::SERVICES_IPV4;
use okdctl_lab::{Lab, Node, Run};
use serde_json::{Value, json};

use crate::support::assert_mentions;

/// The events of one command.
pub struct Report(pub Vec<Value>);

impl Report {
    /// Runs an okdctl command that must exit with `code`.
    pub fn of(lab: &Lab, arguments: &[&str], code: i32) -> Result<Self> {
        let outcome = lab.okdctl(arguments).args(["-o", "json"]).outcome()?;
        let report = Self(outcome.stdout.lines().map(serde_json::from_str).collect::<Result<_, _>>()?);
        let ends: Vec<_> = report.0.iter().filter(|event| event["event"] == "node").map(Value::to_string).collect();
        ensure!(
            outcome.code == Some(code),
            "{arguments:?} gave {:?}: {}{}",
            outcome.code,
            outcome.stderr,
            ends.join("\n")
        );
        Ok(report)
    }

    pub fn checks(&self) -> BTreeMap<&str, &Value> {
        let checks = self.0.iter().filter_map(|event| event["checks"].as_array()).flatten();
        checks.map(|check| (check["id"].as_str().unwrap(), check)).collect()
    }

    /// The IDs of the checks with this verdict, sorted.
    pub fn with(&self, verdict: &str) -> Vec<&str> {
        self.checks().into_iter().filter(|(_, check)| check["verdict"] == verdict).map(|(id, _)| id).collect()
    }

    #[track_caller]
    pub fn assert_check(&self, id: &str, verdict: &str, phrases: &[&str]) {
        let check = self.checks()[id];
        assert_eq!(check["verdict"], verdict, "{check}");
        assert_mentions(&format!("{} {}", check["found"], check["remedy"]), phrases);
    }

    pub fn has_step(&self, node: &str, step: &str) -> bool {
        self.0.iter().any(|event| event["event"] == "step" && event["node"] == node && event["step"] == step)
    }

    /// Each node's last state, as `NAME=STATE`, sorted.
    pub fn ends(&self) -> Vec<String> {
        let nodes = self.0.iter().filter(|event| event["event"] == "node");
        let ends: BTreeMap<_, _> = nodes.map(|end| (end["node"].as_str(), end["state"].as_str())).collect();
        ends.into_iter().map(|(node, state)| format!("{}={}", node.unwrap(), state.unwrap())).collect()
    }
}

/// Runs when dropped, so that a failed test also puts back what others share.
pub struct Restore<F: FnMut() -> Result<()>>(pub F);

impl<F: FnMut() -> Result<()>> Drop for Restore<F> {
    fn drop(&mut self) {
        if let Err(error) = self.0() {
            eprintln!("Cannot restore the lab: {error:#}");
        }
    }
}

/// Replaces the value at a JSON pointer in the object at an API path.
pub fn set(lab: &Lab, path: &str, pointer: &str, value: &Value) -> Result<()> {
    let patch = json!([{"op": "replace", "path": pointer, "value": value}]).to_string();
    lab.api(path).args(["-XPATCH", "-HContent-Type: application/json-patch+json", "-d", &patch]).run().map(drop)
}

/// Like [`set`], until the result is dropped.
pub fn set_for_now<'a>(lab: &'a Lab, path: &'a str, pointer: &'a str, value: Value) -> Result<impl Sized + 'a> {
    let before = lab.get(path)?.pointer(pointer).cloned().context("there is no such value")?;
    set(lab, path, pointer, &value)?;
    Ok(Restore(move || set(lab, path, pointer, &before)))
}

/// All that a command must leave alone if it says that it changed nothing, one fact a line.
pub fn snapshot(lab: &Lab, node: &Node) -> Result<Vec<String>> {
    let on_node = node.sh(
        "find /etc /usr/local /var/lib/containers /var/lib/kubelet /var/lib/okdctl -printf '%p %i %m %C@\\n' | sort
         sysctl net.ipv4.ip_forward; cat /var/log/boot-ids; systemctl is-active containerd kubelet || true",
    )?;
    let mut facts: Vec<_> = on_node.lines().map(String::from).collect();
    for kind in [
        "/api/v1/nodes",
        "/apis/certificates.k8s.io/v1/certificatesigningrequests",
        "/apis/machineconfiguration.openshift.io/v1/machineconfigpools",
    ] {
        facts.extend(lab.get(kind)?["items"].as_array().context("no items")?.iter().map(Value::to_string));
    }
    let listed = lab.list("nodes")?.into_iter().filter(|listed| listed["name"] == node.name());
    facts.extend(listed.map(|listed| format!("{} {}", listed["status"], listed["pool"])));
    Ok(facts)
}

/// Runs `work` while the controller's account may read everything, by the ClusterRole `reader`, and change nothing.
pub fn with_read_only_controller<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (rbac, name) = ("rbac.authorization.k8s.io", json!({"name": "reader"}));
    let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]});
    lab.apply(&[
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": name}),
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": name, "rules": [rule]}),
        json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": name,
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "reader"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "reader"}],
        }),
    ])?;
    let reader = lab.kubeconfig_for(SERVICES_IPV4, json!({"token": lab.kubectl(&["create", "token", "reader"])?}))?;
    let usual = std::fs::read_to_string(lab.controller_kubeconfig())?;
    let restart_with = |kubeconfig: &str| {
        std::fs::write(lab.controller_kubeconfig(), kubeconfig)?;
        lab.kill_controller()?;
        lab.start_controller()?;
        lab.nodes()?.iter().try_for_each(|node| node.wait_for_agent("online"))
    };
    let result = restart_with(&reader).and_then(|()| work());
    restart_with(&usual).and(result)
}
