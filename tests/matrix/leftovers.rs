//! What must, and must not, be put right after an operation has ended.

use std::time::Duration;

use anyhow::{Result, ensure};
use okdctl_lab::standins::machine::NODES;
use okdctl_proto::v1::{Grant, ListNodesRequest, State, TokenSpec};
use serde_json::{Value, json};

use crate::cable::Break;
use crate::operator::{Client, follow};
use crate::rules::{files, is_cordoned};
use crate::scenario::{AFTERMATH, Command, VICTIM, give_work, start, succeed};
use crate::world::World;

type Test = (&'static str, fn() -> Result<()>);

pub const TESTS: [Test; 4] = [
    ("a_step_of_the_clock_does_not_forget_an_ephemeral_host", forgotten_by_time_alone),
    ("a_hook_that_the_upgrade_brings_holds_the_cordon_until_it_passes", held_until_the_hook_passes),
    ("cordons_of_people_and_of_other_controllers_stay", foreign_cordons_stay),
    ("remove_undoes_a_join_that_the_store_has_lost", remove_after_a_lost_store),
];
const HOOK: &str = "/etc/okdctl/hooks/pre-uncordon";

fn joined() -> Result<(World, Client)> {
    let mut world = World::new(&[VICTIM])?;
    let client = world.enrol(false)?;
    succeed(&mut world, &client, Command::Join)?;
    Ok((world, client))
}

fn stopped_by_a_hook() -> Result<(World, Client)> {
    let (mut world, client) = joined()?;
    give_work(&world);
    let operation = start(&mut world, &client, Command::Upgrade)?;
    while !world.nodes[0].machine.state().needs_reboot {
        world.round()?;
    }
    world.nodes[0].machine.root.write(HOOK, "fail", 0o755)?;
    ensure!(world.run("the end", follow(client.clone(), operation))?.state == State::Failed);
    ensure!(stays_cordoned(&mut world)?);
    Ok((world, client))
}

fn stays_cordoned(world: &mut World) -> Result<bool> {
    world.pass(AFTERMATH)?;
    Ok(is_cordoned(&world.cluster.node(VICTIM).unwrap()))
}

fn patch(world: &World, patch: Value) {
    world.cluster.change(|objects| objects.patch(&format!("{NODES}/{VICTIM}"), &patch));
}

fn held_until_the_hook_passes() -> Result<()> {
    let (mut world, client) = stopped_by_a_hook()?;
    // This upgrade has work of its own, and fails before its reboot.
    world.nodes[0].machine.state().on_offer.insert("podman".into(), "6".into());
    world.nodes[0].machine.root.write("/etc/okdctl/hooks/pre-upgrade", "fail", 0o755)?;
    ensure!(succeed(&mut world, &client, Command::Upgrade).is_err() && stays_cordoned(&mut world)?);
    for hook in [HOOK, "/etc/okdctl/hooks/pre-upgrade"] {
        world.nodes[0].machine.root.write(hook, "pass", 0o755)?;
    }
    succeed(&mut world, &client, Command::Upgrade)?;
    ensure!(!stays_cordoned(&mut world)?);
    Ok(())
}

fn foreign_cordons_stay() -> Result<()> {
    let (mut world, client) = stopped_by_a_hook()?;
    world.nodes[0].machine.root.write(HOOK, "pass", 0o755)?;
    patch(&world, json!({"spec": {"unschedulable": null}}));
    ensure!(!stays_cordoned(&mut world)?);
    patch(&world, json!({"spec": {"unschedulable": true}}));
    succeed(&mut world, &client, Command::Upgrade)?;
    ensure!(stays_cordoned(&mut world)?, "a person's cordon was lifted");
    patch(&world, json!({"metadata": {"annotations": {"okdctl.io/cordoned-by": "upgrade-unknown"}}}));
    ensure!(stays_cordoned(&mut world)?, "another controller's cordon was lifted");
    Ok(())
}

fn remove_after_a_lost_store() -> Result<()> {
    let mut world = World::new(&[VICTIM])?;
    let (etc, client) = (files(&world.nodes[0].machine, "/etc")?, world.enrol(false)?);
    let (state, backup) = (world.state_dir(), world.path("backup"));
    std::fs::create_dir(&backup)?;
    for file in ["admin.yaml", "okdctl.db", "okdctl.db-wal"] {
        std::fs::copy(state.join(file), backup.join(file))?;
    }
    succeed(&mut world, &client, Command::Join)?;
    world.kill_controller();
    std::fs::rename(&state, world.path("lost"))?;
    std::fs::rename(backup, state)?;
    world.start_controller(false)?;
    world.wait_for_agents(&client)?;
    succeed(&mut world, &client, Command::Remove)?;
    assert_eq!(files(&world.nodes[0].machine, "/etc")?, etc);
    Ok(())
}

fn forgotten_by_time_alone() -> Result<()> {
    let mut world = World::new(&[VICTIM])?;
    let grant = Some(Grant { ephemeral_ms: Some(120_000), ..Grant::default() });
    let client = world.enrol_with(TokenSpec { grant, ..TokenSpec::default() }, false)?;
    let known_after = |world: &mut World, seconds| {
        world.pass(Duration::from_secs(seconds))?;
        let mut client = client.clone();
        world.run("the list", async move {
            let list = client.list_nodes(ListNodesRequest::default()).await?.into_inner().message().await?;
            Ok(list.unwrap().nodes.len())
        })
    };
    // The time that it was connected does not count either.
    assert_eq!(known_after(&mut world, 130)?, 1);
    world.nodes[0].kill_agent(Break::Closed);
    world.nodes[0].is_held_down = true;
    assert_eq!(known_after(&mut world, 10)?, 1);
    world.controller_clock_offset_ms = 3_600_000;
    assert_eq!([known_after(&mut world, 60)?, known_after(&mut world, 60)?], [1, 0]);
    Ok(())
}
