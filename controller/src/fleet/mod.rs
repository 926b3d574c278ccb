//! Who the controller knows: agents, users and the tokens that admit agents.

mod agent;
mod authority;
mod enrolment;
mod record;
mod roster;
mod rotation;
mod session;
mod tokens;
mod users;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, bail};
use tokio::sync::{broadcast, watch};

pub use self::{
    agent::{Agent, Reply},
    authority::{Authority, key_id, signed_key},
    enrolment::Refusal,
    record::{AgentRecord, Claim, Membership, Placement, Standing},
    roster::{Preference, Roster, short_name},
    session::{Presented, Session},
    tokens::Token,
    users::{Role, User, UserRecord},
};
use crate::{
    lock,
    store::{Audit, Store},
};

const SIGHTING_INTERVAL: Duration = Duration::from_secs(2);

const FACTS_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Fleet {
    store: Store,
    authority: watch::Sender<Arc<Authority>>,
    agents: Mutex<HashMap<String, Arc<Agent>>>,
    pending: Mutex<enrolment::Queue>,
    /// From a node's name to the one agent that holds it.
    claims: Mutex<HashMap<String, Arc<Agent>>>,
    users: Mutex<HashMap<String, Arc<User>>>,
    /// Held from reading a record until memory and the store agree again.
    writing: tokio::sync::Mutex<()>,
    changes: broadcast::Sender<Arc<Agent>>,
}

/// As lists show the ID of a key.
pub fn short_id(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

impl Fleet {
    pub async fn load(store: Store) -> Result<Self> {
        let agents: Vec<_> = store.agents().await?.into_iter().map(Agent::new).collect();
        let claim = |agent: &Arc<Agent>| Some((agent.record().claim.as_ref()?.name.to_string(), Arc::clone(agent)));
        Ok(Self {
            authority: watch::Sender::new(Arc::new(Authority::load_or_create(&store).await?)),
            pending: Mutex::default(),
            claims: Mutex::new(agents.iter().filter_map(claim).collect()),
            agents: Mutex::new(agents.into_iter().map(|agent| (agent.id.clone(), agent)).collect()),
            users: Mutex::new(
                store.users().await?.into_iter().map(|user| (user.id.clone(), User::new(user, None))).collect(),
            ),
            writing: tokio::sync::Mutex::new(()),
            changes: broadcast::Sender::new(1024),
            store,
        })
    }

    pub fn agent(&self, id: &str) -> Option<Arc<Agent>> {
        lock(&self.agents).get(id).cloned()
    }

    pub fn agents(&self) -> Vec<Arc<Agent>> {
        lock(&self.agents).values().cloned().collect()
    }

    pub fn holder_of(&self, node: &str) -> Option<Arc<Agent>> {
        lock(&self.claims).get(node).cloned()
    }

    /// Each agent whose record or connection changes.
    pub fn changes(&self) -> broadcast::Receiver<Arc<Agent>> {
        self.changes.subscribe()
    }

    pub fn announce(&self, agent: &Arc<Agent>) {
        // It fails when nobody watches.
        let _ = self.changes.send(Arc::clone(agent));
    }

    pub async fn update(
        self: &Arc<Self>,
        agent: &Arc<Agent>,
        audit: Option<(&str, &'static str)>,
        change: impl FnOnce(&mut AgentRecord) + Send + 'static,
    ) -> Result<()> {
        let mut change = Some(change);
        let once = move |record: &mut AgentRecord| change.take().into_iter().for_each(|change| change(record));
        self.update_all(std::slice::from_ref(agent), audit, once).await
    }

    /// Changes all the records or none, in the store first. It runs to its end even when the caller stops waiting.
    pub async fn update_all(
        self: &Arc<Self>,
        agents: &[Arc<Agent>],
        audit: Option<(&str, &'static str)>,
        mut change: impl FnMut(&mut AgentRecord) + Send + 'static,
    ) -> Result<()> {
        let (fleet, agents) = (Arc::clone(self), agents.to_vec());
        let audit = audit.map(|(who, action)| (who.to_string(), action));
        tokio::spawn(async move {
            let _writing = fleet.writing.lock().await;
            let changed = |agent: Arc<Agent>| {
                let before = agent.record();
                let mut after = AgentRecord::clone(&before);
                change(&mut after);
                (after != *before).then_some((agent, after))
            };
            let (agents, records) = agents.into_iter().filter_map(changed).unzip();
            fleet.commit(agents, records, audit).await
        })
        .await?
    }

    async fn commit(
        &self,
        agents: Vec<Arc<Agent>>,
        mut records: Vec<AgentRecord>,
        audit: Option<(String, &str)>,
    ) -> Result<()> {
        if agents.is_empty() {
            return Ok(());
        }
        let name_of = |record: &AgentRecord| record.claim.as_ref().map(|claim| claim.name.to_string());
        let mut subjects = Vec::new();
        for (agent, record) in agents.iter().zip(&mut records) {
            if record.standing == Standing::Revoked {
                record.claim = None;
            }
            let holder = name_of(record).and_then(|name| self.holder_of(&name));
            if let Some(holder) = holder.filter(|holder| holder.id != agent.id) {
                bail!("the name {} belongs to agent {}", record.name(), holder.short_id());
            }
            subjects.push(format!("{} (agent {})", record.name(), agent.short_id()));
        }
        let entries: Vec<_> = audit
            .iter()
            .flat_map(|(who, action)| subjects.iter().map(move |subject| Audit { who, action, subject }))
            .collect();
        self.store.save_agents(&records, None, &entries).await?;
        let mut claims = lock(&self.claims);
        for (agent, record) in agents.iter().zip(records) {
            name_of(&agent.record()).and_then(|name| claims.remove(&name));
            claims.extend(name_of(&record).map(|name| (name, Arc::clone(agent))));
            agent.set_record(record);
            self.announce(agent);
        }
        Ok(())
    }

    /// Leaves no trace of a revoked agent but in the audit record.
    pub async fn forget(&self, agent: &Arc<Agent>, who: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.store.delete_agent(&agent.id, Audit { who, action: "forget", subject: &agent.describe() }).await?;
        lock(&self.agents).remove(&agent.id);
        self.announce(agent);
        Ok(())
    }

    /// Kubelets renew their certificates unasked, so the expiries that metrics show would go stale.
    pub async fn refresh_facts(&self) {
        loop {
            tokio::time::sleep(FACTS_INTERVAL).await;
            for agent in self.agents().iter().filter(|agent| agent.is_online()) {
                agent.fresh_facts(SIGHTING_INTERVAL).await;
            }
        }
    }

    /// Facts and last-seen times go to the store in batches, so that a whole fleet can reconnect at once.
    pub async fn save_sightings(&self) {
        loop {
            tokio::time::sleep(SIGHTING_INTERVAL).await;
            let _writing = self.writing.lock().await;
            let sighted: Vec<_> = lock(&self.agents).values().filter_map(|agent| agent.take_unsaved()).collect();
            if !sighted.is_empty()
                && let Err(error) = self.store.save_agents(&sighted, None, &[]).await
            {
                tracing::warn!("cannot save when agents were last seen: {error:#}");
            }
        }
    }
}
