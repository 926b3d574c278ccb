//! What comes from Debian: the host's tools, and the nodes' root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{cached, cluster_programs, lock, on_path};
use crate::Run;
use crate::node::UID_BASE;
use crate::tree::Tree;

/// A program, and the package that has it.
const HOST_TOOLS: &[(&str, &str)] = &[
    ("curl", "curl"),
    ("htpasswd", "apache2-utils"),
    ("ip", "iproute2"),
    ("mke2fs", "e2fsprogs"),
    ("mmdebstrap", "mmdebstrap"),
    ("rpmbuild", "rpm"),
    ("sqlite3", "sqlite3"),
    ("ssh", "openssh-client"),
    ("strip", "binutils"),
    ("systemd-nspawn", "systemd-container"),
    ("time", "time"),
];

pub(super) const NODE_PACKAGES: &str = "systemd,systemd-sysv,dbus,podman,netavark,crun,containerd,runc,\
    containernetworking-plugins,iptables,iproute2,procps,ca-certificates,curl,openssl,jq,catatonit,busybox-static";

pub fn host_packages() -> Result<()> {
    install_missing(HOST_TOOLS)
}

/// Tests compare the inventory reader with Ansible's, and benchmarks run playbooks.
pub fn ansible() -> Result<()> {
    install_missing(&[("ansible-inventory", "ansible-core"), ("openssl", "openssl")])
}

/// The library that gives one process a wrong clock.
pub fn faketime() -> Result<PathBuf> {
    let dir = cached("faketime", suite(), |dir| unpack("libfaketime", dir))?;
    Ok(dir.join(format!("usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH)))
}

/// The folder below which it is unpacked. To install it would start a server on the host.
pub fn postgresql() -> Result<PathBuf> {
    cached("postgresql", suite(), |dir| {
        update_lists()?;
        let needs = Command::new("apt-cache").env("LC_ALL", "C").args(["depends", "postgresql"]).run()?;
        let is_server = |name: &&str| name.strip_prefix("postgresql-").is_some_and(|rest| rest.parse::<u8>().is_ok());
        unpack(needs.split_whitespace().find(is_server).context("apt knows no PostgreSQL")?, dir)
    })
}

fn install_missing(tools: &[(&str, &str)]) -> Result<()> {
    let _turn = lock("apt")?;
    let mut missing: Vec<_> = tools.iter().filter(|(tool, _)| !on_path(tool)).map(|(_, package)| *package).collect();
    if !Path::new("/usr/share/keyrings/debian-archive-keyring.gpg").exists() {
        missing.push("debian-archive-keyring");
    }
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(on_path("apt-get"), "the lab needs a host with apt, or these installed: {}", missing.join(" "));
    eprintln!("Installing {}", missing.join(" "));
    update_lists()?;
    apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing).run().map(drop)
}

pub(super) fn apt_get() -> Command {
    let mut apt = Command::new("apt-get");
    apt.env("DEBIAN_FRONTEND", "noninteractive").args(["-o", "DPkg::Lock::Timeout=300"]);
    apt
}

pub(super) fn update_lists() -> Result<()> {
    // One unrelated source that is down fails the update. If ours is, the next step says so.
    apt_get().arg("update").outcome().map(drop)
}

/// Unpacks `package` and whichever of its dependencies the host lacks, leaving the host's own packages and services
/// as they are.
pub(super) fn unpack(package: &str, into: &Path) -> Result<()> {
    let _turn = lock("apt")?;
    update_lists()?;
    let plan = apt_get().args(["install", "--simulate", "--reinstall", "--no-install-recommends", package]).run()?;
    let packages = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let downloads = tempfile::tempdir_in(into)?;
    apt_get().arg("download").args(packages).current_dir(&downloads).run()?;
    for archive in fs::read_dir(&downloads)? {
        Command::new("dpkg").arg("--extract").arg(archive?.path()).arg(into).run()?;
    }
    Ok(())
}

/// Downloads packages, and whichever of their dependencies the nodes' root lacks, to a temporary folder in `dir`.
pub(super) fn download_for_nodes(packages: &[&str], dir: &Path) -> Result<TempDir> {
    let base = container_root()?;
    let _turn = lock("apt")?;
    update_lists()?;
    let mut plan = apt_get();
    plan.arg("-o").arg(format!("Dir::State::status={}/var/lib/dpkg/status", base.display()));
    plan.args(["-o", "Dir::Cache::pkgcache=", "install", "--simulate", "--no-install-recommends"]);
    let plan = plan.args(packages).run()?;
    let packages = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let downloads = tempfile::tempdir_in(dir)?;
    apt_get().arg("download").args(packages).current_dir(&downloads).run()?;
    Ok(downloads)
}

/// The host's own release if it is Debian, so that programs built here find their libc on the nodes.
pub(super) fn suite() -> String {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let codename = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    codename.filter(|_| release.lines().any(|line| line == "ID=debian")).unwrap_or("trixie").into()
}

/// Installs a machine that has a kubelet, but no identity and no config.
pub(super) fn bootstrap(packages: &str, root: &Tree) -> Result<()> {
    // In a mount namespace, so that an interrupted run leaves nothing mounted in the cache.
    Command::new("unshare")
        .args(["--mount", "mmdebstrap", "--mode=root", "--variant=essential", "--dpkgopt=force-unsafe-io"])
        .args(["--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/man/*"])
        .args([format!("--include={packages}"), suite()])
        .arg(&root.0)
        .run()?;
    root.copy(&cluster_programs()?.join("kubelet"), "/usr/bin/kubelet")?;
    // For nodes that behave like CoreOS, and get these with their first rebase.
    fs::create_dir(root.path("/usr/lib/node-image"))?;
    fs::hard_link(root.path("/usr/bin/kubelet"), root.path("/usr/lib/node-image/kubelet"))?;
    root.copy(&root.path("/usr/lib/systemd/system/containerd.service"), "/usr/lib/node-image/containerd.service")?;
    // Debian enables whatever it installs.
    for target in ["multi-user", "default", "sockets", "timers"] {
        for link in fs::read_dir(root.path(&format!("/etc/systemd/system/{target}.target.wants"))).into_iter().flatten()
        {
            let link = link?;
            if link.file_name() != "ssh.service" {
                fs::remove_file(link.path())?;
            }
        }
    }
    root.write("/etc/resolv.conf", "", 0o644)
}

/// The root that every container node is an overlay of.
pub fn container_root() -> Result<PathBuf> {
    cached("node-root", (suite(), NODE_PACKAGES, cluster_programs()?), |dir| {
        let root = Tree(dir.to_owned());
        bootstrap(NODE_PACKAGES, &root)?;
        root.shift_owners(UID_BASE)
    })
}
