//! Stages the pool's OS image and kernel arguments on a CoreOS host, so that firstboot finds nothing to reboot for.

use anyhow::Result;
use okdctl_proto::{
    ignition::{FIRSTBOOT_UNIT, Ignition, MCD_PULL_UNIT},
    v1::{Change, StageOs},
};

use super::{config, mcd, parse_all};
use crate::{
    formats::machine_config::EncapsulatedConfig,
    host::{ostree::Deployments, systemd::systemctl},
    job::Job,
};

/// Returns what is left to firstboot, which then reboots the host a second time.
pub async fn perform(job: &Job, request: &StageOs) -> Result<Vec<String>> {
    let config = config::load(job, request.config.as_ref()).await?;
    let desired = EncapsulatedConfig::extract(&config)?;
    mcd::wait_for_exit(job).await;
    let Deployments { booted, pending } = job.host.get_deployments().await?;
    // The daemon discards a pending deployment, and starts from the booted one.
    let appended = desired.list_missing_arguments(&booted.kernel_arguments);
    let next_arguments = [&booted.kernel_arguments[..], &appended].concat();
    let next = pending.as_ref().unwrap_or(&booted);

    // A deployment that was staged for another config may have too many arguments, which nothing later would notice.
    if !next.has_image(&desired.os_image) || next.kernel_arguments != next_arguments {
        if is_firstboot_running(job).await? {
            return Ok(vec!["the OS update that it is running already".into()]);
        }
        if let Some(pending) = &pending {
            job.report(Change::new("os", "pending deployment", format!("discard {}", pending.origin)));
        }
        if !booted.has_image(&desired.os_image) {
            job.report(Change::new("os", "image", format!("{} -> {}", booted.origin, desired.os_image)));
        }
        if !appended.is_empty() {
            let summary = format!("{} -> {}", booted.kernel_arguments.join(" "), next_arguments.join(" "));
            job.report(Change::new("os", "kernel arguments", summary));
        }
        if !job.check_only {
            run_daemon(job, request, &config, &desired.serialize_for_once_from(&appended)?).await?;
        }
    }
    // Once-from stores its reduced input there. The DaemonSet's daemon must not take that for the node's config.
    if !job.check_only {
        job.host.remove(mcd::CURRENT_CONFIG)?;
    }

    let extensions = (!desired.extensions.is_empty()).then(|| format!("extensions {}", desired.extensions.join(" ")));
    let kernel_type = desired.kernel_type.as_ref().map(|kernel_type| format!("kernel type {kernel_type}"));
    let order = (!desired.matches_arguments(&next_arguments)).then(|| "the order of the kernel arguments".into());
    Ok([extensions, kernel_type, order].into_iter().flatten().collect())
}

/// It runs when the host has rebooted since its config was written.
async fn is_firstboot_running(job: &Job) -> Result<bool> {
    let units = parse_all(&[MCD_PULL_UNIT.into(), FIRSTBOOT_UNIT.into()])?;
    Ok(job.host.unit_statuses(&units).await?.iter().any(|unit| unit.has_job))
}

async fn run_daemon(job: &Job, request: &StageOs, config: &Ignition, input: &[u8]) -> Result<()> {
    // With Secure Boot, the daemon may pull the OS image itself, to update the bootloader.
    let container =
        mcd::Container { release: request.release.parse()?, image: request.image.parse()?, uses_proxy: true };
    // rpm-ostreed pulls the image. It started before the config gave it a drop-in with the cluster's proxy.
    job.host.reload_units().await?;
    job.run(systemctl("try-restart", "rpm-ostreed.service")).await?;
    // Upstream's firstboot does this on the old OS, which will not be booted again.
    let firstboot = config.units.iter().find(|unit| &*unit.name == FIRSTBOOT_UNIT);
    if firstboot.and_then(|unit| unit.contents.as_ref()).is_some_and(|text| text.contains("--persist-nics")) {
        container.persist_interface_names(job).await?;
    }
    container.run_once_from(job, &request.node_name.parse()?, input).await
}
