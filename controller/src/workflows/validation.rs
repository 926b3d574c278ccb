//! What a request must be, whichever nodes it names.

use anyhow::{Context, Result, bail, ensure};
use okdctl_proto::{
    names::{HostPath, ImageRef, LabelKey, LabelValue, SimpleName, Taint},
    selector::Selector,
    v1::{Join, Remove, SecretInputs, Spec, Target, spec::Work},
};

use super::profile;
use crate::{
    Controller, checks,
    cluster::{ROLE_PREFIX, is_control_plane_role},
};

/// Refuses a request that no node could make right, before it becomes an operation.
pub fn validate(controller: &Controller, spec: &Spec, secrets: &SecretInputs, targets: &[Target]) -> Result<()> {
    checks::validate_ids(spec.ignore_checks.iter().map(String::as_str))?;
    if let Some(profile) = profile::given(controller, spec, secrets)? {
        checks::validate_ids(profile.ignore_checks.iter().map(|id| &**id))?;
    }
    if !secrets.pull_secret.is_empty() {
        let is_auth_file =
            serde_json::from_str::<serde_json::Value>(&secrets.pull_secret).is_ok_and(|json| json["auths"].is_object());
        ensure!(is_auth_file, "the pull secret is not JSON with an \"auths\" object");
    }
    for target in targets {
        validate_source(&target.pool, &target.mcs_url).with_context(|| target.name.clone())?;
    }
    match spec.work.as_ref().context("this controller does not know that kind of operation: update it")? {
        Work::Join(options) | Work::Check(options) => validate_join(options),
        Work::Upgrade(drain) | Work::Reboot(drain) | Work::Remove(Remove { drain: Some(drain), .. }) => {
            drain.pod_selector.parse::<Selector>().map(drop).context("--pod-selector")
        }
        Work::Configure(_) if spec.profile.is_empty() && secrets.profile.is_empty() => {
            bail!("give a profile, with --file or --profile")
        }
        Work::Install(options) => {
            Some(&options.pause_image)
                .filter(|image| !image.is_empty())
                .map(|image| image.parse::<ImageRef>())
                .transpose()?;
            Some(&options.storage_device)
                .filter(|device| !device.is_empty())
                .map(|device| device.parse::<HostPath>())
                .transpose()?;
            Ok(())
        }
        Work::Configure(_) | Work::Recover(_) | Work::Remove(_) => Ok(()),
    }
}

fn validate_join(options: &Join) -> Result<()> {
    ensure!(!(options.stage && options.replace), "--replace deletes the old Node, so it cannot be staged");
    for (key, value) in &options.labels {
        value.parse::<LabelValue>()?;
        if key.parse::<LabelKey>()?.strip_prefix(ROLE_PREFIX).is_some_and(is_control_plane_role) {
            bail!("the label {key} would put a worker in the control plane");
        }
    }
    options.taints.iter().try_for_each(|taint| taint.parse::<Taint>().map(drop))?;
    validate_source(&options.pool, &options.mcs_url)
}

fn validate_source(pool: &str, mcs_url: &str) -> Result<()> {
    if !pool.is_empty() {
        pool.parse::<SimpleName>()?;
    }
    if !mcs_url.is_empty() {
        let url: http::Uri = mcs_url.parse().with_context(|| format!("{mcs_url:?} is not a URL"))?;
        ensure!(url.scheme_str() == Some("https"), "{mcs_url} must be an https URL: the config holds credentials");
        ensure!(
            url.authority().is_some_and(|host| !host.as_str().contains('@')),
            "the MCS takes no user name or password"
        );
        ensure!(
            (url.path() == "/" && url.query().is_none()) || url.path().starts_with("/config/"),
            "{mcs_url} must be a server, or end in /config/POOL"
        );
    }
    Ok(())
}
