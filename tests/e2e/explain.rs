//! What goes wrong after the host is prepared, and how a join and `okdctl explain` tell of it.

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use okdctl_lab::cluster::daemon_sets::NO_DAEMON_LABEL;
use okdctl_lab::cluster::{MCO_GROUP, MCO_NAMESPACE};
use okdctl_lab::process::in_parallel;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::json;

use crate::support::{assert_mentions, fails_saying, failure};
use crate::watching::{explain, start_join, wait_for_step};

tests![a_node_that_does_not_work_fails_with_its_cause, the_join_waits_for_the_serving_csr_and_the_clusters_daemon];

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const NETWORK_NAMESPACE: &str = "openshift-ovn-kubernetes";

/// Each takes seconds of waiting, so they run side by side.
fn a_node_that_does_not_work_fails_with_its_cause(lab: &Lab) -> Result<()> {
    let stories: [fn(&Lab) -> Result<()>; 3] = [a_kubelet_that_crashes, a_blocked_port, no_network_pods];
    in_parallel(&stories, |story| story(lab)).map(drop)
}

fn a_kubelet_that_crashes(lab: &Lab) -> Result<()> {
    let drop_in = "[Service]\nExecStart=\nExecStart=sh -c 'echo failed to load the plugin; exit 1'\nRestartSec=1\n";
    let edit = |root: &Tree| root.write("/etc/systemd/system/kubelet.service.d/90-crash.conf", drop_in, 0o644);
    let node = lab.add_node("crashing", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    assert_eq!(explain(lab, node.name())?["id"], "not-joined");

    let told = ["keeps stopping, so no Node and no CSR", "failed to load the plugin", "What to do"];
    let output = failure(lab, &["join", node.name(), "--timeout", "5m"], 1)?;
    assert_mentions(&output, &["crashing failed at step ready"]);
    assert_mentions(&output, &told);
    assert!(!output.contains("timed out"), "{output}");
    assert_mentions(&lab.okdctl(&["explain", node.name()]).run()?, &told);

    node.sh("printf '[Service]\nType=simple\nExecStart=\nExecStart=sleep 1d\n' >/etc/systemd/system/kubelet.service.d/90-crash.conf
             systemctl daemon-reload; systemctl reset-failed kubelet; systemctl restart kubelet")?;
    let near = "crashing.lab.test";
    file_serving_csr(lab, "under-its-long-name", &format!("system:node:{near}"), near, &[near])?;
    wait_for("the CSR to be named", || {
        let explained = lab.okdctl(&["explain", node.name()]).run()?;
        explained.contains("under-its-long-name").then_some(()).context(explained)
    })
}

/// The join turns firewalld off, and cannot know of the second firewall.
fn a_blocked_port(lab: &Lab) -> Result<()> {
    const RULE: &str = "INPUT -p tcp --dport 10250 -j REJECT";
    let edit = |root: &Tree| {
        let unit = format!(
            "[Service]\nRemainAfterExit=yes\nExecStart=iptables -w -A {RULE}\nExecStop=iptables -w -D {RULE}\n\
             [Install]\nWantedBy=multi-user.target\n"
        );
        ["firewalld.service", "other-firewall.service"].iter().try_for_each(|name| {
            root.write(&format!("/usr/lib/systemd/system/{name}"), &unit, 0o644)?;
            root.enable(name, "multi-user.target")
        })
    };
    let node = lab.add_node("shielded", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let plan = lab.okdctl(&["join", node.name(), "--dry-run"]).run()?;
    assert_mentions(&plan, &["firewalld.service  disable", "firewalld.service  stop"]);

    let output = failure(lab, &["join", node.name()], 1)?;
    assert_mentions(&output, &["shielded failed at step verify", "cannot reach the kubelet", "Open port 10250"]);
    assert!(!output.contains("Most likely: the API server cannot"), "the cause is told twice:\n{output}");
    assert_eq!(explain(lab, node.name())?["id"], "kubelet-unreachable");

    node.sh("systemctl stop other-firewall")?;
    let (_, id) = output.split_once("okdctl operation retry ").context("no word on how to go on")?;
    lab.okdctl(&["operation", "retry", id.lines().next().unwrap()]).run()?;
    assert_eq!(node.boots()?.len(), 2);
    node.ensure_joined()
}

fn no_network_pods(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/lab-cni/bridge.conflist", "", 0o644);
    let node = lab.add_node("unwired", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let id = start_join(lab, &[node.name()])?;
    wait_for_finding(lab, &node, "network-not-ready")?;
    wait_for_step(lab, &id, "ready", "running")?;

    lab.apply(&[
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NETWORK_NAMESPACE}}),
        json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"namespace": NETWORK_NAMESPACE, "name": "refused"},
            "involvedObject": {"kind": "DaemonSet", "namespace": NETWORK_NAMESPACE, "name": "ovnkube-node"},
            "reason": "FailedCreate", "message": "unable to validate against any security context constraint",
        }),
    ])?;
    let output = failure(lab, &["operation", "watch", &id], 1);
    lab.kubectl(&["delete", "event", "refused", "-n", NETWORK_NAMESPACE])?;
    assert_mentions(&output?, &["NetworkPluginNotReady", "none on this node", "ovnkube-node: unable to validate"]);

    let config = std::fs::read(okdctl_lab::checkout("tests/lab/node/files/common/etc/lab-cni/bridge.conflist"))?;
    node.command(&["tee", "/etc/lab-cni/bridge.conflist"])?.run_with(config)?;
    assert_mentions(&lab.okdctl(&["join", node.name()]).run()?, &["the earlier join is finished"]);
    assert_eq!(node.boots()?.len(), 2);
    node.ensure_joined()
}

