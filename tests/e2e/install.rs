//! `okdctl install`, in labs that start with no cluster.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use okdctl_lab::lifecycle::LabOptions;
use okdctl_lab::process::in_parallel;
use okdctl_lab::standins::installer::{KUBERNETES, SECRET};
use okdctl_lab::standins::worker_config::ignition_file;
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::Value;

use crate::support::{assert_mentions, failure, file_listing};
use crate::watching::{Background, trace, wait_for_step};

tests![
    three_masters_and_two_workers_end_ready_though_the_controller_dies_in_each_phase,
    a_failed_bootkube_a_lost_master_and_an_endless_bootkube_are_named_and_retried,
    a_controller_that_serves_a_cluster_refuses,
];

/// A host stays in the first if the shutdown takes its agent's answer with it.
const REBOOTING: &[&str] = &["reboot", "reconnect"];
const SHUTS_DOWN_FOR_GOOD: &str = "#!/bin/sh\n[ \"$*\" = reboot ] && set -- poweroff\nexec /usr/bin/systemctl \"$@\"\n";

fn without_a_cluster(test: fn(&Lab) -> Result<()>) -> Result<()> {
    let lab = Lab::private("install")?;
    let _lease = lab.up(&LabOptions { no_cluster: true, ..Default::default() })?;
    test(&lab).map_err(|error| anyhow::anyhow!("{error:#}\n{}", crate::evidence(&lab, 0)))
}

/// The first is the bootstrap node.
fn add_hosts<const N: usize>(lab: &Lab, names: [&str; N]) -> Result<[Node; N]> {
    let add = |name: &&str| {
        if *name == names[0] { lab.add_bootstrap_node(name) } else { lab.add_node(name, NodeOptions::default()) }
    };
    Ok(in_parallel(&names, add)?.try_into().unwrap())
}

fn dir(folder: &Path) -> String {
    format!("--dir={}", folder.display())
}

/// Returns the option that names it.
fn inventory(lab: &Lab, bootstrap: &str, masters: &str, workers: &str) -> Result<String> {
    let path = lab.path("hosts.ini");
    fs::write(&path, format!("[bootstrap] {bootstrap} [masters] {masters} [workers] {workers} ").replace(' ', "\n"))?;
    Ok(format!("--inventory={}", path.display()))
}

fn add_to_service(node: &Node, unit: &str, settings: &str) -> Result<()> {
    let folder = format!("/etc/systemd/system/{unit}.service.d");
    let write = format!("mkdir -p {folder}; cat >{folder}/test.conf; systemctl daemon-reload");
    node.command(&["sh", "-ec", &write])?.run_with(format!("[Service]\n{settings}\n")).map(drop)
}

/// The service's next start waits for [`release`], before its program runs (`Pre`) or beside it (`Post`).
fn hold(node: &Node, unit: &str, when: &str) -> Result<()> {
    let wait = format!("sh -c 'until [ -e /var/tmp/release-{unit} ]; do sleep 0.2; done'");
    add_to_service(node, unit, &format!("TimeoutStartSec=infinity\nExecStart{when}=+{wait}"))
}

fn release(node: &Node, unit: &str) -> Result<()> {
    wait_for("the node to be up", || node.sh(&format!("touch /var/tmp/release-{unit}"))).map(drop)
}

fn state_holds(lab: &Lab, text: &str) -> Result<bool> {
    Ok(lab.command("grep").args(["-rqF", text]).arg(lab.path("controller")).outcome()?.code == Some(0))
}

