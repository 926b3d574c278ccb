//! Debian's builds of dnf, rpm and createrepo_c, for the few nodes that need them.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::debian::download_for_nodes;
use super::{cached, container_root};
use crate::Run;
use crate::tree::Tree;

const PACKAGES: [&str; 3] = ["dnf", "rpm", "createrepo-c"];

/// For a container node's `edit`. The node has no repository, and no package that rpm knows of.
pub fn add_dnf(root: &Tree) -> Result<()> {
    let base = container_root()?;
    let layer = cached("dnf", (PACKAGES, &base), |dir| {
        let downloads = download_for_nodes(&PACKAGES, dir)?;
        for archive in fs::read_dir(&downloads)? {
            Command::new("dpkg").arg("--extract").arg(archive?.path()).arg(dir).run()?;
        }
        // In the root below, these are links, which a folder would hide.
        for folder in ["bin", "lib", "sbin"].map(|name| dir.join(name)).iter().filter(|folder| folder.exists()) {
            Command::new("cp").arg("--archive").arg(folder).arg(dir.join("usr")).run()?;
            fs::remove_dir_all(folder)?;
        }
        Ok(fs::remove_dir_all(dir.join("usr/share/doc"))?)
    })?;
    Command::new("cp").arg("--archive").arg(layer.join(".")).arg(&root.0).run()?;
    // Debian's rpm keeps its database in the user's home, and no package here names the release.
    root.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n", 0o644)?;
    root.write("/etc/dnf/vars/releasever", "9\n", 0o644)
}
