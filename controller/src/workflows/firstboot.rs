//! Follows upstream's firstboot unit on a CoreOS host, through any reboot that it makes.

use std::collections::BTreeSet;

use okdctl_proto::ignition::{FIRSTBOOT_UNIT, MCD_PULL_UNIT};

use super::settle::{get_unit_statuses, wait_for_facts};
use crate::{
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
    explain,
};

const FIRSTBOOT: StepKind = StepKind::new(
    "firstboot",
    Pace::Wait,
    "Read the unit's journal with `okdctl logs NODE machine-config-daemon-firstboot`.",
);

/// The daemon logs the cause early, and the output of rpm-ostree follows it.
const JOURNAL_LINES: u32 = 2000;
/// Text in the daemon's log, and the reason for a reboot that it stands for.
const REBOOT_REASONS: [(&str, &str); 5] = [
    ("osUpdate:true", "the OS image"),
    ("kargs:true", "kernel arguments"),
    ("kernelType:true", "the kernel type"),
    ("extensions:true", "extensions"),
    ("not new enough", "an OS update that the old rpm-ostree or skopeo cannot make"),
];

pub async fn wait_for_firstboot(run: &Run) -> Halting {
    run.step(&FIRSTBOOT, |step| async move {
        let mut reasons = BTreeSet::new();
        loop {
            step.say("waiting for firstboot to verify the OS image and kernel arguments");
            let boot_id = run.agent.record().facts.boot_id.clone();
            // Also in the first boot that is seen: firstboot may have rebooted before the agent connected.
            report_reboot_reasons(&step, &mut reasons).await;
            let facts = wait_for_facts(run, |facts| !facts.firstboot_pending || facts.boot_id != boot_id).await;
            if facts.boot_id == boot_id {
                return check_units(&step).await;
            }
        }
    })
    .await
}

async fn report_reboot_reasons(step: &Step<'_>, reasons: &mut BTreeSet<&'static str>) {
    let journal = explain::journal(&step.run.agent, &[FIRSTBOOT_UNIT.into()], true, JOURNAL_LINES).await;
    let is_logged = |text: &str| journal.iter().any(|line| line.contains(text));
    let count_before = reasons.len();
    reasons.extend(REBOOT_REASONS.iter().filter(|(text, _)| is_logged(text)).map(|(_, reason)| reason));
    if reasons.len() > count_before {
        let message =
            format!("firstboot rebooted the host again, for {}", Vec::from_iter(reasons.iter().copied()).join(" and "));
        step.warn(&message);
        step.summarise(message);
    }
}

/// The kubelet starts after a failed firstboot too, and the DaemonSet's daemon then removes firstboot's input.
async fn check_units(step: &Step<'_>) -> Halting {
    let units = get_unit_statuses(step, &[MCD_PULL_UNIT, FIRSTBOOT_UNIT]).await?;
    let Some(unit) = units.into_iter().find(|unit| unit.state == "failed") else { return Ok(()) };
    let journal =
        explain::journal(&step.run.agent, std::slice::from_ref(&unit.name), false, explain::EVIDENCE_LINES).await;
    Err(Halt::failure(format!("{} failed", unit.name))
        .remedy(format!("Fix the error in its journal, then run `okdctl reboot {}`.", step.run.node))
        .evidence(format!("journal of {}", unit.name), journal))
}
