//! Removes what an agent left when it was killed, or lost its power.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;

use super::{credential::PKI_DIR, mcd, packages};
use crate::{
    host::{Host, RUN_DIR, STATE_DIR, is_named},
    undo::{Book, UndoLog},
};

/// A machine-config-daemon that still runs has its input removed by its unit.
pub fn secrets(host: &Host) -> Result<()> {
    let daemon_runs = mcd::is_running(host);
    for path in host.list(RUN_DIR)? {
        if !(daemon_runs && is_named(&path, mcd::TEMPORARY_PREFIX)) {
            host.remove(path)?;
        }
    }
    Ok(())
}

/// Files that were never renamed into place. A path is in an undo log before it is written, so the logs say where.
pub fn unfinished_files(host: &Host) {
    // The command that needs a log or a folder reports what is wrong with it, which an agent that is down could not.
    let logs = [Book::Join, Book::Trial].map(|book| book.read(host).unwrap_or_default());
    let own = [STATE_DIR, PKI_DIR].map(Path::new);
    for folder in logs.iter().flat_map(UndoLog::folders).chain(own).collect::<BTreeSet<_>>() {
        let _ = host.remove_partial_files(folder);
    }
    let folders = host.list(packages::SCRATCH_DIR).unwrap_or_default();
    for cache in folders.iter().filter(|path| is_named(path, packages::SCRATCH_PREFIX)) {
        let _ = host.remove_tree(cache);
    }
}
