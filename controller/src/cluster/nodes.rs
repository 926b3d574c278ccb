//! Nodes: what okdctl reads of them, and how it changes them.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1::{self as core, Node};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use okdctl_proto::{names::Taint, v1::Facts};
use serde_json::json;

use super::{
    Cluster, attempt, call,
    index::{Key, Keyed},
    unless,
};

pub const ROLE_PREFIX: &str = "node-role.kubernetes.io/";
/// The kubelet registers with it, and an external cloud provider removes it.
pub const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const CORDON_MARK: &str = "okdctl.io/cordoned-by";
const MCO_PREFIX: &str = "machineconfiguration.openshift.io/";

#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct NodeView {
    pub name: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    /// The operation that has cordoned it, though someone may have lifted that since.
    pub cordoned_by: Option<String>,
    pub is_ready: bool,
    /// When the kubelet last reported its Ready condition, by the host's clock, rounded down to a second.
    pub heartbeat_ms: i64,
    /// The kubelet has stopped reporting.
    pub is_silent: bool,
    /// Why it is not Ready, and each pressure condition.
    pub complaints: Vec<String>,
    pub boot_id: String,
    pub machine_id: String,
    pub system_uuid: String,
    pub architecture: String,
    pub kubelet_version: String,
    /// Names and IP addresses alike.
    pub addresses: Vec<String>,
    pub mcd: McdView,
}

/// The machine-config-daemon's annotations.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct McdView {
    pub state: String,
    pub reason: String,
    pub current: String,
    pub desired: String,
    /// The images of a pool with on-cluster layering.
    pub current_image: String,
    pub desired_image: String,
    pub desired_drain: String,
    pub last_applied_drain: String,
}

impl McdView {
    pub fn is_idle(&self) -> bool {
        self.state == "Done" && self.current == self.desired && self.current_image == self.desired_image
    }

    /// The daemon copies `Done` from the served annotations before it validates, and requests an uncordon only afterwards.
    pub fn is_validated(&self) -> bool {
        let request = format!("uncordon-{}", self.current);
        self.is_idle() && self.desired_drain == request && self.last_applied_drain == request
    }

    pub fn is_degraded(&self) -> bool {
        matches!(&*self.state, "Degraded" | "Unreconcilable")
    }
}

pub enum Reach {
    Reached,
    /// The controller may not use `nodes/proxy`.
    Untested,
    Failed(String),
}

/// In one spelling, since a kubelet writes its own addresses.
pub(super) fn normal(address: &str) -> String {
    address
        .parse::<IpAddr>()
        .map_or_else(|_| address.trim_end_matches('.').to_lowercase(), |ip| ip.to_canonical().to_string())
}

/// A pool is named after its role.
pub fn is_control_plane_role(role: &str) -> bool {
    matches!(role, "master" | "control-plane" | "arbiter")
}

impl NodeView {
    pub(super) fn new(node: Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let (info, conditions) = (status.node_info.unwrap_or_default(), status.conditions.unwrap_or_default());
        let mut annotations = node.metadata.annotations.unwrap_or_default();
        let cordoned_by = annotations.remove(CORDON_MARK);
        let mut annotation = |key: &str| annotations.remove(&format!("{MCO_PREFIX}{key}")).unwrap_or_default();
        let ready_condition = conditions.iter().find(|condition| condition.type_ == "Ready");
        let heartbeat = ready_condition.and_then(|condition| condition.last_heartbeat_time.as_ref());
        let ready = ready_condition.map(|condition| &*condition.status);
        let is_complaint = |condition: &&core::NodeCondition| match &*condition.type_ {
            "Ready" => condition.status != "True",
            _ => condition.status == "True",
        };
        let complaint = |condition: &core::NodeCondition| {
            format!("{}={}: {}", condition.type_, condition.status, condition.message.as_deref().unwrap_or_default())
        };
        let taint = |taint: core::Taint| {
            Some(Taint {
                key: taint.key.parse().ok()?,
                value: taint.value.unwrap_or_default().parse().ok()?,
                effect: taint.effect,
            })
        };
        Self {
            name: node.metadata.name.unwrap_or_default(),
            uid: node.metadata.uid.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.into_iter().flatten().filter_map(taint).collect(),
            is_cordoned: spec.unschedulable == Some(true),
            cordoned_by,
            is_ready: ready == Some("True"),
            heartbeat_ms: heartbeat.map_or(0, |time| time.0.as_millisecond()),
            is_silent: ready == Some("Unknown"),
            complaints: conditions.iter().filter(is_complaint).map(complaint).collect(),
            boot_id: info.boot_id,
            machine_id: info.machine_id,
            system_uuid: info.system_uuid,
            architecture: info.architecture,
            kubelet_version: info.kubelet_version,
            addresses: status.addresses.into_iter().flatten().map(|address| normal(&address.address)).collect(),
            mcd: McdView {
                state: annotation("state"),
                reason: annotation("reason"),
                current: annotation("currentConfig"),
                desired: annotation("desiredConfig"),
                current_image: annotation("currentImage"),
                desired_image: annotation("desiredImage"),
                desired_drain: annotation("desiredDrain"),
                last_applied_drain: annotation("lastAppliedDrain"),
            },
        }
    }

    pub fn is_uninitialized(&self) -> bool {
        self.taints.iter().any(|taint| &*taint.key == UNINITIALIZED_TAINT)
    }

    pub fn is_our_cordon(&self) -> bool {
        self.is_cordoned && self.cordoned_by.is_some()
    }

