//! The options that say where the controller's state is.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use okdctl_proto::config::{CONTROLLER_STATE_DIR, read_text};

use crate::store::Database;

#[derive(clap::Args)]
pub struct Location {
    /// Holds the admin's config and, unless that is PostgreSQL, the database
    #[arg(long, env = "OKDCTL_STATE_DIR", value_name = "DIR", default_value = CONTROLLER_STATE_DIR)]
    pub state_dir: PathBuf,
    /// PostgreSQL, in place of SQLite. Give a password by the variable or the file: all users see a command line
    #[arg(long, env = "OKDCTL_DATABASE_URL", value_name = "URL", hide_env_values = true)]
    database_url: Option<String>,
    /// A file that holds PostgreSQL's URL
    #[arg(long, env = "OKDCTL_DATABASE_URL_FILE", value_name = "FILE", conflicts_with = "database_url")]
    database_url_file: Option<PathBuf>,
}

impl Location {
    pub(crate) fn database(&self) -> Result<Database> {
        match (&self.database_url, &self.database_url_file) {
            (Some(url), _) => Database::postgres(url),
            (None, Some(file)) => Database::postgres(&read_url(file)?),
            (None, None) => Database::sqlite(&self.state_dir),
        }
    }

    /// Makes the state directory, and keeps other controllers out of it until the file is dropped.
    pub(crate) fn occupy(&self) -> Result<File> {
        let folder = self.state_dir.display();
        std::fs::create_dir_all(&self.state_dir)
            .with_context(|| format!("cannot make {folder}; choose another with --state-dir"))?;
        let guard = File::create(self.state_dir.join("lock")).with_context(|| format!("cannot write in {folder}"))?;
        match guard.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another controller uses {folder}: stop it first"),
            other => other.map(|()| guard).with_context(|| format!("cannot lock {folder}")),
        }
    }
}

fn read_url(file: &Path) -> Result<String> {
    // The error would quote it.
    anyhow::ensure!(
        !file.to_string_lossy().contains("://"),
        "--database-url-file takes a file, and not the URL itself"
    );
    Ok(read_text(file)?)
}
