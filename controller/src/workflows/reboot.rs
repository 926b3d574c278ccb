//! One reboot, and the wait for its end.

use okdctl_proto::v1::{Change, Reboot, command::Action};

use crate::{
    engine::{Halting, Pace, Run, StepKind},
    fleet::{Agent, AgentRecord},
    store::Store,
};

const REBOOT: StepKind =
    StepKind::new("reboot", Pace::Committed, "On the host, `systemd-inhibit --list` shows what holds a reboot up.");
const RECONNECT: StepKind = StepKind::new("reconnect", Pace::Wait, "Look at the host's console.");

/// `leaving` was stored before this is called, so no restart of anything can order a second reboot.
pub async fn reboot(run: &Run, leaving: &str) -> Halting {
    run.step(&REBOOT, |step| async move {
        step.summarise(if run.operation.spec.dry_run { "would be ordered" } else { "ordered" });
        if !run.operation.spec.dry_run {
            step.say("waiting for the agent to answer, or to connect from a new boot");
        }
        tokio::select! {
            ordered = step.act(Action::Reboot(Reboot { leave_boot_id: leaving.into() })) => ordered.map(|_| leaving.to_string()),
            // The shutdown took the answer with it.
            () = new_boot(&run.agent, leaving) => {
                let _ = step.plan(Change::new("host", "the host", "reboot"));
                Ok(leaving.into())
            }
        }
    })
    .await?;
    if run.operation.spec.dry_run {
        return Ok(());
    }
    run.step(&RECONNECT, |step| async move {
        step.say("waiting for the agent to connect from a new boot");
        new_boot(&run.agent, leaving).await;
        step.facts().await.map(drop)
    })
    .await
}

/// Whether the host is still in the boot that its last operation told it to leave.
pub async fn awaits_reboot(store: &Store, agent: &AgentRecord) -> bool {
    let Some((operation, node)) = &agent.last_run else { return false };
    let steps = store.steps_of_node(operation, node).await.unwrap_or_default();
    steps.iter().any(|step| step.record.step == REBOOT.name && step.output == agent.facts.boot_id)
}

/// An agent that still answers, comes back in the same boot or reports no boot ID has not rebooted.
async fn new_boot(agent: &Agent, left: &str) {
    let is_new = |boot_id: &str| !boot_id.is_empty() && boot_id != left;
    let _ = agent.sessions().wait_for(|session| session.as_ref().is_some_and(|session| is_new(&session.boot_id))).await;
}

pub fn is_ordered(run: &Run) -> bool {
    run.has_finished(&REBOOT)
}