    fn roles(&self) -> impl Iterator<Item = &str> {
        self.labels.keys().filter_map(|key| key.strip_prefix(ROLE_PREFIX))
    }

    pub fn is_control_plane(&self) -> bool {
        self.roles().any(is_control_plane_role)
    }

    /// As the MCO ranks pools: master, a custom one, worker.
    pub fn role(&self) -> &str {
        let custom = self.roles().find(|role| *role != "worker");
        if self.is_control_plane() { "master" } else { custom.or(self.roles().next()).unwrap_or_default() }
    }

    /// Whether this Node was last reported from the boot that `facts` come from.
    pub fn is_in_boot_of(&self, facts: &Facts) -> bool {
        !self.boot_id.is_empty() && self.boot_id == facts.boot_id
    }
}

impl Keyed for NodeView {
    fn keys(&self) -> Vec<Key> {
        let names = self.addresses.iter().chain([&self.name]).cloned().map(Key::Called);
        names.chain([Key::MachineId(self.machine_id.clone())]).collect()
    }
}

impl Cluster {
    pub fn nodes_with_machine_id(&self, id: &str) -> Vec<Arc<NodeView>> {
        self.nodes.find(&Key::MachineId(id.into()))
    }

    /// Adds labels and taints, and keeps the others.
    pub async fn mark_node(&self, name: &str, labels: &BTreeMap<String, String>, taints: &[Taint]) -> Result<()> {
        let mark = async || {
            let mut patch = json!({"metadata": {"labels": labels}});
            if !taints.is_empty() {
                // A patch replaces the whole list, so it must be of the version that was read.
                let node = self.nodes.api.get(name).await?;
                let mut all = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
                all.retain(|old| !taints.iter().any(|new| *new.key == old.key && new.effect == old.effect));
                all.extend(taints.iter().map(|taint| core::Taint {
                    key: taint.key.to_string(),
                    value: Some(taint.value.to_string()).filter(|value| !value.is_empty()),
                    effect: taint.effect.clone(),
                    time_added: None,
                }));
                patch = json!({"metadata": {"labels": labels, "resourceVersion": node.metadata.resource_version}, "spec": {"taints": all}});
            }
            self.nodes.api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await
        };
        call(&format!("label the Node {name}"), mark).await.map(drop)
    }

    /// The mark goes on and off with the cordon itself, so that no crash can confuse ours with someone else's.
    /// `None` lifts our cordon. Returns whether anything changed.
    pub async fn set_cordon(&self, name: &str, operation: Option<&str>) -> Result<bool> {
        self.set_cordon_if(name, operation, |_| true).await
    }

    /// `holds` is asked after each reading of the Node, and no change since that reading is overwritten.
    pub async fn set_cordon_if(
        &self,
        name: &str,
        operation: Option<&str>,
        holds: impl Fn(&NodeView) -> bool,
    ) -> Result<bool> {
        let set = async || {
            let Some(node) = self.nodes.api.get_opt(name).await? else { return Ok(false) };
            let version = node.metadata.resource_version.clone();
            let node = NodeView::new(node);
            let is_cordoned = node.is_cordoned;
            // A mark that `kubectl uncordon` has left behind goes too, or the next cordon would pass for ours.
            if !holds(&node) || (node.cordoned_by.is_none() && (is_cordoned || operation.is_none())) {
                return Ok(false);
            }
            let metadata = json!({"resourceVersion": version, "annotations": {CORDON_MARK: operation}});
            let patch = json!({"metadata": metadata, "spec": {"unschedulable": operation.map(|_| true)}});
            let patched = self.nodes.api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await;
            Ok(unless(&[404], patched)?.is_some() && is_cordoned != operation.is_some())
        };
        call(&format!("{} the Node {name}", if operation.is_some() { "cordon" } else { "uncordon" }), set).await
    }

    /// In place of a machine-config-daemon that does not run. Returns whether the Node exists.
    pub async fn record_config(&self, name: &str, config: &str) -> Result<bool> {
        let annotations: BTreeMap<_, _> = [("currentConfig", config), ("state", "Done")]
            .map(|(key, value)| (format!("{MCO_PREFIX}{key}"), value))
            .into();
        let (params, patch) = (PatchParams::default(), Patch::Merge(json!({"metadata": {"annotations": annotations}})));
        let annotate = async || unless(&[404], self.nodes.api.patch_metadata(name, &params, &patch).await);
        Ok(call(&format!("annotate the Node {name}"), annotate).await?.is_some())
    }

    /// Only the Node that was looked at: one of the same name that came since is left alone.
    pub async fn delete_node(&self, name: &str, uid: &str) -> Result<()> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: Some(uid.into()), resource_version: None });
        call(&format!("delete the Node {name}"), async || {
            unless(&[404, 409], self.nodes.api.delete(name, &params).await)
        })
        .await?;
        self.nodes.wait(name, |node| node.is_none_or(|node| node.uid != uid).then_some(())).await;
        Ok(())
    }

    /// Whether the API server can reach the kubelet, as `logs` and `exec` need.
    pub async fn reach_kubelet(&self, name: &str) -> Reach {
        let ask = async {
            let request = http::Request::get(format!("/api/v1/nodes/{name}/proxy/healthz")).body(Vec::new());
            self.client.request_text(request.map_err(kube::Error::HttpError)?).await
        };
        match attempt(ask).await {
            Ok(_) => Reach::Reached,
            Err(kube::Error::Api(status)) if status.code == 403 => Reach::Untested,
            Err(kube::Error::Api(status)) => Reach::Failed(status.message),
            Err(other) => Reach::Failed(other.to_string()),
        }
    }
}
