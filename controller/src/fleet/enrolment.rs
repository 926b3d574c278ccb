//! First enrolment, the wait for approval, and renewal.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, MutexGuard},
    time::Duration,
};

use okdctl_proto::{
    now_ms,
    v1::{EnrollRequest, EnrollResponse, Facts},
};
use rcgen::PublicKeyData;

use super::{Agent, AgentRecord, Fleet, Standing, Token, authority::signed_key, key_id, session::vet};
use crate::{lock, store::Audit};

/// Anyone can join this queue, so it is bounded, and in memory alone.
const MOST_PENDING: usize = 256;
const MOST_PENDING_PER_ADDRESS: usize = 32;
/// A waiting agent asks again every few seconds.
const PENDING_LIFE_MS: i64 = 60_000;

/// By ID, with the address that each came from.
pub(super) type Queue = HashMap<String, (Option<IpAddr>, Arc<Agent>)>;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the token is {0}; make another with `okdctl token create`")]
    Token(&'static str),
    #[error("the token does not admit a host of this name")]
    Name,
    #[error("it has no token, and waits for `okdctl agent approve {}`", super::short_id(.0))]
    Pending(String),
    #[error("it has no token, and the queue for approval is full")]
    QueueFull,
    #[error("this agent's key is revoked; to enrol anew, delete /var/lib/okdctl/agent.key and restart the agent")]
    Revoked,
    #[error(
        "quarantined: another machine has this agent's key; delete /var/lib/okdctl/agent.key and restart the agent"
    )]
    Clone,
    #[error("its certificate is from the previous CA, and is being renewed")]
    PreviousAuthority,
    #[error("the controller failed: {0:#}")]
    Internal(#[from] anyhow::Error),
}

impl Refusal {
    /// For metrics. `None` for what is no refusal for good.
    pub fn reason(&self) -> Option<&'static str> {
        Some(match self {
            Self::Malformed(_) => "malformed",
            Self::Token(defect) => defect,
            Self::Name => "name",
            Self::QueueFull => "queue_full",
            Self::Revoked => "key_revoked",
            Self::Clone => "clone",
            Self::Internal(_) => "internal",
            Self::Pending(_) | Self::PreviousAuthority => return None,
        })
    }
}

impl Fleet {
    /// Of the request, only its key reaches the certificate.
    pub async fn enrol(
        &self,
        source: Option<IpAddr>,
        request: EnrollRequest,
        life: Duration,
    ) -> Result<EnrollResponse, Refusal> {
        let key = signed_key(&request.csr_pem).ok_or(Refusal::Malformed("the certificate request is malformed"))?;
        let (id, mut facts) = (key_id(&key.subject_public_key_info()), request.facts.unwrap_or_default());
        vet(&mut facts)?;
        if self.user(&id).is_some() {
            return Err(Refusal::Malformed("that key is a user's"));
        }
        let agent = match self.agent(&id) {
            Some(known) => known,
            None if request.token.trim().is_empty() => return Err(self.queue(source, id, facts)),
            None => self.admit_by_token(newcomer(id, facts), &request.token).await?,
        };
        if agent.record().standing == Standing::Revoked {
            return Err(Refusal::Revoked);
        }
        let authority = self.authority();
        Ok(EnrollResponse {
            certificate_pem: authority.issue_client(&key, agent.short_id(), "agent", life)?,
            ca_pem: authority.certificate_pem().into(),
        })
    }

    fn queue(&self, source: Option<IpAddr>, id: String, facts: Facts) -> Refusal {
        let mut pending = self.live_queue();
        let neighbours = pending.values().filter(|(from, _)| *from == source).count();
        if (pending.len() >= MOST_PENDING || neighbours >= MOST_PENDING_PER_ADDRESS) && !pending.contains_key(&id) {
            return Refusal::QueueFull;
        }
        let agent = Agent::new(newcomer(id.clone(), facts));
        if pending.insert(id.clone(), (source, Arc::clone(&agent))).is_none() {
            self.announce(&agent);
        }
        Refusal::Pending(id)
    }

    fn live_queue(&self) -> MutexGuard<'_, Queue> {
        let mut pending = lock(&self.pending);
        pending.retain(|_, (_, agent)| now_ms() - agent.record().last_seen_ms < PENDING_LIFE_MS);
        pending
    }

    /// Those that wait for approval. None of them can connect.
    pub fn pending(&self) -> Vec<Arc<Agent>> {
        self.live_queue().values().map(|(_, agent)| Arc::clone(agent)).collect()
    }

    pub async fn approve(&self, who: &str, waiting: &Agent) -> anyhow::Result<()> {
        let _writing = self.writing.lock().await;
        self.admit(AgentRecord::clone(&waiting.record()), None, who).await.map(drop)
    }

    async fn admit_by_token(&self, mut record: AgentRecord, token: &str) -> Result<Arc<Agent>, Refusal> {
        // Once outside the lock, so that strangers cannot hold up the fleet's writes.
        self.spend(token).await?;
        let _writing = self.writing.lock().await;
        let token = self.spend(token).await?;
        record.grant = token.info.grant.clone().unwrap_or_default();
        record.labels = std::mem::take(&mut record.grant.labels);
        record.token = Some(token.info.id.clone());
        if !record.may_be_called(&record.name()) {
            return Err(Refusal::Name);
        }
        Ok(self.admit(record, Some(&token), &format!("token {}", token.info.id)).await?)
    }

    /// The caller holds `writing`.
    async fn admit(&self, record: AgentRecord, spent: Option<&Token>, who: &str) -> anyhow::Result<Arc<Agent>> {
        if let Some(admitted_meanwhile) = self.agent(&record.id) {
            return Ok(admitted_meanwhile);
        }
        let subject = format!("{} (agent {})", record.name(), super::short_id(&record.id));
        self.store
            .save_agents(std::slice::from_ref(&record), spent, &[Audit { who, action: "enrol", subject: &subject }])
            .await?;
        tracing::info!("enrolled {subject}");
        let agent = Agent::new(record);
        lock(&self.agents).insert(agent.id.clone(), Arc::clone(&agent));
        lock(&self.pending).remove(&agent.id);
        self.announce(&agent);
        Ok(agent)
    }
}

fn newcomer(id: String, facts: Facts) -> AgentRecord {
    AgentRecord { id, facts, enrolled_ms: now_ms(), last_seen_ms: now_ms(), ..AgentRecord::default() }
}
