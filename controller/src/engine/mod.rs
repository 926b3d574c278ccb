//! Runs workflows as durable steps: admission and locks, the rollout over nodes, and each node's run.

mod admission;
mod halt;
mod intervention;
mod launch;
mod log;
mod operation;
mod peers;
mod rollout;
mod run;
mod shared;
mod slots;
mod step;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use self::{
    admission::{select, start},
    halt::{Halt, Halting},
    intervention::{cancel, retry},
    launch::resume_all,
    log::{ending, watch},
    operation::Operation,
    run::Run,
    slots::is_down,
    step::{Pace, Step, StepKind},
};
use crate::lock;

#[derive(Default)]
pub struct Engine {
    active: Mutex<HashMap<String, Arc<Operation>>>,
    /// From an agent's ID to the one operation that may change its node. Rebuilt from unfinished runs at start.
    locks: Mutex<HashMap<String, String>>,
    /// Held from looking at the locks until the operation that takes them is stored.
    admitting: tokio::sync::Mutex<()>,
    slots: slots::Slots,
    /// Runs that have begun and not ended.
    running: AtomicUsize,
}

impl Engine {
    pub fn operation_on(&self, agent: &str) -> Option<String> {
        lock(&self.locks).get(agent).cloned()
    }

    pub fn nodes_at_work(&self) -> usize {
        self.running.load(Ordering::Relaxed)
    }

    pub fn other_install(&self, own: &str) -> Option<String> {
        lock(&self.active)
            .values()
            .find(|other| other.id != own && other.spec.kind() == "install" && !other.spec.dry_run)
            .map(|other| other.id.clone())
    }

    pub fn active_count(&self) -> usize {
        lock(&self.active).len()
    }

    fn active(&self, id: &str) -> Option<Arc<Operation>> {
        lock(&self.active).get(id).cloned()
    }
}
