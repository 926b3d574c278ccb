//! Turns a request into an operation: finds its nodes, and refuses those that are busy or away.

use std::{collections::HashSet, sync::Arc, time::Duration};

use okdctl_proto::{
    now_ms,
    selector::Selector,
    trace,
    v1::{self, Failure, NodeRun, SecretInputs, Selection, Spec, StartRequest, Started, State, Target, spec::Work},
};
use tonic::Status;

use super::launch::begin;
use crate::{
    Controller,
    api::{internal, invalid},
    fleet::{Agent, Preference, Roster},
    installer::Installer,
    random_id,
    store::{OperationRecord, RunRecord},
    workflows,
};

const CLUSTER_PATIENCE: Duration = Duration::from_secs(3);
const MOST_TARGETS: usize = 100_000;

pub type Selected = (Target, Result<Arc<Agent>, Box<Failure>>);

/// Each target with its agent, once. A selector alone takes every agent that it matches; with targets it narrows them.
pub fn select(
    controller: &Controller,
    roster: &Roster,
    selection: Selection,
    preference: Preference,
) -> Result<Vec<Selected>, Status> {
    if selection.targets.len() > MOST_TARGETS {
        return Err(invalid(format!("one request may name at most {MOST_TARGETS} nodes")));
    }
    let selector: Selector = selection.selector.parse().map_err(invalid)?;
    let mut selected: Vec<Selected> = Vec::new();
    if selection.targets.is_empty() {
        let named =
            |agent: &Arc<Agent>| (Target { name: agent.record().name(), ..Target::default() }, Ok(Arc::clone(agent)));
        selected.extend(roster.agents().map(named));
        selected.sort_by(|one, other| one.0.name.cmp(&other.0.name));
    }
    selected.extend(selection.targets.into_iter().map(|target| {
        let agent = roster.resolve(&target, preference);
        (target, agent)
    }));
    let mut seen = HashSet::new();
    selected.retain(|(target, agent)| match agent {
        Ok(agent) => selector.matches(&controller.labels_of(agent)) && seen.insert(agent.id.clone()),
        Err(_) => seen.insert(target.name.clone()),
    });
    Ok(selected)
}

pub async fn start(controller: &Arc<Controller>, who: &str, request: StartRequest) -> Result<Started, Status> {
    let (mut spec, secrets, selection) =
        (request.spec.unwrap_or_default(), request.secrets.unwrap_or_default(), request.selection.unwrap_or_default());
    workflows::validate(controller, &spec, &secrets, &selection.targets)
        .map_err(|error| invalid(format!("{error:#}")))?;
    if selection.targets.is_empty() && selection.selector.trim().is_empty() {
        return Err(invalid("name at least one node"));
    }
    let cluster = cluster_url(controller, &spec, &secrets, &selection).await?;
    let named = selection.targets.len();
    let roster = controller.fleet.roster();
    let selected = select(controller, &roster, selection, preference(&spec))?;
    if selected.is_empty() {
        return Err(Status::failed_precondition(
            "no node matches the selector; `okdctl get nodes -o wide` shows their labels",
        ));
    }

    if matches!(spec.work, Some(Work::Install(_))) {
        if selected.len() != named {
            return Err(Status::failed_precondition("one host is named twice, and may have only one role"));
        }
        // They wait for each other.
        (spec.parallel, spec.parallel_percent, spec.max_failures) = (u32::MAX, None, 0);
    }
    if let Some(percent) = spec.parallel_percent {
        spec.parallel =
            u32::try_from(selected.len()).unwrap_or(u32::MAX).saturating_mul(percent.min(100)).div_euclid(100).max(1);
    }

    let _admitting = controller.engine.admitting.lock().await;
    if let Some(operation) = same_work_under_way(controller, &spec, &secrets, &selected) {
        return Ok(Started { operation, attached: true });
    }
    let mut labels = HashSet::new();
    let runs: Vec<_> =
        selected.into_iter().map(|selected| plan_run(controller, &spec, selected, &mut labels)).collect();
    let traceparent = Some(request.traceparent)
        .filter(|given| trace::parse(given).is_valid())
        .unwrap_or_else(|| format!("00-{:032x}-{:016x}-01", rand::random::<u128>(), 1));
    let trace_id = trace::parse(&traceparent).trace_id().to_string();
    let info = v1::Operation {
        id: format!("{}-{}", spec.kind(), random_id(8)),
        kind: spec.kind().into(),
        state: State::Running.into(),
        dry_run: spec.dry_run,
        requested_by: who.into(),
        started_ms: now_ms(),
        finished_ms: None,
        nodes: runs.iter().map(|run| run.status.node.clone()).collect(),
        trace_url: controller.trace_url.as_ref().map(|url| format!("{url}{trace_id}")).unwrap_or_default(),
        trace_id,
        cluster,
        ..v1::Operation::default()
    };
    let record = OperationRecord {
        info,
        spec,
        attempt: 1,
        traceparent,
        is_cancelled: false,
        was_restored: false,
        secret_flags: secret_flags(&secrets),
    };
    begin(controller, (who, "start"), record, runs, secrets, roster).await
}

