//! The flat JSON that `ansible-inventory --list` and dynamic-inventory scripts print.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Vars;
use super::document::{Document, Syntax, as_text};
use super::error::{Cause, InventoryError};
use super::graph::{Graph, GroupId, Link};
use super::pattern::HostPattern;

const META: &str = "_meta";

/// A listing has lists of names where the nested format has mappings.
pub(super) fn is_listing(document: &Document) -> bool {
    let has_list = |group: &Value| {
        [Some(group), group.get("hosts"), group.get("children")].into_iter().flatten().any(Value::is_array)
    };
    document.root.get(META).is_some() || (document.syntax == Syntax::Json && group_bodies(document).any(has_list))
}

/// The names as the listing spells them.
pub(super) fn host_names<'a>(document: &'a Document) -> BTreeSet<&'a str> {
    let lists = group_bodies(document).filter_map(|group| group.get("hosts").unwrap_or(group).as_array());
    lists.flatten().filter_map(as_text).collect()
}

fn group_bodies<'a>(document: &'a Document) -> impl Iterator<Item = &'a Value> {
    document.root.as_object().into_iter().flatten().filter(|(name, _)| *name != META).map(|(_, body)| body)
}

pub(super) fn parse(document: &Document, graph: &mut Graph) -> Result<(), InventoryError> {
    let mut links = Vec::new();
    for (name, body) in document.entries(&[], &document.root, "an object of groups")?.filter(|(name, _)| *name != META)
    {
        let group = graph.add_group(name);
        if body.is_array() {
            add_hosts(document, &[name], body, group, graph)?;
            continue;
        }
        for (key, value) in document.entries(&[name], body, "hosts, children or vars in a group")? {
            let keys = [name.as_str(), key];
            match key.as_str() {
                "hosts" => add_hosts(document, &keys, value, group, graph)?,
                // An empty group appears only as a child, so naming a child defines it.
                "children" => links.extend(names(document, &keys, value)?.into_iter().map(|child| Link {
                    parent: group,
                    child: graph.add_group(child),
                    origin: keys,
                })),
                "vars" => graph
                    .add_group_vars(group, document.vars(&keys, value)?)
                    .map_err(|cause| document.error(&keys, cause))?,
                _ => return Err(document.error(&keys, Cause::UnknownKey(key.clone()))),
            }
        }
    }
    if let Some(hostvars) = document.root.pointer("/_meta/hostvars") {
        for (host, vars) in document.entries(&[META, "hostvars"], hostvars, "an object of hosts")? {
            graph.add_host_vars(host, document.vars(&[META, "hostvars", host], vars)?);
        }
    }
    graph.add_links(links).map_err(|(keys, cause)| document.error(&keys, cause))
}

fn add_hosts(
    document: &Document,
    keys: &[&str],
    list: &Value,
    group: GroupId,
    graph: &mut Graph,
) -> Result<(), InventoryError> {
    names(document, keys, list)?
        .into_iter()
        .try_for_each(|name| graph.add_hosts(group, HostPattern::literal(name)?, Vars::new()))
        .map_err(|cause| document.error(keys, cause))
}

fn names<'a>(document: &Document, keys: &[&str], list: &'a Value) -> Result<Vec<&'a str>, InventoryError> {
    let names = list.as_array().and_then(|items| items.iter().map(as_text).collect());
    names.ok_or_else(|| document.error(keys, Cause::Expected("a list of names")))
}
