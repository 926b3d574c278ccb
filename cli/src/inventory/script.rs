//! Runs dynamic-inventory scripts.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::document::{Document, Syntax};
use super::error::{Cause, InventoryError};
use super::graph::Graph;
use super::{files, listing};

/// The mode alone does not tell: on a Windows share every file is executable.
pub(super) fn is_script(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    if file.metadata()?.permissions().mode() & 0o111 == 0 {
        return Ok(false);
    }
    let mut magic = Vec::new();
    file.take(4).read_to_end(&mut magic)?;
    Ok(magic.starts_with(b"#!") || magic == b"\x7fELF")
}

pub(super) fn read(script: &Path, graph: &mut Graph) -> Result<(), InventoryError> {
    let (command, output) = run(script, &["--list"])?;
    let document = Document::parse(&command, &output, Syntax::Json)?;
    listing::parse(&document, graph)?;
    // A script that gives no `_meta.hostvars` expects to be asked about each host.
    if document.root.pointer("/_meta/hostvars").is_none() {
        for host in listing::host_names(&document) {
            let (command, output) = run(script, &["--host", host])?;
            if !output.trim().is_empty() {
                let answer = Document::parse(&command, &output, Syntax::Json)?;
                graph.add_host_vars(host, answer.vars(&[], &answer.root)?);
            }
        }
    }
    Ok(())
}

/// Returns the command line, to name the output in errors, and the output. The script's stderr is the user's.
fn run(script: &Path, arguments: &[&str]) -> Result<(PathBuf, String), InventoryError> {
    let command = PathBuf::from(format!("{} {}", script.display(), arguments.join(" ")));
    // A bare file name would be looked up in PATH.
    let mut child = Command::new(Path::new(".").join(script))
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| Cause::ScriptNotStarted(error).at(script, None))?;
    let output = child.stdout.take().map_or(Ok(String::new()), |stdout| files::read_text(stdout, &command));
    if output.is_err() {
        // It may still be writing; the read error is the one to report.
        child.kill().ok();
    }
    let status = child.wait().map_err(files::io_error(&command))?;
    let output = output?;
    if !status.success() {
        return Err(Cause::ScriptFailed(status).at(&command, None));
    }
    Ok((command, output))
}
