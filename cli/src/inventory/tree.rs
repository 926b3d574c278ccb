//! The YAML format, in which groups nest. It may also be written as JSON.

use serde_json::Value;

use super::document::Document;
use super::error::{Cause, InventoryError};
use super::graph::{Graph, GroupId, Link};
use super::pattern::HostPattern;

struct Parser<'a> {
    document: &'a Document<'a>,
    graph: &'a mut Graph,
    links: Vec<Link<Vec<&'a str>>>,
}

pub(super) fn parse(document: &Document, graph: &mut Graph) -> Result<(), InventoryError> {
    let mut parser = Parser { document, graph, links: Vec::new() };
    for (name, body) in document.entries(&[], &document.root, "groups as `NAME:`")? {
        parser.group(&[name], name, body)?;
    }
    parser.graph.add_links(parser.links).map_err(|(keys, cause)| document.error(&keys, cause))
}

impl<'a> Parser<'a> {
    fn group(&mut self, keys: &[&'a str], name: &str, body: &'a Value) -> Result<GroupId, InventoryError> {
        let document = self.document;
        let group = self.graph.add_group(name);
        for (key, value) in document.entries(keys, body, "`hosts:`, `children:` or `vars:` under a group")? {
            let keys = [keys, &[key]].concat();
            match key.as_str() {
                "hosts" => self.hosts(&keys, group, value)?,
                "children" => self.children(&keys, group, value)?,
                "vars" => {
                    let vars = document.vars(&keys, value)?;
                    self.graph.add_group_vars(group, vars).map_err(|cause| document.error(&keys, cause))?;
                }
                // Ansible warns and goes on, but a slip in the indentation must not drop hosts from a run.
                _ => return Err(document.error(&keys, Cause::UnknownKey(key.clone()))),
            }
        }
        Ok(group)
    }

    fn hosts(&mut self, keys: &[&'a str], group: GroupId, hosts: &'a Value) -> Result<(), InventoryError> {
        for (pattern, vars) in self.named(keys, hosts, "hosts as `NAME:`, each with a colon and no dash")? {
            let keys = if hosts.is_string() { keys } else { &[keys, &[pattern]].concat() };
            let vars = self.document.vars(keys, vars)?;
            HostPattern::parse(pattern)
                .and_then(|pattern| self.graph.add_hosts(group, pattern, vars))
                .map_err(|cause| self.document.error(keys, cause))?;
        }
        Ok(())
    }

    fn children(&mut self, keys: &[&'a str], parent: GroupId, children: &'a Value) -> Result<(), InventoryError> {
        for (name, body) in self.named(keys, children, "child groups as `NAME:`, each with a colon and no dash")? {
            let keys = if children.is_string() { keys.to_vec() } else { [keys, &[name]].concat() };
            let child = self.group(&keys, name, body)?;
            self.links.push(Link { parent, child, origin: keys });
        }
        Ok(())
    }

    /// Ansible takes a lone name for a mapping with that one key.
    fn named(
        &self,
        keys: &[&str],
        value: &'a Value,
        expected: &'static str,
    ) -> Result<Vec<(&'a String, &'a Value)>, InventoryError> {
        match value {
            Value::String(name) if !name.contains(char::is_whitespace) => Ok(vec![(name, &Value::Null)]),
            _ => Ok(self.document.entries(keys, value, expected)?.collect()),
        }
    }
}
