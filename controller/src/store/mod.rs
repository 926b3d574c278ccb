//! All that the controller remembers.

mod backup;
mod backup_file;
mod database;
mod fleet;
mod lock;
mod operations;
mod pruning;
mod steps;
#[cfg(test)]
mod tests;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use okdctl_proto::{now_ms, v1::AuditEntry};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Any, AnyPool, Transaction};

pub use self::{
    backup::Backup,
    database::{Database, SQLITE_FILE},
    lock::Lock,
    operations::{OperationRecord, RunRecord, SavedStep},
    pruning::Retention,
};

/// Changes nothing, but holds the epoch's row until the transaction ends, so no takeover can come in between.
const FENCE: &str = "UPDATE settings SET value = value WHERE name = 'epoch' AND value = $1";
const OWN_SECRETS: &str = "controller";

#[derive(Clone)]
pub struct Store {
    pool: AnyPool,
    epoch: i64,
    is_sqlite: bool,
    /// Runs before a write fails at the fence.
    pub(crate) when_deposed: fn(),
    waiting_steps: steps::Waiting,
}

/// Who asked for which change.
#[derive(Clone, Copy)]
pub struct Audit<'a> {
    pub who: &'a str,
    pub action: &'a str,
    pub subject: &'a str,
}

impl Store {
    /// Takes over the SQLite store in that directory.
    pub async fn open(state_dir: &Path) -> Result<Self> {
        Self::take_over(&Database::sqlite(state_dir)?, 0, None).await
    }

    /// Migrates the store and raises its epoch, which ends the writes of whoever had it before.
    pub(crate) async fn take_over(database: &Database, min_epoch: i64, lease: Option<Duration>) -> Result<Self> {
        let pool = database.pool(lease).await?;
        // The time puts a store that comes from an old backup or snapshot above what agents have seen since.
        let sql = "UPDATE settings SET value = CAST(CASE WHEN CAST(value AS BIGINT) < $1 THEN $1 \
                   ELSE CAST(value AS BIGINT) + 1 END AS TEXT) WHERE name = 'epoch' RETURNING value";
        let mut change = pool.begin().await?;
        let raised = sqlx::query_scalar(sql).bind(now_ms().max(min_epoch)).fetch_one(&mut *change).await;
        let epoch: String = raised.with_context(|| format!("cannot raise the epoch in {database}"))?;
        change.commit().await?;
        let store = Self {
            pool,
            waiting_steps: Default::default(),
            when_deposed: || {},
            epoch: epoch.parse()?,
            is_sqlite: matches!(database, Database::Sqlite(_)),
        };
        // The last controller may have died between an operation's end and this.
        store.erase_old_pages().await?;
        Ok(store)
    }

    /// SQLite's write-ahead log holds the pages of deleted secrets as they were.
    async fn erase_old_pages(&self) -> Result<()> {
        if self.is_sqlite {
            sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.pool).await?;
        }
        Ok(())
    }

    pub fn epoch(&self) -> i64 {
        self.epoch
    }

    /// Whether a query or a transaction is under way.
    pub fn is_busy(&self) -> bool {
        self.pool.num_idle() < self.pool.size() as usize
    }

    /// Every write starts here.
    async fn begin(&self) -> Result<Transaction<'static, Any>> {
        let mut change = self.pool.begin().await?;
        let fenced = sqlx::query(FENCE).bind(self.epoch.to_string()).execute(&mut *change).await?;
        if fenced.rows_affected() != 1 {
            (self.when_deposed)();
            bail!("another controller has taken the store over");
        }
        Ok(change)
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        Ok(sqlx::query_scalar("SELECT value FROM settings WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.pool)
            .await?)
    }

    /// Stores `value` unless the setting has one, and returns what it has then.
    pub async fn setting_or(&self, name: &str, value: &str) -> Result<String> {
        let mut change = self.begin().await?;
        sqlx::query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(name)
            .bind(value)
            .execute(&mut *change)
            .await?;
        let kept =
            sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name).fetch_one(&mut *change).await?;
        change.commit().await?;
        Ok(kept)
    }

    pub async fn own_secret<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.secret(OWN_SECRETS, name).await
    }

    pub async fn save_own_secret(&self, name: &str, value: &(impl Serialize + Sync)) -> Result<()> {
        let mut change = self.begin().await?;
        put_secret(&mut change, OWN_SECRETS, name, value).await?;
        Ok(change.commit().await?)
    }

    async fn secret<T: DeserializeOwned>(&self, owner: &str, name: &str) -> Result<Option<T>> {
        let query =
            sqlx::query_scalar("SELECT value FROM secrets WHERE owner = $1 AND name = $2").bind(owner).bind(name);
        Ok(decode(query.fetch_all(&self.pool).await?)?.pop())
    }

    /// The newest first.
    pub async fn audit_entries(&self, limit: u32) -> Result<Vec<AuditEntry>> {
        decode(
            sqlx::query_scalar("SELECT record FROM audit ORDER BY at_ms DESC LIMIT $1")
                .bind(i64::from(limit))
                .fetch_all(&self.pool)
                .await?,
        )
    }

    pub async fn audit(&self, entry: Audit<'_>) -> Result<()> {
        let mut change = self.begin().await?;
        put_audit(&mut change, entry).await?;
        Ok(change.commit().await?)
    }
}

async fn put_secret(
    change: &mut Transaction<'_, Any>,
    owner: &str,
    name: &str,
    value: &(impl Serialize + Sync),
) -> Result<()> {
    let sql = "INSERT INTO secrets VALUES ($1, $2, $3) ON CONFLICT (owner, name) DO UPDATE SET value = excluded.value";
    sqlx::query(sql).bind(owner).bind(name).bind(encode(value)?).execute(&mut **change).await?;
    Ok(())
}

async fn put_audit(change: &mut Transaction<'_, Any>, Audit { who, action, subject }: Audit<'_>) -> Result<()> {
    let at_ms = now_ms();
    let record = AuditEntry { at_ms, who: who.into(), action: action.into(), subject: subject.into() };
    let insert = sqlx::query("INSERT INTO audit VALUES ($1, $2, $3)").bind(crate::random_id(16)).bind(at_ms);
    insert.bind(encode(&record)?).execute(&mut **change).await?;
    Ok(())
}

fn encode(record: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(record)?)
}

fn decode<T: DeserializeOwned>(records: Vec<String>) -> Result<Vec<T>> {
    records.iter().map(|record| serde_json::from_str(record).context("a stored record is damaged")).collect()
}
