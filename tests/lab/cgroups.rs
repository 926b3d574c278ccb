//! A control group for each container node, which the node's own systemd then manages.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Lab, wait_for};

const MOUNT: &str = "/sys/fs/cgroup";

impl Lab {
    /// Chooses the lab's group in every hierarchy, and records them for whoever cleans up.
    pub(crate) fn plan_cgroups(&self) -> Result<()> {
        let parents = if Path::new(MOUNT).join("cgroup.controllers").exists() {
            // A version 2 group that holds processes, as the caller's does, cannot pass controllers down.
            vec![PathBuf::from(MOUNT)]
        } else {
            fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(version_1_directory).collect()
        };
        let groups = parents.iter().filter(|parent| parent.exists());
        let groups: Vec<_> = groups.map(|parent| parent.join(format!("okdctl-lab-{}", self.name))).collect();
        fs::write(self.path("cgroups.json"), serde_json::to_vec(&groups)?)?;
        groups.iter().try_for_each(|group| create(group))
    }

    fn cgroups(&self) -> Vec<PathBuf> {
        serde_json::from_slice(&fs::read(self.path("cgroups.json")).unwrap_or_default()).unwrap_or_default()
    }

    /// Makes fresh groups for a boot of `node`, owned by `owner`, and returns their `cgroup.procs` files.
    pub(crate) fn create_node_cgroups(&self, node: &str, owner: u32) -> Result<Vec<PathBuf>> {
        self.remove_node_cgroups(node)?;
        let groups: Vec<_> = self.cgroups().iter().map(|lab| lab.join(node)).collect();
        for group in &groups {
            create(group)?;
            chown(group, Some(owner), Some(owner))?;
            for file in fs::read_dir(group)? {
                chown(file?.path(), Some(owner), Some(owner))?;
            }
        }
        Ok(groups.iter().map(|group| group.join("cgroup.procs")).collect())
    }

    pub(crate) fn remove_node_cgroups(&self, node: &str) -> Result<()> {
        wait_for("the node's processes to end", || self.cgroups().iter().try_for_each(|lab| remove(&lab.join(node))))
    }

    pub(crate) fn remove_cgroups(&self) -> Result<()> {
        wait_for("the nodes' processes to end", || self.cgroups().iter().try_for_each(|lab| remove(lab)))
    }
}

/// The directory of the group in a line of `/proc/self/cgroup`.
fn version_1_directory(line: &str) -> Option<PathBuf> {
    let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
    let hierarchy = if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
    Some(Path::new(MOUNT).join(hierarchy).join(path))
}

fn create(group: &Path) -> Result<()> {
    let parent = group.parent().context("a group has a parent")?;
    if let Ok(controllers) = fs::read_to_string(parent.join("cgroup.controllers")) {
        for controller in controllers.split_whitespace() {
            // Not every controller can be passed down; the kubelet names any that it misses.
            let _ = fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"));
        }
    }
    fs::create_dir_all(group).with_context(|| format!("creating {}", group.display()))?;
    // A version 1 cpuset starts empty, and then admits no process.
    if group.join("cpuset.mem_exclusive").exists() {
        for file in ["cpuset.cpus", "cpuset.mems"] {
            fs::write(group.join(file), fs::read(parent.join(file))?)?;
        }
    }
    Ok(())
}

/// Ends the processes in a group and below it, and removes it. Fails until they have gone.
fn remove(group: &Path) -> Result<()> {
    if !group.exists() {
        return Ok(());
    }
    // Processes of other PID namespaces show as 0.
    for pid in fs::read_to_string(group.join("cgroup.procs"))?.lines().filter(|pid| *pid != "0") {
        // It may have ended since it was listed.
        let _ = kill(Pid::from_raw(pid.parse()?), Signal::SIGKILL);
    }
    let mut emptied = Ok(());
    for entry in fs::read_dir(group)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            emptied = emptied.and(remove(&entry.path()));
        }
    }
    emptied?;
    fs::remove_dir(group).with_context(|| format!("removing {}", group.display()))
}
