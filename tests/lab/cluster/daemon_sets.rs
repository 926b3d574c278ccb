//! The DaemonSets of the machine-config-daemon and of the cluster network.

use serde_json::{Value, json};

use super::MCO_NAMESPACE;
use crate::standins::images::Images;

/// The daemon's pod mounts this file, so it does not start on a node that lacks it.
pub const DAEMON_MARKER: &str = "/etc/lab-runs-daemon";
/// Makes the daemon's DaemonSet select a package-based node that has `DAEMON_MARKER`.
pub const DAEMON_LABEL: &str = "lab.test/machine-config-daemon";
/// Makes it select a node that does not.
pub const NO_DAEMON_LABEL: &str = "lab.test/no-such-node";
pub const NETWORK_NAMESPACES: [&str; 2] = ["openshift-ovn-kubernetes", "openshift-multus"];

pub(super) fn build_daemon_sets(images: &Images, version: &str) -> [Value; 3] {
    let cni_config = include_str!("../node/files/common/etc/lab-cni/bridge.conflist");
    // As in OKD, Multus publishes the CNI config once OVN has written it. So Ready waits for both images.
    let ovn_script = format!("echo '{cni_config}' >/host/run/lab-cni.conflist");
    let multus_script = "until [ -s /host/run/lab-cni.conflist ]; do sleep 0.1; done
        cat /host/run/lab-cni.conflist >/host/etc/lab-cni/bridge.conflist";
    let [ovn_namespace, multus_namespace] = NETWORK_NAMESPACES;
    [
        build_machine_config_daemon(images, version),
        build_network_daemon(ovn_namespace, "ovnkube-node", &images.ovn, &ovn_script),
        build_network_daemon(multus_namespace, "multus", &images.multus, multus_script),
    ]
}

/// The sidecar comes first, to catch a reader that takes the first container.
fn build_machine_config_daemon(images: &Images, version: &str) -> Value {
    let daemon = json!({
        "name": "machine-config-daemon", "image": images.mcd,
        "command": ["/usr/bin/machine-config-daemon", "start", format!("--payload-version={version}")],
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "securityContext": {"privileged": true},
        "volumeMounts": [
            {"name": "rootfs", "mountPath": "/rootfs", "mountPropagation": "HostToContainer"},
            {"name": "marker", "mountPath": DAEMON_MARKER},
        ],
    });
    let pod = json!({
        "serviceAccountName": "machine-config-daemon", "hostPID": true,
        "containers": [build_idle_container("kube-rbac-proxy", &images.shell, "true"), daemon],
        "volumes": [
            {"name": "rootfs", "hostPath": {"path": "/"}},
            {"name": "marker", "hostPath": {"path": DAEMON_MARKER, "type": "File"}},
        ],
    });
    build_daemon_set(MCO_NAMESPACE, "machine-config-daemon", &[DAEMON_LABEL, NO_DAEMON_LABEL], pod)
}

fn build_network_daemon(namespace: &str, name: &str, image: &str, script: &str) -> Value {
    let mut container = build_idle_container(name, image, script);
    container["volumeMounts"] =
        json!([{"name": "run", "mountPath": "/host/run"}, {"name": "cni", "mountPath": "/host/etc/lab-cni"}]);
    let volumes =
        json!([{"name": "run", "hostPath": {"path": "/run"}}, {"name": "cni", "hostPath": {"path": "/etc/lab-cni"}}]);
    build_daemon_set(namespace, name, &[], json!({"containers": [container], "volumes": volumes}))
}

/// Runs `script`, then sleeps. catatonit forwards SIGTERM, which PID 1 would ignore during a shutdown.
fn build_idle_container(name: &str, image: &str, script: &str) -> Value {
    let command = ["/bin/catatonit", "--", "/bin/sh", "-ec", &format!("{script}\nexec sleep 1000000")];
    json!({"name": name, "image": image, "command": command})
}

/// Selects CoreOS nodes, and nodes that have one of `label_keys`.
fn build_daemon_set(namespace: &str, name: &str, label_keys: &[&str], mut pod: Value) -> Value {
    let is_coreos = json!({"key": "node.openshift.io/os_id", "operator": "In", "values": ["scos", "rhcos", "fedora"]});
    let requirements = label_keys.iter().map(|key| json!({"key": key, "operator": "Exists"})).chain([is_coreos]);
    let terms: Vec<_> = requirements.map(|requirement| json!({"matchExpressions": [requirement]})).collect();
    pod["affinity"] =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    pod["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["hostNetwork"] = true.into();
    let labels = json!({"k8s-app": name});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}
