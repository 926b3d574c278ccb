//! From a host that has booted to a node that works: Ready in this boot, serving, and accepted by the MCD.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use okdctl_proto::{
    names::NodeName,
    now_ms,
    profile::Profile,
    v1::{Change, Facts, UnitNames, UnitStatus, command::Action, outcome::Answer},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    credential, firstboot, mcd_validation,
    watchdog::{Watchdog, look_interval},
};
use crate::{
    cluster::{Cluster, NodeView, Reach, UNINITIALIZED_TAINT},
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
    fleet::Placement,
};

const NAME_IS_TAKEN: &str = "Remove the other holder of the name, or change the cloud's name for this host.";
const RENAME: StepKind = StepKind::new("rename", Pace::Change, NAME_IS_TAKEN);
const REISSUE: StepKind = StepKind::new("reissue", Pace::Change, NAME_IS_TAKEN);
const LABEL: StepKind =
    StepKind::new("label", Pace::Wait, "Check the labels and taints against the cluster's admission rules.").aside();
const READY: StepKind = StepKind::new("ready", Pace::Wait, "Read the kubelet's journal with `okdctl logs`.");
const SERVING: StepKind = StepKind::new("serving", Pace::Wait, "Read the kubelet's journal with `okdctl logs`.");
const INITIALIZE: StepKind = StepKind::new("initialize", Pace::Wait, "Read the log of the cloud-controller-manager.");
const VERIFY: StepKind = StepKind::new("verify", Pace::Wait, "Let the control plane reach port 10250 of this node.");

const ANSWER_TIME: Duration = Duration::from_secs(10);
const CLOUD_PROVIDER_TIMEOUT: Duration = Duration::from_mins(2);
/// The node controller's grace period of 50 s, and the 30 s by which a host's clock may differ.
const LEASE_CONFIRMATION_MS: i64 = 80_000;
/// For a kubelet to load the certificate that it has just been given.
const REACH_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub profile: &'a Profile,
    pub placement: Option<&'a Placement>,
    /// This is its first boot as a node.
    pub is_new: bool,
    pub swap_off: bool,
}

pub async fn settle(run: &Run, arrival: Arrival<'_>) -> Halting {
    let cluster = run.operation.cluster().await?;
    let placement = arrival.placement.filter(|placement| !placement.labels.is_empty() || !placement.taints.is_empty());
    if run.operation.spec.dry_run {
        let name = run.agent.record().name();
        let Some(placement) = placement else { return Ok(()) };
        let node = cluster.nodes.get(&name).filter(|_| !arrival.is_new).unwrap_or_default();
        return run.step(&LABEL, |step| async move { mark(&step, &cluster, &name, &node, placement).await }).await;
    }
    let mut watchdog = Watchdog::new(run, &cluster);
    loop {
        // A step of its own: once the claim has moved, only the stored name shows that the credential is still owed.
        let renamed = run.output::<NodeName>(&RENAME);
        if let Some(name) = &renamed {
            run.step(&REISSUE, |step| reissue(step, name, arrival.profile)).await?;
        }
        let name = run.agent.record().name();
        let label = async {
            let Some(placement) = placement else { return Ok(()) };
            run.step(&LABEL, |step| label(step, &cluster, &name, placement)).await
        };
        let waits = async { tokio::try_join!(label, wait_until_working(run, &cluster, &name, arrival)) };
        // The watchdog first: a Ready Node of the old name must not hide that the host has another now.
        let new_name = tokio::select! {
            biased;
            alarm = watchdog.guard(&name) => alarm?,
            settled = waits => return settled.map(drop),
        };
        if !arrival.is_new || renamed.is_some() {
            return Err(Halt::failure(format!("the host's cloud has renamed it from {name} to {new_name}"))
                .remedy("Remove the node and join it again."));
        }
        run.step(&RENAME, |step| rename(step, &cluster, new_name)).await?;
    }
}

async fn wait_until_working(run: &Run, cluster: &Cluster, name: &str, arrival: Arrival<'_>) -> Halting {
    if arrival.is_new && run.agent.record().facts.coreos {
        firstboot::wait_for_firstboot(run).await?;
    }
    run.step(&READY, |step| ready(step, cluster, name, arrival.profile.node_service())).await?;
    // Until then the Node has no addresses, so its kubelet requests no serving certificate.
    if cluster.nodes.get(name).is_some_and(|node| node.is_uninitialized()) {
        run.step(&INITIALIZE, |step| wait_for_cloud_provider(step, cluster, name)).await?;
    }
    run.step(&SERVING, |step| serving(step, cluster, name)).await?;
    let mut node = cluster.nodes.wait(name, |node| node.cloned()).await;
    // The step that sets these runs concurrently.
    node.labels.extend(arrival.placement.iter().flat_map(|placement| placement.labels.clone()));
    if run.operation.site().await?.schedules_mcd_on(&node) {
        mcd_validation::wait_for_validation(run, cluster, name).await?;
    }
    run.step(&VERIFY, |step| verify(step, cluster, name, arrival.swap_off)).await
}

