//! `okdctl recover` and `okdctl reboot`, and the care that control-plane nodes get.

use anyhow::{Context, Result};
use okdctl_lab::process::in_parallel;
use okdctl_lab::{Lab, Run, wait_for};
use serde_json::json;

use crate::preflight::with_read_only_controller;
use crate::support::{assert_mentions, events, fails_saying, failure};
use crate::workloads::{changing_nothing, is_cordoned, items, joined_nodes, last_position, position};

tests![
    expired_nodes_come_back_with_no_reboot_and_the_control_plane_first,
    reboots_keep_to_the_limit_and_spare_the_control_plane
];

fn make_control_plane(lab: &Lab, names: &[&str]) -> Result<()> {
    lab.kubectl(&[&["label", "node"], names, &["node-role.kubernetes.io/master="]].concat()).map(drop)
}

fn expired_nodes_come_back_with_no_reboot_and_the_control_plane_first(lab: &Lab) -> Result<()> {
    let nodes = joined_nodes(lab, &["lapsed-a", "lapsed-b"])?;
    make_control_plane(lab, &["lapsed-b"])?;
    let (key, mut expired) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::default());
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let expired = expired.self_signed(&key)?.pem() + &key.serialize_pem();
    in_parallel(&nodes, |node| {
        let replace = "systemctl stop kubelet; cd /var/lib/kubelet/pki; tee kubelet-client-current.pem kubelet-server-current.pem";
        node.command(&["sh", "-ec", replace])?.run_with(&expired)?;
        node.reboot()?;
        node.wait_for_agent("online")
    })?;
    let unapproved = || -> Result<usize> {
        let csrs = items(lab, "/apis/certificates.k8s.io/v1/certificatesigningrequests")?;
        let by_token = csrs.iter().filter(|csr| csr["spec"]["username"].to_string().contains("node-bootstrapper"));
        Ok(by_token.filter(|csr| csr["status"] == json!({})).count())
    };
    wait_for("the kubelets to ask with the bootstrap token", || (unapproved()? >= 2).then_some(()).context("too few"))?;
    assert!(nodes[0].ensure_joined().is_err());

    let output = with_read_only_controller(lab, || failure(lab, &["recover", "lapsed-a"], 3))?;
    assert_mentions(&output, &["permissions", "certificatesigningrequests"]);
    assert_mentions(&changing_nothing(lab, &nodes[0], &["recover", "lapsed-a", "--dry-run"])?, &["credential"]);

    let events = events(lab, &["recover", "lapsed-a", "lapsed-b"])?;
    assert!(last_position(&events, "lapsed-b").unwrap() < position(&events, "lapsed-a", "credential").unwrap());
    for node in &nodes {
        node.ensure_joined()?;
        assert_eq!(node.boots()?.len(), 3);
    }
    assert!(unapproved()? >= 2, "a request that anyone could have filed was approved");
    assert_mentions(&changing_nothing(lab, &nodes[0], &["recover", "lapsed-a"])?, &["had not expired"]);
    Ok(())
}

fn reboots_keep_to_the_limit_and_spare_the_control_plane(lab: &Lab) -> Result<()> {
    let names = ["master-a", "master-b"];
    let nodes = joined_nodes(lab, &names)?;
    // Workers, in operations that know nothing of each other.
    let mut spans = in_parallel(&names, |name| {
        let events = events(lab, &["reboot", name])?;
        let started = |step| events[position(&events, name, step).unwrap()]["started"].as_str().unwrap().to_owned();
        Ok(["cordon", "uncordon"].map(started))
    })?;
    spans.sort();
    assert!(spans[0][1] <= spans[1][0], "two operations took two nodes down at once");

    make_control_plane(lab, &names)?;
    let remove = ["remove", "master-a", "--yes", "--ignore-preflight-errors=all"];
    assert_mentions(&failure(lab, &remove, 3)?, &["control-plane node", "cannot be waived"]);
    assert_mentions(&changing_nothing(lab, &nodes[0], &["reboot", "master-a", "--dry-run"])?, &["cordon", "reboot"]);

    // A node that is down already counts.
    lab.kubectl(&["cordon", "master-b"])?;
    wait_for("the controller to see the cordon", || {
        let listed = lab.okdctl(&["get", "nodes", "master-b"]).run()?;
        listed.contains("SchedulingDisabled").then_some(()).context(listed)
    })?;
    fails_saying(lab, &["reboot", "master-a", "--timeout=4s"], 3, &["master-b", "--max-unavailable is 1"])?;
    lab.kubectl(&["uncordon", "master-b"])?;

    let events = events(lab, &["reboot", "master-a", "master-b", "--max-unavailable=2"])?;
    let mut spans = names.map(|name| ["cordon", "uncordon"].map(|step| position(&events, name, step).unwrap()));
    spans.sort();
    assert!(spans[0][1] < spans[1][0], "both were down at once");
    for node in &nodes {
        node.ensure_joined()?;
        assert_eq!((node.boots()?.len(), is_cordoned(&node.object()?)), (4, false));
    }
    Ok(())
}
