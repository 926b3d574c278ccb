//! One agent, as workflows see it: commands go in and outcomes come back, across any number of streams.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use okdctl_proto::{
    limits::{BATCH_LINES, LINE_BYTES},
    now_ms,
    text::cut,
    v1::{
        Command, Facts, Fault, Outcome, Output, command::Action, controller_message::Body, fault::Kind, outcome::Answer,
    },
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{AgentRecord, Session, Standing};
use crate::{lock, random_id};

/// More than the batches that an agent may send ahead, so that no line of a journal is dropped.
const OUTPUT_QUEUE: usize = 64;
const STALE_SIGHTING_MS: i64 = 60_000;

pub struct Agent {
    pub id: String,
    /// Ends its connections.
    pub revoked: CancellationToken,
    record: Mutex<Arc<AgentRecord>>,
    is_unsaved: AtomicBool,
    /// The record has it by the wall clock, which may be stepped.
    last_seen: Mutex<Instant>,
    pub(super) session: watch::Sender<Option<Arc<Session>>>,
    waiting: Mutex<HashMap<String, Waiter>>,
    /// The operations that it takes part in, with their traces.
    pub operations: Mutex<HashMap<String, String>>,
    /// Other machines that have shown this agent's key, and when.
    pub clones: Mutex<Vec<(Facts, i64)>>,
}

struct Waiter {
    output: mpsc::Sender<Output>,
    outcome: oneshot::Sender<Outcome>,
}

impl Agent {
    pub(super) fn new(record: AgentRecord) -> Arc<Self> {
        let agent = Self {
            id: record.id.clone(),
            revoked: CancellationToken::new(),
            record: Mutex::new(Arc::new(record.clone())),
            is_unsaved: AtomicBool::new(false),
            last_seen: Mutex::new(Instant::now()),
            session: watch::Sender::new(None),
            waiting: Mutex::default(),
            operations: Mutex::default(),
            clones: Mutex::default(),
        };
        agent.set_record(record);
        Arc::new(agent)
    }

    pub fn short_id(&self) -> &str {
        super::short_id(&self.id)
    }

    pub fn record(&self) -> Arc<AgentRecord> {
        Arc::clone(&lock(&self.record))
    }

    /// Keeps any sighting made while `record` was being stored.
    pub(super) fn set_record(&self, record: AgentRecord) {
        if record.standing == Standing::Revoked {
            self.revoked.cancel();
        }
        let mut current = lock(&self.record);
        let AgentRecord { facts, last_seen_ms, authority, certificate_expires_ms, .. } = AgentRecord::clone(&current);
        *current = Arc::new(AgentRecord { facts, last_seen_ms, authority, certificate_expires_ms, ..record });
    }

    /// `note` may change only what `set_record` keeps.
    pub(super) fn sighted(&self, note: impl FnOnce(&mut AgentRecord)) {
        let mut current = lock(&self.record);
        let record = Arc::make_mut(&mut current);
        (record.last_seen_ms, *lock(&self.last_seen)) = (now_ms(), Instant::now());
        note(record);
        self.is_unsaved.store(true, Ordering::Relaxed);
    }