fn the_join_waits_for_the_serving_csr_and_the_clusters_daemon(lab: &Lab) -> Result<()> {
    // This kubelet files no serving CSR until it is told to.
    let edit = |root: &Tree| {
        let unit = "[Service]\nExecStartPre=sh -c 'test -e /run/may-ask && v=true || v=false; \
                    sed -i \"s/^serverTLSBootstrap.*/serverTLSBootstrap: $$v/\" /etc/kubernetes/kubelet.conf'\n";
        root.write("/etc/systemd/system/kubelet.service.d/90-late.conf", unit, 0o644)
    };
    let node = lab.add_node("late-3", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let id = start_join(lab, &[node.name(), &format!("--label={NO_DAEMON_LABEL}=")])?;
    wait_for_step(lab, &id, "serving", "running")?;
    assert_eq!(explain(lab, node.name())?["id"], "no-serving-certificate");

    node.sh("touch /run/may-ask; systemctl restart kubelet")?;
    wait_for_step(lab, &id, "accept", "running")?;
    only_the_genuine_serving_csr_is_approved(lab, &node)?;

    // Each of these exists before any daemon has validated the node.
    annotate(lab, &node, "Done", "")?;
    let configs = ["currentConfig", "desiredConfig"].map(|key| format!("{MCO_GROUP}/{key}=rendered-1"));
    lab.kubectl(&["annotate", "node", node.name(), &configs[0], &configs[1]])?;
    node.sh("touch /etc/machine-config-daemon/currentconfig")?;
    lab.okdctl(&["operation", "cancel", &id]).run()?;
    let output = failure(lab, &["operation", "watch", &id], 1)?;
    assert_mentions(&output, &["late-3 cancelled at step accept"]);
    let phrases = ["timed out", "to validate the node", "machine-config-daemon pod"];
    let output = fails_saying(lab, &["join", node.name(), "--timeout", "10s"], 1, &phrases)?;
    assert!(!output.contains("nothing is wrong"), "{output}");

    annotate(lab, &node, "Degraded", "unexpected on-disk state")?;
    let output = failure(lab, &["join", node.name()], 1)?;
    assert_mentions(&output, &["late-3 failed at step accept", "Degraded: unexpected on-disk state"]);
    assert_eq!(explain(lab, node.name())?["id"], "mcd-degraded");

    annotate(lab, &node, "Done", "")?;
    lab.kubectl(&["annotate", "node", node.name(), &format!("{MCO_GROUP}/desiredDrain=uncordon-rendered-1")])?;
    lab.okdctl(&["join", node.name()]).run()?;
    assert_eq!(explain(lab, node.name())?["id"], "healthy");
    Ok(())
}

fn only_the_genuine_serving_csr_is_approved(lab: &Lab, node: &Node) -> Result<()> {
    let (own, bootstrapper) = (node.ipv4(), format!("system:serviceaccount:{MCO_NAMESPACE}:node-bootstrapper"));
    file_serving_csr(lab, "near-name", "system:node:late-30", "late-30", &["late-30"])?;
    file_serving_csr(lab, "wrong-requester", &bootstrapper, "late-3", &["late-3", &own])?;
    file_serving_csr(lab, "foreign-name", "system:node:late-3", "late-3", &["late-3", "bank.lab.test"])?;
    // Filed last, so that its approval shows that the others have been seen.
    file_serving_csr(lab, "genuine", "system:node:late-3", "late-3", &["late-3", &own])?;
    let reasons = [
        "wrong-requester pending: it was filed by system:serviceaccount:",
        "foreign-name pending: bank.lab.test is not among the Node's addresses",
    ];
    wait_for("the genuine CSR, and the reasons for the others", || {
        ensure!(lab.get(&format!("{CSRS}/genuine"))?["status"]["certificate"].is_string(), "it is not issued");
        let log = lab.daemon("controller").log();
        reasons.iter().all(|reason| log.contains(reason)).then_some(()).context("a reason is not logged")
    })?;
    for name in ["near-name", "wrong-requester", "foreign-name"] {
        assert_eq!(lab.get(&format!("{CSRS}/{name}"))?["status"], json!({}), "{name}");
    }
    Ok(())
}

fn file_serving_csr(lab: &Lab, name: &str, requester: &str, subject: &str, names: &[&str]) -> Result<()> {
    let mut request = rcgen::CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    request.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{subject}"));
    request.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    let csr = json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": name},
        "spec": {
            "request": BASE64_STANDARD.encode(request.serialize_request(&rcgen::KeyPair::generate()?)?.pem()?),
            "signerName": "kubernetes.io/kubelet-serving",
            "usages": ["digital signature", "server auth"],
        },
    });
    let create = ["create", "--validate=false", "-f", "-", "--as-group=system:nodes", &format!("--as={requester}")];
    lab.command("kubectl").args(create).run_with(csr.to_string()).map(drop)
}

fn annotate(lab: &Lab, node: &Node, state: &str, reason: &str) -> Result<()> {
    let [state, reason] = [("state", state), ("reason", reason)]
        .map(|(key, value)| format!("machineconfiguration.openshift.io/{key}={value}"));
    lab.kubectl(&["annotate", "--overwrite", "node", node.name(), &state, &reason]).map(drop)
}

fn wait_for_finding(lab: &Lab, node: &Node, id: &str) -> Result<()> {
    wait_for(id, || {
        let found = explain(lab, node.name())?;
        (found["id"] == id).then_some(()).with_context(|| found.to_string())
    })
}
