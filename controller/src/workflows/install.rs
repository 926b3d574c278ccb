//! `okdctl install`. Every host's run is this one function; they wait for each other where they must.

use std::{collections::BTreeMap, time::Duration};

use okdctl_proto::{
    names::{ImageRef, NodeName},
    profile::Profile,
    v1::{
        Change, ConfigSource, FileState, HostState, Install, OrderUnits, PrepareStorage, PullImage, Role,
        command::Action, outcome::Answer,
    },
};
use serde::{Deserialize, Serialize};

use super::{
    CHECK, apply, bootstrap, credential, join_plan, member, profile, reboot,
    settle::{self, Arrival},
};
use crate::{
    checks::{self, Checks},
    cluster,
    engine::{Halting, Pace, Run, Step, StepKind},
    fleet::{Claim, Membership, Placement},
};

const AGREE: StepKind = StepKind::new("all-fit", Pace::Look, "Mend the other hosts' faults.");
const CLAIM: StepKind = StepKind::new("claim", Pace::Change, "`okdctl get nodes -o wide` shows who holds the name.");
const STORAGE: StepKind =
    StepKind::new("storage", Pace::Change, "Check the device, and the host's /etc/containers/storage.conf.");
const RUNTIME: StepKind = StepKind::new("runtime", Pace::Change, "Read the runtime's journal with `okdctl logs`.");
const SERVER: StepKind =
    StepKind::new("config", Pace::Look, "Check that api-int's port 22623 leads to the bootstrap host and the masters.");
const ETCD_USER: StepKind = StepKind::new("etcd-user", Pace::Change, "Create the user etcd on the host.");
const API: StepKind = StepKind::new(
    "api",
    Pace::Look,
    "Check that the address in auth/kubeconfig leads to the bootstrap host and the masters.",
)
.repeated();

const EVERY_ROLE: &[Role] = &[Role::Bootstrap, Role::Master, Role::Worker];
/// It sorts before the cluster's own `00-default`, which names the pause image from then on.
const PAUSE_DROP_IN: &str = "/etc/crio/crio.conf.d/00-0-okdctl-pause.conf";
const SERVER_POLL: Duration = Duration::from_millis(500);
/// Once the server has answered, and then is away for a moment.
const SERVER_PATIENCE_MS: u64 = 300_000;

#[derive(Serialize, Deserialize)]
struct Plan {
    name: NodeName,
    hostname_to_pin: Option<String>,
}

pub async fn install(run: &Run, options: &Install) -> Halting<String> {
    run.enter_phase(1, "checks");
    let profile = &profile::of_run(run)?;
    let state = profile::render(run, profile, &BTreeMap::new()).await?;
    let plan = &run.step(&CHECK, |step| check(step, profile, &state, options)).await?;
    run.step(&AGREE, |step| async move { step.await_peers(EVERY_ROLE, Some(&CHECK)).await }).await?;
    // A worker that fails holds up nobody.
    tokio::select! {
        biased;
        halt = run.loss_of(&[Role::Bootstrap, Role::Master]) => Err(halt),
        ended = take_part(run, plan, profile, state, options) => ended,
    }
}

async fn take_part(run: &Run, plan: &Plan, profile: &Profile, state: HostState, options: &Install) -> Halting<String> {
    let (role, installer) = (run.target.role(), run.operation.installer()?);
    let (placement, swap_off) = (&placement(role), state.swap_off);
    run.enter_phase(2, "preparing the hosts");
    run.step(&CLAIM, |step| claim(step, plan, placement)).await?;
    let storage = Action::PrepareStorage(PrepareStorage { device: options.storage_device.clone() });
    run.step(&STORAGE, |step| async move { step.act(storage).await.map(drop) }).await?;
    let pulling = &installer.pull_config();
    apply::prepare(run, profile, (state, plan.hostname_to_pin.as_ref()), pulling, |_| {
        run.step(&RUNTIME, |step| restart_runtime(step, profile, pulling, options))
    })
    .await?;
    let image = apply::pull_daemon(run, pulling).await?;

    if role == Role::Bootstrap {
        return bootstrap::bring_up(run, &plan.name, image).await;
    }
    if run.operation.spec.dry_run {
        run.step(&SERVER, |step| async move {
            let _ = step.plan(Change::new("config", format!("pool {}", placement.pool), "apply, once it is served"));
            let _ = step.plan(Change::new("host", "the host", "reboot"));
            Ok(())
        })
        .await?;
        return Ok(format!("would be a {}", placement.pool));
    }
    run.step(&SERVER, |step| await_server(step, installer.served_config(role, 0))).await?;
    if role == Role::Master {
        run.enter_phase(4, "masters")
    } else {
        run.enter_phase(5, "workers")
    }
    apply::run_daemon(
        run,
        &installer.served_config(role, SERVER_PATIENCE_MS),
        image,
        &plan.name,
        profile.node_service(),
    )
    .await?;
    if role == Role::Master {
        apply::ensure(run, &ETCD_USER, HostState { system_users: vec!["etcd".into()], ..HostState::default() }).await?;
    }
    await_api(run).await?;
    let boot_id = credential::install(run, &plan.name, profile, credential::sign(run, &plan.name).await?).await?;
    reboot::reboot(run, &boot_id).await?;
    settle::settle(run, Arrival { profile, placement: Some(placement), is_new: true, swap_off }).await?;
    run.update_agent(Some("joined"), |agent| agent.set_membership(Membership::Joined)).await?;
    Ok(format!("Ready, as a {}", placement.pool))
}