/// Refuses when the controller has no cluster, or not the one that is meant.
async fn cluster_url(
    controller: &Controller,
    spec: &Spec,
    secrets: &SecretInputs,
    selection: &Selection,
) -> Result<String, Status> {
    if let Some(Work::Install(options)) = &spec.work {
        return Ok(Installer::parse(options, secrets.installer.as_ref())
            .map_err(|error| invalid(format!("{error:#}")))?
            .api_url);
    }
    let cluster = controller
        .cluster
        .within(CLUSTER_PATIENCE)
        .await
        .map_err(|error| Status::failed_precondition(error.to_string()))?;
    let url = cluster.url.to_string().trim_end_matches('/').to_string();
    if !selection.api_url.is_empty() && !cluster.is_at(&selection.api_url).await.map_err(internal)? {
        return Err(Status::failed_precondition(format!(
            "the inventory's kubeconfig is for {}, and this controller serves {url}",
            selection.api_url
        )));
    }
    Ok(url)
}

pub(super) fn preference(spec: &Spec) -> Preference {
    if matches!(spec.work, Some(Work::Join(_) | Work::Check(_) | Work::Install(_))) {
        Preference::Online
    } else {
        Preference::Bound
    }
}

pub(super) fn secret_flags(secrets: &SecretInputs) -> Vec<String> {
    let given = [
        ("--pull-secret", !secrets.pull_secret.is_empty()),
        ("--file", !secrets.profile.is_empty()),
        ("--dir", secrets.installer.is_some()),
    ];
    given.into_iter().filter(|(_, is_given)| *is_given).map(|(flag, _)| flag.into()).collect()
}

/// A second operator who asks for what is already being done watches that.
fn same_work_under_way(
    controller: &Controller,
    spec: &Spec,
    secrets: &SecretInputs,
    selected: &[Selected],
) -> Option<String> {
    let holder = |(_, agent): &Selected| controller.engine.operation_on(&agent.as_ref().ok()?.id);
    let id = holder(selected.first()?).filter(|id| selected.iter().all(|each| holder(each).as_ref() == Some(id)))?;
    let other = controller.engine.active(&id)?;
    let is_same = !spec.changes_nothing()
        && (&other.spec.work, &other.spec.profile, &other.secrets) == (&spec.work, &spec.profile, secrets);
    (is_same && !other.cancelled.is_cancelled()).then_some(id)
}

fn plan_run(controller: &Controller, spec: &Spec, (target, agent): Selected, taken: &mut HashSet<String>) -> RunRecord {
    let mut node = agent.as_ref().map_or_else(|_| target.name.clone(), |agent| agent.record().name());
    if !taken.insert(node.clone()) {
        node = format!("{node}#{}", agent.as_ref().map_or("unknown", |agent| agent.short_id()));
    }
    let id = agent.as_ref().ok().map(|agent| agent.id.clone());
    let wave = workflows::wave(controller, spec, &node);
    let obstacle = agent.map_or_else(|failure| Some(*failure), |agent| obstacle(controller, spec, &agent));
    RunRecord { status: opening_status(node, obstacle), agent: id, target, wave }
}

pub(super) fn opening_status(node: String, obstacle: Option<Failure>) -> NodeRun {
    let state = if obstacle.is_some() { State::Refused } else { State::Pending };
    NodeRun { node, state: state.into(), failure: obstacle, ..NodeRun::default() }
}

pub(super) fn obstacle(controller: &Controller, spec: &Spec, agent: &Agent) -> Option<Failure> {
    if let Some(other) = controller.engine.operation_on(&agent.id).filter(|_| !spec.changes_nothing()) {
        return Some(Failure {
            cause: format!("it is busy with operation {other}"),
            remedy: format!(
                "Wait with `okdctl operation watch {other}`, or stop it with `okdctl operation cancel {other}`."
            ),
            ..Failure::default()
        });
    }
    match &spec.work {
        _ if agent.is_online() => None,
        Some(Work::Remove(remove)) if remove.forget => None,
        Some(Work::Remove(_)) => Some(Failure {
            remedy: "Start it, so that it can be cleaned; or, if it is gone for good, add --forget.".into(),
            ..agent.offline_failure()
        }),
        _ => Some(agent.offline_failure()),
    }
}