fn three_masters_and_two_workers_end_ready_though_the_controller_dies_in_each_phase(_: &Lab) -> Result<()> {
    without_a_cluster(|lab| {
        let hosts = add_hosts(lab, ["boot", "m1", "m2", "m3", "w1", "w2"])?;
        let [boot, master, _, _, worker, _] = &hosts;
        let folder = &dir(&lab.create_ignition_configs("cluster", 3, &[])?);
        assert!(lab.path("cluster/bootstrap.ign").metadata()?.len() > 5 << 20);
        refusals_and_a_dry_run_change_nothing(lab, folder, &hosts)?;

        let holds = [
            ("preparing the hosts", &["runtime"][..], boot, "containerd", "Pre"),
            ("bootstrap", &["masters"], boot, "machine-config-server", "Pre"),
            ("masters", REBOOTING, master, "okdctl-agent", "Pre"),
            ("workers", REBOOTING, worker, "okdctl-agent", "Pre"),
            ("workers", &["bootkube"], boot, "bootkube", "Post"),
        ];
        holds.iter().try_for_each(|(_, _, node, unit, when)| hold(node, unit, when))?;
        let hosts_file = &inventory(lab, "boot", "m1 m2 m3", "w1 w2")?;
        let mut install =
            lab.okdctl(&["install", folder, hosts_file, KUBERNETES, "--exclude-service=progress.service"]);
        worker.sh("systemctl kill --signal=STOP okdctl-agent")?;
        let cli = Background::start(&mut install)?;
        let id = &*cli.wait_for_line(&["operation install-"])?.rsplit(' ').next().context("no ID")?.to_string();
        let kill_in = |phase: &str, steps: &[&str], node: &Node| {
            let is_running = wait_for(&format!("{}'s step {steps:?}", node.name()), || {
                let trace = trace(lab, id)?;
                let is_it = |it: &Value| {
                    it["node"] == node.name()
                        && steps.iter().any(|step| it["step"] == *step)
                        && it["state"] == "running"
                };
                let found = trace["steps"].as_array().into_iter().flatten().any(is_it);
                (found || trace["operation"]["state"] != "running").then_some(found).context(cli.output()?)
            })?;
            ensure!(is_running, "the install ended before {steps:?}:\n{}", cli.output()?);
            cli.wait_for_line(&[&format!("Phase: {phase}")])?;
            let last = cli.output()?.lines().rfind(|line| line.contains("Phase: ")).map(String::from);
            ensure!(last.as_ref().is_some_and(|line| line.ends_with(phase)), "{last:?} has overtaken {phase}");
            lab.kill_controller()?;
            lab.start_controller()
        };
        kill_in("checks", &["check"], worker)?;
        assert!(
            state_holds(lab, SECRET)? && state_holds(lab, "client-key-data")?,
            "the search for the folder's secrets is blind"
        );
        worker.sh("systemctl kill --signal=CONT okdctl-agent")?;
        for (phase, steps, node, unit, _) in holds {
            kill_in(phase, steps, node)?;
            release(node, unit)?;
        }
        let output = lab.okdctl(&["operation", "watch", id]).run()?;
        assert_mentions(
            &output,
            &["6 nodes: 6 done", "Ready, as a master", "Ready, as a worker", "out of the load balancer"],
        );
        cli.wait_for_line(&["boot", "out of the load balancer"])?;

        for node in &hosts[1..] {
            let is_master = node.name().starts_with('m');
            node.ensure_joined()?;
            assert_eq!(node.boots()?.len(), 2);
            let labels = &node.object()?["metadata"]["labels"];
            let has_role = |role: &str| labels[format!("node-role.kubernetes.io/{role}")] == "";
            assert_eq!(["master", "control-plane", "worker"].map(has_role), [is_master, is_master, !is_master]);
            assert_eq!(node.sh("id etcd").is_ok(), is_master);
            assert_mentions(
                &node.sh("cat /etc/crio/crio.conf.d/*pause.conf")?,
                &["registry.lab.test:5001/pause@sha256:"],
            );
        }
        assert_eq!(boot.boots()?.len(), 1);
        assert_eq!(boot.sh("find /opt/openshift -name '*.ran'; grep -c 'bootstrap node' /etc/motd")?, "1");
        assert_eq!(boot.sh("systemctl is-enabled progress approve-csr || true")?, "disabled\ndisabled");
        assert_mentions(&boot.sh("journalctl -u machine-config-server")?, &["cannot serve worker"]);
        one_trace_has_every_phase(lab, id)?;

        assert!(!state_holds(lab, SECRET)?, "a piece of bootstrap.ign is left in the controller's state");
        for _ in ["before a restart", "after it"] {
            wait_for("the controller to list its nodes", || {
                let nodes = lab.okdctl(&["get", "nodes"]).run()?;
                let ready = nodes.lines().filter(|line| line.split_whitespace().any(|word| word == "Ready"));
                (ready.count() == 5).then_some(()).context(nodes)
            })?;
            lab.kill_controller()?;
            lab.start_controller()?;
        }
        hosts.iter().try_for_each(|node| node.wait_for_agent("online"))?;
        assert_mentions(&failure(lab, &["install", folder, hosts_file, KUBERNETES], 3)?, &["bound as the node m1"]);
        Ok(())
    })
}

fn refusals_and_a_dry_run_change_nothing(lab: &Lab, folder: &str, hosts: &[Node]) -> Result<()> {
    let before = in_parallel(hosts, file_listing)?;
    assert_mentions(&failure(lab, &["get", "nodes"], 0)?, &["warning: only agents are listed", "m1"]);
    let mut old = rcgen::CertificateParams::default();
    old.not_after = rcgen::date_time_ymd(2020, 1, 2);
    let old = ignition_file("/opt/openshift/tls/old.crt", &old.self_signed(&rcgen::KeyPair::generate()?)?.pem(), 0o600);
    let expired = &*dir(&lab.create_ignition_configs("expired", 1, &[old])?);
    for (folder, masters, workers, cause) in [
        (expired, "m1", "", "/opt/openshift/tls/old.crt in bootstrap.ign expired at 2020-01-02"),
        (folder, "m1 m2", "", "an odd number of masters"),
        (folder, "m1", "m1", "only one role"),
    ] {
        let arguments = ["install", folder, &inventory(lab, "boot", masters, workers)?, KUBERNETES];
        assert_mentions(&failure(lab, &arguments, 3)?, &[cause]);
    }
    let with_variable = inventory(lab, "boot", "m1", "w1\topenshift_node_machineconfigpool=infra")?;
    let plan = failure(lab, &["install", folder, &with_variable, KUBERNETES, "--dry-run"], 0)?;
    assert_mentions(&plan, &["openshift_node_machineconfigpool is not honoured"]);
    assert_mentions(
        &plan,
        &["bootkube.service  enable and start", "approve-csr.service  disable", "pool master", "reboot", "pod image)"],
    );
    assert_eq!(in_parallel(hosts, file_listing)?, before);
    assert!(!state_holds(lab, "client-key-data")?, "the kubeconfig was kept");
    Ok(())
}

