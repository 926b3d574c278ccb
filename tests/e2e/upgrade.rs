//! `okdctl upgrade`, and the drain that it shares with `reboot` and `remove`.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use okdctl_lab::cluster::MCO_NAMESPACE;
use okdctl_lab::install::add_dnf;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::{Value, json};

use crate::support::{assert_mentions, events, fails_saying, failure};
use crate::workloads::{
    ProfileFile, changing_nothing, deploy, is_cordoned, is_ready, items, joined_node, joined_nodes, pod_template,
    position, ready_pods,
};

tests![
    three_nodes_roll_one_at_a_time_within_the_budget,
    what_would_block_a_drain_is_named_and_only_our_cordon_is_lifted,
    a_busy_daemon_is_waited_for_and_coreos_is_refused,
    a_kubelet_that_does_not_come_back_is_explained,
    a_cancel_during_the_apply_still_reboots_and_holds_for_the_hooks,
    packages_come_from_dnf_at_the_clusters_version,
];

const MCO: &str = "machineconfiguration.openshift.io";
const HOOK_POINTS: [&str; 4] = ["pre-cordon", "pre-upgrade", "pre-uncordon", "post-upgrade"];

fn annotate(lab: &Lab, names: &[&str], values: &[(&str, &str)]) -> Result<()> {
    let values = values.iter().map(|(key, value)| format!("{MCO}/{key}={value}"));
    lab.command("kubectl").args(["annotate", "--overwrite", "node"]).args(names).args(values).run().map(drop)
}

/// Makes a changed config the nodes' desired one. Its kubelet is slow to start, so the old Ready outlives the reboot.
fn desire_new_config(lab: &Lab, names: &[&str]) -> Result<String> {
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/upgraded", "yes\n", 0o644));
    let slow = "[Service]\nExecStartPre=sleep 2\n";
    add_file(&mut config, ignition_file("/etc/systemd/system/kubelet.service.d/30-slow.conf", slow, 0o644));
    let name = lab.set_pool("upgraded", &config)?;
    annotate(lab, names, &[("desiredConfig", &name)])?;
    Ok(name)
}

fn add_hook(node: &Node, path: &str, script: &str) -> Result<()> {
    let install = format!("install -D --mode=755 /dev/null /etc/okdctl/hooks/{path}; cat >/etc/okdctl/hooks/{path}");
    node.command(&["sh", "-ec", &install])?.run_with(format!("#!/bin/sh\n{script}\n")).map(drop)
}

/// Hands each of a command's events to `react` as it comes. Returns whether the command succeeded.
fn follow(lab: &Lab, arguments: &[&str], mut react: impl FnMut(&Value) -> Result<()>) -> Result<bool> {
    let mut cli = lab.okdctl(arguments).args(["-o", "json"]).stdout(Stdio::piped()).spawn()?;
    for event in serde_json::Deserializer::from_reader(cli.stdout.take().unwrap()).into_iter() {
        react(&event?)?;
    }
    Ok(cli.wait()?.success())
}