async fn check(step: Step<'_>, profile: &Profile, state: &HostState, options: &Install) -> Halting<Plan> {
    let (run, operation, controller) = (step.run, &step.run.operation, &step.run.operation.controller);
    let ((facts, clock_offset_ms), site) = (step.timed_facts().await?, operation.site().await?);
    let (survey, agent, name) =
        (join_plan::survey(&step, profile, &facts, state).await?, run.agent.record(), facts.node_name());
    let mut checks = Checks::new(&operation.spec, profile);
    checks.certificates(operation.installer()?.first_expiry.as_ref());
    checks.roles(run.count_of(Role::Bootstrap), run.count_of(Role::Master));
    checks.controller_is_free(
        controller.cluster.serves_another(&controller.store, kubeconfig(run)).await?,
        controller.engine.other_install(&operation.id),
    );
    checks.outside_any_cluster(&agent);
    checks.name(&name, &agent);
    let holder = controller.fleet.holder_of(&name).filter(|holder| holder.id != agent.id);
    checks.name_is_free(
        &checks::Owners {
            agent: &run.agent,
            facts: &facts,
            node: None,
            holder,
            namesakes: operation.roster.named(&name),
        },
        false,
    );
    checks.machine_id(&run.agent, &facts, &operation.roster, None);
    checks.clock(clock_offset_ms);
    checks.host(&checks::Host {
        facts: &facts,
        survey: &survey,
        site,
        profile,
        state,
        rendered: None,
        keeps_swap: !state.swap_off,
        is_ours: false,
        is_staged: false,
    });
    if !options.storage_device.is_empty() {
        checks.storage(
            &options.storage_device,
            step.would_change(Action::PrepareStorage(PrepareStorage { device: options.storage_device.clone() })).await,
        );
    }
    checks.conclude(&step)?;
    Ok(Plan { name: name.parse()?, hostname_to_pin: survey.static_hostname.is_empty().then_some(facts.hostname) })
}

fn kubeconfig(run: &Run) -> &str {
    run.operation.secrets.installer.as_ref().map_or("", |files| &files.kubeconfig)
}

fn placement(role: Role) -> Placement {
    let (pool, roles) =
        if role == Role::Master { ("master", &["master", "control-plane"][..]) } else { ("worker", &["worker"][..]) };
    let labels = roles.iter().map(|role| (format!("node-role.kubernetes.io/{role}"), String::new())).collect();
    Placement { pool: pool.into(), labels, taints: Vec::new() }
}

/// The bootstrap host never becomes a node, so no name is bound to it, and it must not join by itself.
async fn claim(step: Step<'_>, plan: &Plan, placement: &Placement) -> Halting {
    let run = step.run;
    if run.target.role() == Role::Bootstrap {
        if step.plan(Change::new("cluster", &run.operation.installer()?.api_url, "becomes this controller's")) {
            cluster::adopt_kubeconfig(&run.operation.controller.store, kubeconfig(run)).await?;
        }
        return run.update_agent(Some("use as bootstrap host"), |agent| agent.was_removed = true).await;
    }
    let profile = run.operation.spec.profile.parse().ok();
    let claim =
        Claim { name: plan.name.clone(), membership: Membership::Joining, placement: placement.clone(), profile };
    member::bind(&step, claim).await
}

/// On CoreOS, the runtime comes with the rebase.
async fn restart_runtime(step: Step<'_>, profile: &Profile, pulling: &ConfigSource, options: &Install) -> Halting {
    if step.run.agent.record().facts.coreos {
        return Ok(());
    }
    let (image, component) = match &*options.pause_image {
        "" => (step.run.operation.installer()?.release_image.to_string(), "pod"),
        given => (given.into(), ""),
    };
    let pull = PullImage { config: Some(pulling.clone()), image, component: component.into(), ..PullImage::default() };
    let pause: ImageRef = step.ask(Action::PullImage(pull), Answer::text).await?.parse()?;
    // Only the release image knows, and a dry run does not pull it.
    let is_unknown = step.run.operation.spec.dry_run && !component.is_empty();
    let pause = if is_unknown { "(the release's pod image)" } else { &pause };
    let drop_in = FileState { content: format!("[crio.image]\npause_image = \"{pause}\"\n"), ..FileState::default() };
    step.act(Action::Ensure(HostState { files: [(PAUSE_DROP_IN.into(), drop_in)].into(), ..HostState::default() }))
        .await?;
    step.act(Action::OrderUnits(OrderUnits { restart: vec![profile.runtime_service().into()], launch: Vec::new() }))
        .await
        .map(drop)
}

/// The bootstrap host's server answers 500 to a worker, until the masters' takes over.
async fn await_server(step: Step<'_>, source: ConfigSource) -> Halting {
    loop {
        match step.ask(Action::FetchConfig(source.clone()), Answer::config).await {
            Ok(config) => {
                break step.summarise(format!("{}: {} files, {} units", config.name, config.files, config.units));
            }
            Err(halt) if halt.is_passing => step.say(&format!("waiting for the server: {}", halt.failure.cause)),
            Err(halt) => return Err(halt),
        }
        tokio::time::sleep(SERVER_POLL).await;
    }
    Ok(())
}

/// The controller's own connection shows that the temporary control plane is up.
pub async fn await_api(run: &Run) -> Halting {
    run.step(&API, |step| async move {
        while let Err(why) = run.operation.controller.cluster.within(Duration::from_secs(5)).await {
            step.say(&why.to_string());
        }
        Ok(())
    })
    .await
}
