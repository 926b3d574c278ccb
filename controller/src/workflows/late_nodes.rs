//! A kubelet can register after its join has failed or was cancelled. Its Node still gets the labels and taints that the
//! join was given, so that it takes no workloads that they exclude, and stays in its pool.

use std::collections::HashSet;

use anyhow::Result;

use crate::{Controller, cluster::Cluster, fleet::Membership};

pub async fn label_late_nodes(controller: &Controller) -> ! {
    let cluster = controller.cluster.wait_until_connected().await;
    let mut changes = cluster.nodes.changes();
    // Once each, so that an administrator can remove a label again.
    let mut labelled_uids = HashSet::new();
    loop {
        // After a lag, the Node's next change brings it up again.
        let Ok(name) = changes.recv().await else { continue };
        if let Err(error) = label_node(controller, &cluster, &name, &mut labelled_uids).await {
            tracing::warn!("{error:#}");
        }
    }
}

async fn label_node(
    controller: &Controller,
    cluster: &Cluster,
    name: &str,
    labelled_uids: &mut HashSet<String>,
) -> Result<()> {
    let Some((node, agent)) = cluster.nodes.get(name).zip(controller.fleet.holder_of(name)) else { return Ok(()) };
    let record = agent.record();
    let Some(claim) = record.claim.as_ref().filter(|claim| claim.membership == Membership::Joining) else {
        return Ok(());
    };
    let is_unattended = controller.engine.operation_on(&agent.id).is_none() && node.is_in_boot_of(&record.facts);
    let (labels, taints) = (&claim.placement.labels, &claim.placement.taints);
    if is_unattended && !(labels.is_empty() && taints.is_empty()) && !labelled_uids.contains(&node.uid) {
        cluster.mark_node(name, labels, taints).await?;
        labelled_uids.insert(node.uid.clone());
    }
    Ok(())
}
