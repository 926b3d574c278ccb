//! The steps that bring a host to a profile and to the cluster's config.

use std::mem::take;

use okdctl_proto::{
    names::{NodeName, Release},
    profile::Profile,
    v1::{ApplyConfig, ConfigSource, FileState, HostState, PullImage, UnitState, command::Action, outcome::Answer},
};

use crate::engine::{Halting, Pace, Run, StepKind};

const PACKAGES: StepKind = StepKind::new("packages", Pace::Change, "Check the host's dnf repositories.");
const SWAP: StepKind = StepKind::new("swap", Pace::Change, "Free enough memory on the host to hold what is in swap.");
const SYSCTL: StepKind = StepKind::new("sysctl", Pace::Change, "Check the profile's sysctls against this kernel.");
const SELINUX: StepKind = StepKind::new("selinux", Pace::Change, "Check the host's SELinux policy with `semodule -B`.");
const HOST: StepKind = StepKind::new("host", Pace::Change, "Check the profile's files and units against this host.");
const TRUST: StepKind = StepKind::new("trust", Pace::Change, "Check that the host has ca-certificates installed.");
pub const PULL_REMEDY: &str =
    "Check the pull secret, the mirrors, the proxy and the registry's CA in the cluster's config.";
const PULL: StepKind = StepKind::new("pull", Pace::Change, PULL_REMEDY);
const APPLY: StepKind = StepKind::new(
    "apply",
    Pace::Change,
    "The daemon's last lines name what it could not write or enable: mend that on the host or in the MachineConfig.",
);

/// Has no step for a part that the profile leaves out.
pub async fn ensure(run: &Run, kind: &'static StepKind, part: HostState) -> Halting {
    if part == HostState::default() {
        return Ok(());
    }
    run.step(kind, |step| async move { step.act(Action::Ensure(part)).await.map(drop) }).await
}

/// Takes its part out of `state`.
async fn install_packages(run: &Run, state: &mut HostState) -> Halting {
    ensure(run, &PACKAGES, HostState { packages: take(&mut state.packages), ..HostState::default() }).await
}

/// Takes its parts out of `state`: swap, sysctls and SELinux booleans.
fn tune_kernel<'r>(run: &'r Run, state: &mut HostState) -> impl Future<Output = Halting> + use<'r> {
    let swap = ensure(run, &SWAP, HostState { swap_off: take(&mut state.swap_off), ..HostState::default() });
    let sysctl = ensure(run, &SYSCTL, HostState { sysctls: take(&mut state.sysctls), ..HostState::default() });
    let selinux = ensure(
        run,
        &SELINUX,
        HostState { selinux_booleans: take(&mut state.selinux_booleans), ..HostState::default() },
    );
    async { tokio::try_join!(swap, sysctl, selinux).map(drop) }
}

async fn set_up_host(run: &Run, rest: HostState) -> Halting {
    ensure(run, &HOST, rest).await
}

async fn install_trust(run: &Run, source: &ConfigSource) -> Halting {
    run.step(&TRUST, |step| async move { step.act(Action::InstallTrust(source.clone())).await.map(drop) }).await
}

/// Returns the machine-config-daemon's image. With no `source`, the node's own pull secret is used.
pub async fn pull_daemon<'a>(run: &Run, source: impl Into<Option<&'a ConfigSource>>) -> Halting<String> {
    let config = source.into().cloned();
    run.step(&PULL, |step| async move {
        let site = run.operation.site().await?;
        let (image, component) = match &site.mcd_image {
            Some(image) => (image, ""),
            None if site.release <= Release(4, 1) => (&site.release_image, "machine-config-daemon"),
            None => (&site.release_image, "machine-config-operator"),
        };
        let pull_secret = run.operation.secrets.pull_secret.clone();
        let request = PullImage {
            config,
            image: image.to_string(),
            component: component.into(),
            pull_secret,
            proxy: Some(site.proxy.clone()),
            ..PullImage::default()
        };
        step.ask(Action::PullImage(request), Answer::text).await
    })
    .await
}

/// `hold_unit`, if any, is kept from starting until the node has its credential. Returns the boot in which it ran.
pub async fn run_daemon(
    run: &Run,
    source: &ConfigSource,
    image: String,
    name: &NodeName,
    hold_unit: &str,
) -> Halting<String> {
    run.step(&APPLY, |step| async move {
        Ok(step.act(apply_action(run, source, image, name, hold_unit).await?).await?.boot_id)
    })
    .await
}

pub async fn apply_action(
    run: &Run,
    source: &ConfigSource,
    image: String,
    name: &NodeName,
    hold_unit: &str,
) -> Halting<Action> {
    let release = run.operation.site().await?.release.to_string();
    Ok(Action::ApplyConfig(ApplyConfig {
        config: Some(source.clone()),
        image,
        node_name: name.to_string(),
        release,
        hold_unit: hold_unit.into(),
    }))
}

/// All that comes before the credential. The pull is the long part, so the rest goes on beside it.
/// `finish` gets the machine-config-daemon's image.
pub async fn prepare<F: Future<Output = Halting<T>>, T>(
    run: &Run,
    profile: &Profile,
    (mut state, hostname_to_pin): (HostState, Option<&String>),
    source: &ConfigSource,
    finish: impl FnOnce(String) -> F,
) -> Halting {
    if let Some(hostname) = hostname_to_pin {
        state
            .files
            .entry("/etc/hostname".into())
            .or_insert(FileState { content: format!("{hostname}\n"), ..FileState::default() });
    }
    if !run.agent.record().facts.coreos {
        state.units.push(UnitState {
            name: profile.runtime_service().into(),
            enabled: Some(true),
            ..UnitState::default()
        });
    }
    install_packages(run, &mut state).await?;
    let kernel = tune_kernel(run, &mut state);
    let config = async {
        let image = async {
            install_trust(run, source).await?;
            pull_daemon(run, source).await
        };
        let ((), image) = tokio::try_join!(set_up_host(run, state), image)?;
        finish(image).await
    };
    tokio::try_join!(kernel, config).map(drop)
}
