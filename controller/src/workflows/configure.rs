//! `okdctl configure`. Its changes are on trial until the node's service has come up on them.

use std::{collections::BTreeMap, mem::take};

use futures::future::try_join_all;
use okdctl_proto::{
    profile::{Profile, Variables},
    v1::{Change, EndTrial, Endpoint, HostState, OrderUnits, Probe, StartService, command::Action, outcome::Answer},
};

use super::{
    CHECK,
    member::{self, Member, Needs},
    profile,
};
use crate::{
    cluster::NodeView,
    engine::{Halt, Halting, Operation, Pace, Run, Step, StepKind},
    explain,
};

const HOST: StepKind = StepKind::new("host", Pace::Change, "Check the profile against this host.").repeated();
const API: StepKind =
    StepKind::new("api", Pace::Look, "Check the API server, and the way to it from this node.").repeated();
const UNITS: StepKind = StepKind::new("units", Pace::Change, "Read that unit's journal with `okdctl logs`.").repeated();
const SERVICE: StepKind =
    StepKind::new("service", Pace::Change, "Mend the profile, by what the journal names.").repeated();
const KEEP: StepKind = StepKind::new("keep", Pace::Committed, "Check the node's disk.");
const ROLL_BACK: StepKind =
    StepKind::new("roll-back", Pace::Committed, "Run `okdctl configure` with a good profile.").repeated();

const API_PATIENCE_MS: u64 = 120_000;
const JOURNAL_LINES: u32 = 100;

pub async fn configure(run: &Run) -> Halting<String> {
    let profile = &profile::of_run(run)?;
    let member = run.step(&CHECK, |step| check(step, profile)).await?;
    let mut state = wanted_state(run, profile).await?;
    let units = HostState { units: take(&mut state.units), ..HostState::default() };

    let has_new_files = run.step(&HOST, |step| ensure(step, state)).await?;
    // A kubelet is started by its join, with a credential.
    let has_service = member.node_uid.is_some() || profile.node_service() != "kubelet.service";
    if has_service && !run.operation.spec.dry_run {
        run.step(&API, |step| async move {
            // systemd reads the new files meanwhile.
            let reload = has_new_files.then(|| step.act(Action::OrderUnits(OrderUnits::default())));
            tokio::try_join!(await_api(&step, profile), try_join_all(reload)).map(drop)
        })
        .await?;
    }
    if !units.units.is_empty() {
        run.step(&UNITS, |step| ensure(step, units)).await?;
    }
    if has_service {
        run.step(&SERVICE, |step| start_service(step, profile.node_service(), has_new_files)).await?;
    }
    run.step(&KEEP, |step| async move { step.act(end_trial(profile, true)).await.map(drop) }).await?;
    Ok(if run.has_changed() { "configured" } else { "already as the profile says" }.into())
}

pub async fn roll_back<'r>(run: &'r Run) -> Halting<Vec<String>> {
    if !run.has_finished(&CHECK) || run.has_finished(&KEEP) {
        return Ok(Vec::new());
    }
    if !run.agent.is_online() {
        return Ok(vec!["its agent is away, so the new files stay on trial until the next `okdctl configure`".into()]);
    }
    let profile = &profile::of_run(run)?;
    let put_back = |step: Step<'r>| async move { Ok(step.ask(end_trial(profile, false), Answer::left).await?.lines) };
    let left: Vec<String> = run.step(&ROLL_BACK, put_back).await?;
    Ok(["the earlier files were put back".into()].into_iter().chain(left).collect())
}

async fn wanted_state(run: &Run, profile: &Profile) -> Halting<HostState> {
    let variables = match run.operation.releases().await? {
        Some((release, kubernetes)) => Variables::default().with_cluster(release, kubernetes),
        None => Variables::default(),
    };
    profile::render_with(run, profile, &BTreeMap::new(), variables)
}

async fn check(step: Step<'_>, profile: &Profile) -> Halting<Member> {
    let operation = &step.run.operation;
    // The longest read starts at once, by what the watch last saw of the Node.
    let read_ahead = async {
        let node = operation.cluster().await?.nodes.get(&step.run.agent.record().name());
        if let Some(node) = node.filter(|node| !node.mcd.desired.is_empty()) {
            let _ = operation.machine_config(&node.mcd.desired).await;
        }
        Ok(())
    };
    let ((), mut inspection, state) =
        tokio::try_join!(read_ahead, member::inspect(&step, Needs::Host, &[]), wanted_state(step.run, profile))?;
    if inspection.facts.coreos {
        inspection.checks.check_coreos_packages(&state);
    }
    if let Some(name) = config_of(operation, &inspection.node.clone().unwrap_or_default()).await? {
        inspection.checks.mco_managed(&state, &name, &*operation.machine_config(&name).await?);
    }
    inspection.conclude(&step)
}

/// The MachineConfig that the Node is asked to have, or else its pool's. A 3.x cluster has none.
async fn config_of(operation: &Operation, node: &NodeView) -> Halting<Option<String>> {
    if !node.mcd.desired.is_empty() {
        return Ok(Some(node.mcd.desired.clone()));
    }
    if operation.releases().await?.is_none() {
        return Ok(None);
    }
    let site = operation.site().await?;
    Ok(site.pools.get(site.pool_of(&node.labels)).map(|pool| pool.config.clone()))
}

async fn ensure(step: Step<'_>, state: HostState) -> Halting<bool> {
    step.act(Action::Ensure(state)).await?;
    Ok(step.has_changes())
}

/// A service that starts while its API is away can fail for that alone.
async fn await_api(step: &Step<'_>, profile: &Profile) -> Halting {
    let operation = &step.run.operation;
    let endpoint = match operation.releases().await? {
        Some(_) => operation.site().await?.api(),
        None => Endpoint {
            url: format!("{}/healthz/ready", operation.cluster().await?.url.to_string().trim_end_matches('/')),
            ca_file: profile.api_ca_file.as_deref().unwrap_or_default().into(),
            ..Endpoint::default()
        },
    };
    step.act(Action::Probe(Probe { endpoint: Some(Endpoint { patience_ms: API_PATIENCE_MS, ..endpoint }) }))
        .await
        .map(drop)
}

async fn start_service(step: Step<'_>, unit: &str, has_new_files: bool) -> Halting {
    if let Err(halt) =
        step.act(Action::StartService(StartService { unit: unit.into(), is_reloaded: has_new_files })).await
    {
        let journal = explain::journal(&step.run.agent, &[unit.into()], false, JOURNAL_LINES).await;
        return Err(Halt::failure(halt.failure.cause).evidence(format!("journal of {unit}"), journal));
    }
    // In a dry run the agent has no new files to go by.
    if step.run.operation.spec.dry_run && has_new_files && !step.has_changes() {
        let _ = step.plan(Change::new("unit", unit, "restart"));
    }
    Ok(())
}

fn end_trial(profile: &Profile, keep: bool) -> Action {
    Action::EndTrial(EndTrial { keep, node_service: profile.node_service().into() })
}
