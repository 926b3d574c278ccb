//! The door through which actions reach files, processes, systemd and the cluster's servers.

mod files;
mod firewall;
pub(crate) mod http;
mod mounts;
pub(crate) mod ostree;
mod process;
pub(crate) mod systemd;

use std::{path::PathBuf, sync::Arc};

pub use files::{Entry, is_named};
pub use process::{ProcessEvent, Program, Runner, SystemRunner};

/// Keys, the journal and the undo log.
pub const STATE_DIR: &str = "/var/lib/okdctl";
/// Temporary copies of secrets, which a reboot wipes.
pub const RUN_DIR: &str = "/run/okdctl";

#[derive(Clone)]
pub struct Host {
    root: PathBuf,
    runner: Arc<dyn Runner>,
}

impl Host {
    pub fn this_machine() -> Self {
        Self::new("/".into(), Arc::new(SystemRunner))
    }

    /// An image's files. Programs run inside it, so that they too cannot follow a link out of it.
    pub fn image(root: PathBuf) -> Self {
        if root.parent().is_none() {
            Self::this_machine()
        } else {
            Self::new(root.clone(), Arc::new(process::Chroot(root)))
        }
    }

    /// Every path is then taken below `root`, whatever its symlinks say.
    pub fn new(root: PathBuf, runner: Arc<dyn Runner>) -> Self {
        Self { root, runner }
    }
}
