//! Where the store is, and the little in which SQLite and PostgreSQL differ.

use std::{
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use sqlx::{
    AnyConnection, AnyPool, AssertSqlSafe, ConnectOptions, Connection, Executor, SqlSafeStr,
    any::{AnyConnectOptions, AnyPoolOptions},
    migrate::{Migration, MigrationType, Migrator},
    postgres::PgConnectOptions,
};

pub const SQLITE_FILE: &str = "okdctl.db";
const MIGRATIONS: [(&str, &str); 2] = [
    ("first", include_str!("../../migrations/0001_first.sql")),
    ("epoch", include_str!("../../migrations/0002_epoch.sql")),
];
pub(super) const FORMAT: i64 = MIGRATIONS.len() as i64;
/// Thousands of joins that start at once queue for the one connection, on a disk that may be slow to sync.
const QUEUE_PATIENCE: Duration = Duration::from_secs(600);
/// `secure_delete` overwrites an operation's secret inputs when they are removed.
const SQLITE_SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";

/// It has no `Debug`, and shows only its host, because its URL may hold a password.
pub enum Database {
    Sqlite(PathBuf),
    Postgres { options: Box<AnyConnectOptions>, place: String },
}

impl fmt::Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(out),
            Self::Postgres { place, .. } => write!(out, "the database at {place}"),
        }
    }
}

impl Database {
    pub fn sqlite(state_dir: &Path) -> Result<Self> {
        sqlx::any::install_default_drivers();
        Ok(Self::Sqlite(std::path::absolute(state_dir.join(SQLITE_FILE))?))
    }

    /// No error quotes the URL, or any part of it.
    pub fn postgres(url: &str) -> Result<Self> {
        const MALFORMED: &str = "the database's URL must read postgres://USER:PASSWORD@HOST[:PORT]/NAME[?OPTIONS], \
                                 with any of @/?#% in the password percent-encoded, and with valid options";
        sqlx::any::install_default_drivers();
        let mut options: AnyConnectOptions = url.trim().parse().ok().context(MALFORMED)?;
        let url = &mut options.database_url;
        // A bare `/`, `?` or `#` in a password ends the host early, and the password would be shown as the host.
        let spills = [Some(url.path()), url.query(), url.fragment()].iter().flatten().any(|part| part.contains('@'));
        ensure!(matches!(url.scheme(), "postgres" | "postgresql") && url.has_authority() && !spills, MALFORMED);
        let parsed = PgConnectOptions::from_url(url).ok().context(MALFORMED)?;

        let has = |names: &[&str]| url.query_pairs().any(|(name, _)| names.contains(&&*name));
        let host = parsed.get_socket().map_or(parsed.get_host().into(), |folder| folder.to_string_lossy());
        let is_loopback = host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let is_redirected = has(&["hostaddr"]) || std::env::var_os("PGHOSTADDR").is_some();
        let is_local = (host.starts_with('/') || host == "localhost" || is_loopback) && !is_redirected;
        if !is_local && !has(&["sslmode", "ssl-mode"]) {
            url.query_pairs_mut().append_pair("sslmode", "verify-full");
        }
        Ok(Self::Postgres { place: format!("{host}:{}", parsed.get_port()), options: options.into() })
    }

    /// A connection that writes nothing to SQLite's files, not even as it closes.
    pub(super) async fn connect(&self) -> Result<AnyConnection> {
        let options = match self {
            Self::Sqlite(path) => sqlite_options(path, "mode=ro")?,
            Self::Postgres { options, .. } => AnyConnectOptions::clone(options),
        };
        options.connect().await.with_context(|| format!("cannot open {self}"))
    }

    /// The last migration that it has had, or 0. A newer format is refused, with no byte changed.
    pub async fn format(&self) -> Result<i64> {
        let read = async {
            let mut connection = match self {
                Self::Sqlite(path) if !path.try_exists()? => return Ok(0),
                // Even a reader would make the write-ahead log.
                Self::Sqlite(path) if !path.with_extension("db-wal").exists() => {
                    sqlite_options(path, "mode=ro&immutable=true")?.connect().await?
                }
                Self::Sqlite(path) => sqlite_options(path, "mode=ro")?.connect().await?,
                Self::Postgres { options, .. } => options.connect().await?,
            };
            let find = match self {
                Self::Sqlite(_) => "SELECT 1 FROM sqlite_master WHERE name = '_sqlx_migrations'",
                Self::Postgres { .. } => "SELECT 1 WHERE to_regclass('_sqlx_migrations') IS NOT NULL",
            };
            let mut format = 0;
            if !connection.fetch_all(find).await?.is_empty() {
                let last = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM _sqlx_migrations");
                format = last.fetch_one(&mut connection).await?;
            }
            connection.close().await?;
            anyhow::Ok(format)
        };
        let format = read.await.with_context(|| format!("cannot open {self}"))?;
        ensure!(
            format <= FORMAT,
            "{self} has format {format}, and this controller reads up to {FORMAT}: update the controller"
        );
        Ok(format)
    }