    /// A host that is waited for is asked often, and a new reading of its clock is not worth a write.
    pub(super) fn note_facts(&self, facts: Facts) {
        let mut current = lock(&self.record);
        let record = Arc::make_mut(&mut current);
        record.facts.clock_ms = facts.clock_ms;
        if record.facts != facts || now_ms() - record.last_seen_ms > STALE_SIGHTING_MS {
            (record.facts, record.last_seen_ms) = (facts, now_ms());
            self.is_unsaved.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn disconnect(&self) {
        self.session.borrow().as_ref().inspect(|session| session.closed.cancel());
    }

    pub(super) fn take_unsaved(&self) -> Option<AgentRecord> {
        self.is_unsaved.swap(false, Ordering::Relaxed).then(|| AgentRecord::clone(&self.record()))
    }

    pub fn is_online(&self) -> bool {
        self.session.borrow().is_some()
    }

    /// `None` while it is online. It counts from the controller's start at most: nobody could be seen before.
    pub fn time_away(&self) -> Option<Duration> {
        let is_online = self.is_online();
        (!is_online).then(|| lock(&self.last_seen).elapsed())
    }

    /// Changes with each connection and disconnection.
    pub fn sessions(&self) -> watch::Receiver<Option<Arc<Session>>> {
        self.session.subscribe()
    }

    /// Sends the command on each stream until one answers. Dropping the future abandons the command.
    pub async fn perform(&self, command: Command, on_output: impl Fn(Output)) -> Outcome {
        let mut call = self.call(command);
        loop {
            match call.next().await {
                Reply::Output(output) => on_output(output),
                Reply::Outcome(outcome) => return *outcome,
            }
        }
    }

    /// A question outside any operation or trace. `None` when no answer comes in time.
    pub async fn ask(&self, action: Action, limit: Duration) -> Option<Answer> {
        let outcome = tokio::time::timeout(limit, self.perform(Self::question(action, limit), drop)).await.ok()?;
        outcome.answer
    }

    pub fn question(action: Action, limit: Duration) -> Command {
        let timeout_ms = limit.as_millis().try_into().unwrap_or(u64::MAX);
        Command { id: random_id(16), timeout_ms, action: Some(action), ..Command::default() }
    }

    pub fn call(&self, command: Command) -> Call<'_> {
        let ((output_sender, output), (outcome_sender, outcome)) = (mpsc::channel(OUTPUT_QUEUE), oneshot::channel());
        lock(&self.waiting).insert(command.id.clone(), Waiter { output: output_sender, outcome: outcome_sender });
        let mut sessions = self.sessions();
        sessions.mark_changed();
        Call { agent: self, command, sessions, output, outcome, was_sent: false, owes_credit: false }
    }

    /// Only a command that was sent to this agent has a waiter here, so no agent can answer for another.
    pub(super) fn receive_output(&self, mut output: Output) {
        // It may wait in a queue, whose size must not be the agent's to choose.
        output.lines = output.lines.iter().take(BATCH_LINES).map(|line| cut(line, LINE_BYTES).into()).collect();
        lock(&self.waiting).get(&output.command).map(|waiter| waiter.output.try_send(output));
    }

    pub(super) fn receive_outcome(&self, outcome: Outcome) {
        if let Some(waiter) = lock(&self.waiting).remove(&outcome.command) {
            let _ = waiter.outcome.send(outcome);
        }
    }

    fn send(&self, body: Body) {
        self.session.borrow().as_ref().inspect(|session| session.send(body));
    }
}

pub enum Reply {
    Output(Output),
    Outcome(Box<Outcome>),
}

pub struct Call<'a> {
    agent: &'a Agent,
    command: Command,
    sessions: watch::Receiver<Option<Arc<Session>>>,
    output: mpsc::Receiver<Output>,
    outcome: oneshot::Receiver<Outcome>,
    was_sent: bool,
    owes_credit: bool,
}

impl Call<'_> {
    /// Not to be called again after the outcome.
    pub async fn next(&mut self) -> Reply {
        let is_stream = matches!(self.command.action, Some(Action::ReadJournal(_)));
        if std::mem::take(&mut self.owes_credit) {
            self.agent.send(Body::More(self.command.id.clone()));
        }
        let why = loop {
            tokio::select! {
                biased;
                Some(output) = self.output.recv() => {
                    self.owes_credit = is_stream;
                    return Reply::Output(output);
                }
                outcome = &mut self.outcome => match outcome {
                    Ok(outcome) => return Reply::Outcome(Box::new(outcome)),
                    Err(_) => break "the command was sent twice at once",
                },
                () = self.agent.revoked.cancelled() => break "the agent is revoked",
                _ = self.sessions.changed() => {
                    // Starting over would repeat its lines.
                    if is_stream && self.was_sent {
                        break "the agent's connection ended";
                    }
                    if let Some(session) = &*self.sessions.borrow_and_update() {
                        session.send(Body::Command(self.command.clone()));
                        self.was_sent = true;
                    }
                }
            }
        };
        let fault = Fault { kind: Kind::Other.into(), message: why.into(), ..Fault::default() };
        Reply::Outcome(Box::new(Outcome { answer: Some(Answer::Fault(fault)), ..Outcome::default() }))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if lock(&self.agent.waiting).remove(&self.command.id).is_some() && self.was_sent {
            self.agent.send(Body::Abandon(self.command.id.clone()));
        }
    }
}
