//! Operations, each node's run in them, and each run's steps.

use anyhow::Result;
use okdctl_proto::v1::{NodeRun, Operation, SecretInputs, Spec, StepRecord, Target};
use serde::{Deserialize, Serialize};
use sqlx::{Any, Transaction};

use super::{Audit, Store, decode, encode, put_audit, put_secret};

const INPUTS: &str = "inputs";

#[derive(Clone, Serialize, Deserialize)]
pub struct OperationRecord {
    pub info: Operation,
    pub spec: Spec,
    /// Raised by each retry. It is part of every command's ID, so a failed command is not answered from the journal.
    pub attempt: u32,
    /// The caller's span.
    pub traceparent: String,
    pub is_cancelled: bool,
    /// The flags that gave secret inputs, which a retry has to be given again.
    pub secret_flags: Vec<String>,
    /// A restore ended it. Its steps may be long out of date, so it cannot be retried.
    #[serde(default)]
    pub was_restored: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub status: NodeRun,
    /// Absent when the target named no agent.
    pub agent: Option<String>,
    pub target: Target,
    /// It starts only when every run of an earlier wave has ended.
    pub wave: u8,
}

#[derive(Serialize, Deserialize)]
pub struct SavedStep {
    pub record: StepRecord,
    /// What the step returned, if it succeeded.
    pub output: serde_json::Value,
}

impl Store {
    pub async fn begin_operation(
        &self,
        operation: &OperationRecord,
        runs: &[RunRecord],
        secrets: &SecretInputs,
        audit: Audit<'_>,
    ) -> Result<()> {
        let mut change = self.begin().await?;
        put_operation(&mut change, operation).await?;
        for run in runs {
            put_run(&mut change, &operation.info.id, run).await?;
        }
        if *secrets != SecretInputs::default() {
            put_secret(&mut change, &operation.info.id, INPUTS, secrets).await?;
        }
        put_audit(&mut change, audit).await?;
        Ok(change.commit().await?)
    }

    /// A finished operation loses its secret inputs.
    pub async fn save_operation(&self, operation: &OperationRecord, audit: Option<Audit<'_>>) -> Result<()> {
        let mut change = self.begin().await?;
        put_operation(&mut change, operation).await?;
        let is_finished = operation.info.finished_ms.is_some();
        if is_finished {
            sqlx::query("DELETE FROM secrets WHERE owner = $1").bind(&*operation.info.id).execute(&mut *change).await?;
        }
        if let Some(entry) = audit {
            put_audit(&mut change, entry).await?;
        }
        change.commit().await?;
        if is_finished && !operation.secret_flags.is_empty() {
            self.erase_old_pages().await?;
        }
        Ok(())
    }

    pub async fn save_run(&self, operation: &str, run: &RunRecord) -> Result<()> {
        let mut change = self.begin().await?;
        put_run(&mut change, operation, run).await?;
        Ok(change.commit().await?)
    }

    pub async fn operation(&self, id: &str) -> Result<Option<OperationRecord>> {
        Ok(decode(
            sqlx::query_scalar("SELECT record FROM operations WHERE id = $1").bind(id).fetch_all(&self.pool).await?,
        )?
        .pop())
    }

    /// The newest first.
    pub async fn recent_operations(&self, limit: u32) -> Result<Vec<OperationRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM operations ORDER BY started_ms DESC LIMIT $1")
            .bind(i64::from(limit));
        decode(query.fetch_all(&self.pool).await?)
    }

    pub async fn unfinished_operations(&self) -> Result<Vec<OperationRecord>> {
        decode(
            sqlx::query_scalar("SELECT record FROM operations WHERE finished_ms IS NULL").fetch_all(&self.pool).await?,
        )
    }

    pub async fn secret_inputs(&self, operation: &str) -> Result<SecretInputs> {
        Ok(self.secret(operation, INPUTS).await?.unwrap_or_default())
    }

    /// In the operation's own order.
    pub async fn runs(&self, operation: &Operation) -> Result<Vec<RunRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM runs WHERE operation = $1").bind(&*operation.id);
        let mut runs: Vec<RunRecord> = decode(query.fetch_all(&self.pool).await?)?;
        let places: std::collections::HashMap<_, _> = operation.nodes.iter().zip(0..).collect();
        runs.sort_by_key(|run| places.get(&run.status.node).copied());
        Ok(runs)
    }

    pub async fn run(&self, operation: &str, node: &str) -> Result<Option<RunRecord>> {
        let query =
            sqlx::query_scalar("SELECT record FROM runs WHERE operation = $1 AND node = $2").bind(operation).bind(node);
        Ok(decode(query.fetch_all(&self.pool).await?)?.pop())
    }

    /// In the order in which they ended.
    pub async fn steps(&self, operation: &str) -> Result<Vec<SavedStep>> {
        let query = sqlx::query_scalar("SELECT record FROM steps WHERE operation = $1").bind(operation);
        in_order_of_ending(query.fetch_all(&self.pool).await?)
    }

    /// Likewise, of one of the operation's nodes.
    pub async fn steps_of_node(&self, operation: &str, node: &str) -> Result<Vec<SavedStep>> {
        let query = sqlx::query_scalar("SELECT record FROM steps WHERE operation = $1 AND node = $2");
        in_order_of_ending(query.bind(operation).bind(node).fetch_all(&self.pool).await?)
    }
}

fn in_order_of_ending(records: Vec<String>) -> Result<Vec<SavedStep>> {
    let mut steps: Vec<SavedStep> = decode(records)?;
    steps.sort_by_key(|step| step.record.finished_ms);
    Ok(steps)
}

pub(super) async fn put_operation(change: &mut Transaction<'_, Any>, operation: &OperationRecord) -> Result<()> {
    let sql = "INSERT INTO operations VALUES ($1, $2, $3, $4) \
               ON CONFLICT (id) DO UPDATE SET finished_ms = excluded.finished_ms, record = excluded.record";
    let info = &operation.info;
    sqlx::query(sql)
        .bind(&*info.id)
        .bind(info.started_ms)
        .bind(info.finished_ms)
        .bind(encode(operation)?)
        .execute(&mut **change)
        .await?;
    Ok(())
}

pub(super) async fn put_run(change: &mut Transaction<'_, Any>, operation: &str, run: &RunRecord) -> Result<()> {
    let sql =
        "INSERT INTO runs VALUES ($1, $2, $3) ON CONFLICT (operation, node) DO UPDATE SET record = excluded.record";
    sqlx::query(sql).bind(operation).bind(&*run.status.node).bind(encode(run)?).execute(&mut **change).await?;
    Ok(())
}
