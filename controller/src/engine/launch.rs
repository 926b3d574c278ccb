//! Stores an operation, takes its nodes' locks and sets it going, also again after a restart.

use std::{collections::HashSet, sync::Arc};

use okdctl_proto::v1::{SecretInputs, Started, State};
use tonic::Status;

use super::{Operation, log::Log, peers::Peers, rollout};
use crate::{
    Controller,
    api::internal,
    fleet::Roster,
    lock,
    store::{Audit, OperationRecord, RunRecord},
};

pub(super) async fn begin(
    controller: &Arc<Controller>,
    (who, verb): (&str, &str),
    mut record: OperationRecord,
    runs: Vec<RunRecord>,
    secrets: SecretInputs,
    roster: Roster,
) -> Result<Started, Status> {
    let option = |flag: &String| format!("{flag} {}", if flag == "--dir" { "DIR" } else { "FILE" });
    record.info.retry_options = record.secret_flags.iter().map(option).collect::<Vec<_>>().join(" ");
    let id = record.info.id.clone();
    let subject = format!("{id} on {}", record.info.nodes.join(", "));
    let audit = Audit { who, action: &format!("{verb} {}", record.info.kind), subject: &subject };
    controller.store.begin_operation(&record, &runs, &secrets, audit).await.map_err(internal)?;
    tracing::info!("{id}: {verb} by {who}, on {} nodes", runs.len());
    launch(controller, record, runs, secrets, roster).await.map_err(internal)?;
    Ok(Started { operation: id, attached: false })
}

async fn launch(
    controller: &Arc<Controller>,
    record: OperationRecord,
    runs: Vec<RunRecord>,
    secrets: SecretInputs,
    roster: Roster,
) -> anyhow::Result<()> {
    let mut steps = controller.store.steps(&record.info.id).await?;
    // A step that failed in an earlier attempt of a run that goes on is about to run again.
    let going_on: HashSet<_> =
        runs.iter().filter(|run| !run.status.state().is_over()).map(|run| &run.status.node).collect();
    steps.retain(|step| step.record.state().is_success() || !going_on.contains(&step.record.node));
    // A retried run that has changed nothing starts over, since what its check saw may be long past.
    let has_changed: HashSet<_> =
        steps.iter().filter(|step| !step.record.changes.is_empty()).map(|step| step.record.node.clone()).collect();
    let unstarted: HashSet<_> =
        runs.iter().filter(|run| run.status.state() == State::Pending).map(|run| &run.status.node).collect();
    steps.retain(|step| has_changed.contains(&step.record.node) || !unstarted.contains(&step.record.node));
    let log = Log::new(&record.info, &runs, &steps);
    let operation = Arc::new(Operation::new(controller, record, secrets, roster, (log, Peers::new(&runs))));
    let unfinished = runs.iter().filter(|run| !run.status.state().is_over());
    for agent in unfinished.filter_map(|run| controller.fleet.agent(run.agent.as_ref()?)) {
        lock(&agent.operations).insert(operation.id.clone(), operation.trace_id.clone());
        if !operation.spec.changes_nothing() {
            lock(&controller.engine.locks).insert(agent.id.clone(), operation.id.clone());
            controller.fleet.announce(&agent);
        }
    }
    lock(&controller.engine.active).insert(operation.id.clone(), Arc::clone(&operation));
    tokio::spawn(rollout::roll(operation, runs, steps));
    Ok(())
}

pub async fn resume_all(controller: &Arc<Controller>) -> anyhow::Result<()> {
    let store = &controller.store;
    for record in store.unfinished_operations().await? {
        tracing::info!("{}: resumed", record.info.id);
        let (runs, secrets) = (store.runs(&record.info).await?, store.secret_inputs(&record.info.id).await?);
        launch(controller, record, runs, secrets, controller.fleet.roster()).await?;
    }
    Ok(())
}
