//! Real agents getting in, staying in, and being forgotten.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use okdctl_lab::node::Agent;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};

use crate::support::{assert_mentions, failure};

tests![
    a_clone_with_the_originals_key_is_quarantined,
    a_join_can_wait_for_an_agent_that_waits_for_approval_and_its_name,
    an_ephemeral_host_joins_by_itself_and_is_forgotten_when_gone,
    an_agent_that_was_off_through_expiry_and_a_rotation_comes_back,
];

const CONFIG: &str = "/etc/okdctl/agent.yaml";

fn with_config(lab: &Lab, name: &str, config: &str, agent: Agent) -> Result<Node> {
    lab.add_node(
        name,
        NodeOptions { agent, edit: Some(&|root: &Tree| root.write(CONFIG, config, 0o600)), ..Default::default() },
    )
}

fn listed(lab: &Lab, name: &str) -> Result<Vec<serde_json::Value>> {
    Ok(lab.list("nodes")?.into_iter().filter(|node| node["name"] == name).collect())
}

fn a_clone_with_the_originals_key_is_quarantined(lab: &Lab) -> Result<()> {
    let original = lab.add_node("template", NodeOptions::default())?;
    let (key, machine_id) = (original.sh("cat /var/lib/okdctl/agent.key")?, original.sh("cat /etc/machine-id")?);
    // With the machine-id too, only the original's answer tells them apart.
    let copy = |root: &Tree| {
        root.write("/var/lib/okdctl/agent.key", &key, 0o600).and(root.write("/etc/machine-id", &machine_id, 0o444))
    };
    let clone =
        lab.add_node("copy", NodeOptions { agent: Agent::Installed, edit: Some(&copy), ..Default::default() })?;

    clone.wait_for_agent("quarantined")?;
    clone.sh("systemctl stop okdctl-agent")?;
    assert_eq!(listed(lab, "copy")?[0]["status"], "CloneOf:template");
    assert_eq!(listed(lab, "template")?[0]["boot_id"], original.boot_id()?);
    assert_mentions(&failure(lab, &["join", "copy"], 3)?, &["no agent is called copy"]);

    clone.sh("rm /var/lib/okdctl/agent.key; systemctl restart okdctl-agent")?;
    clone.wait_for_agent("online")?;
    assert_mentions(&failure(lab, &["check", "copy"], 3)?, &["machine-id", "template"]);
    assert_eq!(original.sh("journalctl -u okdctl-agent | grep -c 'connected to'")?, "1");
    Ok(())
}

fn a_join_can_wait_for_an_agent_that_waits_for_approval_and_its_name(lab: &Lab) -> Result<()> {
    assert_mentions(&failure(lab, &["join", "named-late", "--wait-for-agent", "2m"], 2)?, &["--wait-for-agent=2m"]);
    std::thread::scope(|scope| {
        let join = scope.spawn(|| lab.okdctl(&["join", "named-late", "--wait-for-agent=2m"]).run());
        let node = lab.add_node_without_token("nameless")?;
        let id = listed(lab, "nameless")?[0]["agent_id"].as_str().unwrap().to_string();
        wait_for("the agent to name its ID", || {
            node.sh(&format!("systemctl status okdctl-agent | grep 'approve {id}'"))
        })?;
        lab.okdctl(&["agent", "approve", &id]).run()?;
        node.wait_for_agent("online")?;
        lab.okdctl(&["agent", "label", "nameless", "came=late"]).run()?;

        node.sh("echo named-late > /etc/hostname; hostname named-late")?;
        assert_mentions(&join.join().unwrap()?, &["named-late: Ready"]);
        assert_eq!(lab.okdctl(&["get", "nodes", "-l", "came=late", "-o", "name"]).run()?, "named-late");
        Ok(())
    })
}

