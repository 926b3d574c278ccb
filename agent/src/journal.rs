//! The outcomes of commands that changed the host, kept until their operation ends.

use std::collections::BTreeMap;

use anyhow::Result;
use okdctl_proto::v1::Outcome;
use serde::{Deserialize, Serialize};

use crate::{
    host::Host,
    state::{read_state, write_state},
};

const PATH: &str = "/var/lib/okdctl/journal.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    /// By operation, then by command.
    outcomes: BTreeMap<String, BTreeMap<String, Outcome>>,
}

impl Journal {
    pub fn open(host: &Host) -> Result<Self> {
        read_state(host, PATH)
    }

    pub fn outcome(&self, operation: &str, command: &str) -> Option<&Outcome> {
        self.outcomes.get(operation)?.get(command)
    }

    pub fn record(&mut self, host: &Host, operation: &str, outcome: Outcome) -> Result<()> {
        // After a restart, a command that changed nothing and had nothing to tell may as well run again.
        let is_worth_a_write = !outcome.changes.is_empty() || outcome.answer.is_some();
        self.outcomes.entry(operation.into()).or_default().insert(outcome.command.clone(), outcome);
        if is_worth_a_write { write_state(host, PATH, self) } else { Ok(()) }
    }

    pub fn retain(&mut self, host: &Host, keeps: impl Fn(&str) -> bool) -> Result<()> {
        let before = self.outcomes.len();
        self.outcomes.retain(|operation, _| keeps(operation));
        match self.outcomes.len() {
            left if left == before => Ok(()),
            0 => host.remove(PATH),
            _ => write_state(host, PATH, self),
        }
    }
}
