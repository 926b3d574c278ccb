//! What can be wrong with an inventory, and where.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// Displays as `FILE:LINE: cause`, or as `FILE: cause` when no one line is at fault.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {cause}", file.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct InventoryError {
    file: PathBuf,
    line: Option<usize>,
    cause: Cause,
}

impl InventoryError {
    pub(super) fn is_empty_file(&self) -> bool {
        matches!(self.cause, Cause::Empty)
    }
}

/// No cause quotes a variable's value: inventories hold passwords.
#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{0}")]
    Io(io::Error),
    #[error("larger than the limit of {} MiB", super::files::MAX_BYTES >> 20)]
    TooLarge,
    #[error("empty; did the command that wrote it fail?")]
    Empty,
    #[error("not UTF-8 text; save the file as UTF-8")]
    NotUtf8,
    #[error("encrypted with Ansible Vault; pass the output of `ansible-inventory --list --ask-vault-pass` instead")]
    Encrypted,
    #[error("this configures an inventory plugin; pass the output of `ansible-inventory --list` instead")]
    Plugin,
    #[error("this is a script, but it is not executable; run `chmod +x` on it")]
    ScriptNotExecutable,
    #[error("cannot run the inventory script: {0}")]
    ScriptNotStarted(io::Error),
    #[error("the inventory script failed ({0})")]
    ScriptFailed(ExitStatus),
    #[error("{0}")]
    Syntax(String),
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("unknown key {0:?} in a group; expected hosts, children or vars")]
    UnknownKey(String),
    #[error("invalid host {pattern:?}: {reason}")]
    InvalidHost { pattern: String, reason: &'static str },
    #[error("more than the limit of {} hosts", super::MAX_HOSTS)]
    TooManyHosts,
    #[error("hosts are listed more than the limit of {} times in all", super::graph::MAX_MEMBERSHIPS)]
    TooManyMemberships,
    #[error("the variables, counted for each host, are over the limit of {} GiB", super::MAX_VARIABLE_BYTES >> 30)]
    TooManyVariables,
    #[error("the child group {0:?} is not defined")]
    UndefinedChild(String),
    #[error("variables for the group {0:?}, which is not defined")]
    VarsForUndefinedGroup(String),
    #[error("making {child:?} a child of {parent:?} creates a cycle")]
    Cycle { parent: String, child: String },
}

impl Cause {
    pub(super) fn at(self, file: &Path, line: Option<usize>) -> InventoryError {
        InventoryError { file: file.to_owned(), line, cause: self }
    }
}
