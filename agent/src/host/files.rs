//! Files below the host's root.

use std::{
    collections::VecDeque,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{Host, RUN_DIR};

const MOST_LINKS: usize = 40;
const SELINUX_LABEL: &str = "security.selinux";
const TEMPORARY_PREFIX: &str = ".okdctl-partial-";

/// What is at a path, without following a link there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    Absent,
    Directory { mode: u32 },
    Link { target: PathBuf },
    File { mode: u32, owner: (u32, u32) },
}

/// Whether the last part of the path starts so.
pub fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

impl Host {
    /// The path that `path` leads to, with every link followed as if the root were `/`.
    pub fn canonical(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let parts = |path: &Path| -> Vec<OsString> {
            let named = path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
            named.map(|part| part.as_os_str().into()).collect()
        };
        let mut pending = VecDeque::from(parts(path.as_ref()));
        let (mut reached, mut links) = (PathBuf::new(), 0);
        while let Some(part) = pending.pop_front() {
            if part == ".." {
                reached.pop();
            } else if let Ok(target) = fs::read_link(self.root.join(&reached).join(&part)) {
                links += 1;
                if links > MOST_LINKS {
                    bail!("{} leads into a loop of links", path.as_ref().display());
                }
                if target.is_absolute() {
                    reached.clear();
                }
                pending = parts(&target).into_iter().chain(pending).collect();
            } else {
                reached.push(part);
            }
        }
        Ok(Path::new("/").join(reached))
    }