fn three_nodes_roll_one_at_a_time_within_the_budget(lab: &Lab) -> Result<()> {
    let names = ["roll-1", "roll-2", "roll-3"];
    let nodes = joined_nodes(lab, &names)?;
    deploy(lab, "web", 3, 2)?;
    let config = desire_new_config(lab, &names)?;
    let upgrade = [&["upgrade"], &names[..]].concat();
    let note = r#"echo "$OKDCTL_NODE $OKDCTL_HOOK $(wc -l </var/log/boot-ids)" >>/var/log/hooks"#;
    HOOK_POINTS.iter().try_for_each(|point| add_hook(&nodes[0], &format!("{point}/10-note"), note))?;

    let pods = ready_pods(lab, "web")?;
    let plan = changing_nothing(lab, &nodes[0], &[&upgrade[..], &["--dry-run"]].concat())?;
    assert_mentions(&plan, &["/etc/upgraded", "cordon", &pods[0], "reboot", "10-note"]);
    assert_eq!(ready_pods(lab, "web")?, pods);

    // The first failure stops the roll, and gives the node back.
    add_hook(&nodes[0], "pre-upgrade/05-veto", "echo the storage is not in sync; exit 1")?;
    let output = failure(lab, &upgrade, 1)?;
    assert_mentions(&output, &["pre-upgrade", "the storage is not in sync", "--max-failures"]);
    for node in &nodes {
        assert_eq!((node.boots()?.len(), is_cordoned(&node.object()?)), (2, false));
    }
    assert_eq!(nodes[0].sh("cat /var/log/hooks")?, "roll-1 pre-cordon 2");
    nodes[0].sh("rm /etc/okdctl/hooks/pre-upgrade/05-veto /var/log/hooks")?;

    let old_boots = nodes.iter().map(Node::boot_id).collect::<Result<Vec<_>>>()?;
    let is_in_old_boot = |node: &Value| old_boots.iter().any(|boot| node["status"]["nodeInfo"]["bootID"] == *boot);
    let mut taken_down = BTreeSet::new();
    std::thread::scope(|scope| {
        let roll = scope.spawn(|| lab.okdctl(&upgrade).run());
        while !roll.is_finished() {
            let (down, up): (Vec<_>, Vec<_>) =
                items(lab, "/api/v1/nodes")?.into_iter().partition(|node| is_cordoned(node) || !is_ready(node));
            let name = |node: &Value| node["metadata"]["name"].to_string();
            assert!(down.len() <= 1, "down at once: {:?}", down.iter().map(name).collect::<Vec<_>>());
            taken_down.extend(down.iter().map(name));
            let is_stale = |node: &&Value| taken_down.contains(&name(node)) && is_in_old_boot(node);
            assert_eq!(up.iter().find(is_stale).map(name), None, "uncordoned on the Ready of its old boot");
            assert!(ready_pods(lab, "web")?.len() >= 2, "the Deployment fell below its budget");
            std::thread::sleep(Duration::from_millis(300));
        }
        roll.join().unwrap()
    })?;

    assert_eq!(taken_down.len(), 3);
    for node in &nodes {
        node.ensure_joined()?;
        let object = node.object()?;
        assert_eq!((node.boots()?.len(), &*node.sh("cat /etc/upgraded")?, is_cordoned(&object)), (3, "yes", false));
        assert_eq!(object["metadata"]["annotations"][format!("{MCO}/currentConfig")], config);
    }
    assert_eq!(
        nodes[0].sh("cat /var/log/hooks")?,
        "roll-1 pre-cordon 2\nroll-1 pre-upgrade 2\nroll-1 pre-uncordon 3\nroll-1 post-upgrade 3"
    );

    let pods = ready_pods(lab, "web")?;
    assert_mentions(&changing_nothing(lab, &nodes[0], &upgrade)?, &["up to date"]);
    let pods_now = ready_pods(lab, "web")?;
    assert!(pods.iter().all(|pod| pods_now.contains(pod)), "a node with nothing to change was drained");
    Ok(())
}

