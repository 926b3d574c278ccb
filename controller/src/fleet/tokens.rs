//! Enrolment tokens. Only a hash is stored.

use anyhow::Result;
use okdctl_proto::{
    now_ms, sha256_hex, token,
    v1::{TokenInfo, TokenSpec},
};
use serde::{Deserialize, Serialize};

use super::{Fleet, Refusal};
use crate::{random_id, store::Audit};

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub info: TokenInfo,
    sha256: String,
}

impl Fleet {
    /// Returns the token's text, which nothing can show again.
    pub async fn create_token(&self, who: &str, spec: TokenSpec) -> Result<(String, TokenInfo)> {
        let info = TokenInfo {
            id: random_id(8),
            created_by: who.into(),
            created_ms: now_ms(),
            expires_ms: spec.ttl_ms.map(|ttl| now_ms().saturating_add_unsigned(ttl)),
            uses_left: spec.uses,
            grant: spec.grant,
            ..TokenInfo::default()
        };
        let text = token::format(&info.id, &random_id(40), info.expires_ms);
        let token = Token { sha256: sha256_hex(text.as_bytes()), info };
        self.store.save_token(&token, Audit { who, action: "create token", subject: &token.info.id }).await?;
        Ok((text, token.info))
    }

    /// Agents that it has admitted stay. Returns whether there is such a token.
    pub async fn revoke_token(&self, who: &str, id: &str) -> Result<bool> {
        let _writing = self.writing.lock().await;
        let Some(mut token) = self.store.token(id).await? else { return Ok(false) };
        token.info.is_revoked = true;
        self.store.save_token(&token, Audit { who, action: "revoke token", subject: id }).await?;
        Ok(true)
    }

    /// The token with one use fewer, for the caller to store.
    pub(super) async fn spend(&self, text: &str) -> Result<Token, Refusal> {
        let stored = self.store.token(token::id_of(text).unwrap_or_default()).await?;
        let mut token = stored
            .filter(|token| token.sha256 == sha256_hex(text.trim().as_bytes()))
            .ok_or(Refusal::Token("unknown"))?;
        if let Some(defect) = token.info.defect() {
            return Err(Refusal::Token(defect));
        }
        token.info.uses_left = token.info.uses_left.map(|uses| uses.saturating_sub(1));
        token.info.used = token.info.used.saturating_add(1);
        Ok(token)
    }
}
