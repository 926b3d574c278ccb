//! What must hold whatever befalls an operation.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use okdctl_lab::standins::machine::{FSTAB, Machine, NODES};
use okdctl_lab::tree::walk;
use okdctl_proto::v1::NodeInfo;
use serde_json::Value;

use crate::cluster::SECRET;
use crate::scenario::Command;
use crate::world::World;

pub fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

/// After every round.
pub fn always(world: &World) -> Result<()> {
    let objects = world.cluster.objects.borrow();
    let mut taken_down = 0;
    for machine in world.nodes.iter().map(|node| &node.machine) {
        let state = machine.state();
        ensure!(state.abuses.is_empty(), "{}: {:?}", machine.name, state.abuses);
        ensure!(state.reboots_ordered <= 1, "{} was told to reboot in {} boots", machine.name, state.reboots_ordered);
        let node = objects.all.get(&format!("/api/v1/nodes/{}", machine.name));
        taken_down += usize::from(node.is_some_and(|node| is_cordoned(node) || *machine.reboot_is_ordered.borrow()));
    }
    ensure!(taken_down <= 1, "two nodes are taken down at once");
    Ok(())
}

/// No node was cordoned while the cluster had another as down.
pub fn cordons_took_turns(world: &World) -> Result<()> {
    let mut nodes = BTreeMap::new();
    for (_, event) in world.cluster.objects.borrow().history.iter().filter(|(collection, _)| collection == NODES) {
        let (node, name) = (&event["object"], event["object"]["metadata"]["name"].to_string());
        if is_cordoned(node) && !nodes.remove(&name).as_ref().is_some_and(is_cordoned) {
            let is_down = |other: &&Value| is_cordoned(other) || other["status"]["conditions"][0]["status"] != "True";
            // A node that is down already adds nothing by being cordoned.
            ensure!(
                !nodes.values().any(|other| is_down(&other)) || node["status"]["conditions"][0]["status"] != "True",
                "{name} was cordoned while another node was down"
            );
        }
        match event["type"] == "DELETED" {
            true => nodes.remove(&name),
            false => nodes.insert(name, node.clone()),
        };
    }
    Ok(())
}

/// Once an operation has ended, in any way, and the fault has passed.
pub fn nothing_is_left(world: &World, listed: &[NodeInfo]) -> Result<()> {
    for node in listed {
        ensure!(node.operation.is_empty(), "{} is still locked by {}", node.name, node.operation);
        ensure!(
            !world.cluster.node(&node.name).is_some_and(|node| is_cordoned(&node)),
            "{} is still cordoned",
            node.name
        );
    }
    for machine in world.nodes.iter().map(|node| &node.machine) {
        for (path, content) in files(machine, "/")? {
            let name = path.to_string_lossy();
            ensure!(!name.contains("/.okdctl-") && !name.contains("okdctl-dnf-"), "{name} is left over");
            ensure!(!path.starts_with("run/okdctl"), "{name} is left over");
            ensure!(!path.ends_with("journal.json"), "the agent still has a journal of the operation");
            ensure!(
                !content.contains(SECRET) || path.ends_with("var/lib/kubelet/config.json"),
                "{name} holds the pull secret"
            );
            ensure!(!content.is_empty() || path.starts_with("usr/bin"), "{name} is empty");
        }
        ensure!(FSTAB.lines().all(|line| machine.read("/etc/fstab").contains(line)), "fstab has lost a line");
    }
    Ok(())
}

/// Once the command has succeeded. `etc` is each host's before its join.
pub fn work_is_done(world: &World, command: Command, etc: &[BTreeMap<PathBuf, String>]) -> Result<()> {
    for (machine, before) in world.nodes.iter().map(|node| &node.machine).zip(etc) {
        let (name, node) = (&machine.name, world.cluster.node(&machine.name));
        if command == Command::Remove {
            ensure!(node.is_none() && !machine.kubelet_runs(), "{name} is still a node");
            let after = files(machine, "/etc")?;
            ensure!(after == *before, "{name}'s /etc was {before:#?}, and is {after:#?}");
            ensure!(
                files(machine, "/var/lib/kubelet").unwrap_or_default().is_empty(),
                "{name} keeps the cluster's secrets"
            );
            continue;
        }
        let (node, version) =
            (node.context("it has no Node")?, if command == Command::Join { "first" } else { "second" });
        ensure!(node["status"]["conditions"][0]["status"] == "True", "{name} is not Ready");
        ensure!(
            node["status"]["nodeInfo"]["bootID"] == machine.read("/proc/sys/kernel/random/boot_id"),
            "{name}'s Ready is stale"
        );
        ensure!(machine.read("/usr/local/bin/script.sh") == version, "{name} does not have the {version} config");
        ensure!(!machine.read("/proc/swaps").contains("/dev/"), "{name} has swap");
        ensure!(machine.read("/proc/sys/net/ipv4/ip_forward") == "1", "{name} does not forward");
        let state = machine.state();
        ensure!(state.installed == state.on_offer, "{name}'s packages are behind");
        ensure!(!state.needs_reboot, "{name} has not booted into its changes");
    }
    Ok(())
}

/// Each file's content and each link's target.
pub fn files(machine: &Machine, folder: &str) -> Result<BTreeMap<PathBuf, String>> {
    let paths = walk(&machine.root.path(folder))?.into_iter().filter(|path| path.is_symlink() || !path.is_dir());
    let content = |path: &PathBuf| {
        fs::read_link(path).map(|target| target.display().to_string()).or_else(|_| fs::read_to_string(path))
    };
    paths.map(|path| Ok((path.strip_prefix(&machine.root.0)?.into(), content(&path)?))).collect()
}
