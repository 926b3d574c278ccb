//! A small Kubernetes cluster dressed as OKD, with machines to join to it. `docs/lab.md` is the manual.
//!
//! A lab is a directory and a network namespace. [`Lab`] only names them, so any process can open a running lab.

#[path = "../bench/mod.rs"]
pub mod bench;
pub mod build;
pub mod cgroups;
pub mod cluster;
pub mod daemon;
pub mod install;
pub mod keeper;
pub mod lifecycle;
pub mod network;
pub mod node;
pub mod pki;
pub mod postgres;
pub mod process;
pub mod product;
pub mod registry;
pub mod services;
pub mod settings;
pub mod small_disk;
pub mod standby;
#[path = "../standins/mod.rs"]
pub mod standins;
pub mod traces;
pub mod tree;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};

pub use node::{Node, NodeOptions};
pub use process::{Run, wait_for};

const LABS_DIR: &str = "/var/lib/okdctl-lab";

/// A path in the checkout that this program was built from.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[derive(Clone, Debug)]
pub struct Lab {
    name: String,
}

impl Lab {
    pub fn named(name: &str) -> Result<Self> {
        let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        ensure!(plain, "a lab's name is made of letters, digits, '-' and '_', unlike {name:?}");
        Ok(Self { name: name.to_owned() })
    }

    /// The lab that `OKDCTL_LAB` names.
    pub fn from_env() -> Result<Self> {
        Self::named(&std::env::var("OKDCTL_LAB").unwrap_or_else(|_| "default".into()))
    }

    /// A name that no other lab has, for one that ends with this process.
    pub fn private(purpose: &str) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        Self::named(&format!("{}-{purpose}{number}-{}", Self::from_env()?.name, std::process::id()))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dir(&self) -> PathBuf {
        Path::new(LABS_DIR).join(&self.name)
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir().join(relative)
    }

    /// A command in the lab's network, with okdctl and kubectl on its path and configured.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.configured("nsenter");
        command.arg(format!("--net={}", self.namespace_file().display())).arg("--").arg(program);
        command
    }

    /// With the lab's environment, but in the caller's network.
    fn configured(&self, program: impl AsRef<OsStr>) -> Command {
        let path =
            format!("{}:{}:/usr/sbin:/sbin", self.path("bin").display(), std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new(program);
        command.env("PATH", path).env("OKDCTL_LAB", &self.name);
        command.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.path("kubectl-cache"));
        command.env("OKDCTL_CONFIG", self.admin_config());
        // The caller's proxy cannot be reached from in here.
        for variable in ["http_proxy", "https_proxy", "all_proxy"] {
            command.env_remove(variable).env_remove(variable.to_uppercase());
        }
        command
    }
}
