//! Reads the Ansible inventories that openshift-ansible users already have.

mod document;
mod error;
mod files;
mod graph;
mod ini;
mod listing;
mod literal;
mod pattern;
mod script;
mod source;
#[cfg(test)]
mod tests;
mod tree;
mod vars_dirs;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use error::Cause;
pub use error::InventoryError;
use graph::{ALL, Graph, GroupId};
use serde_json::Value;

const MAX_HOSTS: usize = 100_000;
/// Each host gets its own copy of its variables, so a range multiplies them.
const MAX_VARIABLE_BYTES: usize = 1 << 30;
/// About what a value or a group costs beside its text.
const ENTRY_BYTES: usize = 64;

type Vars = BTreeMap<String, Value>;

/// A host with all the variables that apply to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// In lower case, as Kubernetes names its Nodes.
    pub name: String,
    /// Templates are not rendered. An encrypted value is `{"__ansible_vault": CIPHERTEXT}`.
    pub vars: BTreeMap<String, Value>,
}

#[derive(Debug)]
pub struct Inventory {
    graph: Graph,
    depths: Vec<usize>,
}

impl Inventory {
    /// Reads an INI, YAML or JSON file, a dynamic-inventory script, a directory of those, a pipe, or `-`.
    ///
    /// Blocks until the script or the pipe ends.
    pub fn load(path: &Path) -> Result<Self, InventoryError> {
        let mut graph = Graph::new();
        source::read(path, &mut graph)?;
        if !variables_fit(&graph) {
            return Err(Cause::TooManyVariables.at(path, None));
        }
        Ok(Self { depths: graph.depths(), graph })
    }

    /// `all`, `ungrouped`, and then the other groups in file order.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.graph.groups.iter().map(|group| group.name.as_str())
    }

    /// The hosts of a group and its descendants, once each and in file order; `None` for an unknown group.
    pub fn hosts_in(&self, group: &str) -> Option<Vec<Host>> {
        let members = self.graph.members(self.graph.find_group(group)?);
        // Most hosts share their groups with many others, so each combination is merged once.
        let mut inherited = HashMap::new();
        let hosts = members.into_iter().map(|host| {
            let mut vars =
                inherited.entry(host.groups()).or_insert_with_key(|groups| self.inherited_vars(groups)).clone();
            for layer in &host.var_layers {
                overlay(&mut vars, layer);
            }
            Host { name: host.name.clone(), vars }
        });
        Some(hosts.collect())
    }

    fn inherited_vars(&self, groups: &[GroupId]) -> Vars {
        let mut lineage: Vec<_> =
            self.graph.lineage(groups).into_iter().map(|id| (self.depths[id], &self.graph.groups[id])).collect();
        lineage.sort_by_key(|&(depth, group)| (depth, group.priority, &group.name));

        // Any file in group_vars/, even that of `all`, outranks any group variable in the inventory itself.
        let inline = lineage.iter().map(|(_, group)| &group.inline_vars);
        let from_files = lineage.iter().map(|(_, group)| &group.file_vars);
        let mut vars = Vars::new();
        for layer in inline.chain(from_files) {
            overlay(&mut vars, layer);
        }
        vars
    }
}

fn overlay(vars: &mut Vars, layer: &Vars) {
    vars.extend(layer.iter().map(|(name, value)| (name.clone(), value.clone())));
}

/// Counts the copies without making them.
fn variables_fit(graph: &Graph) -> bool {
    let of_group = |id: GroupId| ENTRY_BYTES + size(&graph.groups[id].inline_vars) + size(&graph.groups[id].file_vars);
    let (mut inherited, mut total) = (HashMap::new(), 0);
    graph.members(ALL).into_iter().all(|host| {
        total += *inherited
            .entry(host.groups())
            .or_insert_with_key(|groups| graph.lineage(groups).into_iter().map(of_group).sum::<usize>());
        total += host.var_layers.iter().map(|layer| size(&**layer)).sum::<usize>();
        total <= MAX_VARIABLE_BYTES
    })
}

fn size<'a>(entries: impl IntoIterator<Item = (&'a String, &'a Value)>) -> usize {
    entries.into_iter().map(|(name, value)| name.len() + size_of_value(value)).sum()
}

fn size_of_value(value: &Value) -> usize {
    ENTRY_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size_of_value).sum(),
            Value::Object(entries) => size(entries),
            Value::Null | Value::Bool(_) | Value::Number(_) => 0,
        }
}
