//! The fleet at one moment, indexed by all that a person may call a machine.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use okdctl_proto::{
    rfc3339,
    v1::{Failure, Target},
};

use super::{Agent, Fleet, Standing};

const SHORTEST_ID: usize = 8;
/// Each compares a name with every agent's, and an inventory may hold thousands of names that no agent has.
const MOST_SUGGESTIONS: usize = 10;

/// Which is meant of several agents with one name.
#[derive(Clone, Copy, PartialEq)]
pub enum Preference {
    /// A rebuilt host shares its name with the agent that it had before.
    Online,
    /// Any host can call itself by a node's name, but the name is bound to one.
    Bound,
    Neither,
}

type Index = HashMap<String, Vec<Arc<Agent>>>;

#[derive(Default)]
pub struct Roster {
    by_name: Index,
    by_short_name: Index,
    by_address: Index,
    by_machine_id: Index,
    by_id_prefix: Index,
    suggestions: AtomicUsize,
}

pub fn short_name(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

fn find<'a>(index: &'a Index, key: &str) -> &'a [Arc<Agent>] {
    index.get(key).map_or(&[], Vec::as_slice)
}

impl Fleet {
    /// Without revoked agents.
    pub fn roster(&self) -> Roster {
        Roster::of(self.agents())
    }
}

impl Roster {
    pub fn of(agents: Vec<Arc<Agent>>) -> Self {
        let mut roster = Self::default();
        for agent in agents {
            let record = agent.record();
            if record.standing == Standing::Revoked {
                continue;
            }
            let add = |index: &mut Index, key: &str| index.entry(key.into()).or_default().push(Arc::clone(&agent));
            let name = record.name();
            add(&mut roster.by_name, &name);
            add(&mut roster.by_short_name, short_name(&name));
            add(&mut roster.by_machine_id, &record.facts.machine_id);
            add(&mut roster.by_id_prefix, agent.id.get(..SHORTEST_ID).unwrap_or_default());
            record.facts.addresses.iter().for_each(|address| add(&mut roster.by_address, address));
        }
        roster
    }

    pub fn agents(&self) -> impl Iterator<Item = &Arc<Agent>> {
        self.by_name.values().flatten()
    }

    pub fn named(&self, name: &str) -> &[Arc<Agent>] {
        find(&self.by_name, name)
    }

    pub fn with_machine_id(&self, machine_id: &str) -> &[Arc<Agent>] {
        find(&self.by_machine_id, machine_id)
    }

    /// The one agent that a target means.
    pub fn resolve(&self, target: &Target, preference: Preference) -> Result<Arc<Agent>, Box<Failure>> {
        let name = target.name.trim_end_matches('.').to_lowercase();
        let mut found = self.matching(&name);
        if found.is_empty() && !target.address.is_empty() {
            found = self.matching(&target.address.to_lowercase());
        }
        let prefers = |agent: &Agent| match preference {
            Preference::Online => agent.is_online(),
            Preference::Bound => agent.record().claim.is_some(),
            Preference::Neither => false,
        };
        // A host that takes a node's short name as its own must not get that node's work.
        if preference == Preference::Bound && !found.iter().any(|agent| prefers(agent)) {
            found.extend(find(&self.by_short_name, &name).iter().filter(|agent| prefers(agent)).cloned());
        }
        let share_a_name = found
            .windows(2)
            .all(|pair| pair.first().map(|one| one.record().name()) == pair.last().map(|other| other.record().name()));
        if share_a_name && found.iter().any(|agent| prefers(agent)) {
            found.retain(|agent| prefers(agent));
        }
        let (cause, remedy) = match &found[..] {
            [only] => return Ok(Arc::clone(only)),
            [] => (format!("no agent is called {name}"), self.suggestion(&name)),
            several => {
                let listed: Vec<_> = several.iter().take(10).map(|agent| agent.describe()).collect();
                (
                    format!("{name} could be any of: {}", listed.join("; ")),
                    "Give the full name, the address or the agent's ID.".into(),
                )
            }
        };
        Err(Box::new(Failure { cause, remedy, ..Failure::default() }))
    }

