//! One run: a command, a fault at one of its steps, and the judgement of what came of it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::FutureExt;
use okdctl_lab::standins::machine::NODES;
use okdctl_proto::v1::{spec::Work, *};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::cluster::PODS;
use crate::faults::{Fault, Length};
use crate::observer::{SEEN, note, now};
use crate::operator::{Client, Ending, follow};
use crate::rules;
use crate::world::World;

/// `--timeout`.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// After it, for the diagnosis and for lifting a cordon.
const TIDY_TIME: Duration = Duration::from_secs(90);
/// For what a host or the controller puts right by itself once a fault has passed.
pub const AFTERMATH: Duration = Duration::from_secs(45);
pub const VICTIM: &str = "node-a";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Command {
    Join,
    Upgrade,
    Remove,
}

#[derive(Clone)]
pub struct Step {
    pub name: String,
    /// How long it takes with no fault.
    rounds: usize,
}

pub struct Blow {
    pub step: Step,
    pub fault: Fault,
    pub length: Length,
    pub seed: u64,
}

/// The steps that the command takes on the first node, when nothing goes wrong.
pub fn steps_of(command: Command) -> Result<Vec<Step>> {
    run(command, None)?;
    let mut steps: Vec<Step> = Vec::new();
    SEEN.with_borrow(|seen| {
        for step in seen.steps.iter().filter(|step| step.node == VICTIM) {
            if steps.iter().all(|known| known.name != step.name) {
                steps.push(Step { name: step.name.clone(), rounds: step.last_round.unwrap() - step.first_round });
            }
        }
    });
    Ok(steps)
}

pub fn run(command: Command, blow: Option<&Blow>) -> Result<()> {
    let mut world = World::new(if command == Command::Join { &[VICTIM] } else { &[VICTIM, "node-b"] })?;
    let etc = world.nodes.iter().map(|node| rules::files(&node.machine, "/etc")).collect::<Result<Vec<_>>>()?;
    let client = world.enrol(blow.is_some_and(|blow| blow.fault == Fault::StopCollector))?;
    if command != Command::Join {
        succeed(&mut world, &client, Command::Join)?;
        give_work(&world);
    }
    SEEN.with_borrow_mut(|seen| (seen.steps, seen.log) = Default::default());

    let operation = start(&mut world, &client, command)?;
    let ending = endure(&mut world, &client, &operation, blow)?;
    world.pass(AFTERMATH)?;
    let listed = world.wait_for_agents(&client)?;
    rules::always(&world)?;
    rules::cordons_took_turns(&world)?;
    rules::nothing_is_left(&world, &listed)?;
    if !ending.state.is_success() {
        let blow = blow.with_context(|| format!("it failed with no fault: {:#?}", ending.runs))?;
        judge_failure(&ending, blow)?;
        // A deleted Node comes back only by an operator's decision.
        if blow.fault == Fault::DeleteNode {
            return Ok(());
        }
        note("retry");
        let (mut retrying, request) = (client.clone(), RetryRequest { operation: operation.clone(), secrets: None });
        world.run("the retry", async move { Ok(retrying.retry(request).await?) })?;
        let ending = endure(&mut world, &client, &operation, None)?;
        ensure!(ending.state.is_success(), "the retry failed: {:#?}", ending.runs);
        let listed = world.wait_for_agents(&client)?;
        rules::nothing_is_left(&world, &listed)?;
    }
    // It may have gone only after okdctl's last look at it.
    if command != Command::Remove
        && blow.is_some_and(|blow| blow.fault == Fault::DeleteNode)
        && world.cluster.node(VICTIM).is_none()
    {
        let is_late =
            ["verify", "record", "pre-uncordon", "uncordon", "post-upgrade"].contains(&&*blow.unwrap().step.name);
        ensure!(is_late, "it succeeded for a Node that was deleted");
        return Ok(());
    }
    rules::work_is_done(&world, command, &etc)
}

pub fn give_work(world: &World) {
    for machine in world.nodes.iter().map(|node| &node.machine) {
        let name = &machine.name;
        machine.state().reboots_ordered = 0;
        machine.state().on_offer.insert("cri-o".into(), "1.34.1".into());
        let desired =
            json!({"metadata": {"annotations": {"machineconfiguration.openshift.io/desiredConfig": "second"}}});
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
        let metadata = json!({"namespace": "default", "name": format!("on-{name}"), "ownerReferences": [owner]});
        let pod =
            json!({"metadata": metadata, "spec": {"nodeName": name, "containers": []}, "status": {"phase": "Running"}});
        world
            .cluster
            .change(|objects| (objects.patch(&format!("{NODES}/{name}"), &desired), objects.create(PODS, pod)));
    }
}