fn one_trace_has_every_phase(lab: &Lab, id: &str) -> Result<()> {
    let trace_id = trace(lab, id)?["operation"]["trace_id"].as_str().context("no trace")?.to_string();
    wait_for("the whole trace", || {
        let spans = lab.trace(&trace_id)?["spans"].as_array().cloned().unwrap_or_default();
        // A controller that is killed loses its last spans, so only those that end after the last kill are sure.
        for name in ["install", "install boot", "check", "pull", "ready", "bootkube"] {
            ensure!(spans.iter().any(|span| span["operationName"] == name), "it has no span {name}");
        }
        Ok(())
    })
}

fn a_failed_bootkube_a_lost_master_and_an_endless_bootkube_are_named_and_retried(_: &Lab) -> Result<()> {
    without_a_cluster(|lab| {
        let [boot, master] = &add_hosts(lab, ["boot", "only"])?;
        lab.okdctl(&["agent", "label", "boot", "role=bootstrap"]).run()?;
        lab.okdctl(&["agent", "label", "only", "role=master"]).run()?;
        let folder = &dir(&lab.create_ignition_configs("cluster", 1, &[])?);
        a_cluster_that_has_never_answered_counts_as_another(lab, folder)?;
        add_to_service(boot, "bootkube", "ExecStart=\nExecStart=sh -c 'echo cannot render the manifests; exit 1'")?;
        hold(boot, "machine-config-server", "Pre")?;
        let wrap = "cat >/usr/local/bin/systemctl; chmod +x /usr/local/bin/systemctl";
        master.command(&["sh", "-ec", wrap])?.run_with(SHUTS_DOWN_FOR_GOOD)?;

        let id = &*lab.okdctl(&["install", folder, KUBERNETES, "--timeout=30s", "--wait=false"]).run()?;
        // On a busy machine the time may run out earlier on the way, and a retry goes on from there.
        let fails_with = |first: &[&str], cause: &str| {
            let (mut command, retry) = (first, ["operation", "retry", id, folder]);
            wait_for(cause, || {
                let outcome = lab.okdctl(std::mem::replace(&mut command, &retry)).outcome()?;
                (outcome.code == Some(1) && outcome.text().contains(cause))
                    .then(|| outcome.text())
                    .context(outcome.text())
            })
        };
        let retry = &["operation", "retry", id, folder];

        let output = fails_with(&["operation", "watch", id], "bootkube.service failed")?;
        assert_mentions(&output, &["cannot render the manifests", &format!("okdctl operation retry {id} --dir DIR\n")]);
        assert!(!state_holds(lab, SECRET)?);

        hold(boot, "bootkube", "Post")?;
        release(boot, "machine-config-server")?;
        let output = fails_with(retry, "30s: waiting for the agent to")?;
        // At `reboot` or at `reconnect`: the host may go down before its answer to the order is out.
        assert_mentions(&output, &["only failed at step re"]);
        assert!(!output.contains("bootkube.service failed"), "its earlier failures still count:\n{output}");

        wait_for("its power to be off", || master.start())?;
        master.wait_for_agent("online")?;
        let output = fails_with(retry, "30s: waiting for bootkube to end")?;
        assert_mentions(&output, &["boot failed at step bootkube", "Waiting for 1 masters"]);

        release(boot, "bootkube")?;
        lab.okdctl(retry).run()?;
        wait_for_step(lab, id, "bootkube", "done")?;
        assert_eq!(boot.sh("cd /opt/openshift; ls *.ran")?, "progress.ran");
        master.ensure_joined()
    })
}

fn a_cluster_that_has_never_answered_counts_as_another(lab: &Lab, folder: &str) -> Result<()> {
    let restart = || lab.kill_controller().and_then(|()| lab.start_controller());
    let online = || lab.nodes()?.iter().try_for_each(|node| node.wait_for_agent("online"));
    fs::write(lab.controller_kubeconfig(), lab.kubeconfig_for("127.0.0.1", serde_json::json!({}))?)?;
    restart().and_then(|()| online())?;
    assert_mentions(&failure(lab, &["install", folder, KUBERNETES], 3)?, &["this controller serves another cluster"]);
    fs::remove_file(lab.controller_kubeconfig())?;
    restart().and_then(|()| online())
}

fn a_controller_that_serves_a_cluster_refuses(lab: &Lab) -> Result<()> {
    lab.add_nodes(&["second-boot", "second-master"], NodeOptions::default())?;
    let folder = &dir(&lab.create_ignition_configs("second-cluster", 1, &[])?);
    let hosts = &inventory(lab, "second-boot", "second-master", "")?;
    let output = failure(lab, &["install", folder, hosts, KUBERNETES, "--ignore-preflight-errors=all"], 3)?;
    assert_mentions(&output, &["this controller serves another cluster"]);
    Ok(())
}
