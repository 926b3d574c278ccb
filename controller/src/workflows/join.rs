//! `okdctl join`.

use std::time::Duration;

use okdctl_proto::{
    names::NodeName,
    profile::Profile,
    sha256_hex,
    v1::{Change, ConfigSource, Join, command::Action, outcome::Answer},
};

use super::{
    CHECK, apply, credential,
    join_plan::{self, Plan, Situation},
    member, os_update, prefetch, profile, reboot,
    settle::{self, Arrival},
};
use crate::{
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
    fleet::{Claim, Membership, Standing},
};

const CLAIM: StepKind = StepKind::new("claim", Pace::Change, "`okdctl get nodes -o wide` shows who holds the name.");
const CONFIG: StepKind = StepKind::new("config", Pace::Look, "Check the machine-config-server's pods, and --mcs-url.");

/// Once the checks have passed, a server that is away is waited for.
const SERVER_PATIENCE: Duration = Duration::from_secs(120);

pub async fn check(run: &Run, options: &Join) -> Halting<String> {
    let plan = run.step(&CHECK, |step| join_plan::make(step, options)).await?;
    Ok(if plan.situation == Situation::Member { "already a node" } else { "fit to join" }.into())
}

pub async fn join(run: &Run, options: &Join) -> Halting<String> {
    let plan = run.step(&CHECK, |step| join_plan::make(step, options)).await?;
    if options.is_automatic && plan.situation != Situation::New {
        let remedy = format!("If this host is that node, run `okdctl join {}` to adopt it.", plan.name);
        return Err(Halt::refusal("a Node of its name exists, and an automatic join takes over none").remedy(remedy));
    }
    run.step(&CLAIM, |step| claim(step, &plan)).await?;
    let profile = profile::of_run(run)?;
    let arrival = Arrival { profile: &profile, placement: Some(&plan.placement), is_new: false, swap_off: false };
    if plan.situation == Situation::Member {
        return rejoin(run, arrival).await;
    }

    let source = plan.config_source(run, SERVER_PATIENCE).await?;
    let config = run.step(&CONFIG, |step| fetch_config(step, &source)).await?;
    let mut state = profile::render(run, &profile, &plan.placement.labels).await?;
    state.swap_off &= !config.uses_swap;
    let mcd_image = &run.operation.site().await?.mcd_image;
    let staged = Membership::Staged { digest: sha256_hex(&serde_json::to_vec(&(&config.sha256, &state, mcd_image))?) };
    let arrival = Arrival { is_new: true, swap_off: state.swap_off, ..arrival };

    let prepare = async {
        if plan.earlier.as_ref() == Some(&staged) {
            // The digest does not cover the pending deployment, which anyone can discard.
            match mcd_image.as_ref().filter(|_| run.agent.record().facts.coreos) {
                Some(image) => os_update::stage_update(run, &source, image.to_string(), &plan.name).await,
                None => Ok(()),
            }
        } else {
            let finish = |image| apply_config(run, &source, image, &plan.name, &profile);
            apply::prepare(run, &profile, (state, plan.hostname_to_pin.as_ref()), &source, finish).await
        }
    };
    if options.stage {
        prepare.await?;
        let failed_images =
            prefetch::prefetch_images(run, &source, &config.images, &plan.name, &plan.placement).await?;
        run.update_agent(Some("staged"), |agent| agent.set_membership(staged)).await?;
        return Ok(match &failed_images[..] {
            [] => "staged; `okdctl join` does the rest".into(),
            images => {
                format!("staged, except that the kubelet must pull {}; `okdctl join` does the rest", images.join(", "))
            }
        });
    }
    let ((), certificate) = tokio::try_join!(prepare, credential::sign(run, &plan.name))?;
    let boot_id = credential::install(run, &plan.name, &profile, certificate).await?;
    reboot::reboot(run, &boot_id).await?;
    settle::settle(run, arrival).await?;
    run.update_agent(Some("joined"), |agent| agent.set_membership(Membership::Joined)).await?;
    Ok(format!("Ready in pool {}", plan.placement.pool))
}

async fn apply_config(
    run: &Run,
    source: &ConfigSource,
    mcd_image: String,
    name: &NodeName,
    profile: &Profile,
) -> Halting {
    apply::run_daemon(run, source, mcd_image.clone(), name, profile.node_service()).await?;
    if run.agent.record().facts.coreos { os_update::stage_update(run, source, mcd_image, name).await } else { Ok(()) }
}

/// The host is a node already: nothing on it changes.
async fn rejoin(run: &Run, arrival: Arrival<'_>) -> Halting<String> {
    settle::settle(run, arrival).await?;
    if run.agent.record().membership() == Some(&Membership::Joining) {
        run.update_agent(Some("joined"), |agent| agent.set_membership(Membership::Joined)).await?;
        return Ok("Ready; the earlier join is finished, with no further reboot".into());
    }
    let was_adopted = run.output::<Plan>(&CHECK).is_some_and(|plan| plan.earlier.is_none());
    Ok(if was_adopted { "adopted, with no reboot" } else { "already joined" }.into())
}

/// Binds the name to this agent's key, after clearing it of a host that was rebuilt.
async fn claim(step: Step<'_>, plan: &Plan) -> Halting {
    let (run, name) = (step.run, &plan.name);
    let fleet = &run.operation.controller.fleet;
    if let Situation::Replace { node_uid, agent } = &plan.situation {
        if let Some(old) = agent.as_ref().and_then(|id| fleet.agent(id))
            && step.plan(Change::new("agent", old.describe(), "revoke"))
        {
            fleet
                .update(&old, Some((&run.operation.requested_by, "revoke")), |old| old.standing = Standing::Revoked)
                .await?;
        }
        if let Some(uid) = node_uid
            && step.plan(Change::new("node", name, "delete, to create it anew"))
        {
            run.operation.cluster().await?.delete_node(name, uid).await?;
        }
    }
    let membership = match (&plan.situation, &plan.earlier) {
        (Situation::Member, Some(_)) => return Ok(()),
        (Situation::Member, None) => Membership::Adopted,
        _ => Membership::Joining,
    };
    let profile =
        run.operation.spec.profile.parse().ok().or_else(|| run.agent.record().claim.as_ref()?.profile.clone());
    let claim = Claim { name: name.clone(), membership, placement: plan.placement.clone(), profile };
    member::bind(&step, claim).await
}

async fn fetch_config(step: Step<'_>, source: &ConfigSource) -> Halting<okdctl_proto::v1::ConfigSummary> {
    let config = step.ask(Action::FetchConfig(source.clone()), Answer::config).await?;
    step.summarise(format!("{}: {} files, {} units", config.name, config.files, config.units));
    Ok(config)
}
