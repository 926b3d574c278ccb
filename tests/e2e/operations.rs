//! Leaving an operation, and coming back to it.

use anyhow::{Context, Result};
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run};

use crate::preflight::Report;
use crate::support::{assert_mentions, failure};
use crate::watching::{Background, explain, trace, wait_for_boot_id, wait_for_step};

tests![
    a_join_outlasts_ctrl_c_a_cancel_and_a_slow_shutdown_with_one_reboot,
    a_retry_minds_only_later_work_that_changed_the_node
];

/// Takes the order to reboot, and only writes it down.
const SLOW_SYSTEMCTL: &str =
    "#!/bin/sh\n[ \"$*\" = reboot ] && exec echo >>/root/reboot-orders\nexec /usr/bin/systemctl \"$@\"\n";
const BOOT_ID_FOLDER: &str = "/proc/sys/kernel/random";

fn a_join_outlasts_ctrl_c_a_cancel_and_a_slow_shutdown_with_one_reboot(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/usr/local/bin/systemctl", SLOW_SYSTEMCTL, 0o755);
    let node = lab.add_node("lingering", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    // Its name is now as DHCP would give it, and would not outlast the reboot.
    node.sh("rm /etc/hostname")?;
    let first_boot = node.boot_id()?;

    let mut cli = Background::start(&mut lab.okdctl(&["join", node.name()]))?;
    let id = &*cli.wait_for_line(&["operation "])?.rsplit(' ').next().context("no ID")?.to_string();
    wait_for_step(lab, id, "reconnect", "running")?;
    assert_eq!(cli.interrupt()?, Some(130));
    assert_mentions(&cli.output()?, &["Detached", &format!("okdctl operation watch {id}")]);
    let operations = Background::start(&mut lab.okdctl(&["get", "operations", "-w"]))?;
    operations.wait_for_line(&[id, "running"])?;

    // Neither a return with no boot ID nor one with the old ID is a reboot.
    node.sh(&format!("mount -t tmpfs empty {BOOT_ID_FOLDER}; systemctl restart okdctl-agent"))?;
    wait_for_boot_id(lab, &node, "")?;
    node.sh(&format!("umount {BOOT_ID_FOLDER}; systemctl restart okdctl-agent"))?;
    wait_for_boot_id(lab, &node, &first_boot)?;
    assert_eq!(explain(lab, node.name())?["id"], "not-rebooted");

    lab.okdctl(&["operation", "cancel", id]).run()?;
    let output = failure(lab, &["operation", "watch", id], 1)?;
    assert_mentions(&output, &["lingering cancelled at step reconnect", &format!("okdctl operation retry {id}")]);
    operations.wait_for_line(&[id, "cancelled"])?;
    let start_of_pull = || -> Result<_> {
        let steps = trace(lab, id)?["steps"].as_array().cloned().unwrap_or_default();
        steps.iter().find(|step| step["step"] == "pull").map(|step| step["started"].clone()).context("no pull")
    };
    let pulled = start_of_pull()?;

    let retry = Background::start(&mut lab.okdctl(&["operation", "retry", id]))?;
    retry.wait_for_line(&["reconnect", "started"])?;
    lab.kill_controller()?;
    retry.wait_for_line(&["Lost the controller"])?;
    lab.start_controller()?;
    wait_for_boot_id(lab, &node, &first_boot)?;
    node.reboot()?;
    retry.wait_for_line(&["lingering: Ready in pool worker"])?;

    node.ensure_joined()?;
    assert_eq!(node.sh("wc -l </root/reboot-orders; cat /etc/hostname")?, "1\nlingering");
    assert_eq!(node.boots()?.len(), 2);
    assert_eq!(start_of_pull()?, pulled, "a finished step ran again");

    let waterfall = lab.okdctl(&["operation", "trace", id]).run()?;
    let bar_starts = |step: &str| waterfall.lines().find(|line| line.trim_start().starts_with(step))?.find(['█', '▏']);
    assert!(bar_starts("check").is_some() && bar_starts("check") < bar_starts("ready"), "{waterfall}");
    assert_mentions(&lab.okdctl(&["operation", "watch", id]).run()?, &["pull", "Ready in pool worker"]);
    assert_mentions(&failure(lab, &["operation", "retry", id], 3)?, &["nothing to retry"]);
    for verb in ["watch", "cancel", "retry", "trace"] {
        assert_mentions(&failure(lab, &["operation", verb, "join-none"], 3)?, &["join-none", "get operations"]);
    }
    Ok(())
}

fn a_retry_minds_only_later_work_that_changed_the_node(lab: &Lab) -> Result<()> {
    let nodes = lab.add_nodes(&["again-1", "again-2"], NodeOptions::default())?;
    nodes[0].sh("ln -s /usr/bin/false /usr/local/bin/systemctl")?;
    let first = Report::of(lab, &["reboot", "again-1", "again-2"], 1)?;
    let retry = ["operation", "retry", first.0[0]["operation"].as_str().context("no ID")?];

    Report::of(lab, &["upgrade", "again-1"], 3)?;
    assert_eq!(Report::of(lab, &retry, 1)?.ends(), ["again-1=failed", "again-2=skipped"]);

    nodes[0].sh("rm /usr/local/bin/systemctl")?;
    let output = failure(lab, &["reboot", "again-1", "agian-3"], 1)?;
    assert!(output.contains("1 done") && !output.contains("operation retry"), "{output}");
    assert_eq!(Report::of(lab, &retry, 1)?.ends(), ["again-1=refused", "again-2=done"]);
    Ok(())
}
