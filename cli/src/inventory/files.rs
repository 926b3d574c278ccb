//! Bounded reading of files and directories.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::error::{Cause, InventoryError};

pub(super) const MAX_BYTES: u64 = 64 << 20;

pub(super) fn io_error(path: &Path) -> impl Fn(io::Error) -> InventoryError {
    move |error| Cause::Io(error).at(path, None)
}

pub(super) fn read_file(path: &Path) -> Result<String, InventoryError> {
    read_text(File::open(path).map_err(io_error(path))?, path)
}

/// Returns the text without a BOM and with `\n` line ends.
pub(super) fn read_text(reader: impl Read, name: &Path) -> Result<String, InventoryError> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(io_error(name))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Cause::TooLarge.at(name, None));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = bytes.iter().take(error.valid_up_to()).filter(|&&byte| byte == b'\n').count() + 1;
        Cause::NotUtf8.at(name, Some(line))
    })?;
    let text = text.trim_start_matches('\u{feff}');
    if text.starts_with("$ANSIBLE_VAULT;") {
        return Err(Cause::Encrypted.at(name, Some(1)));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub(super) fn extension(path: &Path) -> &str {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default()
}

/// A directory's entries by name, without hidden files and editors' backups.
pub(super) fn entries(directory: &Path) -> Result<Vec<PathBuf>, InventoryError> {
    let mut paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
        .map_err(io_error(directory))?;
    paths.retain(|path| !name(path).starts_with('.') && !name(path).ends_with('~'));
    paths.sort();
    Ok(paths)
}

/// The regular files at or below `root`, depth first and by name.
pub(super) fn walk(root: &Path, wanted: fn(&Path) -> bool) -> Result<Vec<PathBuf>, InventoryError> {
    let mut files = Vec::new();
    // Symbolic links can form loops.
    let mut visited = HashSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = fs::metadata(&path).map_err(io_error(&path))?;
        if metadata.is_file() {
            files.push(path);
        } else if metadata.is_dir() && visited.insert(path.canonicalize().map_err(io_error(&path))?) {
            pending.extend(entries(&path)?.into_iter().rev().filter(|entry| wanted(entry)));
        }
    }
    Ok(files)
}
