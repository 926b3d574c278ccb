//! Keeps the history from growing for ever.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use okdctl_proto::now_ms;

use super::Store;

const INTERVAL: Duration = Duration::from_secs(3600);
/// Each batch is a transaction, which holds up every other write.
const OPERATIONS_IN_BATCH: i64 = 20;
const AUDIT_RECORDS_IN_BATCH: i64 = 500;

#[derive(Clone, Copy, clap::Args)]
pub struct Retention {
    /// How many ended operations are kept, besides each agent's last; and the least number of audit records
    #[arg(long, env = "OKDCTL_KEEP_OPERATIONS", value_name = "COUNT", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub keep_operations: u32,
    /// How long every audit record is kept
    #[arg(long, env = "OKDCTL_KEEP_AUDIT", value_name = "DURATION", default_value = "2years", value_parser = humantime::parse_duration)]
    pub keep_audit: Duration,
}

impl Store {
    pub async fn keep_pruning(&self, retention: Retention) {
        loop {
            match self.prune(retention).await {
                Ok((0, 0)) => {}
                Ok((operations, records)) => {
                    tracing::info!("pruned {operations} operations and {records} audit records");
                }
                Err(error) => tracing::warn!("cannot prune the history: {error:#}"),
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Returns how many operations and audit records are gone.
    pub(super) async fn prune(&self, retention: Retention) -> Result<(u64, u64)> {
        Ok((self.prune_operations(retention).await?, self.prune_audit(retention).await?))
    }

    async fn prune_operations(&self, retention: Retention) -> Result<u64> {
        let sql = "SELECT finished_ms FROM operations WHERE finished_ms IS NOT NULL \
                   ORDER BY finished_ms DESC LIMIT 1 OFFSET $1";
        let Some(oldest_kept) = self.time_of_oldest_kept(sql, retention).await? else { return Ok(0) };
        // An agent's record comes to point only to an unfinished operation, so this cannot miss one that is pruned.
        let in_use: HashSet<_> = self.agents().await?.into_iter().filter_map(|agent| Some(agent.last_run?.0)).collect();
        let (mut reached, mut count) = ((i64::MIN, String::new()), 0);
        loop {
            let mut change = self.begin().await?;
            let sql = "SELECT finished_ms, id FROM operations \
                       WHERE finished_ms >= $1 AND finished_ms < $3 AND (finished_ms > $1 OR id > $2) \
                       ORDER BY finished_ms, id LIMIT $4";
            let next = sqlx::query_as(sql).bind(reached.0).bind(reached.1).bind(oldest_kept).bind(OPERATIONS_IN_BATCH);
            let mut batch: Vec<(i64, String)> = next.fetch_all(&mut *change).await?;
            for (_, id) in batch.iter().filter(|(_, id)| !in_use.contains(id)) {
                for sql in [
                    "DELETE FROM steps WHERE operation = $1",
                    "DELETE FROM runs WHERE operation = $1",
                    "DELETE FROM operations WHERE id = $1",
                ] {
                    sqlx::query(sql).bind(&**id).execute(&mut *change).await?;
                }
                count += 1;
            }
            change.commit().await?;
            let Some(last) = batch.pop() else { return Ok(count) };
            reached = last;
        }
    }

    /// Age alone would let a clock that is far ahead erase every record, and number alone a flood of new ones.
    async fn prune_audit(&self, retention: Retention) -> Result<u64> {
        let sql = "SELECT at_ms FROM audit ORDER BY at_ms DESC LIMIT 1 OFFSET $1";
        let Some(oldest_kept) = self.time_of_oldest_kept(sql, retention).await? else { return Ok(0) };
        let age = retention.keep_audit.as_millis().try_into().unwrap_or(i64::MAX);
        let (before, mut count) = (oldest_kept.min(now_ms().saturating_sub(age)), 0);
        loop {
            let mut change = self.begin().await?;
            let sql = "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE at_ms < $1 ORDER BY at_ms LIMIT $2)";
            let deleted = sqlx::query(sql).bind(before).bind(AUDIT_RECORDS_IN_BATCH).execute(&mut *change).await?;
            change.commit().await?;
            if deleted.rows_affected() == 0 {
                return Ok(count);
            }
            count += deleted.rows_affected();
        }
    }

    async fn time_of_oldest_kept(&self, sql: &'static str, retention: Retention) -> Result<Option<i64>> {
        Ok(sqlx::query_scalar(sql).bind(i64::from(retention.keep_operations) - 1).fetch_optional(&self.pool).await?)
    }
}