fn what_would_block_a_drain_is_named_and_only_our_cordon_is_lifted(lab: &Lab) -> Result<()> {
    let node = joined_node(lab, "blocked")?;
    let mut bare = pod_template(lab, "bare")?;
    (bare["apiVersion"], bare["kind"], bare["metadata"]["name"]) = ("v1".into(), "Pod".into(), "bare".into());
    bare["spec"]["volumes"] = json!([{"name": "scratch", "emptyDir": {}}]);
    let mut fixed = pod_template(lab, "static")?;
    (fixed["apiVersion"], fixed["kind"], fixed["metadata"]["name"]) = ("v1".into(), "Pod".into(), "static".into());
    node.command(&["tee", "/etc/kubernetes/manifests/static.json"])?.run_with(fixed.to_string())?;
    let daemon = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"},
        "spec": {"selector": {"matchLabels": {"app": "daemon"}}, "template": pod_template(lab, "daemon")?},
    });
    lab.apply(&[bare, daemon])?;
    deploy(lab, "only", 1, 1)?;
    let only = ready_pods(lab, "only")?.remove(0);
    let daemon = wait_for("the DaemonSet's pod", || ready_pods(lab, "daemon")?.pop().context("none is Ready"))?;
    let mirror = || Ok(lab.get("/api/v1/namespaces/default/pods/static-blocked")?["metadata"]["uid"].clone());
    let first_mirror = wait_for("the mirror pod", mirror)?;
    desire_new_config(lab, &["blocked"])?;

    let output = failure(lab, &["upgrade", "blocked"], 3)?;
    let budget = format!("default/{only} (budget only)");
    assert_mentions(&output, &[&budget, "default/bare", "--delete-emptydir-data", "--force"]);
    assert!(!output.contains(&daemon) && !output.contains("cordon"), "{output}");

    let allowed = ["upgrade", "blocked", "--force", "--delete-emptydir-data"];
    let waived = [&allowed[..], &["--ignore-preflight-errors=drain-budget", "--drain-timeout=1s"]].concat();
    assert_mentions(&failure(lab, &waived, 1)?, &["timed out", &only, "budget only", "lifted its cordon"]);
    assert!(!is_cordoned(&node.object()?));

    // An administrator who lifts our cordon in mid-drain, and later sets their own, keeps theirs.
    let is_done = follow(lab, &[&allowed[..], &["--ignore-preflight-errors=drain-budget"]].concat(), |event| {
        if event["step"] == "drain" && event["state"] == "running" {
            lab.kubectl(&["uncordon", "blocked"])?;
            lab.okdctl(&["operation", "cancel", event["operation"].as_str().unwrap()]).run()?;
        }
        Ok(())
    })?;
    assert!(!is_done);
    lab.kubectl(&["cordon", "blocked"])?;
    assert_mentions(&failure(lab, &waived, 1)?, &["timed out"]);
    assert!(is_cordoned(&node.object()?), "a drain that timed out lifted someone else's cordon");
    assert_eq!((node.boots()?.len(), ready_pods(lab, "only")?), (2, vec![only]));

    let mut kills_left = BTreeSet::from(["drain", "apply", "reboot"]);
    let is_done = follow(lab, &[&allowed[..], &["--disable-eviction"]].concat(), |event| {
        if kills_left.remove(event["step"].as_str().unwrap_or_default()) {
            lab.kill_controller()?;
            lab.start_controller()?;
        }
        Ok(())
    })?;
    assert!(is_done && kills_left.is_empty(), "the upgrade did not outlast its controller");
    assert!(is_cordoned(&node.object()?), "an upgrade lifted someone else's cordon");
    assert_eq!(node.boots()?.len(), 3);
    let left = lab.kubectl(&["get", "pods", "--field-selector=spec.nodeName=blocked", "-o", "name"])?;
    assert_eq!(left, format!("pod/{daemon}\npod/static-blocked"));
    assert_eq!(mirror()?, first_mirror);
    Ok(())
}

