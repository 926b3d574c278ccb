//! Many nodes in one command, and many commands on one node.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result};
use okdctl_lab::standins::mcs::Fault;
use okdctl_lab::{Lab, NodeOptions, wait_for};
use serde_json::Value;

use crate::preflight::Report;
use crate::support::{assert_mentions, failure};

tests![bad_nodes_are_grouped_bounded_and_hold_up_no_other, a_second_operator_joins_the_first_or_is_refused];

fn bad_nodes_are_grouped_bounded_and_hold_up_no_other(lab: &Lab) -> Result<()> {
    let nodes = lab.add_nodes(&["bad-1", "bad-2", "good-3", "good-30"], NodeOptions::default())?;
    for bad in &nodes[..2] {
        bad.sh("mkdir -p /var/lib/etcd/member")?;
    }
    let bounded = ["join", "bad-1", "bad-2", "good-3", "--parallel=1", "--max-failures=2"];
    assert_eq!(Report::of(lab, &bounded, 3)?.ends(), ["bad-1=refused", "bad-2=refused", "good-3=skipped"]);
    assert_mentions(
        &failure(lab, &bounded, 3)?,
        &["bad-1, bad-2 refused at step check", "leftovers", "--max-failures"],
    );
    assert_eq!(lab.mcs_requests_from(&nodes[2].ipv4()), 0);
    let checked = Report::of(lab, &["check", "good-3", "GOOD-3.example.com", "bad-2", "godo-30"], 3)?;
    assert_eq!(checked.ends(), ["bad-2=refused", "godo-30=refused", "good-3=unchanged"]);

    let folder = tempfile::tempdir()?;
    let inventory = folder.path().join("hosts");
    let text = format!(
        "\u{feff}[all:vars]\r\nopenshift_fancy=1\r\n[new_workers]\r\nBAD-[1:1] # hangs\r\n\
         good-3 openshift_node_machineconfigpool=\"infra\"\r\nalias ansible_host={}\r\n[workers]\r\nbad-2\r\n",
        nodes[3].ipv4()
    );
    fs::write(&inventory, text)?;
    nodes[0].sh("systemctl kill --signal=STOP okdctl-agent")?;
    let mut join = lab.okdctl(&["join", "--label=rack=r3", "--parallel=3", "-i", inventory.to_str().unwrap()]);
    let join = join.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    for good in &nodes[2..] {
        wait_for("the others to join while one hangs", || good.ensure_joined())?;
    }
    nodes[0].sh("systemctl kill --signal=CONT okdctl-agent")?;
    let output = join.wait_with_output()?;
    let shown = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(output.status.code(), Some(1), "{shown}");
    assert_mentions(&shown, &["openshift_fancy is not honoured", "bad-1 refused", "3 nodes", "2 done"]);

    assert_eq!(Report::of(lab, &["join", "-l", "rack=r3"], 0)?.ends(), ["good-3=unchanged", "good-30=unchanged"]);
    assert_eq!(Report::of(lab, &["check", "-l", "rack=r3,node-role.kubernetes.io/infra"], 0)?.ends().len(), 1);
    assert_mentions(&failure(lab, &["join", "-l", "rack=none"], 3)?, &["no node matches"]);
    Ok(())
}

fn a_second_operator_joins_the_first_or_is_refused(lab: &Lab) -> Result<()> {
    let node = lab.add_node("contested", NodeOptions::default())?;
    lab.set_mcs_fault(Some(Fault::Stall))?;
    let start = || -> Result<_> {
        let mut join = lab.okdctl(&["join", "contested", "-o", "json"]).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(join.stdout.take().unwrap()).lines();
        let first: Value = serde_json::from_str(&lines.next().context("no event")??)?;
        Ok((join, lines, first["operation"].as_str().unwrap().to_owned()))
    };
    let (first, second) = (start()?, start()?);
    assert_eq!(first.2, second.2);
    assert_mentions(&failure(lab, &["join", "contested", "--pool=infra"], 3)?, &["busy", &first.2]);
    assert_mentions(&failure(lab, &["remove", "contested", "--yes"], 3)?, &["busy", &first.2]);

    lab.set_mcs_fault(None)?;
    for (mut join, lines, _) in [first, second] {
        let shown = lines.collect::<Result<String, _>>()?;
        assert!(join.wait()?.success(), "{shown}");
    }
    assert_eq!(node.boots()?.len(), 2);
    node.ensure_joined()
}
