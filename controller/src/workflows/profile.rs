//! Which profile a node gets.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    path::Path,
    sync::Arc,
};

use anyhow::Result;
use okdctl_proto::{
    config::parse_yaml,
    names::SimpleName,
    profile::{Profile, Variables},
    text::error_chain,
    v1::{HostState, SecretInputs, Spec},
};

use crate::{
    Controller,
    engine::{Halt, Halting, Run},
    fleet::AgentRecord,
    lock,
};

/// The one that the request brings or names.
pub fn given(controller: &Controller, spec: &Spec, secrets: &SecretInputs) -> Result<Option<Profile>> {
    Ok(match (&*secrets.profile, &*spec.profile) {
        ("", "") => None,
        ("", name) => Some(controller.profiles.named(&name.parse()?)?),
        (text, _) => Some(controller.profiles.complete(parse_yaml(text, Path::new("the profile"))?)?),
    })
}

/// The one that the node joined with, or else the default for its kind of host.
fn own_name(controller: &Controller, agent: &AgentRecord) -> Result<SimpleName> {
    Ok(match agent.claim.as_ref().and_then(|claim| claim.profile.clone()) {
        Some(name) => name,
        None if agent.facts.coreos => "coreos".parse()?,
        None => controller.default_profile.clone(),
    })
}

pub fn profile_of(controller: &Controller, agent: &AgentRecord) -> Result<Profile> {
    Ok(controller.profiles.named(&own_name(controller, agent)?)?)
}

pub fn of_run(run: &Run) -> Halting<Arc<Profile>> {
    let (operation, controller, agent) = (&run.operation, &run.operation.controller, run.agent.record());
    let is_own = operation.secrets.profile.is_empty() && operation.spec.profile.is_empty();
    match lock(&operation.profiles).entry(is_own.then(|| own_name(controller, &agent)).transpose()?) {
        Entry::Occupied(known) => Ok(Arc::clone(known.get())),
        Entry::Vacant(place) => {
            let profile = given(controller, &operation.spec, &operation.secrets)
                .and_then(|given| given.map_or_else(|| profile_of(controller, &agent), Ok));
            Ok(Arc::clone(place.insert(Arc::new(profile.map_err(|error| unusable(run, error))?))))
        }
    }
}

/// `labels` are those that the Node is about to get.
pub async fn render(run: &Run, profile: &Profile, labels: &BTreeMap<String, String>) -> Halting<HostState> {
    let site = run.operation.site().await?;
    render_with(run, profile, labels, Variables::default().with_cluster(site.release, site.kubernetes))
}

pub fn render_with(
    run: &Run,
    profile: &Profile,
    labels: &BTreeMap<String, String>,
    variables: Variables,
) -> Halting<HostState> {
    let agent = run.agent.record();
    let mut all_labels = run.operation.controller.labels_of(&run.agent);
    all_labels.extend(labels.clone());
    let state = profile.render(&variables.with_node(&agent.name(), &agent.facts.addresses, &all_labels));
    state.map_err(|error| unusable(run, error.into()))
}

fn unusable(run: &Run, error: anyhow::Error) -> Halt {
    let halt = if run.has_changed() { Halt::failure } else { Halt::refusal };
    halt(error_chain(&error)).remedy("Mend the profile, or give the node the label that it uses.")
}