fn a_busy_daemon_is_waited_for_and_coreos_is_refused(lab: &Lab) -> Result<()> {
    lab.add_node("immutable", NodeOptions { coreos: true, ..Default::default() })?;
    assert_mentions(&failure(lab, &["upgrade", "immutable"], 3)?, &["CoreOS", "Machine Config Operator"]);

    let node = joined_node(lab, "disputed")?;
    let config = lab.set_pool("disputed", &lab.worker_config()?)?;
    let wait_for_daemons = |count: u32| {
        wait_for("the DaemonSet to follow the label", || {
            let set = lab.get(&format!("/apis/apps/v1/namespaces/{MCO_NAMESPACE}/daemonsets/machine-config-daemon"))?;
            (set["status"]["desiredNumberScheduled"] == count).then_some(()).context("it has not")
        })
    };
    lab.kubectl(&["label", "node", "disputed", "lab.test/no-such-node="])?;
    wait_for_daemons(1)?;

    let degraded = [("desiredConfig", &*config), ("currentConfig", "old"), ("state", "Degraded"), ("reason", "drift")];
    annotate(lab, &["disputed"], &degraded)?;
    let waiving = ["upgrade", "disputed", "--ignore-preflight-errors=all"];
    assert_mentions(&failure(lab, &waiving, 3)?, &["Degraded", "drift", "cannot be waived"]);
    annotate(lab, &["disputed"], &[("state", "Done"), ("reason", "")])?;
    fails_saying(lab, &["upgrade", "disputed", "--timeout=5s"], 3, &["machine-config-daemon", &config])?;

    annotate(lab, &["disputed"], &[("state", "Working")])?;
    let mut has_waited = false;
    let is_done = follow(lab, &["upgrade", "disputed"], |event| {
        if event["text"].as_str().is_some_and(|text| text.contains("Working")) {
            has_waited = true;
            annotate(lab, &["disputed"], &[("state", "Done"), ("currentConfig", &config)])?;
        }
        Ok(())
    })?;
    assert!(is_done && has_waited);
    assert_eq!(node.boots()?.len(), 2);
    lab.kubectl(&["label", "node", "disputed", "lab.test/no-such-node-"])?;
    wait_for_daemons(0)
}

fn a_kubelet_that_does_not_come_back_is_explained(lab: &Lab) -> Result<()> {
    let node = joined_node(lab, "spoilt")?;
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/kubernetes/kubelet-env", "KUBELET_LOG_LEVEL=loud\n", 0o644));
    annotate(lab, &["spoilt"], &[("desiredConfig", &lab.set_pool("spoilt", &config)?)])?;

    // Only the inventory has a pull secret.
    node.sh("rm /var/lib/kubelet/config.json")?;
    assert_mentions(&failure(lab, &["upgrade", "spoilt"], 1)?, &["step pull", "pull secret"]);
    let (secret, hosts) = (lab.path("spoilt.json"), lab.path("spoilt.ini"));
    std::fs::write(&secret, lab.pull_secret()?)?;
    std::fs::write(&hosts, format!("[workers]\nspoilt openshift_pull_secret_path={}\n", secret.display()))?;

    let upgrade = ["upgrade", "-i", hosts.to_str().unwrap()];
    assert_mentions(&failure(lab, &upgrade, 1)?, &["step ready", "loud", "lifted its cordon"]);
    let object = node.object()?;
    assert!(!is_cordoned(&object) && object["metadata"]["annotations"][format!("{MCO}/currentConfig")].is_null());
    Ok(())
}

fn a_cancel_during_the_apply_still_reboots_and_holds_for_the_hooks(lab: &Lab) -> Result<()> {
    let node = joined_node(lab, "called-off")?;
    desire_new_config(lab, &["called-off"])?;
    add_hook(&node, "pre-uncordon/10-test", "false")?;
    let is_done = follow(lab, &["upgrade", "called-off"], |event| {
        if event["event"] == "step" && event["step"] == "apply" && event["state"] == "running" {
            lab.okdctl(&["operation", "cancel", event["operation"].as_str().context("no ID")?]).run()?;
        }
        Ok(())
    })?;
    assert!(!is_done && is_cordoned(&node.object()?));
    wait_for("its reboot", || (node.boots()?.len() == 3).then_some(()).context("none yet"))
}

/// Builds packages, each a name and a version, into the node's repository.
fn publish(node: &Node, packages: &[(&str, &str)]) -> Result<()> {
    for (name, version) in packages {
        let spec = format!(
            "Name: {name}\nVersion: {version}\nRelease: 1\nSummary: -\nLicense: -\nBuildArch: noarch\n\
             %description\n%files\n"
        );
        let build = "cat >/tmp/spec; rpmbuild --quiet -bb --define '_rpmdir /srv/repo' /tmp/spec";
        node.command(&["sh", "-ec", build])?.run_with(spec)?;
    }
    node.sh("createrepo_c /srv/repo; systemctl start repo").map(drop)
}

