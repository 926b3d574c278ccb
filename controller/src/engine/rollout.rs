//! Takes an operation through its nodes, a few at a time, and ends it.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use okdctl_proto::{
    now_ms,
    text::printable,
    trace,
    v1::{Command, Empty, NodeRun, State, command::Action, event::Body},
};
use tokio::task::JoinSet;

use super::{Halt, Operation, Run};
use crate::{
    fleet::Agent,
    lock,
    store::{RunRecord, SavedStep},
};

const STORE_RETRY: Duration = Duration::from_secs(1);
/// Longer than any action that cannot be stopped.
const RELEASE_TIME: Duration = Duration::from_secs(30 * 60);

pub(super) async fn roll(operation: Arc<Operation>, mut runs: Vec<RunRecord>, steps: Vec<SavedStep>) {
    let mut saved: HashMap<String, Vec<SavedStep>> = HashMap::new();
    steps.into_iter().for_each(|step| saved.entry(step.record.node.clone()).or_default().push(step));
    let mut ends: Vec<NodeRun> =
        runs.extract_if(.., |run| run.status.state().is_over()).map(|run| run.status).collect();
    // What a restart cut short goes first, and is never left half-done for want of room.
    runs.sort_by_key(|run| (run.status.state() != State::Running, run.wave));
    ends.iter().for_each(|end| count_failure(&operation, end));

    let (parallel, max_failures) = (operation.spec.parallel.max(1) as usize, operation.spec.max_failures);
    let (mut running, mut wave) = (JoinSet::new(), 0);
    for record in runs {
        let room = if std::mem::replace(&mut wave, record.wave) < record.wave { 1 } else { parallel };
        while running.len() >= room {
            ends.extend(running.join_next().await.and_then(Result::ok));
        }
        let unstarted = match record.status.state() {
            State::Running => None,
            _ if operation.cancelled.is_cancelled() => Some(Halt::cancelled()),
            _ if operation.has_failed_enough() => {
                let halt =
                    Halt::failure(format!("it was not started, because {max_failures} had failed (--max-failures)"));
                Some(Halt { state: State::Skipped, ..halt })
            }
            _ => None,
        };
        let steps = saved.remove(&record.status.node).unwrap_or_default();
        match unstarted {
            Some(halt) => ends.push(end_run(&operation, record, Err(halt)).await),
            None => drop(running.spawn(run_node(Arc::clone(&operation), record, steps))),
        }
    }
    ends.extend(running.join_all().await);
    end_operation(&operation, &ends).await;
}

/// A node that was refused before its run, at the start or in a retry, is no sign that the work itself goes wrong.
fn count_failure(operation: &Operation, end: &NodeRun) {
    let is_failure =
        end.started_ms.and(end.finished_ms).is_some() && matches!(end.state(), State::Failed | State::Refused);
    operation.failures.fetch_add(is_failure.into(), Ordering::Relaxed);
}

async fn run_node(operation: Arc<Operation>, mut record: RunRecord, steps: Vec<SavedStep>) -> NodeRun {
    if record.status.state() != State::Running {
        record.status.started_ms = Some(now_ms());
        record.status.set_state(State::Running);
        operation.log.push(Body::Node(record.status.clone()));
    }
    let running = &operation.controller.engine.running;
    running.fetch_add(1, Ordering::Relaxed);
    // In a task of its own, so that even a bug in a workflow ends the run and frees the node.
    let ending = tokio::spawn(Run::execute(Arc::clone(&operation), record.clone(), steps)).await;
    running.fetch_sub(1, Ordering::Relaxed);
    let ending = ending.unwrap_or_else(|bug| Err(bug.into()));
    let error = ending.as_ref().err().map(|halt| halt.failure.cause.clone());
    operation.export_span(
        &record.status.node,
        operation.span_id(""),
        record.status.started_ms.unwrap_or_default(),
        error,
    );
    let released = release_agent(&operation, record.agent.clone());
    if ending.is_ok() {
        return tokio::join!(released, end_run(&operation, record, ending)).1;
    }
    // A run that ended early may have left its agent at work, and the node's lock is held until that is over.
    released.await;
    end_run(&operation, record, ending).await
}

