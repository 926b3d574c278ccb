//! Gates hold a node at a chosen point of its work, so that a test can cause a fault there with no timing.
//!
//! A call of podman, systemctl or systemd-run passes a gate named by its first two words, such as `podman-pull`.
//! A hook of an upgrade passes one such as `hook-pre-upgrade`.

use anyhow::Result;

use super::Node;
use crate::tree::Tree;
use crate::wait_for;

const PASS: &str = r#"#!/bin/sh
echo "$*" >>/root/gates/calls
[ -e "/root/gates/shut/$1" ] || exit 0
touch "/run/waiting-at-$1"
while [ -e "/root/gates/shut/$1" ]; do sleep 0.1; done
"#;

/// An `edit` for a node. Every gate starts open, and keeps its state across a boot.
pub fn add_gates(root: &Tree) -> Result<()> {
    root.write("/root/gates/pass", PASS, 0o755)?;
    root.write("/root/gates/calls", "", 0o600)?;
    for program in ["podman", "systemctl", "systemd-run"] {
        let wrapper = format!("#!/bin/sh\n/root/gates/pass {program}-\"$@\"\nexec /usr/bin/{program} \"$@\"\n");
        // Ahead of /usr/bin on the machine-config-daemon's path too.
        root.write(&format!("/usr/sbin/{program}"), wrapper, 0o755)?;
    }
    for point in ["pre-upgrade", "pre-uncordon"] {
        let hook = format!("#!/bin/sh\nexec /root/gates/pass hook-{point}\n");
        root.write(&format!("/etc/okdctl/hooks/{point}/gate"), hook, 0o755)?;
    }
    Ok(())
}

pub struct Gate<'a> {
    node: &'a Node,
    name: &'a str,
}

impl Node {
    pub fn shut<'a>(&'a self, name: &'a str) -> Result<Gate<'a>> {
        self.sh(&format!("mkdir -p /root/gates/shut; touch /root/gates/shut/{name}"))?;
        Ok(Gate { node: self, name })
    }

    /// Every call that has come to a gate, in any boot, with its arguments.
    pub fn calls(&self) -> Result<String> {
        self.sh("cat /root/gates/calls")
    }

    pub fn count_calls(&self, gate: &str) -> Result<usize> {
        Ok(self.calls()?.lines().filter(|call| call.split(' ').next() == Some(gate)).count())
    }
}

impl Gate<'_> {
    /// Whether a call has been held since the gate was shut, in this boot.
    pub fn was_reached(&self) -> bool {
        self.node.sh(&format!("test -e /run/waiting-at-{}", self.name)).is_ok()
    }

    pub fn wait_until_reached(&self) -> Result<()> {
        wait_for(&format!("{} to reach {}", self.node.name, self.name), || {
            anyhow::ensure!(self.was_reached(), "it has not");
            Ok(())
        })
    }

    pub fn open(self) -> Result<()> {
        self.node.sh(&format!("rm -f /run/waiting-at-{0} /root/gates/shut/{0}", self.name)).map(drop)
    }
}
