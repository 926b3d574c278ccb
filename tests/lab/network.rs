//! The lab's network: a namespace with one dual-stack bridge and no way out.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Lab, Run, wait_for};

pub const BRIDGE: &str = "br0";
/// Where every service listens.
pub const SERVICES_IPV4: &str = "10.77.0.1";
pub const SERVICES_IPV6: &str = "fd77::1";
pub const API_NAME: &str = "api.lab.test";
pub const API_INTERNAL_NAME: &str = "api-int.lab.test";
pub const REGISTRY_NAME: &str = "registry.lab.test";

/// A node's place on the bridge. It is never given out twice.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Slot(pub u16);

impl Slot {
    pub fn ipv4(self) -> String {
        format!("10.77.{}.{}", 1 + self.0 / 250, self.0 % 250 + 1)
    }

    pub fn ipv6(self) -> String {
        format!("fd77::1:{:x}", self.0 + 1)
    }
}

impl Lab {
    fn namespace(&self) -> String {
        format!("okdctl-lab-{}", self.name)
    }

    pub(crate) fn namespace_file(&self) -> PathBuf {
        Path::new("/run/netns").join(self.namespace())
    }

    pub(crate) fn create_network(&self) -> Result<()> {
        Command::new("ip").args(["netns", "add", &self.namespace()]).run()?;
        // Without an address of its own, a bridge takes a port's, and changes it as nodes come and go.
        let steps = format!(
            "link set lo up
             link add {BRIDGE} address 02:77:00:00:00:01 type bridge mcast_snooping 0
             address add {SERVICES_IPV4}/16 dev {BRIDGE}
             address add {SERVICES_IPV6}/64 dev {BRIDGE} nodad
             link add anchor type veth peer name anchor-peer
             link set anchor master {BRIDGE} up
             link set anchor-peer up
             link set {BRIDGE} up\n"
        );
        self.command("ip").args(["-batch", "-"]).run_with(steps).map(drop)
    }

    /// Ends every process in the namespace, then deletes it.
    pub(crate) fn destroy_network(&self) -> Result<()> {
        if !self.namespace_file().exists() {
            return Ok(());
        }
        wait_for("the lab's processes to end", || {
            let pids = Command::new("ip").args(["netns", "pids", &self.namespace()]).run()?;
            for pid in pids.lines() {
                // It may have ended since it was listed.
                let _ = kill(Pid::from_raw(pid.parse()?), Signal::SIGKILL);
            }
            pids.is_empty().then_some(()).with_context(|| format!("still running: {pids}"))
        })?;
        Command::new("ip").args(["netns", "delete", &self.namespace()]).run().map(drop)
    }

    pub(crate) fn take_slot(&self) -> Result<Slot> {
        let free = (0..10_000).find(|slot| fs::create_dir(self.path(format!("slots/{slot}"))).is_ok());
        free.map(Slot).context("the lab has no address left")
    }

    /// curl, in the lab's network, with the lab's names resolved.
    pub fn curl(&self) -> Command {
        let mut curl = self.command("curl");
        curl.args(["--silent", "--show-error", "--fail-with-body", "--max-time", "60"]);
        for name in [API_NAME, API_INTERNAL_NAME, REGISTRY_NAME] {
            curl.args(["--connect-to", &format!("{name}::{SERVICES_IPV4}:")]);
        }
        curl
    }
}
