//! One node's part in an operation.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use okdctl_proto::{
    now_ms, trace,
    v1::{State, StepRecord, Target, event::Body},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Halt, Halting, Operation, Pace, Step, StepKind, step::Open};
use crate::{
    explain,
    fleet::{Agent, AgentRecord},
    lock,
    store::{RunRecord, SavedStep},
    workflows,
};

/// In place of a timeout of zero.
const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);
const TIDY_TIME: Duration = Duration::from_secs(5 * 60);

pub struct Run {
    pub operation: Arc<Operation>,
    pub agent: Arc<Agent>,
    pub target: Target,
    /// What the operation calls this node.
    pub node: String,
    deadline: Mutex<Instant>,
    /// What each finished step returned.
    outputs: Mutex<HashMap<String, Value>>,
    /// The oldest first.
    open: Mutex<Vec<Arc<Open>>>,
    has_changed: AtomicBool,
}

impl Run {
    /// Returns the run's state and summary.
    pub(super) async fn execute(
        operation: Arc<Operation>,
        record: RunRecord,
        steps: Vec<SavedStep>,
    ) -> Halting<(State, String)> {
        let agent = record.agent.as_ref().and_then(|id| operation.controller.fleet.agent(id));
        let agent = agent.ok_or_else(|| Halt::failure("its agent is no longer known"))?;
        let timeout =
            Some(Duration::from_millis(operation.spec.timeout_ms)).filter(|limit| !limit.is_zero()).unwrap_or(NO_LIMIT);
        let run = Self {
            target: record.target.clone(),
            node: record.status.node.clone(),
            deadline: Mutex::new(Instant::now() + timeout.min(NO_LIMIT)),
            has_changed: steps.iter().any(|step| !step.record.changes.is_empty()).into(),
            outputs: Mutex::new(steps.into_iter().map(|step| (step.record.step, step.output)).collect()),
            open: Mutex::default(),
            operation,
            agent,
        };
        let earlier_change = run.agent.record().last_change.clone();
        let work = async {
            run.announce(&record).await?;
            workflows::perform(&run).await
        };
        let ending =
            match tokio::time::timeout(run.time_left(), work).await.unwrap_or_else(|_| Err(run.timed_out(timeout))) {
                Ok(summary) => Ok(summary),
                Err(halt) => Err(run.tidy(run.wind_up(halt).await).await),
            };
        if !run.has_changed() && (ending.is_ok() || lock(&run.outputs).is_empty()) {
            // If this is not stored, the retry of an earlier operation is refused, which is safe.
            let _ = run.update_agent(None, |agent| agent.last_change = earlier_change).await;
        }
        Ok((if run.has_changed() { State::Done } else { State::Unchanged }, ending?))
    }

    async fn announce(&self, record: &RunRecord) -> Halting {
        self.operation.controller.store.save_run(&self.operation.id, record).await?;
        let (id, node) = (self.operation.id.clone(), self.node.clone());
        self.update_agent(None, |agent| (agent.last_change, agent.last_run) = (Some(id.clone()), Some((id, node))))
            .await
    }

    pub(super) fn time_left(&self) -> Duration {
        lock(&self.deadline).saturating_duration_since(Instant::now())
    }

