//! The OS image, kernel arguments, kernel type and extensions of a CoreOS host, through rpm-ostree.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::machine_config::Spec;
use crate::{apply, run};

const AUTH_FILE: &str = "/run/ostree/auth.json";
const REBASE_RETRY_DELAYS: [u64; 3] = [10, 20, 40];
/// Each extension that the stand-in supports, which is also the name of its one package.
const EXTENSIONS: [&str; 2] = ["sysstat", "usbguard"];

pub fn is_coreos() -> Result<bool> {
    Ok(fs::read_to_string("/etc/os-release")?.lines().any(|line| line == "VARIANT_ID=coreos"))
}

/// Like the real daemon, this starts rpm-ostreed before any file of the config is written.
pub fn initialize() -> Result<()> {
    fs::create_dir_all("/run/ostree")?;
    apply::remove_if_present(Path::new(AUTH_FILE))?;
    symlink("/var/lib/kubelet/config.json", AUTH_FILE)?;
    get_booted_image().map(drop)
}

pub fn run_rpm_ostree(arguments: &[&str]) -> Result<String> {
    run("rpm-ostree", arguments).with_context(|| format!("error running rpm-ostree {}", arguments.join(" ")))
}

fn get_booted_deployment() -> Result<Value> {
    let status: Value = serde_json::from_str(&run_rpm_ostree(&["status", "--json"])?)?;
    let mut deployments = status["deployments"].as_array().into_iter().flatten();
    deployments.find(|deployment| deployment["booted"] == true).cloned().context("no booted deployment found")
}

pub fn get_booted_image() -> Result<String> {
    let deployment = get_booted_deployment()?;
    let reference = deployment["container-image-reference"].as_str().unwrap_or_default();
    Ok(reference.trim_prefix("ostree-unverified-registry:").into())
}

/// Those of the deployment for the next boot.
pub fn get_kernel_arguments() -> Result<Vec<String>> {
    Ok(split_arguments(run_rpm_ostree(&["kargs"])?.trim()).map(String::from).collect())
}

/// At spaces outside double quotes.
pub fn split_arguments(text: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_separator = move |character| {
        is_quoted ^= character == '"';
        character == ' ' && !is_quoted
    };
    text.split(is_separator).filter(|argument| !argument.is_empty())
}

pub fn stage_changes(old: &Spec, new: &Spec) -> Result<()> {
    let has_new_image = old.os_image_url != new.os_image_url;
    let has_new_kernel = old.get_kernel_type() != new.get_kernel_type();
    let has_new_arguments = old.kernel_arguments != new.kernel_arguments;
    if !has_new_image && !has_new_kernel && !has_new_arguments && old.extensions == new.extensions {
        return Ok(());
    }
    let stage = || {
        if has_new_image && get_booted_image()? != new.os_image_url {
            rebase(&new.os_image_url)?;
        }
        if has_new_arguments {
            // It appends without looking at the arguments that the deployment has.
            let deleted =
                old.split_kernel_arguments().into_iter().map(|argument| format!("--delete-if-present={argument}"));
            let appended = new.split_kernel_arguments().into_iter().map(|argument| format!("--append={argument}"));
            let options: Vec<_> = deleted.chain(appended).collect();
            run_rpm_ostree(&["kargs"].into_iter().chain(options.iter().map(String::as_str)).collect::<Vec<_>>())?;
        }
        stage_packages(new)
    };
    run_rpm_ostree(&["cleanup", "-p"])?;
    stage().or_else(|error| run_rpm_ostree(&["cleanup", "-p"]).and(Err(error)))
}

pub fn rebase(image: &str) -> Result<()> {
    eprintln!("I Updating OS to layered image {image:?}");
    let attempt = || run_rpm_ostree(&["rebase", "--experimental", &format!("ostree-unverified-registry:{image}")]);
    for delay in REBASE_RETRY_DELAYS {
        let Err(error) = attempt() else { return Ok(()) };
        eprintln!("W Failed to update OS to {image} (will retry): {error:#}");
        std::thread::sleep(Duration::from_secs(delay));
    }
    attempt().map(drop).with_context(|| format!("failed to update OS to {image} after retries"))
}

fn stage_packages(spec: &Spec) -> Result<()> {
    if let Some(unknown) = spec.extensions.iter().find(|name| !EXTENSIONS.contains(&name.as_str())) {
        bail!("invalid extensions found: [{unknown}]");
    }
    let booted = get_booted_deployment()?;
    let is_installed =
        |name: &str| booted["requested-packages"].as_array().is_some_and(|all| all.contains(&name.into()));
    match (spec.get_kernel_type(), is_installed("kernel-rt-core")) {
        ("realtime", false) => run_rpm_ostree(&["override", "remove", "kernel", "--install", "kernel-rt-core"])?,
        ("default", true) => run_rpm_ostree(&["override", "reset", "kernel", "--uninstall", "kernel-rt-core"])?,
        ("realtime" | "default", _) => String::new(),
        (other, _) => bail!("unhandled kernel type {other}"),
    };
    for name in EXTENSIONS {
        let is_requested = spec.extensions.iter().any(|extension| extension == name);
        if is_requested != is_installed(name) {
            run_rpm_ostree(&["update", if is_requested { "--install" } else { "--uninstall" }, name])?;
        }
    }
    Ok(())
}