    /// Migrated. PostgreSQL ends a transaction that is idle for `patience`, which would else hold up a takeover.
    pub(super) async fn pool(&self, patience: Option<Duration>) -> Result<AnyPool> {
        self.format().await?;
        let (pool, options, settings) = match self {
            Self::Sqlite(path) => (
                AnyPoolOptions::new().test_before_acquire(false),
                sqlite_options(path, "mode=rwc")?,
                SQLITE_SETTINGS.into(),
            ),
            Self::Postgres { options, .. } => (
                AnyPoolOptions::new(),
                AnyConnectOptions::clone(options),
                format!("SET idle_in_transaction_session_timeout = {}", patience.unwrap_or_default().as_millis()),
            ),
        };
        // Writes take turns anyway. One connection never finds SQLite busy, and leaves a takeover in PostgreSQL only one
        // transaction to wait out.
        let pool = (pool.max_connections(1).idle_timeout(None).max_lifetime(None).acquire_timeout(QUEUE_PATIENCE))
            .after_connect(move |connection, _| {
                let settings = AssertSqlSafe(settings.clone());
                Box::pin(async move { connection.execute(settings).await.map(drop) })
            })
            .connect_with(options)
            .await
            .with_context(|| format!("cannot open {self}"))?;
        let migration = |(version, (name, sql)): (i64, (&'static str, &'static str))| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        let mut migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
        // The caller holds the store's own lock, which unlike the migrator's is taken from a holder that hangs.
        migrator.set_locking(false);
        migrator.run(&pool).await.with_context(|| format!("cannot migrate {self}"))?;
        Ok(pool)
    }

    /// Starts a transaction that sees one moment throughout, and holds up no writer.
    pub(super) fn snapshot_statement(&self) -> &'static str {
        match self {
            Self::Sqlite(_) => "BEGIN",
            Self::Postgres { .. } => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        }
    }
}

fn sqlite_options(path: &Path, query: &str) -> Result<AnyConnectOptions> {
    let path = path.display().to_string().replace('%', "%25").replace('?', "%3F").replace('#', "%23");
    Ok(format!("sqlite://{path}?{query}").parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_verified_unless_the_server_is_local_or_the_url_says_otherwise() {
        for (url, expected) in [
            ("postgres://u:p@db.example.com/x", "VerifyFull"),
            ("postgresql://u:p@192.0.2.1:6432/x?sslrootcert=/ca", "VerifyFull"),
            ("postgres://localhost/x?host=db.example.com", "VerifyFull"),
            ("postgres://localhost/x?hostaddr=192.0.2.1", "VerifyFull"),
            ("postgres://localhost.example.com/x", "VerifyFull"),
            ("postgres://db.example.com/x?sslmode=disable", "Disable"),
            ("postgres://u:p@localhost/x\n", "Prefer"),
            ("postgres://127.0.0.1/x", "Prefer"),
            ("postgres://[::1]/x", "Prefer"),
            ("postgres:///x?host=/run/postgresql", "Prefer"),
        ] {
            let Ok(Database::Postgres { options, .. }) = Database::postgres(url) else { panic!("{url}") };
            let mode = PgConnectOptions::from_url(&options.database_url).unwrap().get_ssl_mode();
            assert_eq!(format!("{mode:?}"), expected, "{url}");
        }
    }

    #[test]
    fn a_malformed_url_is_refused_and_not_quoted() {
        for url in [
            "",
            "CANARY",
            "postgres:CANARY",
            "mysql://u:CANARY@h/x",
            "postgres://u:CANARY/more@h/x",
            "postgres://u:1234/CANARY@h/x",
            "postgres://u:a@CANARY#b@h/x",
            "postgres://u:1?CANARY@h/x",
            "postgres://h/x?sslmode=CANARY",
        ] {
            let error = format!("{:#}", Database::postgres(url).err().expect(url));
            assert!(error.contains("must read postgres://") && !error.contains("CANARY"), "{error}");
        }
    }
}
