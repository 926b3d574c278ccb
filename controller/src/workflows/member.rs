//! How every command but `join` begins: it finds out whether the host is a node, and checks.

use std::sync::Arc;

use okdctl_proto::{
    names::NodeName,
    profile::Profile,
    v1::{Change, Facts},
};
use serde::{Deserialize, Serialize};

use super::{profile, settle::Arrival};
use crate::{
    checks::Checks,
    cluster::{NodeView, Permission},
    engine::{Halting, Pace, Run, Step, StepKind},
    fleet::{Claim, Membership, Placement},
};

const ADOPT: StepKind = StepKind::new("adopt", Pace::Change, "`okdctl get nodes -o wide` shows who holds the name.");

/// What the check found.
#[derive(Serialize, Deserialize)]
pub struct Member {
    pub name: NodeName,
    /// Absent when the host is not a node.
    pub node_uid: Option<String>,
    pub boot_id: String,
}

/// A check under way. A command adds its own checks to it, and concludes.
pub struct Inspection {
    pub checks: Checks,
    pub facts: Facts,
    pub node: Option<Arc<NodeView>>,
    pub name: NodeName,
}

pub enum Needs {
    Node,
    Host,
    /// Not even an agent that answers.
    Record,
}

pub async fn inspect(step: &Step<'_>, needs: Needs, permissions: &[Permission]) -> Halting<Inspection> {
    let (run, operation) = (step.run, &step.run.operation);
    let facts = async {
        if matches!(needs, Needs::Record) { Ok(run.agent.record().facts.clone()) } else { step.facts().await }
    };
    let (lacking, facts) = tokio::try_join!(operation.lacking(permissions), facts)?;
    let agent = run.agent.record();
    let name: NodeName = agent.name().parse()?;
    let node = operation.cluster().await?.nodes.fetch(&name).await?;
    let is_anothers = !agent.may_be_called(&name)
        || operation.controller.fleet.holder_of(&name).is_some_and(|holder| holder.id != agent.id);
    let mut checks = Checks::new(&operation.spec, &*profile::of_run(run)?);
    checks.permissions(&lacking);
    let is_node = checks.member(&agent, node.as_deref(), is_anothers, matches!(needs, Needs::Node));
    Ok(Inspection { checks, facts, node: node.filter(|_| is_node), name })
}

impl Inspection {
    pub fn conclude(self, step: &Step<'_>) -> Halting<Member> {
        self.checks.conclude(step)?;
        Ok(Member { name: self.name, node_uid: self.node.map(|node| node.uid.clone()), boot_id: self.facts.boot_id })
    }
}

/// A node that has only just been given an agent is bound to it, as `join` would.
pub async fn adopt(run: &Run, member: &Member) -> Halting {
    if member.node_uid.is_none() || run.agent.record().claim.is_some() {
        return Ok(());
    }
    let claim = Claim {
        name: member.name.clone(),
        membership: Membership::Adopted,
        placement: Placement::default(),
        profile: None,
    };
    run.step(&ADOPT, |step| async move { bind(&step, claim).await }).await
}

/// Gives the name to this run's agent, or renews the claim that it has.
pub async fn bind(step: &Step<'_>, claim: Claim) -> Halting {
    let agent = &step.run.agent;
    if agent.record().claim.is_none() {
        let _ = step.plan(Change::new("name", &claim.name, format!("bind to agent {}", agent.short_id())));
    }
    step.run.update_agent(Some("claim name"), |agent| agent.claim = Some(claim)).await
}

/// For a node that comes back as what it was.
pub fn returning(profile: &Profile) -> Arrival<'_> {
    Arrival { profile, placement: None, is_new: false, swap_off: false }
}
