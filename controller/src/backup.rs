//! `okdctl-controller backup` and `restore`.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    location::Location,
    store::{Backup, Database},
};

#[derive(clap::Args)]
pub struct Options {
    /// The backup
    file: PathBuf,
    #[command(flatten)]
    location: Location,
}

pub async fn back_up(Options { file, location }: Options) -> Result<()> {
    let database = location.database()?;
    database.back_up(&file).await?;
    eprintln!("Saved {database} to {}. It holds the CA's key: keep it secret.", file.display());
    Ok(())
}

pub async fn restore(Options { file, location }: Options) -> Result<()> {
    let (database, backup) = (location.database()?, Backup::verify(&file)?);
    let _guard = matches!(database, Database::Sqlite(_)).then(|| location.occupy()).transpose()?;
    for operation in database.restore(&backup).await? {
        eprintln!("{operation} was unfinished, and is not resumed: see `okdctl operation watch {operation}`.");
    }
    eprintln!("Restored {} to {database}.", file.display());
    Ok(())
}
