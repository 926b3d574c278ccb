//! The node's service on new files, and the end of their trial.

use std::time::Duration;

use anyhow::{Result, bail};
use okdctl_proto::{
    names::UnitName,
    v1::{Change, EndTrial, StartService, UnitState},
};

use super::{put_back::put_back, units};
use crate::{host::systemd::systemctl, job::Job, undo::Book};

/// systemd calls a plain service started as soon as it is forked, so only time shows whether it stays up.
const PROBATION: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// Enables it, and restarts it if it is down or any file is on trial, also one from an attempt that was cut short.
pub async fn start(job: &Job, request: &StartService) -> Result<()> {
    let unit: &UnitName = &request.unit.parse()?;
    let enabled = UnitState { name: unit.to_string(), enabled: Some(true), ..UnitState::default() };
    let was_running = units::set(job, &[enabled]).await?.iter().any(|status| status.state == "active");
    let has_new_files = !Book::Trial.read(&job.host)?.paths.is_empty();
    if (was_running && !has_new_files)
        || !job.plan(Change::new("unit", unit, if was_running { "restart" } else { "start" }))
    {
        return Ok(());
    }
    job.remember(|log| {
        log.was_running.entry(unit.clone()).or_insert(was_running);
        Ok(())
    })?;
    if !request.is_reloaded {
        job.host.reload_units().await?;
    }
    if restart(job, unit).await.is_err() {
        job.warn(&format!("{unit} did not come up; trying once more"));
        restart(job, unit).await?;
    }
    Ok(())
}

async fn restart(job: &Job, unit: &UnitName) -> Result<()> {
    // Earlier failures would count against its start limit. It fails for a unit that is not loaded, and has none.
    job.host.run_watching(&systemctl("reset-failed", unit), |_| {}).await?;
    units::order(job, "restart", unit, 0).await?;
    let (proven, mut restarts) = (tokio::time::Instant::now() + PROBATION, None);
    loop {
        for status in job.host.unit_statuses(std::slice::from_ref(unit)).await? {
            if status.state != "active" || *restarts.get_or_insert(status.restarts) != status.restarts {
                bail!("{unit} stopped again right after its start");
            }
            if status.reports_ready || tokio::time::Instant::now() >= proven {
                return Ok(());
            }
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

/// Makes the trial's changes a part of what `remove` undoes.
pub fn keep_trial(job: &Job, request: &EndTrial) -> Result<()> {
    let (host, unit): (_, UnitName) = (&job.host, request.node_service.parse()?);
    if job.check_only {
        return Ok(());
    }
    let mut trial = Book::Trial.read(host)?;
    if host.exists(Book::Join.path()) {
        trial.was_running.remove(&unit);
        Book::Join.add(host, |log| log.absorb(trial))?;
    }
    host.remove(Book::Trial.path())
}

/// Returns what could not be put back.
pub async fn undo_trial(job: &Job, request: &EndTrial) -> Result<Vec<String>> {
    let (host, unit): (_, UnitName) = (&job.host, request.node_service.parse()?);
    if job.check_only {
        return Ok(Vec::new());
    }
    let mut trial = Book::Trial.read(host)?;
    let was_running = trial.was_running.get(&unit) == Some(&true);
    trial.was_running.retain(|other, was_running| *other != unit || !*was_running);
    let (mut left, is_whole) = put_back(job, &trial).await?;
    if was_running {
        job.report(Change::new("unit", &unit, "restart"));
        left.extend(restart(job, &unit).await.err().map(|error| format!("on the earlier files too, {error:#}")));
    }
    is_whole?;
    host.remove(Book::Trial.path())?;
    Ok(left)
}
