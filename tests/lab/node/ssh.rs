//! Lets root in to a container node by SSH.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::Node;
use crate::tree::Tree;
use crate::{Lab, Run, install};

impl Lab {
    /// The private key that opens every node with [`super::NodeOptions::ssh`].
    pub fn ssh_key(&self) -> Result<PathBuf> {
        let (key, _turn) = (self.path("ssh-key"), install::lock("ssh-key")?);
        if !key.exists() {
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key).run()?;
        }
        Ok(key)
    }
}

impl Node {
    pub(super) fn install_ssh(&self, root: &Tree) -> Result<()> {
        symlink(install::ssh_layer()?, self.path("ssh"))?;
        root.copy(&self.lab.ssh_key()?.with_extension("pub"), "/root/.ssh/authorized_keys")
    }
}
