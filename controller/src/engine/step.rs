//! What a step is, and what its body can do.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use okdctl_proto::{
    now_ms,
    v1::{
        Change, CheckResult, Command, Empty, Facts, Outcome, Progress, State, StepRecord, command::Action, event::Body,
        fault::Kind, outcome::Answer, spec::Work,
    },
};

use super::{Halt, Halting, Run, halt::from_fault};
use crate::{lock, random_id};

/// A chatty program or agent cannot fill the controller's memory.
const MOST_PROGRESS_LINES: u32 = 300;
const PROGRESS_CHARACTERS: usize = 400;
/// For each command to the agent.
const COMMAND_LIMIT: Duration = Duration::from_secs(20 * 60);

pub struct StepKind {
    /// Stored with the operation, so it is a format.
    pub name: &'static str,
    pub pace: Pace,
    /// What to do when it fails and nothing better is known.
    pub remedy: &'static str,
    /// It runs beside the main line, so a timeout is not laid at its door.
    pub is_aside: bool,
    /// It runs again after a restart and in a retry, because its effect may have passed or been undone.
    pub is_repeated: bool,
}

impl StepKind {
    pub const fn new(name: &'static str, pace: Pace, remedy: &'static str) -> Self {
        Self { name, pace, remedy, is_aside: false, is_repeated: matches!(pace, Pace::Wait) }
    }

    pub const fn repeated(self) -> Self {
        Self { is_repeated: true, ..self }
    }

    pub const fn aside(self) -> Self {
        Self { is_aside: true, ..self }
    }
}

/// How a step meets a cancellation and a restart.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Reads. It stops at once.
    Look,
    /// Waits for the node to reach a state. It stops at once, and is always repeated.
    Wait,
    /// Does not start once cancelled, but is not cut short.
    Change,
    /// Runs even when cancelled, because the point before it is not a safe one.
    Committed,
}

impl Pace {
    pub(super) fn changes_things(self) -> bool {
        matches!(self, Self::Change | Self::Committed)
    }
}

/// A step that has started and not ended.
pub(super) struct Open {
    pub kind: &'static StepKind,
    pub record: Mutex<StepRecord>,
    pub last_words: Mutex<String>,
    traceparent: String,
    changing_commands: AtomicU32,
    progress_lines: AtomicU32,
}

impl Open {
    pub fn new(kind: &'static StepKind, node: &str, traceparent: String) -> Self {
        let record = StepRecord {
            node: node.into(),
            step: kind.name.into(),
            state: State::Running.into(),
            started_ms: now_ms(),
            ..StepRecord::default()
        };
        Self {
            kind,
            record: record.into(),
            last_words: Mutex::default(),
            traceparent,
            changing_commands: 0.into(),
            progress_lines: 0.into(),
        }
    }
}

#[derive(Clone)]
pub struct Step<'r> {
    pub run: &'r Run,
    open: Arc<Open>,
}

impl<'r> Step<'r> {
    pub(super) fn new(run: &'r Run, open: Arc<Open>) -> Self {
        Self { run, open }
    }

    /// Has the agent carry out an action, over as many connections as it takes. In a dry run it only reports.
    pub async fn act(&self, action: Action) -> Halting<Outcome> {
        let mut outcome = self.send(action, self.run.operation.spec.changes_nothing()).await?;
        lock(&self.open.record).changes.append(&mut outcome.changes);
        without_fault(outcome)
    }

    /// Whether the action would change anything.
    pub async fn would_change(&self, action: Action) -> Halting<bool> {
        Ok(!self.run_in_check_mode(action).await?.changes.is_empty())
    }

    /// The changes in the outcome are not recorded as the step's.
    pub async fn run_in_check_mode(&self, action: Action) -> Halting<Outcome> {
        without_fault(self.send(action, true).await?)
    }

    pub fn has_changes(&self) -> bool {
        !lock(&self.open.record).changes.is_empty()
    }

