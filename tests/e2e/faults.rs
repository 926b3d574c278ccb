//! Faults that only real programs can show: signals, power cuts, cut cables, full disks and hangs.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use okdctl_lab::network::BRIDGE;
use okdctl_lab::node::gates::{Gate, add_gates};
use okdctl_lab::process::in_parallel;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};

use crate::preflight::Restore;
use crate::support::{assert_mentions, failure, files_with_secrets};
use crate::watching::{Background, start_join, trace, wait_for_step};
use crate::workloads::is_cordoned;

tests![a_join_outlasts_the_faults_of_its_host, operations_outlast_the_faults_of_the_controller_and_the_cluster];

/// The machine-config-daemon comes here in its container, with its files written and its units not yet enabled.
const MID_APPLY: &str = "systemctl-preset";
const PULL: &str = "podman-pull";
/// Just after the credential.
const REBOOT: &str = "systemctl-reboot";
const DAEMON_RUN: &str = "podman-run";

fn gated_node(lab: &Lab, name: &str) -> Result<Node> {
    lab.add_node(name, NodeOptions { edit: Some(&add_gates), ..Default::default() })
}

/// Fails at once if the operation ends without getting there.
fn reach(lab: &Lab, id: &str, gate: &Gate) -> Result<()> {
    let is_there = wait_for("a gate", || {
        let is_there = gate.was_reached();
        (is_there || trace(lab, id)?["operation"]["state"] != "running").then_some(is_there).context("not yet")
    })?;
    ensure!(is_there, "it ended before its gate:\n{}", lab.okdctl(&["operation", "watch", id]).outcome()?.text());
    Ok(())
}

fn finish(lab: &Lab, id: &str) -> Result<String> {
    lab.okdctl(&["operation", "watch", id]).run()
}

fn kill_agent(node: &Node) -> Result<()> {
    let main_process = || node.sh("systemctl show --property=MainPID --value okdctl-agent | grep -vx 0");
    let killed = main_process()?;
    node.sh(&format!("kill -KILL {killed}"))?;
    wait_for("another agent", || (main_process()? != killed).then_some(()).context("it is the same"))
}

/// The IDs of the machine-config-daemons' processes.
fn daemons(node: &Node) -> Result<Vec<String>> {
    Ok(node.sh("pgrep -f '^/usr/bin/machine-config-daemon start' || true")?.lines().map(String::from).collect())
}

/// The ID of the operation that has the node to itself, if any.
fn lock_holder(lab: &Lab, node: &Node) -> Result<String> {
    let listed = lab.list("nodes")?.into_iter().find(|listed| listed["name"] == node.name()).context("not listed")?;
    Ok(listed["operation"].as_str().unwrap_or_default().into())
}

