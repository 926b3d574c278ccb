//! The objects by which a plain Kubernetes cluster passes for OKD.

use anyhow::Result;
use base64::prelude::*;
use serde_json::{Value, json};

use super::daemon_sets::{NETWORK_NAMESPACES, build_daemon_sets};
use super::{MCO_GROUP, MCO_NAMESPACE};
use crate::network::{API_INTERNAL_NAME, API_NAME, SERVICES_IPV4, SERVICES_IPV6};
use crate::standins::images::Images;
use crate::{Lab, wait_for};

/// Those of a real pool include `systemd.unified_cgroup_hierarchy`, which would have to match the lab's host.
pub const KERNEL_ARGUMENTS: [&str; 3] = ["cgroup_no_v1=\"all\"", "psi=0", "nosmt"];
/// The daemon of release 4.18 panics on a gate that is neither enabled nor disabled.
const DAEMON_FEATURE_GATES: [&str; 3] = ["MachineConfigNodes", "NodeDisruptionPolicy", "PinnedImages"];
const OPERATOR: &str = "operator.openshift.io";
const CONFIG: &str = "config.openshift.io";
const KINDS: [(&str, &str, &str); 11] = [
    (CONFIG, "ClusterOperator", "clusteroperators"),
    (CONFIG, "FeatureGate", "featuregates"),
    (OPERATOR, "MachineConfiguration", "machineconfigurations"),
    (MCO_GROUP, "ControllerConfig", "controllerconfigs"),
    (MCO_GROUP, "MachineConfigNode", "machineconfignodes"),
    (MCO_GROUP, "PinnedImageSet", "pinnedimagesets"),
    (CONFIG, "ClusterVersion", "clusterversions"),
    (CONFIG, "Infrastructure", "infrastructures"),
    (CONFIG, "Proxy", "proxies"),
    (MCO_GROUP, "MachineConfig", "machineconfigs"),
    (MCO_GROUP, "MachineConfigPool", "machineconfigpools"),
];

impl Lab {
    pub(crate) fn dress_as_okd(&self) -> Result<()> {
        self.apply(&foundations())?;
        let token = self.kubectl(&["create", "token", "node-bootstrapper", "-n", MCO_NAMESPACE, "--duration=8760h"])?;
        std::fs::write(self.path("bootstrap-token"), token)?;

        let objects = self.okd_objects()?;
        wait_for("the API to serve OpenShift's kinds", || self.apply(&objects))?;
        self.render_standard_pools()
    }

    /// Their config holds the MCS's CA, so a rotation outdates it.
    pub fn render_standard_pools(&self) -> Result<()> {
        let config = self.worker_config()?;
        ["master", "worker", "infra"].iter().try_for_each(|pool| self.set_pool(pool, &config).map(drop))
    }

    pub(crate) fn okd_objects(&self) -> Result<Vec<Value>> {
        let (images, version) = (self.images()?, self.read_settings()?.format_version());
        let mut objects = cluster_facts(&images, &version);
        objects.extend(build_daemon_sets(&images, &version));
        objects.extend(build_daemon_inputs(&version, &self.certificate("kube-ca")?));
        objects.push(json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"namespace": "kube-system", "name": "root-ca"},
            "data": {"ca.crt": self.certificate("root-ca")?},
        }));
        Ok(objects)
    }

    /// Renders `ignition` as a MachineConfig, makes it that of `pool`, new or not, and returns its name.
    pub fn set_pool(&self, pool: &str, ignition: &Value) -> Result<String> {
        let (name, objects) = self.render_pool(pool, ignition)?;
        self.apply(&objects)?;
        Ok(name)
    }

    /// The MachineConfig's name, then the MachineConfig and its pool.
    pub(crate) fn render_pool(&self, pool: &str, ignition: &Value) -> Result<(String, [Value; 2])> {
        let name = format!("rendered-{pool}-{:032x}", rand::random::<u128>());
        let api_version = format!("{MCO_GROUP}/v1");
        let kernel_arguments = if self.read_settings()?.coreos { &KERNEL_ARGUMENTS[..] } else { &[] };
        let machine_config = json!({
            "apiVersion": api_version, "kind": "MachineConfig", "metadata": {"name": name},
            "spec": {
                "config": ignition, "osImageURL": self.images()?.node_os, "fips": false, "kernelType": "default",
                "kernelArguments": kernel_arguments, "extensions": [],
            },
        });
        let roles = if pool == "master" { vec![pool] } else { vec!["worker", pool] };
        let role_is_among = json!({"key": format!("{MCO_GROUP}/role"), "operator": "In", "values": roles});
        let pool = json!({
            "apiVersion": api_version, "kind": "MachineConfigPool", "metadata": {"name": pool},
            "spec": {
                "configuration": {"name": name}, "paused": false,
                "machineConfigSelector": {"matchExpressions": [role_is_among]},
                "nodeSelector": {"matchLabels": {format!("node-role.kubernetes.io/{pool}"): ""}},
            },
            "status": {"configuration": {"name": name}, "machineCount": 0, "updatedMachineCount": 0},
        });
        Ok((name, [machine_config, pool]))
    }
}

