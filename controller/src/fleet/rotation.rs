//! Replacing the CA: both are trusted until the previous one is retired.

use std::sync::Arc;

use anyhow::Result;
use okdctl_proto::v1::{AuthorityStatus, Straggler};
use tokio::sync::watch;

use super::{Authority, Fleet, Standing, short_id};
use crate::store::Audit;

impl Fleet {
    pub fn authority(&self) -> Arc<Authority> {
        Arc::clone(&self.authority.borrow())
    }

    pub fn authority_changes(&self) -> watch::Receiver<Arc<Authority>> {
        self.authority.subscribe()
    }

    pub fn authority_status(&self) -> AuthorityStatus {
        let authority = self.authority();
        let records = self.agents().into_iter().map(|agent| agent.record());
        let agents = records.filter(|agent| agent.standing == Standing::Approved && agent.authority != authority.id());
        let agents = agents.map(|agent| Straggler {
            kind: "agent".into(),
            name: agent.name(),
            id: short_id(&agent.id).into(),
            last_seen_ms: Some(agent.last_seen_ms),
        });
        let users = self.users().into_iter().filter(|user| user.is_valid() && user.authority != authority.id());
        let mut stragglers: Vec<_> = agents
            .chain(users.map(|user| Straggler {
                kind: "user".into(),
                name: user.name,
                id: short_id(&user.id).into(),
                last_seen_ms: None,
            }))
            .collect();
        stragglers.sort_by(|one, other| (&one.kind, &one.name).cmp(&(&other.kind, &other.name)));
        AuthorityStatus {
            id: authority.id().into(),
            expires_ms: authority.expires_ms(),
            previous_id: authority.previous_id().unwrap_or_default().into(),
            stragglers: if authority.previous_id().is_some() { stragglers } else { Vec::new() },
        }
    }

    /// Returns false while an earlier rotation is unfinished: its stragglers would lose their way back.
    pub async fn rotate_authority(&self, who: &str) -> Result<bool> {
        let _writing = self.writing.lock().await;
        let current = self.authority();
        if current.previous_id().is_some() {
            return Ok(false);
        }
        self.switch_to(Authority::create(Some(&current))?, who, "rotate CA").await?;
        // Each comes back at once, and is given a certificate and the CA to trust.
        self.agents().iter().for_each(|agent| agent.disconnect());
        Ok(true)
    }

    pub async fn retire_authority(&self, who: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.switch_to(self.authority().without_previous()?, who, "retire previous CA").await
    }

    async fn switch_to(&self, authority: Authority, who: &str, action: &str) -> Result<()> {
        self.store.audit(Audit { who, action, subject: authority.id() }).await?;
        self.authority.send_replace(Arc::new(authority.save(&self.store).await?));
        Ok(())
    }
}
