//! The store's tests. Each runs on SQLite and on PostgreSQL.

/// Makes two tests of each async function that takes a `Place`.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() {
                super::$test(super::Place::sqlite()).await.unwrap();
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL; `cargo lab test` runs it"]
            async fn on_postgresql() {
                super::$test(super::Place::postgres()).await.unwrap();
            }
        }
    )*};
}

mod backups;
#[allow(dead_code, reason = "the lab uses the rest")]
#[path = "../../../../tests/lab/postgres.rs"]
mod postgres;
mod records;
#[path = "../../../../tests/samples/whole.rs"]
mod whole;

use std::{collections::BTreeMap, ffi::OsString, fs, path::PathBuf};

use anyhow::Result;
use sqlx::{AssertSqlSafe, Connection};

use self::postgres::Postgres;
use super::{Audit, Database, Store, backup::TABLES};

const AUDIT: Audit = Audit { who: "admin", action: "test", subject: "it" };

/// An empty database, and a folder for other files.
struct Place {
    database: Database,
    folder: tempfile::TempDir,
    _server: Option<Postgres>,
}

impl Place {
    fn sqlite() -> Self {
        let folder = tempfile::Builder::new().prefix("odd ?#% name").tempdir().unwrap();
        Self { database: Database::sqlite(folder.path()).unwrap(), folder, _server: None }
    }

    fn postgres() -> Self {
        let server = Postgres::from_env().unwrap();
        Self { database: Database::postgres(&server.url()).unwrap(), _server: Some(server), ..Self::sqlite() }
    }

    async fn open(&self) -> Result<Store> {
        Store::take_over(&self.database, 0, None).await
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// But for SQLite's index in shared memory, which holds no state.
    fn files(&self) -> BTreeMap<OsString, Vec<u8>> {
        let files = fs::read_dir(&self.folder).unwrap().map(Result::unwrap);
        let files = files.filter(|file| file.file_name() != "okdctl.db-shm");
        files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect()
    }

    /// Every row as text, by table.
    async fn rows(&self) -> Result<BTreeMap<&'static str, Vec<String>>> {
        let (mut connection, mut all) = (self.database.connect().await?, BTreeMap::new());
        for (table, columns) in TABLES {
            let texts: Vec<_> = columns.iter().map(|name| format!("COALESCE(CAST({name} AS TEXT), 'NULL')")).collect();
            let sql = AssertSqlSafe(format!("SELECT {} FROM {table}", texts.join(" || '|' || ")));
            let mut rows: Vec<String> = sqlx::query_scalar(sql).fetch_all(&mut connection).await?;
            rows.sort();
            all.insert(table, rows);
        }
        connection.close().await?;
        Ok(all)
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, why: &str) {
    let error = result.err().map(|error| format!("{error:#}"));
    assert!(error.as_ref().is_some_and(|error| error.contains(why)), "{error:?} is no refusal for {why:?}");
}
