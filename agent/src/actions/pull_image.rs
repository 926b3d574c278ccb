//! `podman pull`, with the cluster's pull secret and proxy, and TLS verified.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use okdctl_proto::{
    ignition::{PROXY_FILE, PULL_SECRET},
    names::{ImageRef, Word},
    v1::{Change, Proxy, PullImage},
};

use super::{apply_config::MADE_ALONG_THE_WAY, config};
use crate::{
    fault::KnownFault,
    formats::assignments,
    host::{Host, Program},
    job::Job,
};

const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
/// podman exits with 125 whatever went wrong, so only its words tell what trying again cannot mend.
const LASTING_FAULTS: [&str; 11] = [
    "unauthorized",
    "authentication required",
    "invalid username/password",
    "denied",
    "manifest unknown",
    "name unknown",
    "x509",
    "no image found in",
    "no space left",
    "rejected by policy",
    "registries configuration",
];

/// Returns the image that was asked for, or its component.
pub async fn perform(job: &Job, request: &PullImage) -> Result<String> {
    let image: ImageRef = request.image.parse()?;
    let component =
        Some(&request.component).filter(|name| !name.is_empty()).map(|name| name.parse::<Word>()).transpose()?;
    if job.check_only || (request.if_missing && is_stored(&job.host, &image)) {
        plan(job, &image);
        component.inspect(|name| job.report(Change::new("image", format!("the release's {name}"), "pull")));
        return Ok(image.to_string());
    }
    let (own_secret, proxy) = match &request.config {
        Some(source) => {
            let config = config::load(job, Some(source)).await?;
            (
                config.text(PULL_SECRET).unwrap_or_default().into(),
                proxy_environment(assignments::parse(config.text(PROXY_FILE).unwrap_or_default())),
            )
        }
        None => {
            let Proxy { http, https, no_proxy } = request.proxy.clone().unwrap_or_default();
            (
                job.host.peek(PULL_SECRET),
                proxy_environment([("http_proxy", http), ("https_proxy", https), ("no_proxy", no_proxy)].into_iter()),
            )
        }
    };
    let secret = [&request.pull_secret, &own_secret].into_iter().find(|secret| !secret.is_empty());
    let secret = secret.with_context(|| {
        format!("the pull secret {PULL_SECRET} is missing, and none came by --pull-secret or an inventory")
    })?;
    job.remember(|log| MADE_ALONG_THE_WAY.iter().try_for_each(|path| log.keep_path(&job.host, path.as_ref())))?;
    let auth_file = job.host.temporary_secret("auth-", secret.as_bytes())?;

    let retry_timeout = if request.single_attempt { Duration::ZERO } else { RETRY_TIMEOUT };
    pull(job, &image, auth_file.path(), &proxy, retry_timeout).await?;
    let Some(component) = component else { return Ok(image.to_string()) };
    let lookup = Program::new("podman", ["run", "--rm", "--net=none", "--pull=never", &image, "image", &component]);
    let found: ImageRef = job.run(lookup).await?.trim().parse().context("the release image's answer")?;
    pull(job, &found, auth_file.path(), &proxy, retry_timeout).await?;
    Ok(found.to_string())
}

async fn pull(
    job: &Job,
    image: &ImageRef,
    auth_file: &Path,
    proxy: &[(String, String)],
    retry_timeout: Duration,
) -> Result<()> {
    plan(job, image);
    let arguments = ["pull", "--tls-verify=true", &format!("--authfile={}", auth_file.display()), image];
    let program = Program { environment: proxy.into(), ..Program::new("podman", arguments) };
    let attempt = async || {
        job.say("waiting for podman pull");
        job.host.run_watching(&program, |line| job.say(line)).await?.ok().map(drop).map_err(|fault| {
            let output = fault.output.join("\n").to_lowercase();
            KnownFault { is_passing: !LASTING_FAULTS.iter().any(|words| output.contains(words)), ..fault }.into()
        })
    };
    job.retrying(retry_timeout, attempt).await.with_context(|| format!("cannot pull {image}"))
}

fn plan(job: &Job, image: &ImageRef) {
    if !is_stored(&job.host, image) {
        job.report(Change::new("image", image, "pull"));
    }
}

/// Read from podman's index, because asking podman would create its storage, even in a dry run.
fn is_stored(host: &Host, image: &ImageRef) -> bool {
    host.peek("/var/lib/containers/storage/overlay-images/images.json").contains(&format!("\"{image}\""))
}

/// In both spellings, so that none of the agent's own variables outranks the cluster's.
fn proxy_environment<'a>(variables: impl Iterator<Item = (&'a str, String)>) -> Vec<(String, String)> {
    variables
        .filter(|(key, _)| ["http_proxy", "https_proxy", "no_proxy"].contains(&&*key.to_lowercase()))
        .flat_map(|(key, value)| [(key.to_lowercase(), value.clone()), (key.to_uppercase(), value)])
        .collect()
}