/// What the other objects need first.
pub fn foundations() -> Vec<Value> {
    let namespaces =
        NETWORK_NAMESPACES.map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
    KINDS
        .map(open_definition)
        .into_iter()
        .chain(bootstrapper())
        .chain(build_daemon_account())
        .chain(namespaces)
        .collect()
}

/// With no status subresource, so that one write sets a whole object. The daemon needs one on its MachineConfigNode.
fn open_definition((group, kind, plural): (&str, &str, &str)) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let subresources = if kind == "MachineConfigNode" { json!({"status": {}}) } else { json!({}) };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": subresources}],
        },
    })
}

/// The bootstrap identity may file CSRs, and a node's renewal of its client certificate is approved. No other is.
fn bootstrapper() -> [Value; 4] {
    let account = json!({"namespace": MCO_NAMESPACE, "name": "node-bootstrapper"});
    [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": MCO_NAMESPACE}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}),
        build_binding(
            "system-bootstrap-node-bootstrapper",
            "system:node-bootstrapper",
            json!({"kind": "ServiceAccount", "namespace": MCO_NAMESPACE, "name": "node-bootstrapper"}),
        ),
        build_binding(
            "system-bootstrap-node-renewal",
            "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient",
            json!({"kind": "Group", "apiGroup": "rbac.authorization.k8s.io", "name": "system:nodes"}),
        ),
    ]
}

fn cluster_facts(images: &Images, version: &str) -> Vec<Value> {
    let object = |kind: &str, name: &str, spec: Value, status: Value| json!({"apiVersion": format!("{CONFIG}/v1"), "kind": kind, "metadata": {"name": name}, "spec": spec, "status": status});
    let infrastructure = json!({
        "infrastructureName": "lab",
        "apiServerURL": format!("https://{API_NAME}:6443"),
        "apiServerInternalURI": format!("https://{API_INTERNAL_NAME}:6443"),
        "controlPlaneTopology": "HighlyAvailable",
        "platform": "BareMetal",
        "platformStatus": {"type": "BareMetal", "baremetal": {"apiServerInternalIPs": [SERVICES_IPV4, SERVICES_IPV6]}},
    });
    let version = json!({
        "desired": {"version": version, "image": images.release},
        "history": [{"state": "Completed", "version": version, "image": images.release}],
    });
    vec![
        object("Infrastructure", "cluster", json!({"platformSpec": {"type": "BareMetal"}}), infrastructure),
        object("ClusterVersion", "version", json!({"clusterID": "00000000-0000-4000-8000-000000000077"}), version),
        object("Proxy", "cluster", json!({"trustedCA": {"name": ""}}), json!({})),
    ]
}

/// What the DaemonSet's daemon reads when it starts, and before an update.
fn build_daemon_inputs(version: &str, kube_ca: &str) -> [Value; 3] {
    let disabled_gates = DAEMON_FEATURE_GATES.map(|name| json!({"name": name}));
    [
        json!({
            "apiVersion": format!("{CONFIG}/v1"), "kind": "FeatureGate", "metadata": {"name": "cluster"},
            "status": {"featureGates": [{"version": version, "enabled": [], "disabled": disabled_gates}]},
        }),
        json!({
            "apiVersion": format!("{MCO_GROUP}/v1"), "kind": "ControllerConfig",
            "metadata": {"name": "machine-config-controller"},
            "spec": {"kubeAPIServerServingCAData": BASE64_STANDARD.encode(kube_ca)},
        }),
        json!({
            "apiVersion": format!("{OPERATOR}/v1"), "kind": "MachineConfiguration", "metadata": {"name": "cluster"},
            "status": {"observedGeneration": 1, "nodeDisruptionPolicyStatus": {"clusterPolicies": {}}},
        }),
    ]
}

fn build_daemon_account() -> [Value; 3] {
    let (rbac, name) = ("rbac.authorization.k8s.io", "machine-config-daemon");
    let rules = json!([
        {"apiGroups": ["", CONFIG, MCO_GROUP, OPERATOR], "resources": ["*"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["", MCO_GROUP], "resources": ["events", "machineconfignodes", "machineconfignodes/status"], "verbs": ["*"]},
    ]);
    [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": MCO_NAMESPACE, "name": name}}),
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}),
        build_binding(name, name, json!({"kind": "ServiceAccount", "namespace": MCO_NAMESPACE, "name": name})),
    ]
}

fn build_binding(name: &str, role: &str, subject: Value) -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": name},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [subject],
    })
}
