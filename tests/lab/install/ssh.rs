//! What Ansible needs on a node: Debian's sshd and Python, as a layer over the nodes' root.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::debian::download_for_nodes;
use super::{cached, container_root};
use crate::Run;
use crate::node::UID_BASE;
use crate::tree::Tree;

const PACKAGES: [&str; 2] = ["openssh-server", "python3"];

/// Takes the overlay's options, its mount point and the packages' folder. They are installed, not just unpacked: their
/// scripts make sshd's user and keys, and compile Python's library. dpkg cannot order pre-dependencies by itself.
const INSTALL: &str = r#"
    layers=$1 root=$2 packages=$3
    mount -t overlay overlay -o "$layers" "$root"
    mount --rbind /dev "$root/dev"
    mount --bind "$packages" "$root/mnt"
    DEBIAN_FRONTEND=noninteractive chroot "$root" sh -c 'dpkg --force-depends --install /mnt/*.deb'
"#;

pub fn ssh_layer() -> Result<PathBuf> {
    let base = container_root()?;
    let dir = cached("ssh", (PACKAGES, INSTALL, &base), |dir| {
        let [layer, work, root] = ["layer", "work", "root"].map(|name| dir.join(name));
        [&layer, &work, &root].into_iter().try_for_each(fs::create_dir)?;
        let downloads = download_for_nodes(&PACKAGES, dir)?;
        let layers = format!("lowerdir={},upperdir={},workdir={}", base.display(), layer.display(), work.display());
        let mut install = Command::new("unshare");
        install.args(["--mount", "--net", "--pid", "--fork", "sh", "-ec", INSTALL, "sh", &layers]);
        install.arg(root).arg(downloads.path()).run()?;
        Tree(layer).shift_owners(UID_BASE)
    })?;
    Ok(dir.join("layer"))
}
