//! Takes a node out of service, within the limit on nodes that are down, and puts it back.

use std::{collections::HashSet, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt};
use okdctl_proto::{
    now_ms,
    text::some_of,
    v1::{Change, Drain},
};

use super::member::Inspection;
use crate::{
    cluster::{Cluster, Permission, PodView},
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
};

const SLOT: StepKind =
    StepKind::new("slot", Pace::Look, "Bring those nodes back, remove them, or raise --max-unavailable.").repeated();
const CORDON: StepKind = StepKind::new("cordon", Pace::Change, "Check the API server.").repeated();
const DRAIN: StepKind = StepKind::new(
    "drain",
    Pace::Look,
    "See why the pod does not end. If a budget holds it, add a replica, loosen the budget, or give --disable-eviction.",
)
.repeated();
const UNCORDON: StepKind = StepKind::new(
    "uncordon",
    Pace::Committed,
    "Check the API server. okdctl lifts its cordon as soon as that answers.",
)
.repeated();

const HELD: &str = "it stays cordoned until `okdctl upgrade` gets past its pre-uncordon hooks";
const EVICTIONS_AT_ONCE: usize = 32;
/// Between looks at the pods, and attempts at those that a budget holds. The last pod's end cuts it short.
const PAUSE: Duration = Duration::from_millis(500);

pub fn permissions(options: &Drain) -> Vec<Permission> {
    vec![
        Permission::PATCH_NODES,
        if options.disable_eviction { Permission::DELETE_PODS } else { Permission::EVICT_PODS },
    ]
}

/// Adds to the checks what would block the drain.
pub async fn forecast(run: &Run, inspection: &mut Inspection, options: &Drain) -> Halting {
    if inspection.node.is_some() {
        let cluster = run.operation.cluster().await?;
        let pods = cluster.pods_on(&inspection.name, &options.pod_selector).await?;
        inspection.checks.drain(&cluster.forecast(&pods, options).await?);
    }
    Ok(())
}

/// `is_down` is for a run that has ordered its node's reboot, or stopped its kubelet, before it was cut short.
pub async fn wait_for_slot(run: &Run, name: &str, is_down: bool) -> Halting {
    if run.operation.spec.dry_run {
        return Ok(());
    }
    let has_our_cordon = run.operation.cluster().await?.nodes.get(name).is_some_and(|node| node.is_our_cordon());
    run.step(&SLOT, |step| async move { step.take_slot(name, is_down || has_our_cordon).await }).await
}

pub async fn cordon_and_drain(run: &Run, name: &str, options: &Drain) -> Halting {
    let cluster = &run.operation.cluster().await?;
    if run.step(&CORDON, |step| set_cordon(step, cluster, name, true)).await? {
        // Someone has lifted any cordon that was held.
        run.update_agent(None, |agent| agent.awaits_hooks = false).await?;
    }
    run.step(&DRAIN, |step| drain(step, cluster, name, options)).await
}

/// Only a cordon that is ours. Returns whether there was one.
pub async fn uncordon(run: &Run, name: &str) -> Halting<bool> {
    let cluster = &run.operation.cluster().await?;
    run.step(&UNCORDON, |step| async move {
        if run.agent.record().awaits_hooks {
            step.summarise(HELD);
            return Ok(false);
        }
        set_cordon(step, cluster, name, false).await
    })
    .await
}

/// Lifts our cordon after a run that ended early. A node that is NotReady keeps new pods away by itself.
pub async fn tidy(run: &Run) -> Halting<Vec<String>> {
    if run.agent.record().awaits_hooks {
        return Ok(vec![HELD.into()]);
    }
    if !run.has_finished(&SLOT) {
        return Ok(Vec::new());
    }
    let was_lifted = uncordon(run, &run.agent.record().name()).await?;
    Ok(was_lifted.then(|| "okdctl has lifted its cordon".into()).into_iter().collect())
}

async fn set_cordon(step: Step<'_>, cluster: &Cluster, name: &str, on: bool) -> Halting<bool> {
    let operation = &step.run.operation;
    let is_changed = match operation.spec.dry_run {
        true => cluster.nodes.get(name).is_some_and(|node| !node.is_cordoned || (!on && node.is_our_cordon())),
        false => cluster.set_cordon(name, on.then_some(&operation.id)).await?,
    };
    if is_changed {
        let _ = step.plan(Change::new("node", name, if on { "cordon" } else { "uncordon" }));
    } else if !on {
        step.summarise("it has no cordon of okdctl's");
    }
    Ok(is_changed)
}

async fn drain(step: Step<'_>, cluster: &Cluster, name: &str, options: &Drain) -> Halting {
    let mut pods = cluster.pods_on(name, &options.pod_selector).await?;
    // Pods may have come since the check.
    let forecast = cluster.forecast(&pods, &Drain { disable_eviction: true, ..options.clone() }).await?;
    if let Some(pod) = forecast.losing_data.iter().chain(&forecast.unmanaged).next() {
        return Err(Halt::failure(format!("the pod {pod}, or its data, would be lost"))
            .remedy("--delete-emptydir-data and --force allow it."));
    }
    pods.retain(|pod| {
        !pod.stays()
            && step.plan(Change::new("pod", pod.full_name(), if options.disable_eviction { "delete" } else { "evict" }))
    });
    // Only these: a pod that tolerates the cordon would come back without end.
    let leaving: HashSet<_> = pods.iter().map(|pod| pod.uid.clone()).collect();
    let (started, mut told) = (tokio::time::Instant::now(), HashSet::new());
    let mut departure = Box::pin(cluster.departure(name, &leaving).fuse());
    loop {
        // With no kubelet to confirm it, an evicted pod would never be seen to go.
        let patience = if cluster.nodes.get(name).is_none_or(|node| node.is_silent) {
            Some(0)
        } else {
            options.skip_wait_for_delete_seconds
        };
        let is_given_up = |pod: &PodView| {
            pod.deleted_ms
                .zip(patience)
                .is_some_and(|(due, seconds)| seconds == 0 || now_ms() - due > i64::from(seconds) * 1000)
        };
        pods.retain(|pod| leaving.contains(&pod.uid) && !is_given_up(pod));
        if pods.is_empty() {
            return Ok(());
        }
        let evictions: Vec<_> =
            pods.iter().filter(|pod| pod.deleted_ms.is_none()).map(|pod| evict(cluster, pod, options)).collect();
        let answers: Vec<_> = futures::stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).try_collect().await?;
        let refusals: Vec<_> = answers.into_iter().flatten().collect();
        refusals.iter().filter(|(pod, _)| told.insert(pod.clone())).for_each(|(_, why)| step.warn(why));
        let state = refusals.first().map_or_else(
            || {
                format!(
                    "waiting for the end of {}",
                    some_of(&pods.iter().map(PodView::full_name).collect::<Vec<_>>(), 3)
                )
            },
            |(_, why)| why.clone(),
        );
        step.say(&state);
        if options.timeout_ms > 0 && started.elapsed() > Duration::from_millis(options.timeout_ms) {
            return Err(Halt::failure(format!("the drain timed out: {state}")));
        }
        let _ = tokio::time::timeout(PAUSE, &mut departure).await;
        pods = cluster.pods_on(name, &options.pod_selector).await?;
    }
}

/// The pod's name and the refusal, if there is one.
async fn evict(cluster: &Cluster, pod: &PodView, options: &Drain) -> anyhow::Result<Option<(String, String)>> {
    Ok(cluster
        .evict(pod, options)
        .await?
        .map(|why| (pod.full_name(), format!("the pod {} cannot be evicted: {why}", pod.full_name()))))
}
