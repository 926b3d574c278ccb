//! `okdctl remove`.

use std::time::Duration;

use okdctl_proto::{
    now_ms, rfc3339,
    v1::{Change, Drain, Remove, Restore, Service, command::Action, outcome::Answer},
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    CHECK, drain,
    member::{self, Member, Needs},
    profile,
};
use crate::{
    cluster::{Permission, Reach},
    engine::{Halting, Pace, Run, Step, StepKind},
    fleet::{Membership, Standing},
};

const STOP: StepKind = StepKind::new("stop", Pace::Change, "See what holds the kubelet or its pods on the host.");
const DELETE: StepKind = StepKind::new("delete", Pace::Committed, "Check the API server, and the Node's finalizers.");
const RESTORE: StepKind = StepKind::new("restore", Pace::Committed, "Check the host's disk.");
const RELEASE: StepKind = StepKind::new("release", Pace::Committed, "Check the controller's disk.");

/// A machine that has just lost power still seems connected.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// Longer than Kubernetes waits for a heartbeat, which is 50 s by default.
const NOTICE_TIME: Duration = Duration::from_secs(70);

#[derive(Serialize, Deserialize)]
struct Plan {
    member: Member,
    /// Absent when no join has bound it.
    membership: Option<Membership>,
    is_gone: bool,
}

pub async fn remove(run: &Run, options: &Remove) -> Halting<String> {
    let draining = &options.drain.clone().unwrap_or_default();
    let plan = &run.step(&CHECK, |step| check(step, options.forget, draining)).await?;
    let (name, node_uid) = (&plan.member.name, plan.member.node_uid.as_ref());
    let has_traces = plan.membership.is_some() || node_uid.is_some();
    if !has_traces && !options.forget {
        return Ok("it is not a node, so there is nothing to remove".into());
    }

    if has_traces && !plan.is_gone {
        if node_uid.is_some() && !run.has_finished(&STOP) {
            drain::wait_for_slot(run, name, false).await?;
            drain::cordon_and_drain(run, name, draining).await?;
        }
        let unit = profile::of_run(run)?.node_service().into();
        run.step(&STOP, |step| async move { step.act(Action::StopNode(Service { unit })).await.map(drop) }).await?;
    }
    if let Some(uid) = node_uid {
        run.step(&DELETE, |step| delete_node(step, name, uid)).await?;
    }
    let left = match (has_traces, plan.is_gone) {
        (false, _) => Vec::new(),
        (true, false) => run.step(&RESTORE, |step| restore(step, plan)).await?,
        (true, true) => left_on_a_lost_host(run),
    };
    run.step(&RELEASE, |step| release(step, options.forget)).await?;
    let done = if options.forget { "removed, and its key revoked" } else { "removed" };
    Ok([done.into()].into_iter().chain(left).collect::<Vec<String>>().join("; "))
}

async fn check(step: Step<'_>, forget: bool, draining: &Drain) -> Halting<Plan> {
    let run = step.run;
    let is_gone = forget && !agent_answers(run).await;
    let permissions = [drain::permissions(draining), vec![Permission::DELETE_NODES]].concat();
    let mut inspection =
        member::inspect(&step, if is_gone { Needs::Record } else { Needs::Host }, &permissions).await?;
    if let Some(node) = &inspection.node {
        inspection.checks.not_control_plane(node);
        if is_gone {
            inspection.checks.gone(sign_of_life(&step, &node.name).await?);
        }
    }
    if !is_gone {
        drain::forecast(run, &mut inspection, draining).await?;
    }
    Ok(Plan { member: inspection.conclude(&step)?, membership: run.agent.record().membership().cloned(), is_gone })
}

/// A kubelet that is slow or behind a firewall does not answer, and its pods still run. So only the cluster's own
/// verdict counts as its end.
async fn sign_of_life(step: &Step<'_>, name: &str) -> Halting<Option<&'static str>> {
    let cluster = step.run.operation.cluster().await?;
    if let Ok(Reach::Reached) = timeout(ANSWER_TIME, cluster.reach_kubelet(name)).await {
        return Ok(Some("its kubelet still answers, so its pods still run"));
    }
    let silence = cluster.nodes.wait(name, |node| {
        if node.is_some_and(|node| !node.is_silent) {
            step.say("waiting for the cluster to notice that the Node is gone");
            return None;
        }
        Some(())
    });
    if timeout(NOTICE_TIME, silence).await.is_err() {
        return Ok(Some("its kubelet still reports to the cluster, so its pods may still run"));
    }
    Ok(agent_answers(step.run).await.then_some("its agent has come back"))
}

async fn agent_answers(run: &Run) -> bool {
    run.agent.is_online() && run.agent.fresh_facts(ANSWER_TIME).await.is_some()
}

async fn delete_node(step: Step<'_>, name: &str, uid: &str) -> Halting {
    if step.plan(Change::new("node", name, "delete")) {
        step.run.operation.cluster().await?.delete_node(name, uid).await?;
    }
    Ok(())
}

/// Returns what stays on the host.
async fn restore(step: Step<'_>, plan: &Plan) -> Halting<Vec<String>> {
    let undo_join = plan.membership.as_ref().is_some_and(|membership| *membership != Membership::Adopted);
    Ok(step.ask(Action::Restore(Restore { undo_join }), Answer::left).await?.lines)
}

fn left_on_a_lost_host(run: &Run) -> Vec<String> {
    let valid_until = run.agent.record().facts.kubelet_client_expires_ms.filter(|end| *end > now_ms());
    let credential = valid_until
        .map(|end| format!("its kubelet's certificate, which Kubernetes cannot revoke, works until {}", rfc3339(end)));
    ["the cluster's secrets stay on its disk".into()].into_iter().chain(credential).collect()
}

async fn release(step: Step<'_>, forget: bool) -> Halting {
    let _ = step.plan(Change::new("agent", step.run.agent.short_id(), if forget { "revoke" } else { "free its name" }));
    let audit = Some(if forget { "remove and revoke" } else { "remove" });
    step.run
        .update_agent(audit, move |agent| {
            (agent.claim, agent.was_removed, agent.upgraded_in_boot, agent.awaits_hooks) = (None, true, None, false);
            if forget {
                agent.standing = Standing::Revoked;
            }
        })
        .await
}