pub fn start(world: &mut World, client: &Client, command: Command) -> Result<String> {
    let (work, parallel) = match command {
        Command::Join => {
            (Work::Join(Join { mcs_url: format!("https://{}", world.api_address), ..Join::default() }), 25)
        }
        Command::Upgrade => (Work::Upgrade(Drain::default()), 1),
        Command::Remove => (Work::Remove(Remove::default()), 1),
    };
    // These would be the real machine's.
    let ignore_checks = ["architecture", "cpu", "memory"].map(String::from).into();
    let spec =
        Spec { work: Some(work), timeout_ms: TIMEOUT.as_secs() * 1000, parallel, ignore_checks, ..Spec::default() };
    let targets =
        world.nodes.iter().map(|node| Target { name: node.machine.name.clone(), ..Target::default() }).collect();
    let request = StartRequest {
        selection: Some(Selection { targets, ..Selection::default() }),
        spec: Some(spec),
        ..StartRequest::default()
    };
    let mut client = client.clone();
    world.run("the start", async move { Ok(client.start(request).await?.into_inner().operation) })
}

pub fn succeed(world: &mut World, client: &Client, command: Command) -> Result<()> {
    let operation = start(world, client, command)?;
    let ending = world.run("the end", follow(client.clone(), operation))?;
    ensure!(ending.state.is_success(), "it failed with no fault: {:#?}", ending.runs);
    Ok(())
}

/// Runs the operation to its end, through the fault. The seed picks the moment within the step.
fn endure(world: &mut World, client: &Client, operation: &str, blow: Option<&Blow>) -> Result<Ending> {
    let watcher = world.outside.handle().spawn(follow(client.clone(), operation.into()));
    let give_up = now() + Duration::from_secs(3600);
    let until = |world: &mut World, holds: &dyn Fn(&World) -> bool| {
        while !holds(world) && !watcher.is_finished() {
            ensure!(now() < give_up, "the operation never ended");
            world.round()?;
            rules::always(world)?;
        }
        Ok(())
    };
    let mut outage = Duration::ZERO;
    if let Some(Blow { step, fault, length, seed }) = blow {
        let mut dice = StdRng::seed_from_u64(*seed);
        let delay = dice.random_range(0..step.rounds.max(1));
        // The rounds since it began, and whether it has ended.
        let progress = || {
            SEEN.with_borrow(|seen| {
                let run = seen.steps.iter().find(|run| run.node == VICTIM && run.name == step.name)?;
                Some((seen.round - run.first_round, run.last_round.is_some()))
            })
        };
        until(world, &|_| progress().is_some_and(|(rounds, has_ended)| rounds >= delay || has_ended))?;
        ensure!(progress().is_some(), "the step {} never ran", step.name);
        if matches!(fault, Fault::KillAgent | Fault::CutPower) && dice.random() {
            world.nodes[0].dies_at_next_sync = true;
            until(world, &|world| !world.nodes[0].has_agent() || progress().is_some_and(|(_, has_ended)| has_ended))?;
            world.nodes[0].dies_at_next_sync = false;
        }
        note(format!("FAULT {fault:?}"));
        fault.begin(world, &mut dice);
        let end = now() + length.duration();
        until(world, &|_| now() >= end)?;
        note("the fault has passed");
        fault.end(world)?;
        outage = if *fault == Fault::KillController { length.duration() } else { outage };
    }
    until(world, &|_| false)?;
    let ending = watcher.now_or_never().unwrap()??;
    ensure!(ending.runs.len() == world.nodes.len(), "a node's run was forgotten");
    for (run, took) in &ending.runs {
        ensure!(*took <= TIMEOUT + TIDY_TIME + outage, "{} ended only after {took:?}", run.node);
    }
    Ok(ending)
}

fn judge_failure(ending: &Ending, blow: &Blow) -> Result<()> {
    for (run, _) in ending.runs.iter().filter(|(run, _)| !run.state().is_success()) {
        let failure = run.failure.as_ref().context("a failure has no cause")?;
        let evidence = failure.evidence.iter().chain(failure.diagnosis.iter().flat_map(|found| &found.evidence));
        let lines = evidence.flat_map(|evidence| &evidence.lines);
        let told: Vec<_> = [&failure.cause]
            .into_iter()
            .chain(failure.diagnosis.iter().map(|found| &found.cause))
            .chain(lines)
            .collect();
        let excuses = blow.fault.excuses(blow.length, &blow.step.name);
        let waited_for_the_victim = run.node != VICTIM && failure.cause.contains(VICTIM) && !excuses.is_empty();
        if !waited_for_the_victim && !excuses.iter().any(|excuse| told.iter().any(|text| text.contains(excuse))) {
            bail!("{} failed at {} with {told:?}, which names none of {excuses:?}", run.node, failure.step);
        }
        ensure!(!failure.remedy.is_empty(), "{} failed at {:?} with {told:?}, and no remedy", run.node, failure.step);
    }
    Ok(())
}