    /// Lets the workflow take back what must not outlast a run that ends early, in time of its own.
    async fn tidy(&self, halt: Halt) -> Halt {
        *lock(&self.deadline) = Instant::now() + TIDY_TIME;
        let tidied = tokio::time::timeout(TIDY_TIME, workflows::tidy(self))
            .await
            .unwrap_or_else(|_| Err(self.timed_out(TIDY_TIME)));
        match tidied {
            Ok((source, lines)) => halt.evidence(source, lines),
            Err(second) => {
                let second = self.wind_up(Halt { needs_diagnosis: false, ..second }).await.failure;
                Halt {
                    state: State::Failed,
                    ..halt.evidence(format!("step {} failed as well", second.step), vec![second.cause, second.remedy])
                }
            }
        }
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed)
    }

    /// Does nothing in a dry run.
    pub async fn update_agent(
        &self,
        audit: Option<&'static str>,
        change: impl FnOnce(&mut AgentRecord) + Send + 'static,
    ) -> Halting {
        if !self.operation.spec.changes_nothing() {
            let audit = audit.map(|action| (&*self.operation.requested_by, action));
            self.operation.controller.fleet.update(&self.agent, audit, change).await?;
        }
        Ok(())
    }

    /// For a task that runs beside the steps. The warning belongs to the active step.
    pub fn report_warning(&self, text: &str) {
        let active_step = lock(&self.open).iter().min_by_key(|open| open.kind.is_aside).cloned();
        if let Some(open) = active_step {
            Step::new(self, open).warn(text);
        }
    }

    pub fn has_finished(&self, kind: &StepKind) -> bool {
        lock(&self.outputs).contains_key(kind.name)
    }

    /// What a step returned, if it has finished.
    pub fn output<T: DeserializeOwned>(&self, kind: &StepKind) -> Option<T> {
        T::deserialize(lock(&self.outputs).get(kind.name)?).ok()
    }

    /// Runs `body` unless it is recorded as done. A body must be safe to run twice: a crash can come before the record.
    pub async fn step<'r, T, F>(&'r self, kind: &'static StepKind, body: impl FnOnce(Step<'r>) -> F) -> Halting<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Halting<T>>,
    {
        if let Some(output) = self.output(kind).filter(|_| !kind.is_repeated) {
            self.operation.peers.pass(&self.node, kind.name);
            return Ok(output);
        }
        let cancelled = &self.operation.cancelled;
        if cancelled.is_cancelled() && kind.pace != Pace::Committed {
            return Err(Halt::cancelled());
        }
        let span = tracing::info_span!(parent: None, "step", otel.name = kind.name, node = self.node);
        trace::adopt(&span, &self.operation.traceparent(&self.node));
        let open = Arc::new(Open::new(kind, &self.node, trace::traceparent_of(&span)));
        {
            let mut all = lock(&self.open);
            all.retain(|earlier| earlier.kind.name != kind.name);
            all.push(Arc::clone(&open));
        }
        self.operation.log.push(Body::Step(lock(&open.record).clone()));

        let result = tokio::select! {
            result = Box::pin(body(Step::new(self, Arc::clone(&open)))).instrument(span.clone()) => result,
            () = cancelled.cancelled(), if matches!(kind.pace, Pace::Look | Pace::Wait) => Err(Halt::cancelled()),
        };
        match result {
            Ok(output) => {
                let is_unchanged = kind.pace.changes_things() && lock(&open.record).changes.is_empty();
                let value = serde_json::to_value(&output)?;
                self.close(&open, if is_unchanged { State::Unchanged } else { State::Done }, value.clone()).await?;
                lock(&self.outputs).insert(kind.name.into(), value);
                self.operation.peers.pass(&self.node, kind.name);
                Ok(output)
            }
            Err(mut halt) => {
                trace::mark_failed(&span, &halt.failure.cause);
                halt.failure.step = kind.name.into();
                Err(halt)
            }
        }
    }

    async fn close(&self, open: &Arc<Open>, state: State, output: Value) -> Halting {
        let record = StepRecord { state: state.into(), finished_ms: Some(now_ms()), ..lock(&open.record).clone() };
        self.has_changed.fetch_or(!record.changes.is_empty(), Ordering::Relaxed);
        if state == State::Done {
            self.operation.controller.metrics.time_step(
                self.operation.spec.kind(),
                open.kind.name,
                now_ms() - record.started_ms,
            );
        }
        let saved = SavedStep { record, output };
        let stored = self.operation.controller.store.save_step(&self.operation.id, &saved).await;
        if stored.is_ok() || !state.is_success() {
            lock(&self.open).retain(|other| !Arc::ptr_eq(other, open));
            self.operation.log.push(Body::Step(saved.record));
        }
        stored.map_err(|error| {
            Halt::from(error.context("the controller cannot write to its store")).remedy("Check its disk and its log.")
        })
    }

    fn timed_out(&self, timeout: Duration) -> Halt {
        let oldest = lock(&self.open).iter().min_by_key(|open| open.kind.is_aside).cloned();
        let doing = oldest.as_ref().map(|open| lock(&open.last_words).clone()).filter(|words| !words.is_empty());
        let cause = format!(
            "it timed out after {}{}",
            humantime::format_duration(timeout),
            doing.map(|words| format!(": {words}")).unwrap_or_default()
        );
        Halt { needs_diagnosis: oldest.is_some_and(|open| open.kind.pace == Pace::Wait), ..Halt::failure(cause) }
    }

    /// Closes the steps that were cut short, and completes the failure: its step, its remedy and its diagnosis.
    async fn wind_up(&self, mut halt: Halt) -> Halt {
        let open = lock(&self.open).clone();
        let culprit = open.iter().min_by_key(|open| (open.kind.name != halt.failure.step, open.kind.is_aside));
        let has_changed = self.has_changed() || open.iter().any(|open| !lock(&open.record).changes.is_empty());
        if halt.state == State::Failed && !has_changed && culprit.is_some_and(|open| open.kind.pace == Pace::Look) {
            halt.state = State::Refused;
        }
        for step in &open {
            let is_culprit = culprit.is_some_and(|culprit| Arc::ptr_eq(culprit, step));
            // The run's own end is stored next, and reports a store that fails.
            let _ = self.close(step, if is_culprit { halt.state } else { State::Cancelled }, Value::Null).await;
        }
        if halt.needs_diagnosis {
            halt.failure.diagnosis = explain::fault(&self.operation.controller, &self.agent).await;
        }
        if let Some(culprit) = culprit {
            halt.failure.step = culprit.kind.name.into();
            if halt.failure.remedy.is_empty() && halt.state != State::Cancelled {
                halt.failure.remedy =
                    halt.failure.diagnosis.as_ref().map_or(culprit.kind.remedy, |found| &found.fix).into();
            }
        } else if halt.failure.remedy.is_empty() && halt.state != State::Cancelled {
            halt.failure.remedy = "Check the controller's log and disk, and the API server.".into();
        }
        halt
    }
}