/// No temporary file, no secret out of its place, nothing still running, and no lock.
fn assert_tidy(lab: &Lab, node: &Node) -> Result<()> {
    let leftovers = node
        .sh("find /etc /usr/local /var/lib/okdctl /var/lib/kubelet -ignore_readdir_race -name '.okdctl-*'
         find /run/okdctl -mindepth 1; find /run/systemd -ignore_readdir_race -path '*/transient/okdctl-*'")?;
    assert_eq!(leftovers, "", "{}", node.name());
    assert_eq!(daemons(node)?, [""; 0], "{}", node.name());
    assert_eq!(files_with_secrets(lab, node, &["/var/log", "/tmp", "/var/tmp", "/var/lib/okdctl"])?, "");
    assert_eq!(lock_holder(lab, node)?, "");
    Ok(())
}

fn assert_in_service(lab: &Lab, node: &Node, reboots_ordered: usize, boots: usize) -> Result<()> {
    node.ensure_joined()?;
    assert!(!is_cordoned(&node.object()?), "{} is cordoned", node.name());
    assert_eq!((node.count_calls(REBOOT)?, node.boots()?.len()), (reboots_ordered, boots), "{}", node.name());
    assert_eq!(node.sh("find /etc/systemd/system -name '*okdctl-hold*'")?, "");
    assert_tidy(lab, node)
}

/// Each takes seconds of waiting, so they run side by side.
fn a_join_outlasts_the_faults_of_its_host(lab: &Lab) -> Result<()> {
    let stories: [fn(&Lab) -> Result<()>; 4] = [a_killed_agent_and_full_disks, power_cuts, partitions, hangs];
    in_parallel(&stories, |story| story(lab)).map(drop)
}

/// Puts `folder` on a tmpfs with no room left, until the result is called.
fn fill<'a>(node: &'a Node, folder: &'a str) -> Result<impl FnOnce() -> Result<()> + 'a> {
    node.sh(&format!(
        "mkdir -p {folder}; cd {folder}; mount -t tmpfs -o size=1m small {folder}; cp -a . {folder}
         ! head -c 2M /dev/zero >{folder}/filler"
    ))?;
    let move_back = format!(
        "rm {folder}/filler; copy=$(mktemp -d -p /root); cp -aT {folder} $copy; umount {folder}
         cp -aT $copy {folder}; rm -r $copy"
    );
    Ok(move || node.sh(&move_back).map(drop))
}

fn a_killed_agent_and_full_disks(lab: &Lab) -> Result<()> {
    const SYSCTLS: &str = "/etc/sysctl.d/99-openshift.conf";
    let node = gated_node(lab, "stabbed")?;
    let assert_full = |arguments: &[&str], place: &str| -> Result<()> {
        let output = failure(lab, arguments, 1)?;
        assert_mentions(&output.to_lowercase(), &[place, "no space left"]);
        assert_eq!(node.boots()?.len(), 1);
        assert_tidy(lab, &node)
    };
    node.sh(&format!("echo '# Ours' >{SYSCTLS}"))?;
    let free = fill(&node, "/var/lib/okdctl")?;
    let id = &*start_join(lab, &[node.name()])?;
    let retry = ["operation", "retry", id];
    assert_full(&["operation", "watch", id], "/var/lib/okdctl")?;
    assert_eq!(node.sh(&format!("cat {SYSCTLS}"))?, "# Ours", "it was changed with no way back");
    free()?;

    let (pull, free) = (node.shut(PULL)?, fill(&node, "/etc/sysctl.d")?);
    assert_full(&retry, SYSCTLS)?;
    assert_eq!(node.sh(&format!("cat {SYSCTLS}"))?, "# Ours");
    free()?;
    pull.open()?;

    let free = fill(&node, "/var/tmp")?;
    assert_full(&retry, "at step pull")?;
    free()?;

    let (pull, apply, free) = (node.shut(PULL)?, node.shut(MID_APPLY)?, fill(&node, "/var/lib/kubelet/pki")?);
    let output = Background::start(lab.okdctl(&retry).args(["-o", "json"]))?;
    pull.wait_until_reached()?;
    kill_agent(&node)?;
    pull.open()?;
    reach(lab, id, &apply)?;
    let first = daemons(&node)?;
    assert_eq!(first.len(), 1);
    assert_ne!(
        files_with_secrets(lab, &node, &["/run/okdctl"])?,
        "",
        "the daemon's input is not where it is looked for"
    );
    kill_agent(&node)?;
    output.wait_for_line(&["waiting for an earlier machine-config-daemon"])?;
    assert_eq!((daemons(&node)?, node.count_calls(DAEMON_RUN)?), (first, 1));
    apply.open()?;
    assert_full(&["operation", "watch", id], "at step credential")?;
    assert_mentions(&output.output()?, &["lost the new key"]);
    assert_eq!(node.sh("ls -A /var/lib/kubelet/pki")?, "filler");
    free()?;

    lab.okdctl(&retry).run()?;
    assert_in_service(lab, &node, 1, 2)
}

fn power_cuts(lab: &Lab) -> Result<()> {
    let node = gated_node(lab, "unplugged")?;
    let (apply, reboot) = (node.shut(MID_APPLY)?, node.shut(REBOOT)?);
    let id = &*start_join(lab, &[node.name()])?;
    reach(lab, id, &apply)?;
    node.cut_power()?;
    node.start()?;
    reach(lab, id, &apply)?;
    assert_eq!(daemons(&node)?.len(), 1);
    assert_eq!(lock_holder(lab, &node)?, id);
    assert_eq!(node.sh("test -e /etc/kubernetes/kubelet.conf; pgrep --exact kubelet || true")?, "");
    apply.open()?;

    // The cut does the reboot's work.
    reach(lab, id, &reboot)?;
    node.cut_power()?;
    node.start()?;
    reboot.open()?;
    finish(lab, id)?;
    assert_in_service(lab, &node, 1, 3)
}

fn partitions(lab: &Lab) -> Result<()> {
    let node = gated_node(lab, "islanded")?;
    // Off the bridge, its link stays up and its packets vanish.
    let cable = |words: &[&str]| lab.command("ip").args(["link", "set", &node.port()]).args(words).run();
    let (apply, reboot) = (node.shut(MID_APPLY)?, node.shut(REBOOT)?);
    let id = &*start_join(lab, &[node.name()])?;
    reach(lab, id, &apply)?;
    cable(&["nomaster"])?;
    apply.open()?;
    node.wait_for_agent("offline")?;
    cable(&["master", BRIDGE])?;
    reach(lab, id, &reboot)?;
    assert_eq!(node.count_calls(DAEMON_RUN)?, 1, "the daemon ran again, though its outcome was kept");

    // The controller hears nothing of the shutdown. The next boot has a new cable.
    cable(&["nomaster"])?;
    reboot.open()?;
    finish(lab, id)?;
    assert_in_service(lab, &node, 1, 2)
}

/// Joins with a time limit that runs out at the gate, and for this `cause`. On a slow host that takes several attempts.
fn time_out_at(lab: &Lab, node: &Node, gate: &Gate, limit: &str, cause: &[&str]) -> Result<()> {
    let id = &*start_join(lab, &[node.name(), "--timeout", limit])?;
    let mut verb = "watch";
    wait_for("an attempt that times out at the gate", || {
        let output = failure(lab, &["operation", std::mem::replace(&mut verb, "retry"), id], 1)?;
        (gate.was_reached() && cause.iter().all(|words| output.contains(words))).then_some(()).context(output)
    })
}

fn hangs(lab: &Lab) -> Result<()> {
    let node = gated_node(lab, "stuck")?;
    let pull = node.shut(PULL)?;
    time_out_at(lab, &node, &pull, "10s", &["at step pull", "timed out after 10s"])?;
    assert_eq!(node.sh("pgrep -f '^/bin/sh /usr/sbin/podman' || true")?, "");
    assert_tidy(lab, &node)?;
    pull.open()?;

    let apply = node.shut(MID_APPLY)?;
    time_out_at(lab, &node, &apply, "30s", &["at step apply", "the machine-config-daemon did not end"])?;
    assert_tidy(lab, &node)?;
    apply.open()?;
    lab.okdctl(&["join", node.name()]).run()?;
    assert_in_service(lab, &node, 1, 2)
}

fn operations_outlast_the_faults_of_the_controller_and_the_cluster(lab: &Lab) -> Result<()> {
    let node = gated_node(lab, "tossed")?;
    {
        // Worse than a collector that is gone: its port is open, and it never answers.
        let jaeger = lab.daemon("jaeger").process().context("Jaeger has ended")?;
        jaeger.signal(Signal::SIGSTOP);
        let _woken = Restore(|| {
            jaeger.signal(Signal::SIGCONT);
            Ok(())
        });
        join_with_a_full_store_and_no_api_server(lab, &node)?;
    }
    upgrade_with_no_node_and_no_controller(lab, &node)?;
    remove_with_no_controller(lab, &node)
}

fn join_with_a_full_store_and_no_api_server(lab: &Lab, node: &Node) -> Result<()> {
    lab.with_small_disk(|disk| {
        node.wait_for_agent("online")?;
        let (apply, reboot) = (node.shut(MID_APPLY)?, node.shut(REBOOT)?);
        let id = &*start_join(lab, &[node.name()])?;
        reach(lab, id, &apply)?;
        disk.fill()?;
        let output = Background::start(&mut lab.okdctl(&["operation", "watch", id, "-o", "json"]))?;
        apply.open()?;
        output.wait_for_line(&["disk is full"])?;
        assert_eq!(node.count_calls(REBOOT)?, 0, "a reboot was ordered with no record of it");
        assert_mentions(&failure(lab, &["token", "create"], 1)?, &["disk is full"]);
        disk.free()?;
        assert_mentions(&failure(lab, &["operation", "watch", id], 1)?, &["cannot write to its store"]);
        assert_tidy(lab, node)?;

        lab.okdctl(&["operation", "retry", id, "--wait=false"]).run()?;
        reach(lab, id, &reboot)?;
        lab.without_api_server(|| {
            reboot.open()?;
            wait_for_step(lab, id, "ready", "running")
        })?;
        finish(lab, id).map(drop)
    })?;
    lab.start_controller()?;
    assert_eq!(lab.query_store("PRAGMA integrity_check")?, "ok");
    node.wait_for_agent("online")?;
    assert_in_service(lab, node, 1, 2)
}

/// The node goes on with its work while there is no controller.
fn kill_controller_at(lab: &Lab, id: &str, node: &Node, gate: Gate) -> Result<()> {
    reach(lab, id, &gate)?;
    lab.kill_controller()?;
    assert!(is_cordoned(&node.object()?));
    gate.open()?;
    lab.start_controller()
}

fn upgrade_with_no_node_and_no_controller(lab: &Lab, node: &Node) -> Result<()> {
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/upgraded", "yes\n", 0o644));
    lab.set_pool("tossed", &config)?;
    let move_to_pool = || lab.kubectl(&["label", "node", node.name(), "node-role.kubernetes.io/tossed="]);
    move_to_pool()?;

    let drained = node.shut("hook-pre-upgrade")?;
    let id = &*lab.okdctl(&["upgrade", node.name(), "--wait=false"]).run()?;
    reach(lab, id, &drained)?;
    lab.kubectl(&["delete", "node", node.name()])?;
    drained.open()?;
    let output = failure(lab, &["operation", "watch", id], 1)?;
    assert_mentions(&output, &["its Node was deleted"]);
    assert!(!output.contains("failed as well"), "{output}");
    node.sh("test ! -e /etc/upgraded; systemctl restart kubelet")?;
    wait_for("the kubelet to register again", || node.ensure_joined())?;
    move_to_pool()?;

    let earlier_runs = node.count_calls(DAEMON_RUN)?;
    let (apply, returned) = (node.shut(MID_APPLY)?, node.shut("hook-pre-uncordon")?);
    lab.okdctl(&["operation", "retry", id, "--wait=false"]).run()?;
    kill_controller_at(lab, id, node, apply)?;
    kill_controller_at(lab, id, node, returned)?;
    finish(lab, id)?;
    assert_eq!(node.sh("cat /etc/upgraded")?, "yes");
    assert_eq!((node.count_calls(DAEMON_RUN)? - earlier_runs, node.count_calls("hook-pre-uncordon")?), (1, 1));
    assert_in_service(lab, node, 2, 3)
}

fn remove_with_no_controller(lab: &Lab, node: &Node) -> Result<()> {
    let stop = node.shut("systemctl-stop")?;
    let id = &*lab.okdctl(&["remove", node.name(), "--yes", "--wait=false"]).run()?;
    kill_controller_at(lab, id, node, stop)?;
    finish(lab, id)?;
    assert_eq!(lab.kubectl(&["get", "node", node.name(), "--ignore-not-found"])?, "");
    assert_eq!(files_with_secrets(lab, node, &["/etc", "/var/lib/kubelet"])?, "");
    assert_eq!((node.sh("pgrep --exact kubelet || true")?, node.boots()?.len()), (String::new(), 3));
    assert_tidy(lab, node)?;

    let trace_id = trace(lab, id)?["operation"]["trace_id"].as_str().context("no trace")?.to_string();
    wait_for("the collector to get spans again", || lab.trace(&trace_id)).map(drop)
}
