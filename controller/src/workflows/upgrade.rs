//! `okdctl upgrade`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use okdctl_proto::{
    profile::Profile,
    v1::{Change, ConfigSource, Drain, RunHooks, UpgradePackages, command::Action, config_source::Source},
};
use serde::{Deserialize, Serialize};

use super::{
    CHECK, apply, drain,
    member::{self, Member, Needs},
    profile, reboot, settle,
};
use crate::{
    cluster::{NodeView, PodView},
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
};

const DOWNLOAD: StepKind =
    StepKind::new("download", Pace::Change, "Enable the repositories of the cluster's release on the host.");
const COMPARE: StepKind = StepKind::new("compare", Pace::Look, "Check the MachineConfig.");
const INSTALL: StepKind = StepKind::new("packages", Pace::Change, "See `dnf history` on the host.");
const RECORD: StepKind = StepKind::new("record", Pace::Change, "Check the API server.");
const HOOK_REMEDY: &str = "Mend the hook, or what it reports.";
const PRE_CORDON: StepKind = StepKind::new("pre-cordon", Pace::Change, HOOK_REMEDY);
const PRE_UPGRADE: StepKind = StepKind::new("pre-upgrade", Pace::Change, HOOK_REMEDY);
const HOLD: StepKind = StepKind::new("hold", Pace::Committed, HOOK_REMEDY);
const PRE_UNCORDON: StepKind = StepKind::new("pre-uncordon", Pace::Change, HOOK_REMEDY);
const POST_UPGRADE: StepKind = StepKind::new("post-upgrade", Pace::Change, HOOK_REMEDY);

/// For a machine-config-daemon that is at work on the node.
const MCD_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
struct Plan {
    member: Member,
    /// The rendered MachineConfig's name.
    config: String,
    has_daemon: bool,
    /// An earlier upgrade ended between its reboot and its uncordon.
    has_our_cordon: bool,
}

pub async fn upgrade(run: &Run, options: &Drain) -> Halting<String> {
    let plan = run.step(&CHECK, |step| check(step, options)).await?;
    let (name, profile) = (&plan.member.name, profile::of_run(run)?);
    member::adopt(run, &plan.member).await?;
    let packages = profile::render(run, &profile, &BTreeMap::new()).await?.packages;
    let source = ConfigSource {
        source: Some(Source::Inline(run.operation.machine_config(&plan.config).await?.ignition.clone())),
    };
    let dnf = |kind, download_only| {
        let action = Action::UpgradePackages(UpgradePackages { packages: packages.clone(), download_only });
        run.step(kind, |step| async move { step.act(action).await.map(|_| step.has_changes()) })
    };

    let (has_packages, is_behind) =
        tokio::try_join!(dnf(&DOWNLOAD, true), run.step(&COMPARE, |step| compare(step, &plan, &source)))?;
    if !has_packages && !is_behind {
        if plan.has_our_cordon {
            return return_to_service(run, &plan, &profile).await;
        }
        record(run, &plan).await?;
        return Ok(format!("up to date, at {}", plan.config));
    }
    // All that needs the network comes before the node leaves service.
    let image = apply::pull_daemon(run, None).await?;
    drain::wait_for_slot(run, name, reboot::is_ordered(run)).await?;
    hook(run, &PRE_CORDON, name).await?;
    if !reboot::is_ordered(run) {
        drain::cordon_and_drain(run, name, options).await?;
        hook(run, &PRE_UPGRADE, name).await?;
        ensure_mcd_is_still_idle(run, &plan).await?;
        let boot_id = run.agent.record().facts.boot_id.clone();
        run.update_agent(None, |agent| agent.upgraded_in_boot = Some(boot_id)).await?;
    }
    if has_packages {
        dnf(&INSTALL, false).await?;
    }
    let boot_id = apply::run_daemon(run, &source, image, name, "").await?;
    run.step(&HOLD, |step| hold_for_hooks(step, name)).await?;
    reboot::reboot(run, &boot_id).await?;
    return_to_service(run, &plan, &profile).await
}

async fn return_to_service(run: &Run, plan: &Plan, profile: &Profile) -> Halting<String> {
    let name = &plan.member.name;
    settle::settle(run, member::returning(profile)).await?;
    record(run, plan).await?;
    hook(run, &PRE_UNCORDON, name).await?;
    run.update_agent(None, |agent| agent.awaits_hooks = false).await?;
    drain::uncordon(run, name).await?;
    hook(run, &POST_UPGRADE, name).await?;
    Ok(format!("Ready, at {}", plan.config))
}

