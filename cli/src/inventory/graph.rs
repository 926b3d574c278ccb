//! Groups, hosts and the links between them, whatever format they came from.
//!
//! Ids are positions in vectors that only grow, so indexing by one cannot fail. No traversal recurses.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::error::Cause;
use super::pattern::HostPattern;
use super::{MAX_HOSTS, Vars};

pub(super) type GroupId = usize;
type HostId = usize;

pub(super) const ALL: GroupId = 0;
pub(super) const UNGROUPED: GroupId = 1;
/// Without this, a small file that repeats one large range could fill the memory.
pub(super) const MAX_MEMBERSHIPS: usize = 20 * MAX_HOSTS;

#[derive(Debug, Default)]
pub(super) struct Group {
    pub name: String,
    pub parents: Vec<GroupId>,
    pub children: Vec<GroupId>,
    pub priority: i64,
    pub inline_vars: Vars,
    pub file_vars: Vars,
}

#[derive(Debug)]
pub(super) struct HostEntry {
    pub name: String,
    /// Weakest first. The hosts of a range share a layer.
    pub var_layers: Vec<Arc<Vars>>,
    named_groups: Vec<GroupId>,
}

impl HostEntry {
    /// The groups that list this host directly.
    pub fn groups(&self) -> &[GroupId] {
        if self.named_groups.is_empty() { &[UNGROUPED] } else { &self.named_groups }
    }
}

#[derive(Debug, Default)]
pub(super) struct Graph {
    pub groups: Vec<Group>,
    group_ids: HashMap<String, GroupId>,
    hosts: Vec<HostEntry>,
    host_ids: HashMap<String, HostId>,
    /// In file order.
    memberships: Vec<(GroupId, HostId)>,
}

/// Says that `child` is a child of `parent`; `origin` is the parser's way of finding the line again.
pub(super) struct Link<Origin> {
    pub parent: GroupId,
    pub child: GroupId,
    pub origin: Origin,
}

impl Graph {
    pub fn new() -> Self {
        let mut graph = Self::default();
        graph.add_group("all");
        graph.add_group("ungrouped");
        graph
    }

    pub fn find_group(&self, name: &str) -> Option<GroupId> {
        self.group_ids.get(name).copied()
    }

    pub fn add_group(&mut self, name: &str) -> GroupId {
        self.find_group(name).unwrap_or_else(|| {
            let id = self.groups.len();
            self.groups.push(Group { name: name.to_owned(), priority: 1, ..Group::default() });
            self.group_ids.insert(name.to_owned(), id);
            id
        })
    }

    pub fn add_group_vars(&mut self, group: GroupId, mut vars: Vars) -> Result<(), Cause> {
        let group = &mut self.groups[group];
        if let Some(priority) = vars.remove("ansible_group_priority") {
            let priority = priority.as_i64().or_else(|| priority.as_str()?.parse().ok());
            group.priority = priority.ok_or(Cause::Expected("a whole number for ansible_group_priority"))?;
        }
        group.inline_vars.extend(vars);
        Ok(())
    }

    pub fn add_hosts(&mut self, group: GroupId, pattern: HostPattern, vars: Vars) -> Result<(), Cause> {
        if self.memberships.len() + pattern.names.len() > MAX_MEMBERSHIPS {
            return Err(Cause::TooManyMemberships);
        }
        let port = pattern.port.map(|port| Arc::new(Vars::from([("ansible_port".to_owned(), port.into())])));
        let vars = (!vars.is_empty()).then(|| Arc::new(vars));
        for name in pattern.names {
            let id = match self.host_ids.get(&name) {
                Some(&id) => id,
                // As in Ansible, a port counts only where the host is first named.
                None => self.add_host(name, port.clone())?,
            };
            let host = &mut self.hosts[id];
            host.var_layers.extend(vars.clone());
            if !matches!(group, ALL | UNGROUPED) {
                host.named_groups.push(group);
            }
            self.memberships.push((group, id));
        }
        Ok(())
    }

    fn add_host(&mut self, name: String, vars: Option<Arc<Vars>>) -> Result<HostId, Cause> {
        let id = self.hosts.len();
        if id == MAX_HOSTS {
            return Err(Cause::TooManyHosts);
        }
        self.host_ids.insert(name.clone(), id);
        self.hosts.push(HostEntry { name, var_layers: vars.into_iter().collect(), named_groups: Vec::new() });
        Ok(id)
    }

