//! Whom the real agent and CLI trust, and what a host's name gives it. `controller/tests/access` has the rest.

use std::fs;

use anyhow::Result;
use okdctl_lab::node::Agent;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run, wait_for};
use okdctl_proto::config::{AGENT_CONFIG, AgentConfig, ClientConfig, read_yaml, write_private_yaml};
use serde_json::json;

use crate::support::{assert_mentions, failure};

tests![a_controller_of_another_ca_is_told_nothing, a_renamed_agent_cannot_take_over_a_node];

fn a_controller_of_another_ca_is_told_nothing(lab: &Lab) -> Result<()> {
    // To those who trust this CA alone, the lab's controller is a false one.
    let ca = rcgen::generate_simple_self_signed(["okdctl-controller".to_string()])?.cert.pem();
    let config = serde_json::to_string(&AgentConfig { ca: ca.clone(), ..read_yaml(&lab.agent_config())? })?;
    let edit = |root: &Tree| root.write(AGENT_CONFIG, &config, 0o600);
    let node =
        lab.add_node("wary", NodeOptions { agent: Agent::Installed, edit: Some(&edit), ..Default::default() })?;
    wait_for("the agent to refuse", || node.sh("journalctl -u okdctl-agent | grep 'invalid peer certificate'"))?;
    assert!(lab.list("nodes")?.iter().all(|node| node["name"] != "wary"));

    let mut config: ClientConfig = read_yaml(&lab.admin_config())?;
    config.contexts.values_mut().for_each(|context| context.ca = ca.clone());
    let path = lab.path("wary.yaml");
    write_private_yaml(&path, &config)?;
    let refusal = failure(lab, &["get", "nodes", "--config", path.to_str().unwrap()], 3)?;
    assert_mentions(&refusal, &["invalid peer certificate"]);
    Ok(fs::remove_file(path)?)
}

fn a_renamed_agent_cannot_take_over_a_node(lab: &Lab) -> Result<()> {
    let host = lab.add_node("turncoat", NodeOptions::default())?;
    // The host even has the Node's machine-id.
    let info = json!({"machineID": host.sh("cat /etc/machine-id")?, "bootID": "another"});
    let create = lab.path("coveted.json");
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "coveted"}, "status": {"nodeInfo": info}});
    fs::write(&create, node.to_string())?;
    lab.kubectl(&["create", "--filename", create.to_str().unwrap()])?;
    let uid = lab.get("/api/v1/nodes/coveted")?["metadata"]["uid"].clone();
    host.sh("echo coveted >/etc/hostname; hostname coveted")?;
    wait_for("the new name", || lab.okdctl(&["agent", "label", "coveted", "renamed=yes"]).run())?;

    assert_mentions(&failure(lab, &["join", "coveted", "--ignore-preflight-errors=all"], 3)?, &["is another machine"]);
    for command in [&["recover", "coveted"][..], &["remove", "coveted", "--yes"]] {
        assert_mentions(&failure(lab, command, 3)?, &["never bound to its agent"]);
    }
    let node = lab.get("/api/v1/nodes/coveted")?;
    assert_eq!((&node["metadata"]["uid"], &node["spec"]["unschedulable"]), (&uid, &json!(null)));
    assert_eq!(lab.kubectl(&["get", "csr", "--output=name"])?, "");
    Ok(())
}
