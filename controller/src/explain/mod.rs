//! Why a node does not work: gathers what can be seen, and names the one most likely cause.

mod boot_units;
mod rules;
mod support;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use okdctl_proto::{
    now_ms,
    v1::{
        Diagnosis, Evidence, Failure, Operation, ReadJournal, UnitNames, UnitStatus, command::Action, outcome::Answer,
    },
};

pub use self::{rules::Finding, support::bundle};
use crate::{
    Controller,
    cluster::{Holdup, NetworkPods, NodeView, Reach},
    fleet::{Agent, AgentRecord},
    lock,
    workflows::{awaits_reboot, profile_of},
};

pub const EVIDENCE_LINES: u32 = 20;
const JOURNAL_BYTES: usize = 4 << 20;
const MOST_CSRS_SHOWN: usize = 10;
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// All that the rules may look at.
#[derive(Default)]
struct Sight {
    name: String,
    now_ms: i64,
    agent: Arc<AgentRecord>,
    is_online: bool,
    operation: Option<String>,
    last_failure: Option<(Operation, Failure)>,
    /// It is still in the boot that it was told to leave.
    awaits_reboot: bool,
    /// Why the cluster cannot be seen.
    blind: Option<String>,
    node: Option<Arc<NodeView>>,
    kubelet: UnitStatus,
    runtime: UnitStatus,
    blocking_units: Vec<boot_units::BlockingUnit>,
    /// Why each pending serving CSR of this node is left so.
    serving_holdups: Vec<Holdup>,
    /// Pending CSRs under this name or a near one.
    pending_csrs: Vec<String>,
    network: NetworkPods,
    /// Why the API server cannot reach the kubelet.
    unreachable: Option<String>,
}

pub async fn diagnose(controller: &Controller, agent: &Agent) -> Diagnosis {
    examine(controller, agent).await.0
}

/// The diagnosis, and all that it rests on.
async fn examine(controller: &Controller, agent: &Agent) -> (Diagnosis, Sight) {
    let health = async {
        let answer = tokio::time::timeout(ANSWER_TIME, controller.cluster.now().ok()?.check_health()).await;
        answer.unwrap_or_else(|_| Err(anyhow::anyhow!("the API server does not answer"))).err()
    };
    let (mut sight, trouble) = tokio::join!(look(controller, agent), health);
    sight.blind = sight.blind.or(trouble.map(|error| error.to_string()));
    if let (Ok(cluster), true) = (controller.cluster.now(), sight.node.as_ref().is_some_and(|node| node.is_ready)) {
        sight.unreachable = match tokio::time::timeout(ANSWER_TIME, cluster.reach_kubelet(&sight.name)).await {
            Ok(Reach::Reached | Reach::Untested) => None,
            Ok(Reach::Failed(why)) => Some(why),
            Err(_) => Some("no answer".into()),
        };
    }
    let rules::Finding { mut diagnosis, journals, .. } = rules::judge(&sight);
    for unit in journals.iter().filter(|_| sight.is_online) {
        let lines = journal(agent, std::slice::from_ref(unit), false, EVIDENCE_LINES).await;
        diagnosis
            .evidence
            .extend((!lines.is_empty()).then(|| Evidence { source: format!("journal of {unit}"), lines }));
    }
    (diagnosis, sight)
}

/// The diagnosis, unless it finds nothing wrong.
pub async fn fault(controller: &Controller, agent: &Agent) -> Option<Diagnosis> {
    Some(diagnose(controller, agent).await).filter(|found| found.id != rules::HEALTHY)
}

/// The diagnosis without journals, for a caller that polls.
pub async fn evaluate_node(controller: &Controller, agent: &Agent) -> Finding {
    rules::judge(&look(controller, agent).await)
}

