//! An operation's events. Each watcher reads at its own pace, so a slow one holds up nobody.

use std::sync::Arc;

use anyhow::Result;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use okdctl_proto::v1::{Event, Operation, State, event::Body};
use tokio::sync::watch as channel;

use crate::{
    Controller,
    store::{RunRecord, SavedStep},
};

const BATCH: usize = 256;

pub(super) struct Log(channel::Sender<Vec<Body>>);

impl Log {
    /// Starts with all that the store knows.
    pub fn new(operation: &Operation, runs: &[RunRecord], steps: &[SavedStep]) -> Self {
        let header = Operation { state: State::Running.into(), finished_ms: None, ..operation.clone() };
        let steps = steps.iter().map(|step| Body::Step(step.record.clone()));
        let runs =
            runs.iter().filter(|run| run.status.state() != State::Pending).map(|run| Body::Node(run.status.clone()));
        let end = operation.state().is_over().then(|| Body::Operation(operation.clone()));
        Self(channel::Sender::new([Body::Operation(header)].into_iter().chain(steps).chain(runs).chain(end).collect()))
    }

    pub fn push(&self, event: Body) {
        self.0.send_modify(|events| events.push(event));
    }

    /// Ends with the operation, or, without `follow`, with what has happened so far.
    fn read(&self, follow: bool) -> BoxStream<'static, Event> {
        let batches = stream::unfold((self.0.subscribe(), 0), move |(mut log, seen)| async move {
            if follow {
                let is_over =
                    |events: &[Body]| matches!(events.last(), Some(Body::Operation(last)) if last.state().is_over());
                log.wait_for(|events| events.len() > seen || is_over(events)).await.ok()?;
            }
            let batch: Vec<_> = log.borrow().iter().skip(seen).take(BATCH).cloned().collect();
            let seen = seen + batch.len();
            (!batch.is_empty()).then(|| (stream::iter(batch), (log, seen)))
        });
        batches.flatten().map(|body| Event { body: Some(body) }).boxed()
    }
}

/// `None` for an unknown operation.
pub async fn watch(controller: &Arc<Controller>, id: &str, follow: bool) -> Result<Option<BoxStream<'static, Event>>> {
    if let Some(operation) = controller.engine.active(id) {
        return Ok(Some(operation.log.read(follow)));
    }
    let store = &controller.store;
    let Some(record) = store.operation(id).await? else { return Ok(None) };
    Ok(Some(Log::new(&record.info, &store.runs(&record.info).await?, &store.steps(id).await?).read(false)))
}

/// Waits for an operation's end.
pub async fn ending(controller: &Arc<Controller>, id: &str) -> Result<State> {
    let (mut events, mut state) = (stream::iter(watch(controller, id, true).await?).flatten(), State::Failed);
    while let Some(event) = events.next().await {
        if let Some(Body::Operation(operation)) = event.body {
            state = operation.state();
        }
    }
    Ok(state)
}
