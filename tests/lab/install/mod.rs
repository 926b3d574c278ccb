//! Installs what the lab needs, and caches it outside the checkout.

mod debian;
mod dnf;
mod programs;
mod ssh;
mod vm;

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use debian::{ansible, container_root, faketime, host_packages, postgresql};
pub use dnf::add_dnf;
pub use programs::{CLUSTER_PROGRAMS, cluster_programs};
pub use ssh::ssh_layer;
pub use vm::{qemu, vm_image};

fn cache_dir() -> PathBuf {
    std::env::var_os("OKDCTL_LAB_CACHE").map_or_else(|| "/var/cache/okdctl-lab".into(), PathBuf::from)
}

/// Waits until no other lab holds the lock of this name, and holds it until the file is dropped.
pub(crate) fn lock(name: &str) -> Result<File> {
    fs::create_dir_all(cache_dir())?;
    let file = File::create(cache_dir().join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// A directory that `fill` makes once for each `recipe`. An interrupted attempt is started over.
pub(crate) fn cached(name: &str, recipe: impl Hash, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let dir = cache_dir().join(format!("{name}-{:016x}", hasher.finish()));
    let done = dir.with_extension("done");
    let _turn = lock(name)?;
    if !(done.exists() && dir.exists()) {
        eprintln!("Preparing {}, once", dir.display());
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir(&dir)?;
        fill(&dir).with_context(|| format!("preparing {name}"))?;
        File::create(done)?;
    }
    Ok(dir)
}

fn on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}
