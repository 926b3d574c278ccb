//! Reads `group_vars/` and `host_vars/`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::document::{Document, Syntax};
use super::error::InventoryError;
use super::graph::Graph;
use super::{Vars, files};

/// For each name, Ansible reads only the first of these that exists.
const SUFFIXES: [&str; 4] = ["", ".yml", ".yaml", ".json"];

pub(super) fn read(directory: &Path, graph: &mut Graph) -> Result<(), InventoryError> {
    for (name, path) in entries_by_owner(&directory.join("group_vars"), str::to_owned)? {
        if let Some(group) = graph.find_group(&name) {
            graph.groups[group].file_vars = read_vars(&path)?;
        }
    }
    for (name, path) in entries_by_owner(&directory.join("host_vars"), str::to_lowercase)? {
        if graph.has_host(&name) {
            graph.add_host_vars(&name, read_vars(&path)?);
        }
    }
    Ok(())
}

/// Lists the directory once, where probing would cost four system calls for each host.
fn entries_by_owner(
    directory: &Path,
    normalize: fn(&str) -> String,
) -> Result<BTreeMap<String, PathBuf>, InventoryError> {
    let entries = if directory.is_dir() { files::entries(directory)? } else { Vec::new() };
    let mut by_owner = BTreeMap::new();
    for suffix in SUFFIXES {
        for path in &entries {
            if let Some(owner) = files::name(path).strip_suffix(suffix) {
                by_owner.entry(normalize(owner)).or_insert_with(|| path.clone());
            }
        }
    }
    Ok(by_owner)
}

fn read_vars(file_or_directory: &Path) -> Result<Vars, InventoryError> {
    let mut vars = Vars::new();
    for file in files::walk(file_or_directory, may_hold_vars)? {
        let text = files::read_file(&file)?;
        let document = Document::parse(&file, &text, Syntax::of(&file, &text))?;
        vars.extend(document.vars(&[], &document.root)?);
    }
    Ok(vars)
}

fn may_hold_vars(path: &Path) -> bool {
    match files::extension(path) {
        "" => true,
        "yml" | "yaml" | "json" => path.is_file(),
        _ => false,
    }
}
