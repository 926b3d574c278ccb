//! Enables, disables, starts and stops units, in the order given.

use std::time::Duration;

use anyhow::{Result, bail};
use okdctl_proto::{
    names::UnitName,
    v1::{Change, OrderUnits, UnitState, UnitStatus},
};

use crate::{
    host::{
        Program,
        systemd::{is_running, systemctl},
    },
    job::Job,
};

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Returns the units as it found them.
pub async fn set(job: &Job, wanted: &[UnitState]) -> Result<Vec<UnitStatus>> {
    let names = wanted.iter().map(|unit| unit.name.parse()).collect::<Result<Vec<UnitName>, _>>()?;
    let mut statuses = job.host.unit_statuses(&names).await?;
    let is_stale = statuses
        .iter()
        .any(|status| status.needs_reload || (!status.installed && job.host.has_unit_file(&status.name)));
    if is_stale && !job.check_only {
        job.host.reload_units().await?;
        statuses = job.host.unit_statuses(&names).await?;
    }
    for ((unit, name), status) in wanted.iter().zip(&names).zip(&statuses) {
        let is_wanted = unit.enabled == Some(true) || unit.running == Some(true);
        if !status.installed && (unit.if_installed || !is_wanted) {
            continue;
        }
        // In check mode, the package or the file that brings it has not been written.
        if !status.installed && !job.check_only {
            bail!("the unit {name} is not installed");
        }
        let is_enabled = if status.installed { status.enabled } else { Some(false) };
        if let Some(enable) = unit.enabled.filter(|enable| is_enabled == Some(!enable)) {
            let verb = if enable { "enable" } else { "disable" };
            if job.plan(Change::new("unit", name, verb)) {
                job.remember(|log| log.keep_unit_links(&job.host, [name]))?;
                job.run(systemctl(verb, name)).await?;
            }
        }
        if let Some(start) =
            unit.running.filter(|start| if *start { status.state != "active" } else { is_running(status) })
        {
            let verb = if start { "start" } else { "stop" };
            if job.plan(Change::new("unit", name, verb)) {
                job.remember(|log| {
                    log.was_running.entry(name.clone()).or_insert(!start);
                    Ok(())
                })?;
                order(job, verb, name, unit.retries).await?;
            }
        }
    }
    Ok(statuses)
}

pub async fn order(job: &Job, verb: &str, name: &UnitName, retries: u32) -> Result<()> {
    for delay in (1..=retries).map(|attempt| RETRY_DELAY * attempt) {
        if job.run(systemctl(verb, name)).await.is_ok() {
            return Ok(());
        }
        job.warn(&format!("{name} did not {verb}; retrying in {delay:?}"));
        tokio::time::sleep(delay).await;
    }
    job.run(systemctl(verb, name)).await.map(drop).map_err(|error| error.context(format!("cannot {verb} {name}")))
}

pub async fn restart_and_launch(job: &Job, request: &OrderUnits) -> Result<()> {
    let (restart, launch): (Vec<UnitName>, Vec<UnitName>) =
        (super::parse_all(&request.restart)?, super::parse_all(&request.launch)?);
    restart.iter().for_each(|unit| job.report(Change::new("unit", unit, "restart")));
    launch.iter().for_each(|unit| job.report(Change::new("unit", unit, "enable and start")));
    if job.check_only {
        return Ok(());
    }
    job.host.reload_units().await?;
    for unit in &restart {
        order(job, "restart", unit, 1).await?;
    }
    let statuses = job.host.unit_statuses(&launch).await?;
    let disabled: Vec<_> =
        statuses.iter().filter(|status| status.enabled == Some(false)).map(|status| &status.name).collect();
    if !disabled.is_empty() {
        job.run(Program::new("systemctl", ["enable", "--"]).with(disabled)).await?;
    }
    // Or an earlier attempt's failures would be taken for this one's.
    let troubled: Vec<_> = (statuses.iter().filter(|status| status.state == "failed" || status.restarts > 0))
        .map(|status| &status.name)
        .collect();
    if !troubled.is_empty() {
        job.run(Program::new("systemctl", ["reset-failed", "--"]).with(troubled)).await?;
    }
    if !launch.is_empty() {
        job.run(Program::new("systemctl", ["start", "--no-block", "--"]).with(&launch)).await?;
    }
    Ok(())
}