async fn label(step: Step<'_>, cluster: &Cluster, name: &str, placement: &Placement) -> Halting {
    let node = cluster.nodes.wait(name, |node| node.cloned()).await;
    mark(&step, cluster, name, &node, placement).await
}

async fn mark(step: &Step<'_>, cluster: &Cluster, name: &str, node: &NodeView, placement: &Placement) -> Halting {
    let labels = placement.labels.iter().filter(|(key, value)| node.labels.get(*key) != Some(value));
    let taints = placement.taints.iter().filter(|taint| !node.taints.contains(taint));
    let missing =
        labels.map(|(key, value)| format!("label {key}={value}")).chain(taints.map(|taint| format!("taint {taint}")));
    if missing.filter(|change| step.plan(Change::new("node", name, change))).count() > 0 {
        cluster.mark_node(name, &placement.labels, &placement.taints).await?;
    }
    Ok(())
}

/// A Node keeps its old Ready across a quick reboot and a restart of the kubelet, so only a report from the present
/// kubelet process counts.
async fn ready(step: Step<'_>, cluster: &Cluster, name: &str, node_service: &str) -> Halting {
    for pause in pauses(look_interval(step.run) / 3) {
        let node = wait_for_ready_in_boot(&step, cluster, name).await;
        let units = get_unit_statuses(&step, &[node_service]).await?;
        if units.first().is_some_and(|kubelet| is_reported_by(&node, kubelet, now_ms())) {
            step.summarise(format!("kubelet {}", node.kubelet_version));
            break;
        }
        step.say(&format!("waiting for a report from a running {node_service}: the Node's Ready condition is older"));
        sleep(pause).await;
    }
    Ok(())
}

/// A kubelet may post no status while nothing changes. Once it has run for longer than the node controller's grace
/// period, a Node that is still Ready has its confirmation through the Lease.
fn is_reported_by(node: &NodeView, kubelet: &UnitStatus, now_ms: i64) -> bool {
    let is_current =
        |started_ms| node.heartbeat_ms >= started_ms || now_ms.saturating_sub(started_ms) > LEASE_CONFIRMATION_MS;
    kubelet.state == "active" && kubelet.started_ms.is_none_or(is_current)
}

async fn wait_for_ready_in_boot(step: &Step<'_>, cluster: &Cluster, name: &str) -> NodeView {
    let mut sessions = step.run.agent.sessions();
    loop {
        let boot_id = sessions.borrow_and_update().as_ref().map(|session| session.boot_id.clone());
        let get_ready_node = |node: Option<&NodeView>| {
            match node.filter(|node| Some(&node.boot_id) == boot_id.as_ref()) {
                Some(node) if node.is_ready => return Some(node.clone()),
                Some(node) => step.say(&node.complaints.join("; ")),
                None if boot_id.is_none() => step.say("waiting for the agent to connect"),
                None => step.say("waiting for the kubelet to report from this boot"),
            }
            None
        };
        tokio::select! {
            node = cluster.nodes.wait(name, get_ready_node) => return node,
            _ = sessions.changed() => {}
        }
    }
}

pub(super) async fn get_unit_statuses(step: &Step<'_>, names: &[&str]) -> Halting<Vec<UnitStatus>> {
    let request = UnitNames { names: names.iter().map(ToString::to_string).collect() };
    Ok(step.ask(Action::InspectUnits(request), Answer::units).await?.units)
}

async fn wait_for_cloud_provider(step: Step<'_>, cluster: &Cluster, name: &str) -> Halting {
    step.say(&format!("waiting for the cloud provider to remove the taint {UNINITIALIZED_TAINT}"));
    let initialized = cluster.nodes.wait(name, |node| node.filter(|node| !node.is_uninitialized()).map(drop));
    // In a new cluster, the cloud-controller-manager starts only after the first masters have joined.
    let limit = if step.run.operation.spec.kind() == "install" { Duration::MAX } else { CLOUD_PROVIDER_TIMEOUT };
    timeout(limit, initialized).await.map_err(|_| {
        let elapsed = humantime::format_duration(limit);
        Halt::symptom(format!("Node {name} still has the taint {UNINITIALIZED_TAINT} after {elapsed}"))
    })
}

