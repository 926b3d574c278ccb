//! Runs commands apart from the stream that brought them, each ID once.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use okdctl_proto::{
    trace,
    v1::{AgentMessage, Command, Outcome, Span, agent_message::Body, command::Action, fault::Kind, outcome::Answer},
};
use tokio::{
    sync::{Semaphore, mpsc},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    actions, facts,
    fault::{self, KnownFault},
    host::{Host, STATE_DIR},
    job::{self, Job, Scratch, lock},
    journal::Journal,
    undo::Book,
};

const OUTBOX_MESSAGES: usize = 256;

pub struct Executor {
    host: Host,
    outbox: mpsc::Sender<AgentMessage>,
    state: Mutex<State>,
}

struct State {
    journal: Journal,
    running: HashMap<String, Running>,
    scratch: HashMap<String, Arc<Scratch>>,
}

struct Running {
    operation: String,
    is_stream: bool,
    stop: CancellationToken,
    ended: CancellationToken,
    credit: Arc<Semaphore>,
}

impl Executor {
    /// The receiver outlives each stream, so that what waits in it goes out on the next.
    pub fn start(host: Host) -> Result<(Arc<Self>, mpsc::Receiver<AgentMessage>)> {
        host.make_directory(STATE_DIR, 0o700)?;
        actions::sweep::secrets(&host)?;
        let journal = Journal::open(&host)?;
        actions::sweep::unfinished_files(&host);
        let state = State { journal, running: HashMap::new(), scratch: HashMap::new() };
        let (outbox, receiver) = mpsc::channel(OUTBOX_MESSAGES);
        Ok((Arc::new(Self { host, outbox, state: Mutex::new(state) }), receiver))
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn report_span(&self, span: Span) {
        // A trace with a gap is better than a command that waits.
        let _ = self.outbox.try_send(AgentMessage { body: Some(Body::Span(span)) });
    }

    pub fn accept(self: &Arc<Self>, command: Command) {
        let mut state = lock(&self.state);
        if state.running.contains_key(&command.id) {
            return;
        }
        let executor = Arc::clone(self);
        if let Some(first) = state.journal.outcome(&command.operation, &command.id).cloned() {
            tokio::spawn(async move { executor.answer(first).await });
            return;
        }
        if let Some(Action::Release(_)) = command.action {
            tokio::spawn(async move { executor.release(command).await });
            return;
        }
        let job = Job {
            id: command.id.clone(),
            book: Some(if command.on_trial { Book::Trial } else { Book::Join }),
            deadline: Instant::now() + Duration::from_millis(command.timeout_ms).min(job::LONGEST),
            scratch: Arc::clone(state.scratch.entry(command.operation.clone()).or_default()),
            ..Job::new(self.host.clone(), command.check_only, self.outbox.clone())
        };
        let running = Running {
            operation: command.operation.clone(),
            is_stream: matches!(command.action, Some(Action::ReadJournal(_))),
            stop: CancellationToken::new(),
            ended: CancellationToken::new(),
            credit: Arc::clone(&job.credit),
        };
        let stop = running.stop.clone();
        state.running.insert(command.id.clone(), running);
        tokio::spawn(async move { executor.execute(command, job, stop).await });
    }

    async fn execute(&self, command: Command, job: Job, stop: CancellationToken) {
        let name = command.action.as_ref().map_or("unknown action", Action::name);
        let is_journalled = !command.check_only && command.action.as_ref().is_some_and(Action::changes_host);
        let boot_id = facts::boot_id(&self.host);
        // Outside an operation there is no trace to join.
        let span = match &*command.traceparent {
            "" => tracing::Span::none(),
            _ => tracing::info_span!("action", otel.name = name, boot_id),
        };
        trace::adopt(&span, &command.traceparent);

        let result = match &command.action {
            Some(action) => perform(&job, action, stop).instrument(span.clone()).await,
            None => {
                let message = format!("okdctl-agent {} does not know this action", okdctl_proto::VERSION);
                Err(KnownFault::lasting(Kind::Unsupported, message).into())
            }
        };
        let answer = result.unwrap_or_else(|error| {
            let fault = fault::to_wire(&error);
            trace::mark_failed(&span, &fault.message);
            tracing::warn!("{name} failed: {}", fault.message);
            Some(Answer::Fault(fault))
        });
        drop(span);
        let outcome = Outcome { command: command.id, boot_id, changes: lock(&job.changes).take(), answer };
        {
            let mut state = lock(&self.state);
            if is_journalled {
                tracing::info!("{}: {name} ended with {} changes", command.operation, outcome.changes.len());
                // The outcome must still go out: it may be the news that the disk is full.
                if let Err(error) = state.journal.record(&self.host, &command.operation, outcome.clone()) {
                    tracing::warn!("{error:#}");
                }
            }
            state.running.remove(&outcome.command).inspect(|running| running.ended.cancel());
        }
        self.answer(outcome).await;
    }

    async fn release(&self, command: Command) {
        let ended: Vec<_> = (lock(&self.state).running.values())
            .filter(|running| running.operation == command.operation)
            .inspect(|running| running.stop.cancel())
            .map(|running| running.ended.clone())
            .collect();
        for command_ended in ended {
            command_ended.cancelled().await;
        }
        self.keep_operations(|operation| operation != command.operation);
        self.answer(Outcome { command: command.id, ..Outcome::default() }).await;
    }

    async fn answer(&self, outcome: Outcome) {
        self.report(AgentMessage { body: Some(Body::Outcome(outcome)) }).await;
    }

    pub async fn report(&self, message: AgentMessage) {
        // It fails only when the agent is ending.
        let _ = self.outbox.send(message).await;
    }

    /// Stops and forgets every other operation.
    pub fn keep_operations(&self, keeps: impl Fn(&str) -> bool) {
        let mut state = lock(&self.state);
        state.running.values().filter(|running| !keeps(&running.operation)).for_each(|running| running.stop.cancel());
        state.scratch.retain(|operation, _| keeps(operation));
        if let Err(error) = state.journal.retain(&self.host, keeps) {
            tracing::warn!("{error:#}");
        }
    }

    pub fn abandon(&self, command: &str) {
        lock(&self.state).running.get(command).inspect(|running| running.stop.cancel());
    }

    pub fn grant_more(&self, command: &str) {
        lock(&self.state).running.get(command).inspect(|running| running.credit.add_permits(1));
    }

    /// Their readers are gone with the stream.
    pub fn abandon_streams(&self) {
        lock(&self.state)
            .running
            .values()
            .filter(|running| running.is_stream)
            .for_each(|running| running.stop.cancel());
    }
}

async fn perform(job: &Job, action: &Action, stop: CancellationToken) -> Result<Option<Answer>> {
    let limit = job.deadline.saturating_duration_since(Instant::now());
    tokio::select! {
        result = actions::perform(job, action) => result,
        () = stop.cancelled(), if job.check_only || actions::can_stop_anywhere(action) => Err(anyhow!("stopped")),
        () = job.overdue() => {
            Err(KnownFault::lasting(Kind::Timeout, format!("{} did not end in {:.0} s", action.name(), limit.as_secs_f32())).into())
        }
    }
}
