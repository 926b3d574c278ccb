//! Operators.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use okdctl_proto::{
    config::{Address, ClientConfig, ClientContext, write_private_yaml},
    now_ms, tls,
    v1::UserCredential,
};
use rcgen::PublicKeyData;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{Fleet, authority::DAY, key_id};
use crate::{lock, store::Audit};

const FIRST_ADMIN_LIFE: Duration = DAY.saturating_mul(5 * 365);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Viewer,
    Admin,
}

impl Role {
    pub fn word(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UserRecord {
    /// The SHA-256 of the user's public key.
    pub id: String,
    pub name: String,
    pub role: Role,
    pub expires_ms: i64,
    pub is_revoked: bool,
    /// The CA that issued the user's newest certificate.
    pub authority: String,
}

impl UserRecord {
    pub fn is_called(&self, name_or_id: &str) -> bool {
        self.name == name_or_id || super::short_id(&self.id) == name_or_id
    }

    pub fn is_valid(&self) -> bool {
        !self.is_revoked && self.expires_ms > now_ms()
    }
}

pub struct User {
    pub record: UserRecord,
    /// Ends the user's connections.
    pub revoked: CancellationToken,
}

impl User {
    /// `earlier` is the same user, before a change.
    pub(super) fn new(record: UserRecord, earlier: Option<&Self>) -> Arc<Self> {
        let revoked = earlier.map(|user| user.revoked.clone()).unwrap_or_default();
        if record.is_revoked {
            revoked.cancel();
        }
        Arc::new(Self { record, revoked })
    }
}

impl Fleet {
    pub fn user(&self, id: &str) -> Option<Arc<User>> {
        lock(&self.users).get(id).cloned()
    }

    pub fn users(&self) -> Vec<UserRecord> {
        lock(&self.users).values().map(|user| user.record.clone()).collect()
    }

    /// A key that is a user's already keeps its name, role and end, and only gets a fresh certificate.
    pub async fn certify_user(
        &self,
        who: &str,
        (name, role, life): (&str, Role, Duration),
        key: &(impl PublicKeyData + Sync),
    ) -> Result<UserCredential> {
        let _writing = self.writing.lock().await;
        let (id, authority) = (key_id(&key.subject_public_key_info()), self.authority());
        anyhow::ensure!(self.agent(&id).is_none(), "that key is an agent's");
        let known = self.user(&id).map(|user| user.record.clone());
        let action = if known.is_some() { "renew user" } else { "create user" };
        let expires_ms = now_ms().saturating_add(life.as_millis().try_into()?);
        let record = known.unwrap_or(UserRecord {
            id,
            name: name.into(),
            role,
            expires_ms,
            is_revoked: false,
            authority: String::new(),
        });
        let life = Duration::from_millis((record.expires_ms - now_ms()).try_into().unwrap_or_default());
        let certificate_pem = authority.issue_client(key, &record.name, record.role.word(), life)?;
        self.save_user(UserRecord { authority: authority.id().into(), ..record }, who, action).await?;
        Ok(UserCredential { certificate_pem, ca_pem: authority.certificate_pem().into() })
    }

    /// Every key of that name, or the one of that ID. Returns how many there are.
    pub async fn revoke_user(&self, who: &str, name_or_id: &str) -> Result<usize> {
        let _writing = self.writing.lock().await;
        let is_meant = |user: &UserRecord| user.is_called(name_or_id);
        let keys: Vec<_> = self.users().into_iter().filter(is_meant).collect();
        for user in &keys {
            self.save_user(UserRecord { is_revoked: true, ..user.clone() }, who, "revoke user").await?;
        }
        Ok(keys.len())
    }

    async fn save_user(&self, record: UserRecord, who: &str, action: &str) -> Result<()> {
        let subject = format!("{} ({}, key {})", record.name, record.role.word(), super::short_id(&record.id));
        self.store.save_user(&record, Audit { who, action, subject: &subject }).await?;
        let earlier = self.user(&record.id);
        lock(&self.users).insert(record.id.clone(), User::new(record, earlier.as_deref()));
        Ok(())
    }

    /// Whoever can delete the file can read the CA's key too, so deleting it is the way back in.
    pub async fn ensure_admin_config(&self, path: &Path, controllers: &[Address]) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        let key = tls::new_key()?;
        let credential = self.certify_user("controller", ("admin", Role::Admin, FIRST_ADMIN_LIFE), &key).await?;
        let context = ClientContext {
            controllers: controllers.into(),
            ca: credential.ca_pem,
            certificate: credential.certificate_pem,
            key: key.serialize_pem(),
        };
        let name = format!("admin@{}", controllers.first().map_or("okdctl", Address::host));
        Ok(write_private_yaml(
            path,
            &ClientConfig { current_context: name.clone(), contexts: [(name, context)].into() },
        )?)
    }
}