    fn matching(&self, name: &str) -> Vec<Arc<Agent>> {
        if let Ok(address) = name.parse::<IpAddr>() {
            return find(&self.by_address, &address.to_string()).into();
        }
        let by_id = find(&self.by_id_prefix, name.get(..SHORTEST_ID).unwrap_or("-"))
            .iter()
            .filter(|agent| agent.id.starts_with(name));
        // An ID outranks a name, which a host picks for itself. A long name finds a host that knows only its short one.
        let candidates = [
            by_id.cloned().collect(),
            self.named(name).to_vec(),
            find(&self.by_short_name, name).into(),
            self.named(short_name(name)).into(),
        ];
        candidates.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
    }

    fn suggestion(&self, name: &str) -> String {
        let distance = |known: &str| strsim::damerau_levenshtein(short_name(known), short_name(name));
        let similar_length =
            self.by_name.keys().filter(|known| short_name(known).len().abs_diff(short_name(name).len()) <= 2);
        let nearest =
            || similar_length.map(|known| (distance(known), known)).min().filter(|(distance, _)| *distance <= 2);
        match (self.suggestions.fetch_add(1, Ordering::Relaxed) < MOST_SUGGESTIONS).then(nearest).flatten() {
            Some((_, known)) => format!("Did you mean {known}? `okdctl get nodes` lists them all."),
            None => "`okdctl get nodes` lists the agents. On the host, `systemctl status okdctl-agent` says why it is not one.".into(),
        }
    }
}

impl Agent {
    /// Enough to tell two machines of one name apart.
    pub fn describe(&self) -> String {
        let record = self.record();
        let address = record.facts.addresses.first().map_or("no address", String::as_str);
        format!("{} (agent {}, {address})", record.name(), self.short_id())
    }

    pub fn offline_failure(&self) -> Failure {
        Failure {
            cause: format!("the agent is offline; it was last seen at {}", rfc3339(self.record().last_seen_ms)),
            remedy: "Check that the host is up. There, `systemctl status okdctl-agent` says why it is not connected."
                .into(),
            ..Failure::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use okdctl_proto::v1::Facts;

    use super::*;
    use crate::{
        fleet::{AgentRecord, Claim, Membership},
        lock,
        store::Store,
    };

    #[tokio::test]
    async fn a_name_means_one_machine_or_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let fleet = Fleet::load(Store::open(folder.path()).await.unwrap()).await.unwrap();
        let hosts = [
            "Node-3.Example.COM",
            "node-30",
            "db.a.test",
            "db.b.test",
            "localhost",
            "localhost",
            "web",
            "held",
            "held",
            "held-too.test",
            "held-too",
        ];
        for (number, hostname) in hosts.into_iter().enumerate() {
            let facts = Facts {
                hostname: hostname.into(),
                addresses: vec![format!("fd00::{}", number + 1)],
                ..Facts::default()
            };
            let claim = [7, 9].contains(&number).then(|| Claim {
                name: hostname.parse().unwrap(),
                membership: Membership::Joined,
                placement: Default::default(),
                profile: None,
            });
            let agent = Agent::new(AgentRecord {
                id: format!("{number:x}").repeat(64),
                claim,
                facts,
                ..AgentRecord::default()
            });
            lock(&fleet.agents).insert(agent.id.clone(), agent);
        }
        let roster = fleet.roster();
        let resolve = |name: &str| {
            let found = roster.resolve(&Target { name: name.into(), ..Target::default() }, Preference::Bound);
            found.map_or_else(
                |failure| format!("{} {}", failure.cause, failure.remedy),
                |agent| format!("={}", &agent.id[..1]),
            )
        };
        for (typed, expected) in [
            ("node-3", "=0"),
            ("NODE-3.example.com.", "=0"),
            ("web.example.com", "=6"),
            ("fd00:0::5", "=4"),
            ("55555555", "=5"),
            ("db", "could be any of"),
            ("held", "=7"),
            ("held-too", "could be any of"),
            ("localhost", "agent 444444444444, fd00::5"),
            ("node-3.other.com", "no agent is called"),
            ("ndoe-30", "Did you mean node-30?"),
        ] {
            assert!(resolve(typed).contains(expected), "{typed}: {}", resolve(typed));
        }
        let suggested = (0..100).filter(|_| resolve("ndoe-30").contains("Did you mean")).count();
        assert!((1..MOST_SUGGESTIONS).contains(&suggested), "{suggested}");
    }
}
