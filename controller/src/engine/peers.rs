//! For work in which nodes wait for each other: how far each run of the operation has come.

use std::collections::{BTreeMap, HashSet};

use okdctl_proto::{
    text::some_of,
    v1::{Role, State, event::Body},
};
use tokio::sync::watch;

use super::{Halt, Halting, Run, Step, StepKind};
use crate::store::RunRecord;

pub(super) struct Peers {
    runs: watch::Sender<BTreeMap<String, Peer>>,
    phase: std::sync::atomic::AtomicUsize,
}

struct Peer {
    role: Role,
    passed: HashSet<&'static str>,
    state: State,
}

impl Peers {
    pub fn new(runs: &[RunRecord]) -> Self {
        let peer = |run: &RunRecord| {
            (
                run.status.node.clone(),
                Peer { role: run.target.role(), passed: HashSet::new(), state: run.status.state() },
            )
        };
        Self { runs: watch::Sender::new(runs.iter().map(peer).collect()), phase: 0.into() }
    }

    pub fn pass(&self, node: &str, step: &'static str) {
        self.runs.send_if_modified(|runs| runs.get_mut(node).is_some_and(|peer| peer.passed.insert(step)));
    }

    pub fn end(&self, node: &str, state: State) {
        self.runs.send_if_modified(|runs| runs.get_mut(node).map(|peer| peer.state = state).is_some());
    }
}

fn has_given_up(peer: &Peer) -> bool {
    peer.state.is_over() && !peer.state.is_success()
}

fn stopped_by(node: &str, peer: &Peer) -> Halt {
    let state = if peer.state == State::Cancelled { State::Cancelled } else { State::Skipped };
    Halt { state, ..Halt::failure(format!("it cannot go on without {node}")).remedy("Mend that node's fault.") }
}

impl Run {
    /// Ends only when another run, of one of these roles, has ended without success.
    pub async fn loss_of(&self, roles: &[Role]) -> Halt {
        let mut runs = self.operation.peers.runs.subscribe();
        loop {
            if let Some((node, peer)) =
                runs.borrow_and_update().iter().find(|(_, peer)| roles.contains(&peer.role) && has_given_up(peer))
            {
                return stopped_by(node, peer);
            }
            let _ = runs.changed().await;
        }
    }

    pub fn count_of(&self, role: Role) -> usize {
        self.operation.peers.runs.borrow().values().filter(|peer| peer.role == role).count()
    }

    /// Announces a phase when the first run reaches it.
    pub fn enter_phase(&self, number: usize, name: &str) {
        if self.operation.peers.phase.fetch_max(number, std::sync::atomic::Ordering::Relaxed) < number {
            self.operation.log.push(Body::Phase(name.into()));
        }
    }
}

impl Step<'_> {
    /// Waits until every run of these roles is past a step, or, with none, has succeeded.
    pub async fn await_peers(&self, roles: &[Role], past: Option<&StepKind>) -> Halting {
        let mut runs = self.run.operation.peers.runs.subscribe();
        let is_past = |peer: &Peer| peer.state.is_success() || past.is_some_and(|kind| peer.passed.contains(kind.name));
        loop {
            {
                let runs = runs.borrow_and_update();
                let behind: Vec<_> =
                    runs.iter().filter(|(_, peer)| roles.contains(&peer.role) && !is_past(peer)).collect();
                if let Some((node, peer)) = behind.iter().find(|(_, peer)| has_given_up(peer)) {
                    return Err(stopped_by(node, peer));
                }
                if behind.is_empty() {
                    return Ok(());
                }
                self.say(&format!(
                    "waiting for {}",
                    some_of(&behind.iter().map(|(node, _)| node).collect::<Vec<_>>(), 5)
                ));
            }
            let _ = runs.changed().await;
        }
    }
}
