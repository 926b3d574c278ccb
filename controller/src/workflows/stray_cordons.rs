//! Lifts a cordon of ours that has outlasted its operation, as one does when the API server is away at the end.

use std::time::Duration;

use anyhow::Result;

use crate::{
    Controller,
    cluster::{Cluster, NodeView},
    store::Audit,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub async fn lift_stray_cordons(controller: &Controller) {
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let Ok(cluster) = controller.cluster.now() else { continue };
        for node in cluster.nodes.filter(|node| node.cordoned_by.is_some()) {
            lift(controller, &cluster, &node).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }
}

/// It also removes a mark that `kubectl uncordon` has left, which would make someone's later cordon pass for ours.
async fn lift(controller: &Controller, cluster: &Cluster, seen: &NodeView) -> Result<()> {
    let (store, id) = (&controller.store, seen.cordoned_by.as_deref().unwrap_or_default());
    // An operation that this store has not seen to its end may be another controller's, and still at work.
    let Some(run) = store.run(id, &seen.name).await?.filter(|run| run.status.state().is_over()) else { return Ok(()) };
    let agent = run.agent.and_then(|agent| controller.fleet.agent(&agent));
    let is_idle = || agent.iter().all(|agent| controller.engine.operation_on(&agent.id).is_none());
    let is_held = || agent.iter().any(|agent| agent.record().awaits_hooks);
    let is_stray = |node: &NodeView| {
        (&node.cordoned_by, node.is_cordoned) == (&seen.cordoned_by, seen.is_cordoned)
            && is_idle()
            && !(node.is_cordoned && is_held())
    };
    if !is_stray(seen) || store.operation(id).await?.is_none_or(|operation| operation.was_restored) {
        return Ok(());
    }
    if cluster.set_cordon_if(&seen.name, None, is_stray).await? {
        store.audit(Audit { who: "controller", action: "uncordon", subject: &seen.name }).await?;
    } else if let Some(agent) = agent.as_ref().filter(|_| !seen.is_cordoned && is_idle()) {
        controller.fleet.update(agent, None, |agent| agent.awaits_hooks = false).await?;
    }
    Ok(())
}
