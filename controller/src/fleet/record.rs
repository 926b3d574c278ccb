//! What is stored about an agent.

use std::collections::BTreeMap;

use okdctl_proto::{
    names::{NodeName, SimpleName, Taint},
    v1::{Facts, Grant},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentRecord {
    /// The SHA-256 of its public key.
    pub id: String,
    pub standing: Standing,
    /// Enrolling grants nothing. A join binds a node's name to this one key.
    pub claim: Option<Claim>,
    pub labels: BTreeMap<String, String>,
    pub facts: Facts,
    /// The ID of the token that admitted it; absent when a person did.
    pub token: Option<String>,
    /// What that token handed on, but for its labels.
    pub grant: Grant,
    /// The CA that it last connected under.
    pub authority: String,
    pub certificate_expires_ms: i64,
    pub enrolled_ms: i64,
    pub last_seen_ms: i64,
    /// The last operation that could change it, and what it called the node.
    pub last_run: Option<(String, String)>,
    /// The last operation that may have changed it.
    pub last_change: Option<String>,
    /// The boot in which an upgrade began to change it. While that boot lasts, the upgrade is unfinished.
    pub upgraded_in_boot: Option<String>,
    /// Its cordon stays until its `pre-uncordon` hooks have passed, even with no operation at work on it.
    pub awaits_hooks: bool,
    /// It was taken out of the cluster on purpose, so only a person may join it again.
    pub was_removed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Approved,
    Revoked,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub name: NodeName,
    pub membership: Membership,
    pub placement: Placement,
    /// The named profile that it joined with, if not the default.
    pub profile: Option<SimpleName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Membership {
    Joining,
    /// The digest covers all that was applied, so a later join can tell whether it still holds.
    Staged {
        digest: String,
    },
    Joined,
    /// It was a node before it had an agent.
    Adopted,
}

/// What the Node is given as soon as it appears.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub pool: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl AgentRecord {
    pub fn name(&self) -> String {
        self.claim.as_ref().map_or_else(|| self.facts.node_name(), |claim| claim.name.to_string())
    }

    /// A host chooses its own name, and may do so again after it has enrolled.
    pub fn may_be_called(&self, name: &str) -> bool {
        self.grant.name_pattern.is_empty() || wildmatch::WildMatch::new(&self.grant.name_pattern).matches(name)
    }

    pub fn membership(&self) -> Option<&Membership> {
        self.claim.as_ref().map(|claim| &claim.membership)
    }

    pub fn set_membership(&mut self, membership: Membership) {
        if let Some(claim) = &mut self.claim {
            claim.membership = membership;
        }
    }
}
