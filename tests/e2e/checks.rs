//! The preflight checks. Those that a container cannot fail have unit tests in the controller.

use anyhow::{Context, Result};
use okdctl_lab::cluster::MCO_API;
use okdctl_lab::network::SERVICES_IPV4;
use okdctl_lab::standins::mcs::Fault;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions, Run, install, wait_for};
use serde_json::json;

use crate::preflight::{Report, set, set_for_now, snapshot, with_read_only_controller};
use crate::support::{assert_mentions, failure};
use crate::workloads::assert_same_lines;

tests![
    all_faults_are_reported_together_and_nothing_is_touched,
    each_way_of_not_reaching_a_server_is_told_apart,
    a_wrong_clock_is_measured,
    hosts_called_localhost_are_told_apart_and_refused,
    the_controllers_missing_permissions_are_listed,
];

fn all_faults_are_reported_together_and_nothing_is_touched(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/machine-id", "0123456789abcdef0123456789abcdef\n", 0o444);
    let node = lab.add_node("unfit", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let sound = Report::of(lab, &["check", "unfit"], 0)?;
    assert_eq!(sound.checks().len(), 27, "all of a join's checks but the two for CoreOS");

    let twin = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "clone"},
        "status": {"nodeInfo": {"machineID": "0123456789abcdef0123456789abcdef"}},
    });
    lab.command("kubectl").args(["create", "--validate=false", "-f", "-"]).run_with(twin.to_string())?;
    let rendered = format!("{MCO_API}/machineconfigs/{}", lab.set_pool("strict", &lab.worker_config()?)?);
    let other_cgroups = node.sh("test -e /sys/fs/cgroup/cgroup.controllers && echo 0 || echo 1")?;
    set(lab, &rendered, "/spec/fips", &json!(true))?;
    set(
        lab,
        &rendered,
        "/spec/kernelArguments",
        &json!([format!("systemd.unified_cgroup_hierarchy={other_cgroups}")]),
    )?;
    node.sh(r#"
        rm /usr/bin/podman /usr/bin/kubelet /usr/bin/containerd /etc/os-release
        printf '#!/bin/sh\necho Kubernetes v1.20.3\n' >/usr/bin/kubelet
        printf '#!/bin/sh\nexit 127\n' >/usr/bin/containerd
        chmod +x /usr/bin/kubelet /usr/bin/containerd
        printf 'ID=arch\nPRETTY_NAME="Arch Linux"\n' >/etc/os-release
        mkdir -p /etc/kubernetes; touch /etc/kubernetes/admin.conf
        echo other-name >/etc/hostname
        echo 'swapon /swapfile' >/etc/rc.local
        echo 'net.ipv4.ip_forward = 0' >/etc/sysctl.d/99-zz-hardening.conf
        systemd-run --socket-property=ListenStream=10250 true"#)?;
    wait_for("the cluster to settle the clone", || {
        let report = Report::of(lab, &["check", "unfit"], 3)?;
        report.with("failed").contains(&"machine-id").then_some(()).context("the controller has not seen it")
    })?;
    // The cluster's own controllers go on writing to a Node.
    let without_clone = || -> Result<Vec<_>> {
        Ok(snapshot(lab, &node)?.into_iter().filter(|fact| !fact.contains(r#""name":"clone""#)).collect())
    };
    let before = without_clone()?;

    let expected: [(&str, &[&str]); 12] = [
        ("cgroups", &["the host has cgroup", "systemd.unified_cgroup_hierarchy"]),
        ("fips", &["off, and on in the cluster"]),
        ("hostname-holds", &["unfit now", "other-name at boot"]),
        ("kubelet", &["kubelet 1.20, with Kubernetes 1.34"]),
        ("kubelet-port", &["10250 is in use"]),
        ("leftovers", &["/etc/kubernetes/admin.conf"]),
        ("machine-id", &["the Node clone"]),
        ("os", &["Arch Linux is none of: debian"]),
        ("podman", &["not installed"]),
        ("runtime", &["containerd --version", "127"]),
        ("swap-returns", &["/etc/rc.local"]),
        ("sysctl-override", &["99-zz-hardening.conf sets net.ipv4.ip_forward=0"]),
    ];
    let ids = expected.map(|(id, _)| id);
    let refused = Report::of(lab, &["join", "unfit", "--pool", "strict"], 3)?;
    assert_eq!(refused.with("failed"), ids);
    for (id, phrases) in expected {
        sound.assert_check(id, "passed", &[]);
        refused.assert_check(id, "failed", phrases);
    }
    assert_mentions(&failure(lab, &["join", "unfit", "--pool", "strict"], 3)?, &ids);

    let waiving =
        |ids, code| Report::of(lab, &["check", "unfit", "--pool=strict", "--ignore-preflight-errors", ids], code);
    let some = waiving("OS, fips", 3)?;
    assert_eq!((some.with("waived"), some.with("failed").len()), (vec!["fips", "os"], ids.len() - 2));
    let all = waiving("all", 0)?;
    assert!(ids.iter().all(|id| all.with("waived").contains(id)));
    assert_mentions(&failure(lab, &["check", "unfit", "--ignore-preflight-errors=fisp"], 2)?, &["fisp", "fips"]);

    Report::of(lab, &["check", "unfit", "--pool=nope"], 3)?.assert_check(
        "pool",
        "failed",
        &["no MachineConfigPool nope", "infra"],
    );
    let both = ["join", "unfit", "--pool=strict", "--label=node-role.kubernetes.io/infra="];
    Report::of(lab, &both, 3)?.assert_check("pool", "failed", &["infra as well as strict"]);
    assert_mentions(&failure(lab, &["check", "unfit", "--mcs-url=https://mcs?a=b"], 2)?, &["must be a server"]);
    let server = format!("--mcs-url=https://{SERVICES_IPV4}:22623/config");
    for master in ["--pool=master", &format!("{server}/master"), &format!("{server}/master/?a=b")] {
        let refused = Report::of(lab, &["join", "unfit", master, "--ignore-preflight-errors=all"], 3)?;
        refused.assert_check("pool", "failed", &["control plane", "cannot be waived"]);
    }
    assert_mentions(
        &failure(lab, &["join", "unfit", "--label=node-role.kubernetes.io/master="], 2)?,
        &["control plane"],
    );
    assert_same_lines(&before, &without_clone()?);
    Ok(())
}

fn each_way_of_not_reaching_a_server_is_told_apart(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/hosts", "127.0.0.1 localhost\n", 0o644);
    lab.add_node("no-dns", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let by_address = Report::of(lab, &["check", "no-dns"], 0)?;
    by_address.assert_check("api", "passed", &[SERVICES_IPV4, "direct"]);
    by_address.assert_check("mcs", "passed", &["verified TLS", "direct"]);

    let refused = |options: &[&str]| Report::of(lab, &[&["check", "no-dns"], options].concat(), 3);
    for (port, phrases) in [(22624, ["TCP fault", "refused"]), (6443, ["TLS fault", "not signed by the CA"])] {
        let report = refused(&["--mcs-url", &format!("https://{SERVICES_IPV4}:{port}")])?;
        assert_eq!(report.with("failed"), ["mcs"]);
        report.assert_check("mcs", "failed", &phrases);
    }
    for (fault, phrases) in [
        (Fault::Status(404), ["HTTP fault", "404"]),
        (Fault::Body("<html>Sign in</html>".into()), ["the answer of", "Ignition"]),
        (Fault::Body(r#"{"ignition":{"version":"9.0.0"}}"#.into()), ["the answer of", "9.0.0"]),
    ] {
        lab.set_mcs_fault(Some(fault))?;
        refused(&[])?.assert_check("mcs", "failed", &phrases);
    }
    lab.set_mcs_fault(None)?;
    {
        let ca = json!(lab.certificate("registry-ca")?);
        let _rotated = set_for_now(lab, "/api/v1/namespaces/kube-system/configmaps/root-ca", "/data/ca.crt", ca)?;
        refused(&[])?.assert_check("mcs", "failed", &["TLS fault", "not signed by the CA", "rotation"]);
    }

    let infrastructure = "/apis/config.openshift.io/v1/infrastructures/cluster";
    let _no_address = set_for_now(lab, infrastructure, "/status/platformStatus", json!({"type": "None"}))?;
    let by_name = refused(&[])?;
    by_name.assert_check("api", "failed", &["DNS fault", "api-int.lab.test does not resolve", "/etc/hosts"]);
    by_name.assert_check("mcs", "failed", &["DNS fault"]);
    let overridden = refused(&["--mcs-url", &format!("https://{SERVICES_IPV4}:22623/config/infra")])?;
    assert_eq!(overridden.with("failed"), ["api"]);
    overridden.assert_check("pool", "passed", &["infra serves rendered-infra-"]);
    Ok(())
}

fn a_wrong_clock_is_measured(lab: &Lab) -> Result<()> {
    let library = install::faketime()?;
    let edit = |root: &Tree| root.copy(&library, "/usr/lib/faketime.so");
    let node = lab.add_node("untimely", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let check_at = |time: &str| {
        node.sh(&format!(
            "systemctl stop okdctl-agent; cd /etc/systemd/system; mkdir -p okdctl-agent.service.d
             echo '[Service]\nEnvironment=LD_PRELOAD=/usr/lib/faketime.so DONT_FAKE_MONOTONIC=1 \"FAKETIME={time}\"' \
                 >okdctl-agent.service.d/clock.conf
             systemctl daemon-reload"
        ))?;
        node.wait_for_agent("offline")?;
        node.sh("systemctl start okdctl-agent")?;
        node.wait_for_agent("online")?;
        Report::of(lab, &["check", "untimely"], 3)
    };
    // The half minutes leave room for the round trip, which is taken off the offset.
    for (time, phrases) in [("+150", ["is 2m", "ahead of"]), ("-21630", ["is 6h", "behind"])] {
        let report = check_at(time)?;
        assert_eq!(report.with("failed"), ["clock"]);
        report.assert_check("clock", "failed", &phrases);
    }
    let report = check_at("@1970-01-02 00:00:00")?;
    report.assert_check("clock", "failed", &["years", "behind"]);
    report.assert_check("mcs", "failed", &["TLS fault", "is valid from", "clock says 1970-01-02"]);
    Ok(())
}

fn hosts_called_localhost_are_told_apart_and_refused(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/hostname", "localhost.localdomain\n", 0o644);
    let options = NodeOptions { edit: Some(&edit), agent: okdctl_lab::node::Agent::Installed, ..Default::default() };
    let nodes = lab.add_nodes(&["nameless-1", "nameless-2"], options)?;
    let addresses = [nodes[0].ipv4(), nodes[1].ipv4()];
    wait_for("both agents", || {
        let online = lab.list("nodes")?.into_iter().filter(|node| node["agent"] == "online");
        (online.filter(|node| node["name"] == "localhost.localdomain").count() == 2).then_some(()).context("not two")
    })?;
    assert_mentions(&failure(lab, &["join", "localhost"], 3)?, &["could be any of", &addresses[0], &addresses[1]]);

    let report = Report::of(lab, &["join", &addresses[0]], 3)?;
    report.assert_check("name", "failed", &["localhost.localdomain", "hostnamectl set-hostname"]);
    report.assert_check("name-taken", "failed", &[&addresses[1]]);

    nodes[0].sh("echo named-at-last >/etc/hostname; hostname named-at-last")?;
    Report::of(lab, &["check", &addresses[0]], 0)?.assert_check("name", "passed", &["named-at-last"]);
    Ok(())
}

fn the_controllers_missing_permissions_are_listed(lab: &Lab) -> Result<()> {
    let node = lab.add_node("unserved", NodeOptions::default())?;
    with_read_only_controller(lab, || is_refused_for_permissions(lab, &node))
}

fn is_refused_for_permissions(lab: &Lab, node: &Node) -> Result<()> {
    let before = snapshot(lab, node)?;
    let report = Report::of(lab, &["join", "unserved", "--replace", "--yes"], 3)?;
    assert_eq!(report.with("failed"), ["permissions"]);
    let lacking = [
        "create certificatesigningrequests",
        "approve signers kubernetes.io/kubelet-serving",
        "patch nodes",
        "delete nodes",
    ];
    report.assert_check("permissions", "failed", &lacking);

    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/reader";
    set(lab, role, "/rules/0/apiGroups", &json!(["", "apps", "certificates.k8s.io", "config.openshift.io"]))?;
    let unread = wait_for("the role to narrow", || {
        let outcome = lab.okdctl(&["join", "unserved"]).outcome()?;
        let shown = outcome.text();
        shown.contains("MachineConfigPools").then_some(outcome).context(shown)
    })?;
    assert_mentions(&unread.text(), &["forbidden"]);
    assert_eq!(unread.code, Some(3), "{}", unread.text());
    assert_same_lines(&before, &snapshot(lab, node)?);
    Ok(())
}