    pub fn has_host(&self, name: &str) -> bool {
        self.host_ids.contains_key(&name.to_lowercase())
    }

    /// As in Ansible, variables alone do not bring a host into being.
    pub fn add_host_vars(&mut self, name: &str, vars: Vars) {
        if let Some(&id) = self.host_ids.get(&name.to_lowercase()) {
            self.hosts[id].var_layers.push(Arc::new(vars));
        }
    }

    /// Adds all of a file's links at once, so that one pass finds any cycle. Blames the link that closes it.
    pub fn add_links<Origin>(&mut self, links: Vec<Link<Origin>>) -> Result<(), (Origin, Cause)> {
        for link in &links {
            self.groups[link.parent].children.push(link.child);
            self.groups[link.child].parents.push(link.parent);
        }
        let cycle = self.find_cycle();
        // Every group descends from `all`, whether or not the file says so.
        let closes_cycle = |link: &Link<Origin>| link.child == ALL || cycle.get(&link.child) == Some(&link.parent);
        links.into_iter().rfind(closes_cycle).map_or(Ok(()), |link| {
            let name = |id: GroupId| self.groups[id].name.clone();
            Err((link.origin, Cause::Cycle { parent: name(link.parent), child: name(link.child) }))
        })
    }

    /// Maps each group of one cycle to its parent in that cycle; empty if there is none.
    fn find_cycle(&self) -> HashMap<GroupId, GroupId> {
        let mut unordered = vec![true; self.groups.len()];
        for id in self.parents_first() {
            unordered[id] = false;
        }
        // Each group left over has a parent left over, so climbing must come round to a group again.
        let climb = |start: Option<GroupId>| {
            let mut path = HashMap::new();
            let mut current = start;
            while let Some(id) = current.filter(|id| !path.contains_key(id)) {
                current = self.groups[id].parents.iter().copied().find(|&parent| unordered[parent]);
                path.extend(current.map(|parent| (id, parent)));
            }
            (path, current)
        };
        let (_, on_cycle) = climb(unordered.iter().position(|&left_over| left_over));
        climb(on_cycle).0
    }

    /// A topological order, which leaves out the groups in or below a cycle.
    fn parents_first(&self) -> Vec<GroupId> {
        let mut waiting_for: Vec<_> = self.groups.iter().map(|group| group.parents.len()).collect();
        let mut ready: Vec<_> = (0..self.groups.len()).filter(|&id| waiting_for[id] == 0).collect();
        let mut order = Vec::new();
        while let Some(id) = ready.pop() {
            order.push(id);
            for &child in &self.groups[id].children {
                waiting_for[child] -= 1;
                if waiting_for[child] == 0 {
                    ready.push(child);
                }
            }
        }
        order
    }

    /// For each group, the length of the longest path from `all`.
    pub fn depths(&self) -> Vec<usize> {
        let mut depths = vec![0; self.groups.len()];
        for id in self.parents_first().into_iter().filter(|&id| id != ALL) {
            depths[id] = 1 + self.groups[id].parents.iter().map(|&parent| depths[parent]).max().unwrap_or(0);
        }
        depths
    }

    /// These groups and their ancestors.
    pub fn lineage(&self, groups: &[GroupId]) -> HashSet<GroupId> {
        self.reach(&[groups, &[ALL]].concat(), |group| &group.parents)
    }

    /// The groups in `start` and all that `next` leads to from them.
    fn reach(&self, start: &[GroupId], next: fn(&Group) -> &[GroupId]) -> HashSet<GroupId> {
        let mut reached = HashSet::new();
        let mut pending = start.to_vec();
        while let Some(id) = pending.pop() {
            if reached.insert(id) {
                pending.extend(next(&self.groups[id]));
            }
        }
        reached
    }

    pub fn members(&self, group: GroupId) -> Vec<&HostEntry> {
        if group == ALL {
            return self.hosts.iter().collect();
        }
        let family = self.reach(&[group], |group| &group.children);
        let is_member = |&&(listed_in, host): &&(GroupId, HostId)| match listed_in {
            ALL | UNGROUPED => family.contains(&UNGROUPED) && self.hosts[host].named_groups.is_empty(),
            _ => family.contains(&listed_in),
        };
        let mut seen = HashSet::new();
        let hosts = self.memberships.iter().filter(is_member).map(|&(_, host)| host);
        hosts.filter(|&host| seen.insert(host)).map(|host| &self.hosts[host]).collect()
    }
}
