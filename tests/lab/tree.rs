//! A directory that will become, or be laid over, a root file system.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, mknod};

/// Paths are absolute, as the node will see them. Write `/usr/lib` and `/usr/bin`: `/lib` and `/bin` are links.
pub struct Tree(pub PathBuf);

impl Tree {
    pub fn path(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    /// Makes the parents, and takes away any file that is there.
    fn vacate(&self, path: &str) -> Result<PathBuf> {
        let full = self.path(path);
        fs::create_dir_all(full.parent().context("a file cannot replace the root")?)?;
        if full.symlink_metadata().is_ok() {
            fs::remove_file(&full)?;
        }
        Ok(full)
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        let full = self.vacate(path)?;
        fs::write(&full, contents)?;
        Ok(fs::set_permissions(full, fs::Permissions::from_mode(mode))?)
    }

    pub fn copy(&self, source: &Path, path: &str) -> Result<()> {
        fs::copy(source, self.vacate(path)?).with_context(|| format!("copying {}", source.display())).map(drop)
    }

    /// Copies every file below `source` to the same place in this tree.
    pub fn merge(&self, source: &Path) -> Result<()> {
        for entry in walk(source)?.iter().filter(|entry| entry.is_file()) {
            self.copy(entry, &entry.strip_prefix(source)?.to_string_lossy())?;
        }
        Ok(())
    }

    pub fn link(&self, path: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.vacate(path)?)?)
    }

    /// Hides a file of the root below, with an overlay whiteout.
    pub fn remove(&self, path: &str) -> Result<()> {
        Ok(mknod(&self.vacate(path)?, SFlag::S_IFCHR, Mode::empty(), 0)?)
    }

    pub fn enable(&self, unit: &str, target: &str) -> Result<()> {
        self.link(&format!("/etc/systemd/system/{target}.wants/{unit}"), &format!("/usr/lib/systemd/system/{unit}"))
    }

    pub fn mask(&self, unit: &str) -> Result<()> {
        self.link(&format!("/etc/systemd/system/{unit}"), "/dev/null")
    }

    /// Hands every file to the user namespace whose root is `base`.
    pub(crate) fn shift_owners(&self, base: u32) -> Result<()> {
        for entry in walk(&self.0)? {
            let found = entry.symlink_metadata()?;
            // A hard link is met twice.
            if found.uid() < base {
                lchown(&entry, Some(base + found.uid()), Some(base + found.gid()))?;
            }
        }
        Ok(())
    }
}

/// `root` and everything below it, in order, parents first. Links are not followed.
pub fn walk(root: &Path) -> Result<Vec<PathBuf>> {
    let mut found = vec![root.to_owned()];
    if root.symlink_metadata().with_context(|| format!("reading {}", root.display()))?.is_dir() {
        for entry in fs::read_dir(root)? {
            found.extend(walk(&entry?.path())?);
        }
    }
    found.sort();
    Ok(found)
}