    /// Where this process finds what `path` leads to.
    pub fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        Ok(self.root.join(self.canonical(path)?.strip_prefix("/")?))
    }

    /// As `locate`, but a link at `path` itself is not followed.
    fn locate_entry(&self, path: &Path) -> Result<PathBuf> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => Ok(self.locate(parent)?.join(name)),
            None => self.locate(path),
        }
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).is_ok_and(|place| place.exists())
    }

    pub fn entry(&self, path: impl AsRef<Path>) -> Result<Entry> {
        let (path, place) = (path.as_ref(), self.locate_entry(path.as_ref())?);
        let Some(meta) = if_present(place.symlink_metadata(), "inspect", path)? else { return Ok(Entry::Absent) };
        let mode = meta.mode() & 0o7777;
        Ok(match meta.file_type() {
            kind if kind.is_symlink() => Entry::Link { target: fs::read_link(place)? },
            kind if kind.is_dir() => Entry::Directory { mode },
            kind if kind.is_file() => Entry::File { mode, owner: (meta.uid(), meta.gid()) },
            _ => bail!("{} is a device, a socket or a pipe", path.display()),
        })
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        if_present(fs::read(self.locate(&path)?), "read", path.as_ref())
    }

    /// For looking only: a missing or unreadable file is empty. Edits use `read`.
    pub fn peek(&self, path: impl AsRef<Path>) -> String {
        String::from_utf8_lossy_owned(self.read(path).ok().flatten().unwrap_or_default())
    }

    /// The paths in a folder, sorted; none for a missing folder.
    pub fn list(&self, folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        let entries = if_present(fs::read_dir(self.locate(folder)?), "list", folder)?;
        let mut paths = entries
            .into_iter()
            .flatten()
            .map(|entry| Ok(folder.join(entry?.file_name())))
            .collect::<Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }

    /// Replaces what is at `path` in one step that survives a power cut. An earlier file's owner and SELinux label
    /// stay, unless `owner` is given.
    pub fn replace(&self, path: impl AsRef<Path>, content: &[u8], mode: u32, owner: Option<(u32, u32)>) -> Result<()> {
        let place = self.locate_entry(path.as_ref())?;
        let write = || -> io::Result<()> {
            let folder = place.with_file_name("");
            let mut file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(&folder)?;
            file.write_all(content)?;
            let earlier = place.symlink_metadata().ok().filter(|meta| meta.is_file());
            if let Some((user, group)) = owner.or(earlier.as_ref().map(|meta| (meta.uid(), meta.gid()))) {
                fchown(file.as_file(), Some(user), Some(group))?;
            }
            if let (Some(_), Ok(Some(label))) = (earlier, xattr::get(&place, SELINUX_LABEL)) {
                xattr::set(file.path(), SELINUX_LABEL, &label)?;
            }
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.as_file().sync_all()?;
            file.persist(&place)?;
            File::open(folder)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.as_ref().display()))
    }

    pub fn replace_link(&self, path: impl AsRef<Path>, target: &Path) -> Result<()> {
        let place = self.locate_entry(path.as_ref())?;
        let link = || -> io::Result<()> {
            let folder = place.with_file_name("");
            tempfile::Builder::new()
                .prefix(TEMPORARY_PREFIX)
                .make_in(&folder, |new| symlink(target, new))?
                .persist(&place)?;
            File::open(folder)?.sync_all()
        };
        link().with_context(|| format!("cannot link {}", path.as_ref().display()))
    }

    /// Removes the new files of replacements that were cut short. None may be under way.
    pub fn remove_partial_files(&self, folder: &Path) -> Result<()> {
        self.list(folder)?.iter().filter(|path| is_named(path, TEMPORARY_PREFIX)).try_for_each(|path| self.remove(path))
    }

    pub fn make_directory(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let place = self.locate(&path)?;
        fs::create_dir_all(&place)
            .and_then(|()| fs::set_permissions(&place, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot make the folder {}", path.as_ref().display()))
    }

    pub fn make_parent(&self, path: &Path) -> Result<()> {
        path.parent().filter(|folder| !self.exists(folder)).map_or(Ok(()), |folder| self.make_directory(folder, 0o755))
    }

    pub fn give_to_owner_of(&self, path: &str, model: &str) -> Result<()> {
        let meta = self.locate(model)?.metadata()?;
        lchown(self.locate_entry(path.as_ref())?, Some(meta.uid()), Some(meta.gid()))
            .with_context(|| format!("cannot chown {path}"))
    }

    /// Removes a file, a link or an empty folder, if it is there.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        let place = self.locate_entry(path.as_ref())?;
        let is_folder = place.symlink_metadata().is_ok_and(|meta| meta.is_dir());
        let removed = if is_folder { fs::remove_dir(&place) } else { fs::remove_file(&place) };
        if_present(removed, "remove", path.as_ref()).map(drop)
    }

    /// For the kernel's files, which cannot be replaced.
    pub fn overwrite(&self, path: impl AsRef<Path>, value: &str) -> Result<()> {
        fs::write(self.locate(&path)?, value).with_context(|| format!("cannot write {}", path.as_ref().display()))
    }

    /// Waits until a file or folder that another program wrote is on disk.
    pub fn sync(&self, path: impl AsRef<Path>) -> Result<()> {
        let place = self.locate(&path)?;
        if place.is_file() || place.is_dir() {
            File::open(place)?.sync_all().with_context(|| format!("cannot sync {}", path.as_ref().display()))?;
        }
        Ok(())
    }

    /// A file of mode 0600 in memory, gone when dropped.
    pub fn temporary_secret(&self, prefix: &str, content: &[u8]) -> Result<NamedTempFile> {
        self.make_directory(RUN_DIR, 0o700)?;
        let mut file = tempfile::Builder::new().prefix(prefix).tempfile_in(self.locate(RUN_DIR)?)?;
        file.write_all(content).with_context(|| format!("cannot write in {RUN_DIR}"))?;
        Ok(file)
    }

    /// On the file system that holds `path`, or would.
    pub fn free_bytes(&self, path: &str) -> Result<u64> {
        let nearest = Path::new(path).ancestors().find(|folder| self.exists(folder)).unwrap_or(Path::new("/"));
        let stats = nix::sys::statvfs::statvfs(&self.locate(nearest)?)?;
        Ok(stats.blocks_available().saturating_mul(stats.fragment_size()))
    }

    pub fn has_selinux(&self) -> bool {
        self.exists("/sys/fs/selinux/enforce")
    }

    pub fn has_program(&self, name: &str) -> bool {
        ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
            .iter()
            .any(|folder| self.exists(Path::new(folder).join(name)))
    }
}

fn if_present<T>(result: io::Result<T>, verb: &str, path: &Path) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot {verb} {}", path.display())),
    }
}
