//! Agents, users and tokens.

use anyhow::Result;
use sqlx::{Any, Transaction};

use super::{Audit, Store, decode, encode, put_audit};
use crate::fleet::{AgentRecord, Token, UserRecord};

impl Store {
    pub async fn agents(&self) -> Result<Vec<AgentRecord>> {
        decode(sqlx::query_scalar("SELECT record FROM agents").fetch_all(&self.pool).await?)
    }

    /// With the token that an enrolment spent, so that neither is stored without the other.
    pub async fn save_agents(&self, agents: &[AgentRecord], spent: Option<&Token>, audit: &[Audit<'_>]) -> Result<()> {
        let mut change = self.begin().await?;
        for agent in agents {
            let sql = "INSERT INTO agents VALUES ($1, $2, $3) \
                       ON CONFLICT (id) DO UPDATE SET node_name = excluded.node_name, record = excluded.record";
            let node_name = agent.claim.as_ref().map(|claim| claim.name.to_string());
            sqlx::query(sql).bind(&*agent.id).bind(node_name).bind(encode(agent)?).execute(&mut *change).await?;
        }
        if let Some(token) = spent {
            put_token(&mut change, token).await?;
        }
        for entry in audit {
            put_audit(&mut change, *entry).await?;
        }
        Ok(change.commit().await?)
    }

    pub async fn delete_agent(&self, id: &str, audit: Audit<'_>) -> Result<()> {
        let mut change = self.begin().await?;
        sqlx::query("DELETE FROM agents WHERE id = $1").bind(id).execute(&mut *change).await?;
        put_audit(&mut change, audit).await?;
        Ok(change.commit().await?)
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        decode(sqlx::query_scalar("SELECT record FROM tokens").fetch_all(&self.pool).await?)
    }

    pub async fn users(&self) -> Result<Vec<UserRecord>> {
        decode(sqlx::query_scalar("SELECT record FROM users").fetch_all(&self.pool).await?)
    }

    pub async fn save_user(&self, user: &UserRecord, audit: Audit<'_>) -> Result<()> {
        let mut change = self.begin().await?;
        let sql = "INSERT INTO users VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = excluded.record";
        sqlx::query(sql).bind(&*user.id).bind(encode(user)?).execute(&mut *change).await?;
        put_audit(&mut change, audit).await?;
        Ok(change.commit().await?)
    }

    pub async fn token(&self, id: &str) -> Result<Option<Token>> {
        Ok(decode(sqlx::query_scalar("SELECT record FROM tokens WHERE id = $1").bind(id).fetch_all(&self.pool).await?)?
            .pop())
    }

    pub async fn save_token(&self, token: &Token, audit: Audit<'_>) -> Result<()> {
        let mut change = self.begin().await?;
        put_token(&mut change, token).await?;
        put_audit(&mut change, audit).await?;
        Ok(change.commit().await?)
    }
}

async fn put_token(change: &mut Transaction<'_, Any>, token: &Token) -> Result<()> {
    let sql = "INSERT INTO tokens VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = excluded.record";
    sqlx::query(sql).bind(&*token.info.id).bind(encode(token)?).execute(&mut **change).await?;
    Ok(())
}
