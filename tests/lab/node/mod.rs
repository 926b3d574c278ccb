//! The machines that are joined to the cluster.

mod container;
pub mod gates;
mod image;
mod root;
mod ssh;
mod vm;

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::MCO_GROUP;
use crate::daemon::Daemon;
use crate::network::Slot;
use crate::process::in_parallel;
use crate::tree::Tree;
use crate::{Lab, Run, wait_for};

/// The host's ID for root in a container node.
pub(crate) const UID_BASE: u32 = 1 << 28;

type Edit<'a> = &'a (dyn Fn(&Tree) -> Result<()> + Sync);

#[derive(Clone, Copy, Default)]
pub struct NodeOptions<'a> {
    /// A virtual machine with a kernel of its own, swap and SELinux, in place of a container.
    pub vm: bool,
    /// Behaves like a CoreOS boot image: no kubelet until it boots the pool's OS image.
    pub coreos: bool,
    /// A package-based node runs the machine-config-daemon's DaemonSet too, as every CoreOS node does.
    pub runs_daemon: bool,
    pub agent: Agent,
    /// Gives a container sshd and Python, for Ansible.
    pub ssh: bool,
    /// Changes the node's files before its first boot.
    pub edit: Option<Edit<'a>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Agent {
    /// Adding the node waits until the controller lists it as online.
    #[default]
    Online,
    /// Installed and enabled, but not waited for.
    Installed,
    Absent,
}

#[derive(Clone, Debug)]
pub struct Node {
    lab: Lab,
    name: String,
    hardware: Hardware,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Hardware {
    slot: Slot,
    vm: bool,
}

impl Lab {
    /// Boots a new machine, whose hostname is `name`.
    pub fn add_node(&self, name: &str, mut options: NodeOptions) -> Result<Node> {
        ensure!(!name.contains('/') && !name.starts_with('.'), "{name:?} cannot name a node");
        if !self.agent_config().exists() {
            options.agent = Agent::Absent;
        }
        let hardware = Hardware { slot: self.take_slot()?, vm: options.vm };
        let node = Node { lab: self.clone(), name: name.into(), hardware };
        fs::create_dir(node.path("")).with_context(|| format!("adding node {name}"))?;
        fs::write(node.path("hardware.json"), serde_json::to_vec(&hardware)?)?;

        let files = Tree(node.path("files"));
        node.write_root(&files, &options)?;
        if options.vm { node.create_vm(&files) } else { files.shift_owners(UID_BASE) }?;
        node.start()?;
        if options.agent == Agent::Online {
            node.wait_for_agent("online")?;
        }
        Ok(node)
    }

    /// Boots several at once.
    pub fn add_nodes(&self, names: &[impl AsRef<str> + Sync], options: NodeOptions) -> Result<Vec<Node>> {
        in_parallel(names, |name| self.add_node(name.as_ref(), options))
    }

    pub fn add_vm(&self, name: &str) -> Result<Node> {
        self.add_node(name, NodeOptions { vm: true, ..Default::default() })
    }

    pub fn node(&self, name: &str) -> Result<Node> {
        let hardware = fs::read(self.path(format!("nodes/{name}/hardware.json")));
        let hardware = serde_json::from_slice(&hardware.with_context(|| format!("the lab has no node {name:?}"))?)?;
        Ok(Node { lab: self.clone(), name: name.into(), hardware })
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        fs::read_dir(self.path("nodes"))?.map(|entry| self.node(&entry?.file_name().to_string_lossy())).collect()
    }
}

impl Node {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn ipv4(&self) -> String {
        self.hardware.slot.ipv4()
    }

    pub fn ipv6(&self) -> String {
        self.hardware.slot.ipv6()
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.lab.path("nodes").join(&self.name).join(relative)
    }

    /// The process that is the node's power supply. Its log is the console.
    fn power(&self) -> Daemon {
        self.lab.daemon(&format!("node-{}", self.name))
    }

    /// Powers the node on, and waits until it has booted.
    pub fn start(&self) -> Result<()> {
        if self.hardware.vm { self.start_vm() } else { self.start_container() }?;
        self.wait_for_boot()
    }

    pub fn wait_for_boot(&self) -> Result<()> {
        self.power().wait_until(|| self.sh("systemctl is-active multi-user.target")).map(drop)
    }

    /// Shuts down in good order.
    pub fn stop(&self) -> Result<()> {
        // The shutdown may end the command before it can report success.
        self.command(&["systemctl", "poweroff", "--no-block"])?.outcome()?;
        self.power().wait_for_exit()
    }