/// The last lines of some units' journal, or why they cannot be had.
pub async fn journal(agent: &Agent, units: &[String], previous_boot: bool, last_lines: u32) -> Vec<String> {
    let request = ReadJournal { units: units.into(), last_lines: Some(last_lines), previous_boot, follow: false };
    let lines = std::sync::Mutex::new(Vec::new());
    let read = agent.perform(Agent::question(Action::ReadJournal(request), 2 * ANSWER_TIME), |output| {
        let mut lines = lock(&lines);
        // One entry may have several lines.
        let room = (2 * last_lines as usize).saturating_sub(lines.len());
        let mut bytes: usize = lines.iter().map(String::len).sum();
        lines.extend(output.lines.into_iter().take(room).take_while(|line| {
            bytes += line.len();
            bytes <= JOURNAL_BYTES
        }));
    });
    match tokio::time::timeout(2 * ANSWER_TIME, read).await.map(|outcome| outcome.answer) {
        Ok(Some(Answer::Fault(fault))) => lock(&lines).push(format!("({})", fault.message)),
        Err(_) => lock(&lines).push("(the agent did not answer)".into()),
        Ok(_) => {}
    }
    std::mem::take(&mut lock(&lines))
}

async fn look(controller: &Controller, agent: &Agent) -> Sight {
    let profile = profile_of(controller, &agent.record()).unwrap_or_default();
    let names = [profile.node_service(), profile.runtime_service()].map(String::from);
    let mut units = names.clone().map(|name| UnitStatus { name, ..UnitStatus::default() });
    let mut is_online = agent.is_online();
    if is_online {
        let inspect = agent.ask(Action::InspectUnits(UnitNames { names: names.clone().into() }), ANSWER_TIME);
        let (facts, statuses) = tokio::join!(agent.fresh_facts(ANSWER_TIME), inspect);
        is_online = facts.is_some();
        units = statuses.and_then(Answer::units).and_then(|found| found.units.try_into().ok()).unwrap_or(units);
        // They name a bundle's files, so they are not the agent's to choose.
        units.iter_mut().zip(names).for_each(|(unit, name)| unit.name = name);
    }
    let ([kubelet, runtime], record) = (units, agent.record());
    let mut sight = Sight {
        name: record.name(),
        now_ms: now_ms(),
        operation: controller.engine.operation_on(&agent.id),
        last_failure: last_failure(controller, &record).await,
        agent: record,
        is_online,
        kubelet,
        runtime,
        ..Sight::default()
    };
    let facts = &sight.agent.facts;
    if is_online && (sight.kubelet.state == "inactive" || (facts.coreos && facts.firstboot_pending)) {
        sight.blocking_units = boot_units::find_blocking_units(agent).await;
    }
    let cluster = match controller.cluster.now() {
        Ok(cluster) => cluster,
        Err(why) => return Sight { blind: Some(why), ..sight },
    };
    sight.node = cluster.nodes.get(&sight.name);
    sight.awaits_reboot = sight.kubelet.state == "inactive" && awaits_reboot(&controller.store, &sight.agent).await;
    for csr in cluster.pending_csrs_near(&sight.name) {
        let (node, holdup) = (csr.node.as_deref().unwrap_or_default(), cluster.holdup(&csr, &controller.fleet));
        sight.pending_csrs.push(format!("{} for {node}, filed by {}: {}", csr.name, csr.requester, holdup.why()));
        if csr.is_serving && node == sight.name && csr.requester.ends_with(&format!(":node:{node}")) {
            sight.serving_holdups.push(holdup);
        }
    }
    sight.pending_csrs.truncate(MOST_CSRS_SHOWN);
    if sight.node.as_ref().is_some_and(|node| rules::lacks_network(node)) {
        let found = tokio::time::timeout(ANSWER_TIME, cluster.network_pods(&sight.name))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        sight.network =
            found.unwrap_or_else(|error| NetworkPods { pods: vec![format!("({error:#})")], ..NetworkPods::default() });
    }
    sight
}

async fn last_failure(controller: &Controller, agent: &AgentRecord) -> Option<(Operation, Failure)> {
    let (operation, node) = agent.last_run.as_ref()?;
    let failure = controller.store.run(operation, node).await.ok()??.status.failure?;
    Some((controller.store.operation(operation).await.ok()??.info, failure))
}
