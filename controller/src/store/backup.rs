//! Copies a store to a file, and from a file into an empty store of either kind.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use okdctl_proto::{
    now_ms, rfc3339,
    v1::{Failure, State},
};
use serde_json::Value;
use sqlx::{Any, AssertSqlSafe, Connection, Executor, Row as _, Transaction};

use super::{
    Audit, Database, Lock, OperationRecord, RunRecord, Store,
    backup_file::{Reader, Row, Writer},
    decode,
    operations::{put_operation, put_run},
    put_audit,
};

/// Every table with its columns, of which those that end in `_ms` are numbers and the others text.
pub(super) const TABLES: [(&str, &[&str]); 9] = [
    ("settings", &["name", "value"]),
    ("secrets", &["owner", "name", "value"]),
    ("agents", &["id", "node_name", "record"]),
    ("users", &["id", "record"]),
    ("tokens", &["id", "record"]),
    ("operations", &["id", "started_ms", "finished_ms", "record"]),
    ("runs", &["operation", "node", "record"]),
    ("steps", &["operation", "node", "step", "record"]),
    ("audit", &["id", "at_ms", "record"]),
];

/// A restore inserts many rows with each statement, since each is a round trip to the database.
const ROWS_IN_BATCH: usize = 100;
const BYTES_IN_BATCH: usize = 1 << 20;

fn is_number(column: &str) -> bool {
    column.ends_with("_ms")
}

impl Database {
    /// Only reads, so a controller may be running, and one of an earlier version too.
    pub async fn back_up(&self, path: &Path) -> Result<()> {
        ensure!(self.holds_state().await?, "{self} holds no state to back up");
        let unwritable = || format!("cannot write {}", path.display());
        let mut file = Writer::create(path, self.format().await?).with_context(unwritable)?;
        let mut connection = self.connect().await?;
        connection.execute(self.snapshot_statement()).await?;
        for (table, columns) in TABLES {
            // An operation's secret inputs must not outlive it, and a restore would not use them.
            let only = if table == "secrets" { "WHERE owner = 'controller'" } else { "" };
            let mut rows =
                connection.fetch(AssertSqlSafe(format!("SELECT {} FROM {table} {only}", columns.join(", "))));
            while let Some(row) = rows.try_next().await? {
                let value = |(index, column): (usize, &&str)| {
                    if is_number(column) {
                        row.try_get::<Option<i64>, _>(index).map(Value::from)
                    } else {
                        row.try_get::<Option<String>, _>(index).map(Value::from)
                    }
                };
                let values = columns.iter().enumerate().map(value).collect::<Result<_, _>>()?;
                file.row(Row { table: table.into(), values }).with_context(unwritable)?;
            }
        }
        connection.close().await?;
        file.finish().with_context(unwritable)
    }

