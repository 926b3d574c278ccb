//! The lock in PostgreSQL that makes one controller the active one. It lasts as long as the session that took it.

use std::{sync::OnceLock, time::Duration};

use anyhow::{Context, Result, ensure};
use sqlx::{AnyConnection, AssertSqlSafe, Executor};
use tokio::time::{Instant, sleep, timeout_at};

use super::Database;

/// "okdctl" in ASCII.
const KEY: i64 = 0x6f6b_6463_746c;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Lock {
    session: AnyConnection,
    /// When the last question that the server answered was sent. Its own clock started no earlier.
    confirmed: Instant,
}

impl Lock {
    /// Not taken yet. The server ends the session, and so frees the lock, after a silence as long as `lease`.
    pub async fn connect(database: &Database, lease: Option<Duration>) -> Result<Self> {
        let mut session = database.connect().await?;
        let limit = format!("SET idle_session_timeout = {}", lease.unwrap_or_default().as_millis());
        session.execute(AssertSqlSafe(limit)).await.context("okdctl needs PostgreSQL 14 or later")?;
        Ok(Self { session, confirmed: Instant::now() })
    }

    pub async fn try_take(&mut self) -> Result<bool> {
        self.confirmed = Instant::now();
        Ok(sqlx::query_scalar("SELECT pg_try_advisory_lock($1)").bind(KEY).fetch_one(&mut self.session).await?)
    }

    /// Ends when the lock is lost, or a quarter of the lease before the server could give it to another.
    /// So it does when the store has left this controller's `epoch`: a holder that froze while it was taking over may
    /// wake to raise it once more, and a lock without the epoch would serve nobody.
    pub async fn keep(mut self, lease: Duration, epoch: &OnceLock<i64>) -> Result<!> {
        loop {
            sleep((lease / 8).min(LONGEST_PAUSE)).await;
            let asked = Instant::now();
            let question = match epoch.get() {
                Some(own) => {
                    sqlx::query("SELECT 1 FROM settings WHERE name = 'epoch' AND value = $1").bind(own.to_string())
                }
                None => sqlx::query("SELECT 1"),
            };
            let answer = timeout_at(self.confirmed + lease * 3 / 4, question.fetch_all(&mut self.session)).await;
            let rows = answer.ok().context("the database has not answered in time")??;
            ensure!(!rows.is_empty(), "another controller has raised the epoch");
            self.confirmed = asked;
        }
    }
}
