//! Mounts, and deleting a tree without reaching into one.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Entry, Host};

impl Host {
    /// The mount points at or below `path`. Bind mounts count, though they share a device with what is around them.
    pub fn mounts_below(&self, path: &Path) -> Result<BTreeSet<PathBuf>> {
        // This process's own table, also for a root that is a folder.
        let table = std::fs::read("/proc/self/mountinfo").context("cannot read the table of mounts")?;
        let place = self.locate(path)?;
        let points =
            table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4)).map(unescape);
        Ok(points
            .filter_map(|point| Some(path.join(point.strip_prefix(&place).ok()?).components().collect()))
            .collect())
    }

    /// Follows no link and enters no mount. Returns the mount points that it had to leave.
    pub fn remove_tree(&self, path: impl AsRef<Path>) -> Result<BTreeSet<PathBuf>> {
        let path = path.as_ref();
        if !matches!(self.entry(path), Ok(Entry::Directory { .. })) {
            return self.remove(path).map(|()| BTreeSet::new());
        }
        let mounts = self.mounts_below(path)?;
        let mut pending = vec![(path.to_path_buf(), false)];
        while let Some((next, is_emptied)) = pending.pop() {
            if mounts.contains(&next) {
                continue;
            }
            if !is_emptied && matches!(self.entry(&next), Ok(Entry::Directory { .. })) {
                let inside = self.list(&next)?;
                pending.push((next, true));
                pending.extend(inside.into_iter().map(|child| (child, false)));
            } else if !mounts.iter().any(|mount| mount.starts_with(&next)) {
                self.remove(&next)?;
            }
        }
        Ok(mounts)
    }
}

/// The table writes a space as `\040`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut plain = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3).unwrap_or((b"", piece));
        plain.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        plain.extend(rest);
    }
    OsString::from_vec(plain).into()
}
