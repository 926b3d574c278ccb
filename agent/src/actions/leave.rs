//! A host leaves the cluster: its kubelet and pods stop, and the cluster's secrets go.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail};
use okdctl_proto::{
    ignition::PULL_SECRET,
    names::UnitName,
    v1::{Change, Restore},
};

use super::{apply_config::HOLD_FILE, credential, put_back::put_back};
use crate::{
    facts,
    formats::machine_config::ENCAPSULATED_CONFIG,
    host::{
        Entry, Host, Program,
        ostree::STAGED_DEPLOYMENT,
        systemd::{is_running, systemctl},
    },
    job::Job,
    undo::Book,
};

const KUBELET_DIR: &str = "/var/lib/kubelet";
/// cgroup v2, and v1.
const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/pids"];
const KILL_ROUNDS: usize = 50;
pub const SECRETS: [&str; 13] = [
    credential::PKI_DIR,
    credential::KUBECONFIG,
    PULL_SECRET,
    ENCAPSULATED_CONFIG,
    "/var/lib/kubelet/pods",
    "/var/lib/ovn-ic/etc/ovnkube-node-certs",
    "/etc/cni/multus/certs",
    "/etc/ignition-machine-config-encapsulated.json.bak",
    "/etc/kubernetes/kubeconfig",
    "/etc/machine-config-daemon",
    "/etc/mco/internal-registry-pull-secret.json",
    "/etc/mco/proxy.env",
    "/etc/mcs-machine-config-content.json",
];

pub async fn stop_node(job: &Job, kubelet: &UnitName) -> Result<()> {
    let host = &job.host;
    for status in host.unit_statuses(std::slice::from_ref(kubelet)).await? {
        // Disabled as well, or a power cut now would bring the Node back.
        if status.enabled == Some(true) && job.plan(Change::new("unit", kubelet, "disable")) {
            job.run(systemctl("disable", kubelet)).await?;
        }
        if is_running(&status) && job.plan(Change::new("unit", kubelet, "stop")) {
            job.run(systemctl("stop", kubelet)).await?;
        }
    }
    if pod_processes(host)?.is_empty() || !job.plan(Change::new("pods", "every remaining container", "stop")) {
        return Ok(());
    }
    // The runtime also takes the pods' networks down. It fails for a pod whose network plugin went first.
    if host.has_program("crictl")
        && job.run(Program::new("crictl", ["--timeout=30s", "rmp", "--all", "--force"])).await.is_err()
    {
        job.warn("crictl could not remove every pod; ending their processes");
    }
    for _ in 0..KILL_ROUNDS {
        let processes = pod_processes(host)?;
        if processes.is_empty() {
            return Ok(());
        }
        // It fails for a process that has just ended.
        host.run_watching(&Program::new("kill", ["-KILL"]).with(processes), |_| {}).await?;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    bail!("some pods' processes do not end, probably on a volume that hangs")
}

/// All in the kubelet's cgroups, under either cgroup driver.
fn pod_processes(host: &Host) -> Result<Vec<u32>> {
    let tops =
        CGROUP_ROOTS.iter().flat_map(|root| ["kubepods.slice", "kubepods"].map(|name| Path::new(root).join(name)));
    let (mut pending, mut processes): (Vec<PathBuf>, _) = (tops.collect(), Vec::new());
    while let Some(group) = pending.pop() {
        processes.extend(
            host.peek(group.join("cgroup.procs")).lines().filter_map(|id| id.parse().ok()).filter(|id: &u32| *id > 1),
        );
        pending.extend(
            host.list(group)?.into_iter().filter(|path| matches!(host.entry(path), Ok(Entry::Directory { .. }))),
        );
    }
    Ok(processes)
}

/// Returns what stays.
pub async fn restore(job: &Job, request: &Restore) -> Result<Vec<String>> {
    let (host, mut left) = (&job.host, Vec::new());
    for mount in host
        .mounts_below(KUBELET_DIR.as_ref())?
        .iter()
        .rev()
        .filter(|mount| mount.parent().is_some_and(is_the_kubelets))
    {
        if job.plan(Change::new("mount", mount.display(), "unmount")) {
            // One that stays is named below, if it is in the way.
            host.run_watching(&Program::new("umount", [host.locate(mount)?.display()]), |_| {}).await?;
        }
    }
    for path in SECRETS {
        if host.entry(path)? != Entry::Absent && job.plan(Change::new("secret", path, "remove")) {
            left.extend(
                host.remove_tree(path)?
                    .iter()
                    .map(|mount| format!("{} is still mounted, and was not touched", mount.display())),
            );
        }
    }
    let mut log = Book::Join.read(host)?;
    // A controller that was restored from an older backup does not know of the join.
    if request.undo_join || log.paths.keys().any(|path| path.ends_with(HOLD_FILE)) {
        log.absorb(Book::Trial.read(host)?)?;
        // On a host that was a node before, the earlier content is the cluster's secret too.
        log.paths.retain(|path, _| !SECRETS.iter().any(|secret| path.starts_with(secret)));
        let (stays, is_whole) = put_back(job, &log).await?;
        is_whole?;
        left.extend(stays);
        if facts::is_coreos(host) {
            // After `join --stage`, the next boot would otherwise switch to the cluster's image.
            if host.exists(STAGED_DEPLOYMENT) && job.plan(Change::new("os", "pending deployment", "discard")) {
                job.run(Program::new("rpm-ostree", ["cleanup", "-p"])).await?;
            }
            left.push("the booted OS image and kernel arguments stay".into());
        }
    } else {
        left.insert(0, "okdctl did not join it, so there is nothing to restore".into());
    }
    if !job.check_only {
        [Book::Join, Book::Trial].iter().try_for_each(|book| host.remove(book.path()))?;
    }
    Ok(left)
}

/// A disk that an administrator mounted on the kubelet's folder, or on one right inside it, is not a pod's volume.
fn is_the_kubelets(parent: &Path) -> bool {
    ["pods", "plugins"].iter().any(|folder| parent.starts_with(Path::new(KUBELET_DIR).join(folder)))
}
