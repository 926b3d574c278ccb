//! Clones of a golden image.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use okdctl_lab::node::Agent;
use okdctl_lab::process::in_parallel;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run, wait_for};

tests![three_clones_become_three_workers_with_no_command];

const CONFIG: &str = "/etc/okdctl/agent.yaml";

fn three_clones_become_three_workers_with_no_command(lab: &Lab) -> Result<()> {
    let config = lab.okdctl(&["token", "create", "--uses=3", "--auto-join=worker", "-o", "agent-config"]).run()?;
    let clones = in_parallel(&[("copy-1", false), ("copy-2", false), ("copy-late", true)], |&(name, is_late)| {
        let edit = |root: &Tree| {
            // What the lab gives other nodes. The sealed image's empty machine-id then shows.
            ["/etc/machine-id", CONFIG].iter().try_for_each(|path| fs::remove_file(root.path(path)))?;
            if is_late { Ok(()) } else { root.write(CONFIG, &config, 0o600) }
        };
        let clone =
            lab.add_node(name, NodeOptions { agent: Agent::Installed, edit: Some(&edit), ..Default::default() })?;
        if is_late {
            wait_for("the agent to miss its config", || {
                clone.sh("systemctl status okdctl-agent | grep 'waiting for'")
            })?;
            clone.command(&["install", "--mode=600", "/dev/stdin", CONFIG])?.run_with(&config)?;
        }
        Ok(clone)
    })?;

    let (mut machine_ids, mut keys) = (BTreeSet::new(), BTreeSet::new());
    for clone in &clones {
        wait_for(&format!("{} to join", clone.name()), || clone.ensure_joined())?;
        let machine_id = clone.sh("cat /etc/machine-id")?;
        assert_eq!(clone.object()?["status"]["nodeInfo"]["machineID"], machine_id);
        assert_eq!(clone.boots()?.len(), 2);
        machine_ids.insert(machine_id);
        keys.insert(clone.sh("sha256sum /var/lib/okdctl/agent.key")?);
    }
    assert_eq!((machine_ids.len(), keys.len()), (3, 3));
    wait_for("the joins to end", || {
        let mut joins = lab.list("operations")?;
        joins.retain(|operation| operation.to_string().contains("\"copy-"));
        ensure!(joins.len() == 3 && joins.iter().all(|join| join["state"] == "done"), "{joins:?}");
        Ok(())
    })
}
