//! Puts the cluster's trust bundle, mirrors and proxy in place, ahead of the first pull.

use anyhow::Result;
use okdctl_proto::{
    ignition::{ANCHORS, is_needed_for_a_pull},
    v1::ConfigSource,
};

use super::config;
use crate::{host::Program, job::Job};

pub async fn perform(job: &Job, source: &ConfigSource) -> Result<()> {
    let config = config::load(job, Some(source)).await?;
    let files = || config.files.iter().filter(|(path, _)| is_needed_for_a_pull(path));
    job.remember(|log| files().try_for_each(|(path, _)| log.keep_path(&job.host, &job.host.canonical(&**path)?)))?;
    for (path, file) in files() {
        job.write_file(&**path, &file.content, Some(file.mode))?;
    }
    // Even when the bundle was there: an earlier attempt may have ended between the two.
    if !job.check_only && files().any(|(path, file)| path.starts_with(ANCHORS) && !file.content.is_empty()) {
        extract(job).await?;
    }
    Ok(())
}

pub async fn extract(job: &Job) -> Result<()> {
    job.run(Program::new("update-ca-trust", ["extract"])).await.map(drop)
}