/// Has it stop working and drop the operation's secrets. An agent that is away does so when it next connects.
async fn release_agent(operation: &Operation, agent: Option<String>) {
    let Some(agent) = agent.and_then(|id| operation.controller.fleet.agent(&id)) else { return };
    let release =
        Command { operation: operation.id.clone(), ..Agent::question(Action::Release(Empty {}), RELEASE_TIME) };
    let mut sessions = agent.sessions();
    tokio::select! {
        _ = tokio::time::timeout(RELEASE_TIME, agent.perform(release, drop)) => {}
        _ = sessions.wait_for(Option::is_none) => {}
    }
}

async fn end_run(operation: &Operation, mut record: RunRecord, ending: Result<(State, String), Halt>) -> NodeRun {
    let (controller, status) = (&operation.controller, &mut record.status);
    status.finished_ms = Some(now_ms());
    match ending {
        Ok((state, summary)) => (status.state, status.summary) = (state.into(), summary),
        Err(halt) => {
            tracing::warn!(
                "{}: {} {}: {}",
                operation.id,
                printable(&status.node),
                halt.state.word(),
                printable(&halt.failure.cause)
            );
            (status.state, status.failure) = (halt.state.into(), Some(*halt.failure));
        }
    }
    count_failure(operation, status);
    operation.peers.end(&status.node, status.state());
    let is_stored = controller.store.save_run(&operation.id, &record).await.is_ok();
    if !is_stored {
        operation.log.push(Body::Node(record.status.clone()));
        insist(|| controller.store.save_run(&operation.id, &record)).await;
    }
    if let Some(agent) = record.agent.as_ref().and_then(|agent| controller.fleet.agent(agent)) {
        lock(&agent.operations).remove(&operation.id);
        if !operation.spec.changes_nothing() {
            controller.engine.slots.free(&agent.id);
            lock(&controller.engine.locks).remove(&agent.id);
            controller.fleet.announce(&agent);
        }
    }
    if is_stored {
        operation.log.push(Body::Node(record.status.clone()));
    }
    record.status
}

async fn end_operation(operation: &Operation, ends: &[NodeRun]) {
    let any = |state| ends.iter().any(|end| end.state() == state);
    let has_changed = any(State::Done) && !operation.spec.changes_nothing();
    let state = if any(State::Failed) || (any(State::Refused) && has_changed) {
        State::Failed
    } else {
        [State::Cancelled, State::Refused, State::Done]
            .into_iter()
            .find(|state| any(*state))
            .unwrap_or(State::Unchanged)
    };
    let controller = &operation.controller;
    let mut record = operation.record.lock().await;
    record.info.set_state(state);
    record.info.finished_ms = Some(now_ms());
    insist(|| controller.store.save_operation(&record, None)).await;
    tracing::info!("{}: {}", operation.id, state.word());
    controller.metrics.count_operation(operation.spec.kind(), state);
    let caller = trace::parse(&record.traceparent).span_id().to_string();
    operation.export_span("", caller, record.info.started_ms, (!state.is_success()).then(|| state.word().into()));
    lock(&controller.engine.active).remove(&operation.id);
    operation.log.push(Body::Operation(record.info.clone()));
}

/// An end that is not stored would be run again after a restart, when the node may be another operation's.
async fn insist<F: Future<Output = anyhow::Result<()>>>(save: impl Fn() -> F) {
    let mut is_first = true;
    while let Err(error) = save().await {
        if std::mem::take(&mut is_first) {
            tracing::error!("cannot store an operation's end, and will keep trying: {error:#}");
        }
        tokio::time::sleep(STORE_RETRY).await;
    }
}