    /// Returns the operations that were unfinished, and are now failed.
    pub async fn restore(&self, backup: &Backup<'_>) -> Result<Vec<String>> {
        let mut lock = None;
        if let Self::Postgres { .. } = self {
            ensure!(lock.insert(Lock::connect(self, None).await?).try_take().await?, "a controller is using {self}");
        }
        ensure!(!self.holds_state().await?, "{self} holds state already; restore into an empty one");
        let store = Store::take_over(self, 0, None).await?;
        let mut change = store.begin().await?;
        // The backup's epoch takes the place of this store's own.
        change.execute("DELETE FROM settings").await?;
        let mut file = Reader::open(backup.0)?;
        let (mut batch, mut bytes): (Vec<Row>, usize) = Default::default();
        while let Some(row) = file.row()? {
            let is_full = batch.len() == ROWS_IN_BATCH || bytes > BYTES_IN_BATCH;
            if is_full || batch.first().is_some_and(|first| first.table != row.table) {
                insert(&mut change, std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
            bytes += row.values.iter().filter_map(Value::as_str).map(str::len).sum::<usize>();
            batch.push(row);
        }
        insert(&mut change, batch).await?;
        change.execute("INSERT INTO settings VALUES ('epoch', '0') ON CONFLICT DO NOTHING").await?;
        let made = rfc3339(file.created_ms);
        let ended = end_unfinished(&mut change, &made).await?;
        let subject = &format!("the backup of {made}");
        put_audit(&mut change, Audit { who: "controller", action: "restore", subject }).await?;
        change.commit().await?;
        store.pool.close().await;
        Ok(ended)
    }

    async fn holds_state(&self) -> Result<bool> {
        if self.format().await? == 0 {
            return Ok(false);
        }
        // The CA is the first thing that a controller stores.
        let mut connection = self.connect().await?;
        let secrets = connection.fetch_all("SELECT 1 FROM secrets LIMIT 1").await?;
        connection.close().await?;
        Ok(!secrets.is_empty())
    }
}

/// A file that has been read to its end, and found whole.
pub struct Backup<'a>(&'a Path);

impl<'a> Backup<'a> {
    pub fn verify(path: &'a Path) -> Result<Self> {
        let read = || {
            let mut file = Reader::open(path)?;
            while file.row()?.is_some() {}
            anyhow::Ok(Self(path))
        };
        read().with_context(|| format!("cannot restore {}", path.display()))
    }
}

/// The rows are of one table.
async fn insert(change: &mut Transaction<'_, Any>, rows: Vec<Row>) -> Result<()> {
    let Some(first) = rows.first() else { return Ok(()) };
    let fits = |columns: &[&str]| rows.iter().all(|row| row.values.len() == columns.len());
    let known = TABLES.iter().find(|(table, columns)| *table == first.table && fits(columns));
    let (table, columns) = known.context("the backup has a row of an unknown kind")?;
    let places: Vec<_> = (1..=rows.len() * columns.len()).map(|number| format!("${number}")).collect();
    let tuples: Vec<_> = places.chunks(columns.len()).map(|row| format!("({})", row.join(", "))).collect();
    let sql = format!("INSERT INTO {table} ({}) VALUES {}", columns.join(", "), tuples.join(", "));
    let mut query = sqlx::query(AssertSqlSafe(sql));
    for (column, value) in columns.iter().cycle().zip(rows.into_iter().flat_map(|row| row.values)) {
        query = match (is_number(column), value) {
            (true, value @ (Value::Number(_) | Value::Null)) => query.bind(value.as_i64()),
            (false, Value::String(text)) => query.bind(text),
            (false, Value::Null) => query.bind(None::<String>),
            _ => bail!("the backup has a wrong value for {table}.{column}"),
        };
    }
    Ok(query.execute(&mut **change).await.map(drop)?)
}

/// They may have ended long ago, and to resume one would drain, reboot or remove its nodes out of the blue.
async fn end_unfinished(change: &mut Transaction<'_, Any>, made: &str) -> Result<Vec<String>> {
    let unfinished = sqlx::query_scalar("SELECT record FROM operations WHERE finished_ms IS NULL");
    let mut operations: Vec<OperationRecord> = decode(unfinished.fetch_all(&mut **change).await?)?;
    for operation in &mut operations {
        let info = &mut operation.info;
        let runs = sqlx::query_scalar("SELECT record FROM runs WHERE operation = $1").bind(&*info.id);
        let runs: Vec<RunRecord> = decode(runs.fetch_all(&mut **change).await?)?;
        for mut run in runs.into_iter().filter(|run| !run.status.state().is_over()) {
            run.status.set_state(State::Failed);
            run.status.finished_ms = Some(now_ms());
            run.status.failure = Some(Failure {
                cause: format!("it was unfinished in the backup of {made}, so its outcome is not known"),
                remedy: format!("Look at the node and its cordon. If work is left, run `okdctl {}` anew.", info.kind),
                ..Failure::default()
            });
            put_run(change, &info.id, &run).await?;
        }
        info.set_state(State::Failed);
        info.finished_ms = Some(now_ms());
        operation.was_restored = true;
        put_operation(change, operation).await?;
    }
    Ok(operations.into_iter().map(|operation| operation.info.id).collect())
}
