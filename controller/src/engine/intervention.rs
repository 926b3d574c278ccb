//! `operation cancel` and `operation retry`.

use std::{collections::HashSet, sync::Arc};

use okdctl_proto::v1::{self, Failure, NodeRun, RetryRequest, Started, State};
use tonic::Status;

use super::{
    admission::{obstacle, opening_status, preference, secret_flags},
    launch::begin,
};
use crate::{
    Controller,
    api::{internal, invalid},
    store::{Audit, OperationRecord},
    workflows,
};

pub async fn cancel(controller: &Controller, who: &str, id: &str) -> Result<(), Status> {
    let Some(operation) = controller.engine.active(id) else {
        let state = stored(controller, id).await?.info.state().word();
        return Err(Status::failed_precondition(format!("{id} has already ended: {state}")));
    };
    let mut record = operation.record.lock().await;
    record.is_cancelled = true;
    // Even if it cannot be stored.
    operation.cancelled.cancel();
    controller.store.save_operation(&record, Some(Audit { who, action: "cancel", subject: id })).await.map_err(internal)
}

/// Goes on, for each node that did not succeed, from the step that failed.
pub async fn retry(controller: &Arc<Controller>, who: &str, request: RetryRequest) -> Result<Started, Status> {
    let (id, secrets) = (&request.operation, request.secrets.unwrap_or_default());
    let _admitting = controller.engine.admitting.lock().await;
    if controller.engine.active(id).is_some() {
        return Ok(Started { operation: id.clone(), attached: true });
    }
    let mut record = stored(controller, id).await?;
    if record.info.state().is_success() {
        return Err(Status::failed_precondition(format!("{id} succeeded, so there is nothing to retry")));
    }
    if record.was_restored {
        let advice = format!("run `okdctl {}` anew", record.info.kind);
        return Err(Status::failed_precondition(format!("{id} is known only as far as a backup has it: {advice}")));
    }
    let given = secret_flags(&secrets);
    if let Some(flag) = record.secret_flags.iter().find(|flag| !given.contains(flag)) {
        return Err(invalid(format!("{id} was started with {flag}, whose content is not kept: give it again")));
    }
    workflows::validate(controller, &record.spec, &secrets, &[]).map_err(|error| invalid(format!("{error:#}")))?;

    let roster = controller.fleet.roster();
    let mut runs = controller.store.runs(&record.info).await.map_err(internal)?;
    let mut agents: HashSet<_> = runs.iter().filter_map(|run| run.agent.clone()).collect();
    for run in runs.iter_mut().filter(|run| !run.status.state().is_success()) {
        // A name that meant no agent then may mean one now.
        if run.agent.is_none() {
            run.agent = roster
                .resolve(&run.target, preference(&record.spec))
                .ok()
                .map(|agent| agent.id.clone())
                .filter(|id| agents.insert(id.clone()));
        }
        let Some(agent) = run.agent.as_ref().and_then(|agent| controller.fleet.agent(agent)) else { continue };
        let mut later = agent.record().last_change.clone().filter(|last| last != id && !record.spec.changes_nothing());
        if later.is_some() {
            // A run with no finished step begins anew, and so relies on nothing.
            let steps = controller.store.steps_of_node(id, &run.status.node).await.map_err(internal)?;
            later = later.filter(|_| steps.iter().any(|step| step.record.state().is_success()));
        }
        let overtaken = later.map(|last| Failure {
            cause: format!("operation {last} has worked on it since, so the finished steps may no longer hold"),
            remedy: format!("Run `okdctl {}` for it anew.", record.info.kind),
            ..Failure::default()
        });
        let obstacle = overtaken.or_else(|| obstacle(controller, &record.spec, &agent));
        run.status = NodeRun { started_ms: run.status.started_ms, ..opening_status(run.status.node.clone(), obstacle) };
    }
    record.info = v1::Operation { state: State::Running.into(), finished_ms: None, ..record.info };
    let record = OperationRecord { attempt: record.attempt + 1, is_cancelled: false, secret_flags: given, ..record };
    begin(controller, (who, "retry"), record, runs, secrets, roster).await
}

async fn stored(controller: &Controller, id: &str) -> Result<OperationRecord, Status> {
    controller.store.operation(id).await.map_err(internal)?.ok_or_else(|| crate::api::unknown_operation(id))
}