fn an_ephemeral_host_joins_by_itself_and_is_forgotten_when_gone(lab: &Lab) -> Result<()> {
    let token = [
        "token",
        "create",
        "--uses",
        "2",
        "--auto-join",
        "worker",
        "--ephemeral",
        // Longer than the restart below takes.
        "8s",
        "--name-pattern",
        "scaled-*",
        "-o",
        "agent-config",
    ];
    assert_mentions(&failure(lab, &["token", "create", "--ephemeral=0"], 2)?, &["first reboot"]);
    let config = lab.okdctl(&token).run()? + "\n";
    let automatic_join = |state: &str, count: usize| {
        wait_for("an automatic join", || {
            let all = lab.list("operations")?;
            let ended = all
                .iter()
                .filter(|one| one["kind"] == "join" && one["nodes"][0] == "scaled-1" && one["state"] == state);
            ensure!(ended.filter(|one| one["requested_by"] == "controller").count() >= count, "{all:?}");
            Ok(())
        })
    };
    let first = with_config(lab, "scaled-1", &config, Agent::Online)?;
    automatic_join("done", 1)?;
    first.ensure_joined()?;
    let first_uid = first.object()?["metadata"]["uid"].clone();

    // Its successor takes no Node that exists, and the Node outlasts its agent while it is Ready.
    first.remove()?;
    let gone = Instant::now();
    let second = with_config(lab, "scaled-1", &config, Agent::Online)?;
    automatic_join("refused", 1)?;
    std::thread::sleep(Duration::from_secs(10).saturating_sub(gone.elapsed()));
    assert_eq!(second.object()?["metadata"]["uid"], first_uid);
    // As the node controller would, most of a minute from now.
    let silent = r#"{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}"#;
    lab.kubectl(&["patch", "node", "scaled-1", "--subresource=status", "-p", silent])?;

    automatic_join("done", 2)?;
    second.ensure_joined()?;
    assert_eq!(listed(lab, "scaled-1")?.len(), 1);

    lab.okdctl(&["remove", "scaled-1", "--yes"]).run()?;
    second.sh("systemctl restart okdctl-agent")?;
    second.wait_for_agent("online")?;
    // A newcomer's automatic check shows that the controller has looked at its agents since.
    let create = ["token", "create", "--auto-join", "passing", "-o", "agent-config"];
    assert_mentions(&failure(lab, &create, 3)?, &["no MachineConfigPool passing", "infra"]);
    lab.set_pool("passing", &lab.worker_config()?)?;
    let witness = lab.okdctl(&create).run()? + "\n";
    lab.kubectl(&["delete", "machineconfigpool", "passing"])?;
    with_config(lab, "witness", &witness, Agent::Online)?;
    wait_for("the newcomer's check", || {
        lab.list("operations")?.iter().any(|one| one["nodes"][0] == "witness").then_some(()).context("none yet")
    })?;
    assert_eq!(lab.list("operations")?.iter().rfind(|one| one["nodes"][0] == "scaled-1").unwrap()["kind"], "remove");
    Ok(())
}

/// With a controller of its own, since the lab's images hold the other one's CA.
fn an_agent_that_was_off_through_expiry_and_a_rotation_comes_back(lab: &Lab) -> Result<()> {
    let state = tempfile::tempdir()?;
    let controller = lab.daemon("short-lived");
    let mut serve = lab.command("okdctl-controller");
    serve.args([
        "serve",
        "--listen=[::]:7543",
        "--advertise",
        okdctl_lab::network::SERVICES_IPV4,
        "--kubeconfig=/nowhere",
        "--agent-certificate-life=3s",
    ]);
    controller.start(serve.arg("--state-dir").arg(state.path()))?;
    let okdctl = |arguments: &[&str]| lab.okdctl(arguments).env("OKDCTL_CONFIG", state.path().join("admin.yaml")).run();
    let await_online =
        || wait_for("the agent", || okdctl(&["get", "nodes"])?.contains("online").then_some(()).context("it is away"));
    let outcome = (|| {
        let config = controller.wait_until(|| okdctl(&["token", "create", "-o", "agent-config"]))? + "\n";
        let node = with_config(lab, "sleeper", &config, Agent::Installed)?;
        await_online()?;
        node.sh("systemctl stop okdctl-agent")?;
        wait_for("its certificate to expire", || node.sh("! openssl x509 -checkend 0 -in /var/lib/okdctl/agent.crt"))?;
        node.stop()?;

        okdctl(&["ca", "rotate"])?;
        assert_mentions(&okdctl(&["ca", "status"])?, &["sleeper"]);
        ensure!(okdctl(&["ca", "retire"]).is_err(), "a straggler was locked out unasked");
        node.start()?;
        await_online()?;
        okdctl(&["ca", "retire"])?;
        node.sh("systemctl stop okdctl-agent")?;
        wait_for("the agent to leave", || {
            okdctl(&["get", "nodes"])?.contains("offline").then_some(()).context("it is there")
        })?;
        node.sh("systemctl start okdctl-agent")?;
        await_online()
    })();
    controller.kill()?;
    outcome
}