async fn check(step: Step<'_>, options: &Drain) -> Halting<Plan> {
    let (run, site, cluster) = (step.run, step.run.operation.site().await?, step.run.operation.cluster().await?);
    let mut inspection = member::inspect(&step, Needs::Node, &drain::permissions(options)).await?;
    inspection.checks.package_based(&inspection.facts);
    let (mut config, mut has_daemon) = (String::new(), false);
    if let Some(mut node) = inspection.node.clone().filter(|_| !inspection.facts.coreos) {
        has_daemon = site.schedules_mcd_on(&node) || cluster.pods_on(&node.name, "").await?.iter().any(PodView::is_mcd);
        let is_decided = |node: &NodeView| node.mcd.is_idle() || node.mcd.is_degraded();
        if has_daemon && !is_decided(&node) && !run.operation.spec.dry_run {
            step.warn(&format!(
                "waiting for the cluster's machine-config-daemon: state {:?}, current {:?}, desired {:?}",
                node.mcd.state, node.mcd.current, node.mcd.desired
            ));
            let _ = tokio::time::timeout(
                MCD_PATIENCE,
                cluster.nodes.wait(&node.name, |node| node.is_none_or(is_decided).then_some(())),
            )
            .await;
            node = cluster.nodes.fetch(&node.name).await?.unwrap_or_else(|| Arc::clone(&node));
        }
        inspection.checks.mco_idle(&node, has_daemon);
        let of_pool = || site.pools.get(site.pool_of(&node.labels)).map(|pool| pool.config.clone()).unwrap_or_default();
        config = Some(node.mcd.desired.clone()).filter(|desired| !desired.is_empty()).unwrap_or_else(of_pool);
        drain::forecast(run, &mut inspection, options).await?;
        // One that cannot be run must show while the node is still in service.
        let hooks = [&PRE_CORDON, &PRE_UPGRADE, &PRE_UNCORDON, &POST_UPGRADE].map(|point| hooks_at(point, &node.name));
        try_join_all(hooks.map(|hooks| step.would_change(hooks))).await?;
    }
    let has_our_cordon = inspection.node.as_ref().is_some_and(|node| node.is_our_cordon());
    Ok(Plan { member: inspection.conclude(&step)?, config, has_daemon, has_our_cordon })
}

/// Whether the host differs from the config, or has yet to boot into an upgrade that was cut short.
async fn compare(step: Step<'_>, plan: &Plan, source: &ConfigSource) -> Halting<bool> {
    let run = step.run;
    let unused_image = run.operation.site().await?.release_image.to_string();
    let differs =
        step.would_change(apply::apply_action(run, source, unused_image, &plan.member.name, "").await?).await?;
    let is_unfinished = run.agent.record().upgraded_in_boot.as_ref() == Some(&plan.member.boot_id);
    step.summarise(match (differs, is_unfinished) {
        (true, _) => format!("differs from {}", plan.config),
        (false, true) => "an earlier upgrade has yet to reboot it".into(),
        (false, false) => format!("matches {}", plan.config),
    });
    Ok(differs || is_unfinished)
}

/// The wait for a slot and the drain can be long, and the cluster may have moved on.
async fn ensure_mcd_is_still_idle(run: &Run, plan: &Plan) -> Halting {
    let node = run.operation.cluster().await?.nodes.fetch(&plan.member.name).await?.ok_or_else(Halt::node_deleted)?;
    if (plan.has_daemon && !node.mcd.is_idle()) || (!node.mcd.desired.is_empty() && node.mcd.desired != plan.config) {
        let cause = format!("the cluster has begun to move it to {} (state {:?})", node.mcd.desired, node.mcd.state);
        return Err(Halt::failure(cause).remedy("Run `okdctl upgrade` for it anew, once that is done."));
    }
    Ok(())
}

async fn record(run: &Run, plan: &Plan) -> Halting {
    let (cluster, name) = (run.operation.cluster().await?, &plan.member.name);
    if plan.has_daemon
        || cluster.nodes.get(name).is_some_and(|node| node.mcd.current == plan.config && node.mcd.state == "Done")
    {
        return Ok(());
    }
    run.step(&RECORD, |step| async move {
        if step.plan(Change::new("node", name, format!("currentConfig becomes {}", plan.config)))
            && !cluster.record_config(name, &plan.config).await?
        {
            return Err(Halt::node_deleted());
        }
        Ok(())
    })
    .await
}

fn hooks_at(point: &StepKind, name: &str) -> Action {
    Action::RunHooks(RunHooks { point: point.name.into(), node_name: name.into() })
}

async fn hook(run: &Run, point: &'static StepKind, name: &str) -> Halting {
    run.step(point, |step| async move { step.act(hooks_at(point, name)).await.map(drop) }).await
}

/// An upgraded node gets no pods before its pre-uncordon hooks have passed. The upgrade may have brought them.
async fn hold_for_hooks(step: Step<'_>, name: &str) -> Halting {
    let found = step.would_change(hooks_at(&PRE_UNCORDON, name)).await;
    // A hook that cannot be run has not passed either.
    let has_hooks = !matches!(found, Ok(false));
    step.summarise(if has_hooks {
        "the cordon stays until the pre-uncordon hooks pass"
    } else {
        "no pre-uncordon hooks"
    });
    step.run.update_agent(None, move |agent| agent.awaits_hooks = has_hooks).await?;
    found.map(drop)
}
