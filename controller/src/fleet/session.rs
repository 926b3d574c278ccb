//! An agent's one stream, and what happens when a second comes with the same key.

use std::{net::IpAddr, sync::Arc, time::Duration};

use okdctl_proto::{
    now_ms,
    text::printable,
    v1::{
        ControllerMessage, Empty, Facts, Welcome, agent_message, command::Action, controller_message::Body,
        outcome::Answer,
    },
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Agent, Fleet, Refusal};
use crate::lock;

/// An agent that leaves this many messages unread has stopped, and is cut off.
const UNREAD_MESSAGES: usize = 256;
/// How long an earlier stream has to show that it is alive.
const ANSWER_TIME: Duration = Duration::from_secs(2);
const CLONES_SHOWN: usize = 16;
const FACTS_BYTES: usize = 8 * 1024;
/// One more than a valid name has, so that cutting a name cannot make it valid.
const NAME_CHARACTERS: usize = 254;

pub struct Session {
    pub boot_id: String,
    pub closed: CancellationToken,
    /// Boxed, because even an empty channel has room for 32.
    sender: mpsc::Sender<Box<ControllerMessage>>,
}

/// The certificate that an agent has connected with.
#[derive(Clone)]
pub struct Presented {
    pub authority: String,
    pub expires_ms: i64,
}

impl Session {
    pub(super) fn send(&self, body: Body) {
        if self.sender.try_send(Box::new(ControllerMessage { body: Some(body) })).is_err() {
            self.closed.cancel();
        }
    }
}

impl Fleet {
    pub async fn attach(
        &self,
        agent: &Arc<Agent>,
        certificate: Presented,
        mut facts: Facts,
    ) -> Result<(Arc<Session>, mpsc::Receiver<Box<ControllerMessage>>), Refusal> {
        vet(&mut facts)?;
        if certificate.authority != self.authority().id() {
            return Err(Refusal::PreviousAuthority);
        }
        if is_clone(agent, &facts).await {
            quarantine(agent, facts);
            self.announce(agent);
            return Err(Refusal::Clone);
        }
        let (sender, receiver) = mpsc::channel(UNREAD_MESSAGES);
        let session = Arc::new(Session { boot_id: facts.boot_id.clone(), closed: CancellationToken::new(), sender });
        session.send(Body::Welcome(Welcome {
            operations: lock(&agent.operations).keys().cloned().collect(),
            epoch: self.store.epoch(),
        }));
        agent.sighted(|record| {
            (record.facts, record.authority, record.certificate_expires_ms) =
                (facts, certificate.authority, certificate.expires_ms)
        });
        agent.session.send_replace(Some(Arc::clone(&session))).inspect(|earlier| earlier.closed.cancel());
        self.announce(agent);
        Ok((session, receiver))
    }

    pub fn detach(&self, agent: &Arc<Agent>, session: &Arc<Session>) {
        session.closed.cancel();
        // First, so that it is never seen offline with the time of its connection.
        agent.sighted(|_| {});
        if agent.session.send_if_modified(|current| current.take_if(|current| Arc::ptr_eq(current, session)).is_some())
        {
            self.announce(agent);
        }
    }

    /// Any message but a span.
    pub fn receive(&self, agent: &Arc<Agent>, body: agent_message::Body) {
        let note_facts = |facts: &mut Facts| {
            if vet(facts).is_err() {
                return;
            }
            let is_renamed = facts.node_name() != agent.record().facts.node_name();
            agent.note_facts(facts.clone());
            if is_renamed {
                self.announce(agent);
            }
        };
        match body {
            agent_message::Body::Hello(mut facts) => note_facts(&mut facts),
            agent_message::Body::Output(output) => agent.receive_output(output),
            agent_message::Body::Outcome(mut outcome) => {
                if let Some(Answer::Facts(facts)) = &mut outcome.answer {
                    note_facts(facts);
                }
                agent.receive_outcome(outcome);
            }
            agent_message::Body::Span(_) => {}
        }
    }
}

impl Agent {
    /// `None` when the agent does not answer in time.
    pub async fn fresh_facts(&self, limit: Duration) -> Option<Facts> {
        self.ask(Action::ReportFacts(Empty {}), limit).await?.facts()
    }
}

/// A host's name and addresses go into logs, keys of the store and profiles, so they are made harmless on arrival.
pub(super) fn vet(facts: &mut Facts) -> Result<(), Refusal> {
    let size = prost::Message::encoded_len(facts);
    for name in [&mut facts.hostname, &mut facts.kubelet_node_name] {
        *name = printable(name).chars().take(NAME_CHARACTERS).collect();
    }
    facts.addresses.retain(|address| address.parse::<IpAddr>().is_ok());
    if size > FACTS_BYTES { Err(Refusal::Malformed("the facts are over 8 KiB")) } else { Ok(()) }
}

async fn is_clone(agent: &Agent, newcomer: &Facts) -> bool {
    if is_other_hardware(&agent.record().facts, newcomer) {
        return true;
    }
    let is_other_boot = agent.session.borrow().as_ref().is_some_and(|session| session.boot_id != newcomer.boot_id);
    let mut sessions = agent.sessions();
    is_other_boot
        && tokio::select! {
            answer = agent.fresh_facts(ANSWER_TIME) => answer.is_some_and(|facts| facts.boot_id != newcomer.boot_id),
            _ = sessions.wait_for(Option::is_none) => false,
        }
}

/// A new machine-id alone is no proof: making one is the remedy for a duplicate.
fn is_other_hardware(known: &Facts, newcomer: &Facts) -> bool {
    let differs = |one: &str, other: &str| !one.is_empty() && !other.is_empty() && one != other;
    let has_moved = !newcomer.addresses.iter().any(|address| known.addresses.contains(address));
    differs(&known.system_uuid, &newcomer.system_uuid)
        || (differs(&known.machine_id, &newcomer.machine_id) && has_moved)
}

fn quarantine(agent: &Agent, facts: Facts) {
    let mut clones = lock(&agent.clones);
    let before = clones.len();
    clones.retain(|(known, _)| (&known.hostname, &known.addresses) != (&facts.hostname, &facts.addresses));
    if clones.len() == before {
        tracing::warn!("quarantined {}: it has the key of agent {}", facts.hostname, agent.short_id());
    }
    clones.insert(0, (facts, now_ms()));
    clones.truncate(CLONES_SHOWN);
}
