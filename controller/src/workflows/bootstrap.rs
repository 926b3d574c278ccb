//! The bootstrap host's part of an install, once it is prepared.

use std::time::Duration;

use okdctl_proto::{
    names::NodeName,
    v1::{Change, OrderUnits, Role, UnitNames, UnitStatus, command::Action, outcome::Answer},
};

use super::{apply, install::await_api};
use crate::{
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
    explain,
};

const BOOTKUBE_REMEDY: &str = "Mend what bootkube's journal names.";
const START: StepKind = StepKind::new("start", Pace::Change, "Read the journal of the unit that is named.").repeated();
const MASTERS: StepKind =
    StepKind::new("masters", Pace::Look, "`okdctl explain` says why a master is not Ready.").repeated();
const BOOTKUBE: StepKind = StepKind::new("bootkube", Pace::Look, BOOTKUBE_REMEDY).repeated();

const BOOTKUBE_UNIT: &str = "bootkube.service";
/// The real one is restarted after each failure, and a few are usual.
const MOST_RESTARTS: u32 = 10;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const ANSWER_TIME: Duration = Duration::from_secs(10);
const JOURNAL_LINES: u32 = 40;

pub async fn bring_up(run: &Run, name: &NodeName, image: String) -> Halting<String> {
    run.enter_phase(3, "bootstrap");
    apply::run_daemon(run, &run.operation.installer()?.bootstrap_config()?, image, name, "").await?;
    run.step(&START, start_units).await?;
    if run.operation.spec.dry_run {
        return Ok("would run the temporary control plane".into());
    }
    let waits = async {
        await_api(run).await?;
        run.step(&MASTERS, |step| async move { step.await_peers(&[Role::Master], None).await }).await?;
        run.step(&BOOTKUBE, |step| async move {
            step.say("waiting for bootkube to end");
            // systemd forgets how a unit ended once no other refers to it. Its mark then tells.
            while !bootkube_until(run, |unit| unit.has_ended || unit.state == "inactive").await.has_ended
                && !run.agent.fresh_facts(ANSWER_TIME).await.is_some_and(|facts| facts.bootkube_done)
            {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
            Ok(())
        })
        .await
    };
    let has_failed = |unit: &UnitStatus| {
        !unit.installed || unit.state == "failed" || (unit.restarts >= MOST_RESTARTS && !unit.has_ended)
    };
    tokio::select! {
        waited = waits => waited?,
        unit = bootkube_until(run, has_failed) => {
            let how = if unit.installed { "failed" } else { "is not installed" };
            return Err(Halt::failure(format!("{BOOTKUBE_UNIT} {how}")).remedy(BOOTKUBE_REMEDY));
        }
    }
    Ok("done with: take it out of the load balancer, and destroy or wipe it, since it holds the cluster's keys".into())
}

async fn start_units(step: Step<'_>) -> Halting {
    let installer = step.run.operation.installer()?;
    for unit in &installer.excluded {
        let _ = step.plan(Change::new("unit", unit, "disable, and do not start"));
    }
    step.act(Action::OrderUnits(OrderUnits { launch: installer.bootstrap_units(), restart: Vec::new() }))
        .await
        .map(drop)
}

async fn bootkube_until(run: &Run, holds: impl Fn(&UnitStatus) -> bool) -> UnitStatus {
    loop {
        let answer =
            run.agent.ask(Action::InspectUnits(UnitNames { names: vec![BOOTKUBE_UNIT.into()] }), ANSWER_TIME).await;
        if let Some(unit) = answer.and_then(Answer::units).and_then(|mut found| found.units.pop()).filter(&holds) {
            return unit;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

/// For a bootstrap host's run that ends early, once bootkube has been started.
pub async fn journal(run: &Run) -> Vec<String> {
    if !run.has_finished(&START) {
        return Vec::new();
    }
    explain::journal(&run.agent, &[BOOTKUBE_UNIT.into()], false, JOURNAL_LINES).await
}