fn packages_come_from_dnf_at_the_clusters_version(lab: &Lab) -> Result<()> {
    let edit = |root: &okdctl_lab::tree::Tree| {
        add_dnf(root)?;
        let server = "[Service]\nType=forking\nExecStart=/bin/busybox httpd -p 127.0.0.1:8080 -h /srv/repo\n";
        root.write("/etc/systemd/system/repo.service", server, 0o644)?;
        root.write("/etc/yum.repos.d/lab.repo", "[lab]\nname=lab\nbaseurl=http://127.0.0.1:8080\ngpgcheck=0\n", 0o644)
    };
    let node = lab.add_node("packaged", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let installed = || node.sh("rpm --query --all --queryformat '%{name}-%{version}\\n' | sort");
    let profile = |packages: &str| ProfileFile::new(&format!("extends: lab\npackages: [{packages}]\n"));
    publish(
        &node,
        &[("cri-o", "1.33.5"), ("openshift-kubelet", "4.18.1"), ("conmon", "2.1"), ("tool", "1.6"), ("tool", "1.60")],
    )?;
    let earlier = profile("cri-o=1.33, openshift-kubelet=4.18.1, conmon, tool=1.6")?;
    lab.okdctl(&["join", "packaged", "-f", earlier.path()]).run()?;
    assert_eq!(installed()?, "conmon-2.1\ncri-o-1.33.5\nopenshift-kubelet-4.18.1\ntool-1.6");

    let present = profile("'cri-o={{ cluster.kubernetes }}', 'openshift-kubelet={{ cluster.release }}', conmon")?;
    let upgrade = ["upgrade", "packaged", "-f", present.path()];
    node.sh("systemctl start repo")?;
    assert_mentions(&failure(lab, &upgrade, 1)?, &["download", "cri-o-1.34"]);
    assert_eq!((node.boots()?.len(), is_cordoned(&node.object()?)), (2, false));

    let kubelets = [("openshift-kubelet", "4.18.2"), ("openshift-kubelet", "4.19.0")];
    publish(&node, &[&[("cri-o", "1.34.1"), ("cri-o", "1.35.0"), ("conmon", "2.2")], &kubelets[..]].concat())?;
    let plan = changing_nothing(lab, &node, &[&upgrade[..], &["--dry-run"]].concat())?;
    assert_mentions(&plan, &["cri-o=1.34", "openshift-kubelet=4.18", "conmon"]);
    assert_eq!(installed()?, "conmon-2.1\ncri-o-1.33.5\nopenshift-kubelet-4.18.1\ntool-1.6");

    // A node that is out of service needs no repository.
    add_hook(&node, "pre-cordon", "systemctl stop repo")?;
    add_hook(&node, "pre-uncordon", "test -e /run/approved")?;
    node.sh("chmod -x /etc/okdctl/hooks/pre-uncordon")?;
    assert_mentions(&failure(lab, &upgrade, 3)?, &["pre-uncordon is not executable"]);
    node.sh("chmod +x /etc/okdctl/hooks/pre-uncordon")?;
    assert_mentions(&failure(lab, &upgrade, 1)?, &["the pre-uncordon hook failed", "stays cordoned"]);
    assert_mentions(&lab.okdctl(&["explain", "packaged"]).outcome()?.text(), &["pre-uncordon hooks", "okdctl upgrade"]);
    assert_eq!(installed()?, "conmon-2.2\ncri-o-1.34.1\nopenshift-kubelet-4.18.2\ntool-1.6");
    assert_eq!((node.boots()?.len(), is_cordoned(&node.object()?)), (3, true));

    node.sh("systemctl start repo; touch /run/approved")?;
    assert!(position(&events(lab, &upgrade)?, "packaged", "pre-uncordon").is_some());
    assert_eq!((node.boots()?.len(), is_cordoned(&node.object()?)), (3, false));
    assert_mentions(&lab.okdctl(&["remove", "packaged", "--yes"]).outcome()?.text(), &["installed packages stay"]);
    Ok(())
}
