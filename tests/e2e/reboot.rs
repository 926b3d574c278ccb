//! Hosts that do not come back from the reboot as they went.

use anyhow::Result;
use okdctl_lab::process::in_parallel;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions, Run, checkout};

use crate::support::{assert_mentions, failure};
use crate::watching::{explain, start_join, wait_for_boot_id, wait_for_step};

tests![a_new_name_or_a_reboot_loop_is_noticed, swap_stays_on_in_a_pool_that_uses_it];

/// Each takes seconds of waiting, so they run side by side.
fn a_new_name_or_a_reboot_loop_is_noticed(lab: &Lab) -> Result<()> {
    let stories: [fn(&Lab) -> Result<()>; 4] = [
        a_changed_hostname_stops_the_join,
        a_clouds_name_is_followed_once,
        a_name_that_the_token_does_not_admit_is_not_followed,
        a_reboot_loop_stops_the_join,
    ];
    in_parallel(&stories, |story| story(lab)).map(drop)
}

/// Has every later boot run `script` before the agent and the kubelet.
fn at_later_boots(node: &Node, script: &str) -> Result<()> {
    let unit = format!(
        "[Unit]\nBefore=okdctl-agent.service kubelet.service\n[Service]\nType=oneshot\nExecStart=sh -c '{script}'\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    node.command(&["tee", "/etc/systemd/system/naming.service"])?.run_with(unit)?;
    node.sh("systemctl enable naming").map(drop)
}

fn a_changed_hostname_stops_the_join(lab: &Lab) -> Result<()> {
    let node = lab.add_node("strayed", NodeOptions::default())?;
    at_later_boots(&node, "hostname fedora")?;
    let output = failure(lab, &["join", node.name()], 1)?;

    assert_mentions(&output, &["came back as fedora", "credential is for strayed", "set-hostname strayed"]);
    assert_eq!(explain(lab, node.name())?["id"], "renamed");
    assert!(lab.get("/api/v1/nodes/fedora").is_err());
    assert_eq!(node.boots()?.len(), 2);
    Ok(())
}

fn a_clouds_name_is_followed_once(lab: &Lab) -> Result<()> {
    let node = lab.add_node("clouded", NodeOptions::default())?;
    let call_it = |name: &str| format!("echo KUBELET_NODE_NAME={name} >/etc/kubernetes/kubelet-env");
    // With no network, the join is still waiting when the second name comes.
    at_later_boots(&node, &format!("{}; mv /etc/lab-cni/bridge.conflist /root", call_it("ip-1.cloud.test")))?;
    let id = start_join(lab, &[node.name()])?;
    wait_for_step(lab, &id, "reissue", "done")?;

    node.sh(&call_it("ip-2.cloud.test"))?;
    assert_mentions(&failure(lab, &["operation", "watch", &id], 1)?, &["from ip-1.cloud.test to ip-2.cloud.test"]);

    node.sh(&format!("{}; cp /root/bridge.conflist /etc/lab-cni", call_it("ip-1.cloud.test")))?;
    lab.okdctl(&["operation", "retry", &id]).run()?;
    assert_eq!(explain(lab, "ip-1.cloud.test")?["id"], "healthy");
    assert_eq!(lab.get("/api/v1/nodes/ip-1.cloud.test")?["status"]["nodeInfo"]["bootID"], node.boot_id()?);
    assert!(node.object().is_err(), "a Node has the old name");
    assert_eq!(node.boots()?.len(), 2);
    Ok(())
}

fn a_name_that_the_token_does_not_admit_is_not_followed(lab: &Lab) -> Result<()> {
    let config = lab.okdctl(&["token", "create", "--name-pattern=bound-*", "-o", "agent-config"]).run()?;
    let edit = |root: &Tree| root.write("/etc/okdctl/agent.yaml", &config, 0o600);
    let node = lab.add_node("bound-1", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    at_later_boots(&node, "echo KUBELET_NODE_NAME=unbound >/etc/kubernetes/kubelet-env")?;
    assert_mentions(&failure(lab, &["join", node.name()], 1)?, &["calls it unbound", "admits only bound-*"]);
    assert!(lab.get("/api/v1/nodes/unbound").is_err());
    Ok(())
}

fn a_reboot_loop_stops_the_join(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| {
        root.write("/etc/systemd/journald.conf", "[Journal]\nStorage=volatile\n", 0o644)?;
        let idle = "[Service]\nType=simple\nExecStart=\nExecStart=sleep infinity\n";
        root.write("/etc/systemd/system/kubelet.service.d/90-idle.conf", idle, 0o644)
    };
    let node = lab.add_node("looping", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    assert_mentions(&lab.okdctl(&["logs", node.name(), "--previous"]).outcome()?.text(), &["previous boot"]);
    let id = start_join(lab, &[node.name()])?;
    wait_for_step(lab, &id, "ready", "running")?;
    // The agent is back before the runtime and the kubelet have started.
    node.wait_for_boot()?;
    assert_mentions(explain(lab, node.name())?["cause"].as_str().unwrap(), &["no Node and no CSR has arrived"]);

    for boot in ["second", "third"] {
        node.sh(&format!("echo the end of the {boot} boot | systemd-cat"))?;
        node.reboot()?;
        wait_for_boot_id(lab, &node, &node.boot_id()?)?;
    }
    let output = failure(lab, &["operation", "watch", &id], 1)?;
    assert_mentions(&output, &["keeps rebooting", "the previous boot's last lines", "logs looping --previous"]);
    let previous = lab.okdctl(&["logs", node.name(), "--previous"]).run()?;
    assert_mentions(&previous, &["the end of the third boot"]);
    assert!(!previous.contains("the end of the second boot"));
    assert_eq!(node.boots()?.len(), 4);
    Ok(())
}

fn swap_stays_on_in_a_pool_that_uses_it(lab: &Lab) -> Result<()> {
    let kubelet = std::fs::read_to_string(checkout("tests/standins/worker/kubelet.conf"))?
        + "failSwapOn: false\nmemorySwap: {swapBehavior: LimitedSwap}\n";
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/kubernetes/kubelet.conf", &kubelet, 0o644));
    lab.set_pool("swapping", &config)?;
    let edit = |root: &Tree| root.write("/etc/fstab", "/swapfile none swap noauto\n", 0o644);
    let node = lab.add_node("swapper", NodeOptions { edit: Some(&edit), ..Default::default() })?;

    let plan = |pool| lab.okdctl(&["join", node.name(), "--dry-run", "--pool", pool]).run();
    assert_mentions(&plan("worker")?, &["+#/swapfile none swap noauto"]);
    assert!(!plan("swapping")?.contains("/etc/fstab"));
    Ok(())
}
