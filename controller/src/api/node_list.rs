//! `get nodes`: agents and Nodes side by side, from memory.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::stream::{self, BoxStream, StreamExt};
use okdctl_proto::{
    selector::Selector,
    v1::{ListNodesRequest, NodeInfo, NodeList, Selection},
};
use tonic::Status;

use super::invalid;
use crate::{
    Controller,
    cluster::{Cluster, NodeView},
    engine,
    fleet::{Agent, Membership, Preference, Standing},
    lock,
};

/// A burst of changes makes one list.
const WATCH_PAUSE: Duration = Duration::from_millis(100);

pub fn stream(
    controller: Arc<Controller>,
    request: ListNodesRequest,
) -> Result<BoxStream<'static, Result<NodeList, Status>>, Status> {
    let selection = request.selection.unwrap_or_default();
    let changes = (controller.fleet.changes(), controller.cluster.now().ok().map(|cluster| cluster.nodes.changes()));
    let warning = controller.cluster.now().err().map(|why| format!("only agents are listed, and no cluster: {why}"));
    let first = NodeList { nodes: list(&controller, &selection)?, warning: warning.unwrap_or_default() };
    if !request.watch {
        return Ok(stream::iter([Ok(first)]).boxed());
    }
    let later = stream::unfold((changes, index(&first.nodes)), move |((mut agents, mut nodes), shown)| {
        let (controller, selection) = (Arc::clone(&controller), selection.clone());
        async move {
            tokio::select! {
                _ = agents.recv() => {}
                Some(_) = futures::future::OptionFuture::from(nodes.as_mut().map(|nodes| nodes.recv())) => {}
            }
            tokio::time::sleep(WATCH_PAUSE).await;
            let changes = (agents.resubscribe(), controller.cluster.now().ok().map(|cluster| cluster.nodes.changes()));
            let mut now = list(&controller, &selection).unwrap_or_default();
            let current = index(&now);
            now.retain(|node| shown.get(&key(node)) != current.get(&key(node)));
            let gone = shown.keys().filter(|key| !current.contains_key(*key));
            now.extend(gone.map(|(name, id)| NodeInfo {
                name: name.clone(),
                agent_id: id.clone(),
                agent: "none".into(),
                status: "Gone".into(),
                ..NodeInfo::default()
            }));
            Some((now, (changes, current)))
        }
    });
    let later = later.filter(|nodes| std::future::ready(!nodes.is_empty()));
    Ok(stream::iter([first]).chain(later.map(|nodes| NodeList { nodes, ..NodeList::default() })).map(Ok).boxed())
}

fn key(node: &NodeInfo) -> (String, String) {
    (node.name.clone(), node.agent_id.clone())
}

/// Without what moves by itself, such as the host's clock.
fn index(nodes: &[NodeInfo]) -> HashMap<(String, String), NodeInfo> {
    nodes.iter().map(|node| (key(node), NodeInfo { facts: None, last_seen_ms: None, ..node.clone() })).collect()
}

fn list(controller: &Controller, selection: &Selection) -> Result<Vec<NodeInfo>, Status> {
    let selector: Selector = selection.selector.parse().map_err(invalid)?;
    let cluster = controller.cluster.now().ok();
    let mut rows = Vec::new();
    let bare_nodes = if selection.targets.is_empty() {
        controller
            .fleet
            .agents()
            .iter()
            .for_each(|agent| rows.extend(agent_rows(controller, cluster.as_deref(), agent)));
        let waiting = controller.fleet.pending().into_iter().flat_map(|agent| agent_rows(controller, None, &agent));
        rows.extend(waiting.map(|row| NodeInfo {
            agent: "pending".into(),
            status: "AwaitingApproval".into(),
            last_seen_ms: None,
            ..row
        }));
        let shown: HashSet<_> =
            rows.iter().filter(|row| !row.kubelet_version.is_empty()).map(|row| row.name.clone()).collect();
        cluster.map(|cluster| cluster.nodes.filter(|node| !shown.contains(&node.name))).unwrap_or_default()
    } else {
        let mut nodes = Vec::new();
        for (target, agent) in engine::select(
            controller,
            &controller.fleet.roster(),
            Selection { selector: String::new(), ..selection.clone() },
            Preference::Online,
        )? {
            match (agent, cluster.as_ref().and_then(|cluster| cluster.nodes.get(&target.name))) {
                (Ok(agent), _) => rows.extend(agent_rows(controller, cluster.as_deref(), &agent)),
                (Err(_), Some(node)) => nodes.push(node),
                (Err(failure), None) => {
                    return Err(Status::not_found(format!("{}. {}", failure.cause, failure.remedy)));
                }
            }
        }
        nodes
    };
    rows.extend(bare_nodes.iter().map(|node| NodeInfo { agent: "none".into(), ..node_row(node) }));
    rows.retain(|row| selector.matches(&row.labels));
    rows.sort_by(|one, other| (&one.name, &one.agent_id).cmp(&(&other.name, &other.agent_id)));
    Ok(rows)
}

fn node_row(node: &NodeView) -> NodeInfo {
    let cordon = if node.is_cordoned { ",SchedulingDisabled" } else { "" };
    NodeInfo {
        name: node.name.clone(),
        status: format!("{}{cordon}", if node.is_ready { "Ready" } else { "NotReady" }),
        pool: node.role().into(),
        kubelet_version: node.kubelet_version.clone(),
        labels: node.labels.clone(),
        ..NodeInfo::default()
    }
}

/// The agent, and each clone that has shown its key.
fn agent_rows(controller: &Controller, cluster: Option<&Cluster>, agent: &Agent) -> Vec<NodeInfo> {
    let (record, operation) = (agent.record(), controller.engine.operation_on(&agent.id));
    let node = cluster.and_then(|cluster| cluster.nodes.get(&record.name()));
    let node = node.filter(|node| {
        record.claim.is_some() || (record.standing == Standing::Approved && node.is_in_boot_of(&record.facts))
    });
    let status = match record.membership() {
        None => "NotJoined",
        Some(Membership::Staged { .. }) => "Staged",
        Some(Membership::Joining) if operation.is_some() => "Joining",
        Some(Membership::Joining) => "JoinFailed",
        Some(_) if cluster.is_none() => "Unknown",
        Some(_) => "NodeMissing",
    };
    let pool = record.claim.as_ref().map(|claim| claim.placement.pool.clone()).unwrap_or_default();
    let mut row = node.map_or_else(
        || NodeInfo { name: record.name(), status: status.into(), pool, ..NodeInfo::default() },
        |node| node_row(&node),
    );
    row.labels.extend(record.labels.clone());
    let link = match record.standing {
        Standing::Revoked => "revoked",
        Standing::Approved if agent.is_online() => "online",
        Standing::Approved => "offline",
    };
    let row = NodeInfo {
        agent: link.into(),
        agent_id: agent.short_id().into(),
        operation: operation.unwrap_or_default(),
        facts: Some(record.facts.clone()),
        last_seen_ms: (!agent.is_online()).then_some(record.last_seen_ms),
        ..row
    };
    let clones = lock(&agent.clones).clone().into_iter().map(|(facts, seen_ms)| NodeInfo {
        name: facts.node_name(),
        agent: "quarantined".into(),
        status: format!("CloneOf:{}", row.name),
        agent_id: format!("{}+", row.agent_id),
        facts: Some(facts),
        last_seen_ms: Some(seen_ms),
        labels: BTreeMap::new(),
        ..NodeInfo::default()
    });
    clones.chain([row.clone()]).collect()
}
