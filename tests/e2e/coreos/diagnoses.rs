//! Joins that fail after the reboot. Each ends with its cause long before its timeout.

use anyhow::{Result, ensure};
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::{Lab, Run, wait_for};
use serde_json::json;

use super::{add_node, add_node_with_drop_in, create_pool, get_last_node_event};
use crate::preflight::Report;
use crate::support::assert_mentions;
use crate::watching::{explain, start_join, wait_for_step};

tests![
    a_firstboot_that_retries_is_named,
    a_firstboot_that_failed_is_named,
    a_pull_that_retries_is_named,
    a_node_ip_selection_that_retries_is_named,
    a_failed_ovs_configuration_is_named,
    a_clock_that_never_synchronizes_is_named,
    a_degraded_node_fails_with_the_daemons_reason,
    an_uninitialized_taint_is_named,
];

const FIRSTBOOT: &str = "machine-config-daemon-firstboot.service";

/// `phrases` must be in the failure's cause, or in the journal that comes with it.
fn assert_diagnosed(lab: &Lab, arguments: &[&str], diagnosis_id: &str, unit: &str, phrases: &[&str]) -> Result<()> {
    let report = Report::of(lab, &[&["join", "--timeout=5m"], arguments].concat(), 1)?;
    let failure = &get_last_node_event(&report)["failure"];
    let cause = failure["cause"].as_str().unwrap();
    assert!(cause.contains(unit) && !cause.contains("timed out after"), "{failure}");
    assert_eq!(failure["diagnosis"]["id"], diagnosis_id, "{failure}");
    assert_mentions(&failure.to_string(), phrases);
    Ok(())
}

fn a_firstboot_that_retries_is_named(lab: &Lab) -> Result<()> {
    create_pool(lab, "misspelt", json!({"extensions": ["usbgard"]}))?;
    add_node(lab, "misspelt")?;
    assert_diagnosed(lab, &["misspelt", "--pool=misspelt"], "firstboot", FIRSTBOOT, &["invalid extensions", "usbgard"])
}

/// The kubelet starts all the same, and the node may even pass validation.
fn a_firstboot_that_failed_is_named(lab: &Lab) -> Result<()> {
    add_node_with_drop_in(
        lab,
        "crashed",
        FIRSTBOOT,
        "ExecStart=\nExecStart=sh -c 'echo cannot start container; exit 125'",
    )?;
    let report = Report::of(lab, &["join", "crashed", "--timeout=5m"], 1)?;
    let failure = &get_last_node_event(&report)["failure"];
    assert_eq!(failure["cause"], format!("{FIRSTBOOT} failed"));
    assert_mentions(&failure.to_string(), &["cannot start container"]);
    Ok(())
}

fn a_pull_that_retries_is_named(lab: &Lab) -> Result<()> {
    let unit = "machine-config-daemon-pull.service";
    add_node_with_drop_in(lab, "unrouted", unit, "ExecStartPre=iptables -A OUTPUT -p tcp --dport 5000 -j REJECT")?;
    assert_diagnosed(lab, &["unrouted"], "mcd-pull", unit, &["connection refused"])
}

fn a_node_ip_selection_that_retries_is_named(lab: &Lab) -> Result<()> {
    let unit = "nodeip-configuration.service";
    let settings = "ExecStart=\nExecStart=sh -c 'while sleep 1; do echo level=error msg=no suitable node IP; done'";
    add_node_with_drop_in(lab, "unaddressed", unit, settings)?;
    assert_diagnosed(lab, &["unaddressed"], "nodeip-configuration", unit, &["no suitable node IP", "NODEIP_HINT"])
}

fn a_failed_ovs_configuration_is_named(lab: &Lab) -> Result<()> {
    let unit = "ovs-configuration.service";
    add_node_with_drop_in(
        lab,
        "unbridged",
        unit,
        "ExecStart=\nExecStart=sh -c 'echo no default gateway interface; exit 1'",
    )?;
    assert_diagnosed(lab, &["unbridged"], "ovs-configuration", unit, &["no default gateway interface"])
}

fn a_clock_that_never_synchronizes_is_named(lab: &Lab) -> Result<()> {
    let unit = "chrony-wait.service";
    let node = add_node_with_drop_in(lab, "unsynchronized", unit, "ExecStart=\nExecStart=sleep infinity")?;
    assert_diagnosed(lab, &["unsynchronized", "--taint=gpu=yes:NoSchedule"], "chrony-wait", unit, &["NTP"])?;

    // The real unit times out, and the kubelet then registers with no join at work.
    node.sh("systemctl kill chrony-wait")?;
    wait_for("the taint", || {
        let taints = node.object()?["spec"]["taints"].to_string();
        ensure!(taints.contains("gpu"), "{taints}");
        Ok(())
    })
}

fn a_degraded_node_fails_with_the_daemons_reason(lab: &Lab) -> Result<()> {
    let path = "/etc/sysctl.d/arp.conf";
    let settings = format!("ExecStartPre=sh -c 'cp -n {path} /root/original; echo \"# edited\" >>{path}'");
    let node = add_node_with_drop_in(lab, "drifted", "ovs-configuration.service", &settings)?;
    let report = Report::of(lab, &["join", "drifted"], 1)?;
    let failure = &get_last_node_event(&report)["failure"];
    assert_eq!([&failure["step"], &failure["diagnosis"]["id"]], ["accept", "mcd-degraded"]);
    assert_mentions(failure["cause"].as_str().unwrap(), &["Degraded", "content mismatch", path]);

    node.sh(&format!("cp /root/original {path}"))?;
    wait_for("the daemon to validate again", || node.ensure_validated())?;
    Report::of(lab, &["join", "drifted"], 0)?;
    assert_eq!(node.boots()?.len(), 2);

    node.sh(&format!("echo '# drift' >>{path}"))?;
    wait_for("the drift monitor", || {
        let diagnosis = explain(lab, "drifted")?;
        ensure!(diagnosis["id"] == "mcd-degraded", "{diagnosis}");
        Ok(())
    })
}

fn an_uninitialized_taint_is_named(lab: &Lab) -> Result<()> {
    let taint = "node.cloudprovider.kubernetes.io/uninitialized";
    let mut config = lab.worker_config()?;
    let kubelet_config = include_str!("../../standins/worker/kubelet.conf");
    let tainted =
        format!("{kubelet_config}registerWithTaints: [{{key: {taint}, value: 'true', effect: NoSchedule}}]\n");
    add_file(&mut config, ignition_file("/etc/kubernetes/kubelet.conf", &tainted, 0o644));
    lab.set_pool("cloud", &config)?;
    let node = add_node(lab, "unknown-to-cloud")?;
    let id = start_join(lab, &[node.name(), "--pool=cloud"])?;
    wait_for_step(lab, &id, "initialize", "running")?;
    lab.okdctl(&["operation", "cancel", &id]).run()?;
    Report::of(lab, &["operation", "watch", &id], 1)?;

    let report = Report::of(lab, &["join", node.name(), "--timeout=15s"], 1)?;
    let failure = &get_last_node_event(&report)["failure"];
    assert_eq!([&failure["step"], &failure["diagnosis"]["id"]], ["initialize", "uninitialized"]);
    assert_mentions(failure["cause"].as_str().unwrap(), &[taint]);

    lab.kubectl(&["taint", "node", node.name(), &format!("{taint}-")])?;
    Report::of(lab, &["join", node.name()], 0)?;
    node.ensure_validated()
}