    /// Ends every process at once, and loses `/run`. Only a VM also loses what it has not yet written to disk.
    pub fn cut_power(&self) -> Result<()> {
        // Init goes first, and the kernel ends the rest, so that none sees another die and reports it.
        if let Some(init) = self.container_init() {
            init.signal(Signal::SIGKILL);
        }
        self.power().kill()?;
        self.lab.remove_node_cgroups(&self.name)
    }

    /// Reboots in good order, and waits until the node is back.
    pub fn reboot(&self) -> Result<()> {
        let before = self.boot_id()?;
        self.command(&["systemctl", "reboot", "--no-block"])?.outcome()?;
        self.power().wait_until(|| (self.boot_id()? != before).then_some(()).context("it is in the same boot"))?;
        self.wait_for_boot()
    }

    /// Destroys the machine. The cluster and the controller are not told.
    pub fn remove(self) -> Result<()> {
        self.cut_power()?;
        self.remove_port(self.lab.command("ip"))?;
        Ok(fs::remove_dir_all(self.path(""))?)
    }

    /// The node's end of its cable, at the bridge.
    pub fn port(&self) -> String {
        format!("vb-n{}", self.hardware.slot.0)
    }

    /// Limits the rate at which the bridge sends to this node, if the lab's model has a limit.
    /// `tc` is that program, in the lab's network.
    fn limit_download_rate(&self, mut tc: Command) -> Result<()> {
        let Some(rate) = self.lab.read_settings()?.model.get_parameters().download_bytes_per_second else {
            return Ok(());
        };
        tc.args(["qdisc", "replace", "dev", &self.port(), "root", "tbf", "rate", &format!("{rate}bps")]);
        tc.args(["burst", "1mb", "latency", "100ms"]).run().map(drop)
    }

    /// `ip` is that program, in the lab's network.
    fn remove_port(&self, mut ip: Command) -> Result<()> {
        // There is none before the first boot, or once the kernel has cleared a dead container's away.
        ip.args(["link", "delete", &self.port()]).outcome().map(drop)
    }

    /// A command that runs as root on the node.
    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Result<Command> {
        if self.hardware.vm { Ok(self.vm_command(words)) } else { self.container_command(words) }
    }

    /// Runs a shell script that stops at its first failure, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.command(&["sh", "-ec", script])?.run()
    }

    pub fn boot_id(&self) -> Result<String> {
        self.sh("cat /proc/sys/kernel/random/boot_id")
    }

    /// The ID of every boot so far, oldest first.
    pub fn boots(&self) -> Result<Vec<String>> {
        Ok(self.sh("cat /var/log/boot-ids")?.lines().map(String::from).collect())
    }

    /// Waits until `okdctl get nodes` shows the agent in this state.
    pub fn wait_for_agent(&self, state: &str) -> Result<()> {
        wait_for(&format!("{}'s agent to be {state}", self.name), || {
            let nodes = self.lab.list("nodes")?;
            let found = nodes.iter().any(|node| node["name"] == self.name && node["agent"] == state);
            found.then_some(()).with_context(|| format!("the controller lists {}", Value::from(nodes)))
        })
    }

    /// The cluster's Node of this name.
    pub fn object(&self) -> Result<Value> {
        self.lab.get(&format!("/api/v1/nodes/{}", self.name))
    }

    /// Fails unless the cluster's machine-config-daemon has validated the node.
    pub fn ensure_validated(&self) -> Result<()> {
        let node = self.object()?;
        ensure!(is_validated(&node), "{} is not validated: {}", self.name, node["metadata"]["annotations"]);
        Ok(())
    }

    /// Fails unless the cluster has the node Ready in its present boot, and reaches its kubelet over verified TLS.
    pub fn ensure_joined(&self) -> Result<()> {
        let status = &self.object()?["status"];
        ensure!(is_ready(status), "{} is not Ready: {}", self.name, status["conditions"]);
        ensure!(status["nodeInfo"]["bootID"] == self.boot_id()?, "{} was Ready in an earlier boot", self.name);
        // The kubelet loads its certificate a moment after it is issued.
        wait_for("the kubelet to serve", || self.lab.get(&format!("/api/v1/nodes/{}/proxy/pods", self.name))).map(drop)
    }
}

/// `status` is that of a Node.
pub(crate) fn is_ready(status: &Value) -> bool {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub(crate) fn is_validated(node: &Value) -> bool {
    let get_annotation =
        |key| node["metadata"]["annotations"][format!("{MCO_GROUP}/{key}")].as_str().unwrap_or_default();
    let config = get_annotation("currentConfig");
    let request = format!("uncordon-{config}");
    ["state", "desiredConfig", "desiredDrain", "lastAppliedDrain"].map(get_annotation)
        == ["Done", config, &request, &request]
}