/// The host is asked, because a CSR is deleted an hour after it is issued.
async fn serving(step: Step<'_>, cluster: &Cluster, name: &str) -> Halting {
    step.say("waiting for the kubelet's serving certificate");
    let mut issued = cluster.serving_certificates(name);
    loop {
        tokio::select! {
            _ = wait_for_facts(step.run, |facts| facts.kubelet_serving_expires_ms > Some(now_ms())) => return Ok(()),
            // Starts the asking over, at its quickest.
            _ = issued.changed() => {}
        }
    }
}

async fn verify(step: Step<'_>, cluster: &Cluster, name: &str, swap_off: bool) -> Halting {
    let swap = step.run.agent.record().facts.active_swap.join(", ");
    if swap_off && !swap.is_empty() {
        return Err(Halt::failure(format!("swap is on again after the reboot: {swap}"))
            .remedy("Disable what turns it on, and run swapoff -a."));
    }
    let (mut give_up, mut pauses) = (Instant::now() + REACH_PATIENCE, pauses(Duration::from_secs(1)));
    let mut boot_id = step.run.agent.record().facts.boot_id.clone();
    loop {
        match cluster.reach_kubelet(name).await {
            Reach::Reached => step.summarise("the API server reaches the kubelet"),
            Reach::Untested => {
                step.summarise("the kubelet's port is not tested: the controller may not get nodes/proxy")
            }
            Reach::Failed(why) if Instant::now() > give_up => {
                // The port is to blame only if both ends are there.
                if let Err(trouble) = cluster.check_health().await {
                    step.say(&trouble.to_string());
                } else if step.run.agent.fresh_facts(ANSWER_TIME).await.is_none() {
                    step.say("waiting for the agent to connect");
                } else if std::mem::replace(&mut boot_id, step.run.agent.record().facts.boot_id.clone()) == boot_id {
                    return Err(Halt::symptom(format!("the API server cannot reach the kubelet: {why}")));
                }
                give_up = Instant::now() + REACH_PATIENCE;
                continue;
            }
            Reach::Failed(_) => {
                sleep(pauses.next().unwrap_or_default()).await;
                continue;
            }
        }
        return Ok(());
    }
}

/// The cloud named the node at boot: the join follows it, if the name is free.
async fn rename(step: Step<'_>, cluster: &Cluster, name: NodeName) -> Halting<NodeName> {
    let run = step.run;
    let agent = run.agent.record();
    if !agent.may_be_called(&name) {
        let pattern = &agent.grant.name_pattern;
        return Err(Halt::failure(format!("the host's cloud calls it {name}, and its token admits only {pattern}"))
            .remedy("Change the cloud's name for this host, or enrol it with a token that admits that name."));
    }
    if name.split('.').any(|part| part == "localhost") || cluster.nodes.fetch(&name).await?.is_some() {
        return Err(Halt::failure(format!(
            "the host's cloud calls it {name}, which is localhost or another Node's name"
        )));
    }
    let _ = step.plan(Change::new("name", agent.name(), format!("becomes {name}")));
    Ok(name)
}

async fn reissue(step: Step<'_>, name: &NodeName, profile: &Profile) -> Halting {
    let claimed = name.clone();
    step.run
        .update_agent(Some("follow rename"), move |agent| {
            agent.claim.iter_mut().for_each(|claim| claim.name = claimed.clone())
        })
        .await?;
    credential::renew(&step, name, profile, true).await.map(drop)
}

/// A host's files have no watch, so the agent is asked: quickly at first, and at once when it reconnects.
pub(super) async fn wait_for_facts(run: &Run, predicate: impl Fn(&Facts) -> bool) -> Facts {
    let (mut sessions, mut pauses) = (run.agent.sessions(), pauses(look_interval(run) / 3));
    loop {
        if let Some(facts) = run.agent.fresh_facts(ANSWER_TIME).await.filter(&predicate) {
            return facts;
        }
        let _ = timeout(pauses.next().unwrap_or_default(), sessions.changed()).await;
    }
}

fn pauses(longest: Duration) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(5))
        .with_max_delay(longest)
        .without_max_times()
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_counts_only_from_the_present_kubelet_process() {
        for (state, heartbeat_ms, now_ms, expected) in [
            ("active", 10_000, 10_500, true),
            ("active", 9_000, 10_500, false),
            ("active", 9_000, 90_001, true),
            ("inactive", 20_000, 20_500, false),
            ("activating", 20_000, 200_000, false),
        ] {
            let kubelet = UnitStatus { state: state.into(), started_ms: Some(10_000), ..UnitStatus::default() };
            let node = NodeView { heartbeat_ms, ..NodeView::default() };
            assert_eq!(is_reported_by(&node, &kubelet, now_ms), expected, "{state} {heartbeat_ms} {now_ms}");
        }
    }
}
