//! The INI format.

use std::collections::HashMap;
use std::path::Path;

use super::error::{Cause, InventoryError};
use super::graph::{Graph, GroupId, Link, UNGROUPED};
use super::pattern::HostPattern;
use super::{Vars, literal};

#[derive(Clone, Copy)]
enum Section {
    Hosts,
    Children,
    Vars,
}

struct Parser<'a> {
    graph: &'a mut Graph,
    group: GroupId,
    section: Section,
    line_number: usize,
    links: Vec<Link<usize>>,
    /// Groups used so far but not defined, with the line and the error to give if they never are.
    undefined: HashMap<GroupId, (usize, Cause)>,
}

pub(super) fn parse(file: &Path, text: &str, graph: &mut Graph) -> Result<(), InventoryError> {
    let mut parser = Parser {
        graph,
        group: UNGROUPED,
        section: Section::Hosts,
        line_number: 0,
        links: Vec::new(),
        undefined: HashMap::new(),
    };
    let at_line = |(line, cause): (usize, Cause)| cause.at(file, Some(line));
    for line in text.lines() {
        parser.line_number += 1;
        parser.line(line.trim()).map_err(|cause| at_line((parser.line_number, cause)))?;
    }
    match parser.undefined.into_values().min_by_key(|&(line, _)| line) {
        Some(first_use) => Err(at_line(first_use)),
        None => parser.graph.add_links(parser.links).map_err(at_line),
    }
}

impl Parser<'_> {
    fn line(&mut self, line: &str) -> Result<(), Cause> {
        let content = strip_comment(line, Hash::Anywhere);
        if content.is_empty() {
            return Ok(());
        }
        // A host such as `[::1]:22` also starts with a bracket.
        if content.starts_with('[') && (content.ends_with(']') || !content.contains(']')) {
            return self.header(content);
        }
        match self.section {
            Section::Hosts => self.host(content),
            Section::Children => self.child(content),
            Section::Vars => self.variable(strip_comment(line, Hash::AfterSpace)),
        }
    }

    fn header(&mut self, header: &str) -> Result<(), Cause> {
        const MALFORMED: Cause = Cause::Expected("[GROUP], [GROUP:children] or [GROUP:vars], without spaces");
        let title = header.strip_circumfix('[', ']').ok_or(MALFORMED)?;
        let (name, section) = match title.split_once(':').unwrap_or((title, "hosts")) {
            (name, _) if !is_group_name(name) => return Err(MALFORMED),
            (name, "hosts") => (name, Section::Hosts),
            (name, "children") => (name, Section::Children),
            (name, "vars") => (name, Section::Vars),
            _ => return Err(MALFORMED),
        };
        self.section = section;
        if let Section::Vars = section {
            self.group = self.refer_to(name, Cause::VarsForUndefinedGroup);
        } else {
            self.group = self.graph.add_group(name);
            self.undefined.remove(&self.group);
        }
        Ok(())
    }

    fn refer_to(&mut self, name: &str, if_undefined: fn(String) -> Cause) -> GroupId {
        self.graph.find_group(name).unwrap_or_else(|| {
            let group = self.graph.add_group(name);
            self.undefined.insert(group, (self.line_number, if_undefined(name.to_owned())));
            group
        })
    }

    fn host(&mut self, line: &str) -> Result<(), Cause> {
        let mut words = shlex::split(line).ok_or(Cause::Expected("a closing quote on this line"))?.into_iter();
        let pattern = HostPattern::parse(&words.next().unwrap_or_default())?;
        let vars = words.map(|word| assignment(&word)).collect::<Option<Vars>>();
        let vars = vars.ok_or(Cause::Expected("NAME=VALUE after the host; quote a value that has spaces"))?;
        self.graph.add_hosts(self.group, pattern, vars)
    }

    fn child(&mut self, name: &str) -> Result<(), Cause> {
        if !is_group_name(name) {
            return Err(Cause::Expected("one group name"));
        }
        let child = self.refer_to(name, Cause::UndefinedChild);
        self.links.push(Link { parent: self.group, child, origin: self.line_number });
        Ok(())
    }

    fn variable(&mut self, line: &str) -> Result<(), Cause> {
        let variable = assignment(line).ok_or(Cause::Expected("NAME=VALUE"))?;
        self.graph.add_group_vars(self.group, Vars::from([variable]))
    }
}

fn assignment(text: &str) -> Option<(String, serde_json::Value)> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty())?;
    Some((name.trim().to_owned(), literal::parse(value.trim())))
}

fn is_group_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control() || ":[]".contains(c))
}

/// Where an unquoted `#` starts a comment. Ansible keeps `a#b` whole only in a `:vars` section.
#[derive(Clone, Copy, PartialEq)]
enum Hash {
    Anywhere,
    AfterSpace,
}

fn strip_comment(line: &str, hash: Hash) -> &str {
    let mut open_quote = None;
    let mut after_space = true;
    let mut chars = line.char_indices();
    while let Some((position, c)) = chars.next() {
        match (open_quote, c) {
            (None | Some('"'), '\\') => _ = chars.next(),
            (None, '"' | '\'') => open_quote = Some(c),
            (Some(quote), _) if c == quote => open_quote = None,
            (None, '#' | ';') if after_space || (c == '#' && hash == Hash::Anywhere) => {
                return line.get(..position).unwrap_or(line).trim_end();
            }
            _ => {}
        }
        after_space = c.is_whitespace();
    }
    line
}