    async fn send(&self, action: Action, check_only: bool) -> Halting<Outcome> {
        let (operation, agent, name) = (&self.run.operation, &self.run.agent, action.name());
        // A change has the same ID after a restart, so that the agent does not make it twice.
        let id = match action.changes_host() && !check_only {
            true => format!(
                "{}/{}/{}/{}",
                operation.id,
                operation.attempt,
                self.open.kind.name,
                self.open.changing_commands.fetch_add(1, Ordering::Relaxed)
            ),
            false => random_id(16),
        };
        let limit = self.run.time_left().min(COMMAND_LIMIT);
        let command = Command {
            id,
            operation: operation.id.clone(),
            traceparent: self.open.traceparent.clone(),
            timeout_ms: limit.as_millis().try_into()?,
            check_only,
            on_trial: matches!(operation.spec.work, Some(Work::Configure(_))),
            action: Some(action),
        };
        let note_absences = async {
            let mut sessions = agent.sessions();
            while sessions.wait_for(Option::is_none).await.is_ok() {
                let before = lock(&self.open.last_words).clone();
                self.say("waiting for the agent to connect");
                let _ = sessions.wait_for(Option::is_some).await;
                self.say(if before.is_empty() { "the agent is back" } else { &before });
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = agent.perform(command, |output| output.lines.iter().for_each(|line| self.publish(line, output.notable))) => outcome,
            never = note_absences => never,
        };
        if matches!(&outcome.answer, Some(Answer::Fault(fault)) if fault.kind() == Kind::Unsupported) {
            let cause =
                format!("its agent, version {}, does not know the action `{name}`", agent.record().facts.agent_version);
            let remedy = format!("Update okdctl-agent on this node to {}.", okdctl_proto::VERSION);
            return Err(Halt { kind: Kind::Unsupported, ..Halt::failure(cause) }.remedy(remedy));
        }
        Ok(outcome)
    }

    /// `act`, for an action with an answer of the kind that `pick` takes.
    pub async fn ask<T>(&self, action: Action, pick: fn(Answer) -> Option<T>) -> Halting<T> {
        let name = action.name();
        self.act(action)
            .await?
            .answer
            .and_then(pick)
            .ok_or_else(|| Halt::failure(format!("the agent gave no answer to `{name}`")))
    }

    pub async fn facts(&self) -> Halting<Facts> {
        self.ask(Action::ReportFacts(Empty {}), Answer::facts).await
    }

    /// With how far the host's clock is ahead, beyond what the round trip explains.
    pub async fn timed_facts(&self) -> Halting<(Facts, i64)> {
        let asked = now_ms();
        let facts = self.facts().await?;
        let offset = facts.clock_ms.saturating_sub(facts.clock_ms.clamp(asked, now_ms().max(asked)));
        Ok((facts, offset))
    }

    /// Reports a change that the controller makes itself, and says whether to make it.
    #[must_use]
    pub fn plan(&self, change: Change) -> bool {
        lock(&self.open.record).changes.push(change);
        !self.run.operation.spec.changes_nothing()
    }

    /// A few words beside the finished step.
    pub fn summarise(&self, summary: impl Into<String>) {
        lock(&self.open.record).summary = summary.into();
    }

    pub fn record_checks(&self, checks: Vec<CheckResult>) {
        lock(&self.open.record).checks = checks;
    }

    pub fn say(&self, text: &str) {
        self.publish(text, false);
    }

    pub fn warn(&self, text: &str) {
        self.publish(text, true);
    }

    fn publish(&self, text: &str, notable: bool) {
        let text: String = text.trim().chars().take(PROGRESS_CHARACTERS).collect();
        let is_new = !text.is_empty() && std::mem::replace(&mut *lock(&self.open.last_words), text.clone()) != text;
        if (is_new || notable) && self.open.progress_lines.fetch_add(1, Ordering::Relaxed) < MOST_PROGRESS_LINES {
            let progress = Progress { node: self.run.node.clone(), step: self.open.kind.name.into(), text, notable };
            self.run.operation.log.push(Body::Progress(progress));
        }
    }
}

fn without_fault(outcome: Outcome) -> Halting<Outcome> {
    match outcome.answer {
        Some(Answer::Fault(fault)) => Err(from_fault(fault)),
        _ => Ok(outcome),
    }
}
