//! The DaemonSet's daemon: validates the node, monitors it for drift, and applies its `desiredConfig`.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::api::{Annotations, Client};
use crate::machine_config::{CURRENT_CONFIG, MachineConfig};
use crate::{ENCAPSULATED, Release, os, reboot, validation};

const INITIAL_ANNOTATIONS: &str = "/etc/machine-config-daemon/node-annotations.json";
const INITIAL_ANNOTATIONS_BACKUP: &str = "/etc/machine-config-daemon/node-annotation.json.bak";
/// The real daemon has watches, and polls a drain request every 10 s.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub fn run(client: &Client, release: Release) -> Result<()> {
    loop {
        let Err(error) = validate_at_start(client, release).and_then(|current| monitor_node(client, &current, release));
        let reason = format!("{error:#}");
        eprintln!("E Marking Degraded due to: {reason:?}");
        // If the API server is the cause, the next attempt reports it.
        let _ = client.set_annotations(&[("state", "Degraded"), ("reason", &reason)]);
        sleep(POLL_INTERVAL);
    }
}

/// Returns the config that the node has.
fn validate_at_start(client: &Client, release: Release) -> Result<MachineConfig> {
    if fs::rename(ENCAPSULATED, format!("{ENCAPSULATED}.bak")).is_ok() {
        eprintln!("W Failed to complete machine-config-daemon-firstboot before joining cluster!");
    }
    let mut annotations = client.get_annotations()?;
    if annotations.get("currentConfig").is_empty() {
        // These include the state Done, before anything is validated.
        let initial = serde_json::from_slice(&fs::read(INITIAL_ANNOTATIONS).context(INITIAL_ANNOTATIONS)?)?;
        annotations = client.set_annotations(&Annotations::from_json(&initial).list_entries())?;
    }
    let mut current = client.get_machine_config(annotations.get("currentConfig"))?;
    let (is_coreos, is_bootstrapping) = (os::is_coreos()?, Path::new(INITIAL_ANNOTATIONS).exists());
    if is_coreos {
        os::run_rpm_ostree(&["cleanup", "-r"])?;
    }
    if is_bootstrapping {
        if is_coreos && os::get_booted_image()? != current.spec.os_image_url {
            os::rebase(&current.spec.os_image_url)?;
            reboot_and_wait()?;
        }
        fs::rename(INITIAL_ANNOTATIONS, INITIAL_ANNOTATIONS_BACKUP)?;
    } else if let Ok(text) = fs::read(CURRENT_CONFIG) {
        let on_disk = MachineConfig::parse(&text)?;
        if on_disk.metadata.name != current.metadata.name {
            current = on_disk;
        }
    }

    let name = &current.metadata.name;
    let validate = || {
        let config = current.parse_ignition(release)?;
        if is_coreos {
            validation::validate_os(&current.spec)?;
        }
        validation::validate_files(&config)?;
        validation::validate_enablement(&config)
    };
    validate().with_context(|| format!("unexpected on-disk state validating against {name}"))?;
    eprintln!("I Validated on-disk state");
    if is_bootstrapping {
        current.store_as_current()?;
    }
    if name == annotations.get("desiredConfig") {
        request_drain_state(client, &format!("uncordon-{name}"))?;
        client.set_annotations(&[("state", "Done"), ("currentConfig", name), ("reason", "")])?;
    }
    Ok(current)
}

fn monitor_node(client: &Client, current: &MachineConfig, release: Release) -> Result<!> {
    let (name, config) = (&current.metadata.name, current.parse_ignition(release)?);
    loop {
        validation::validate_files(&config)
            .with_context(|| format!("unexpected on-disk state validating against {name}"))?;
        // An informer's cache outlasts an outage of the API server.
        if let Ok(annotations) = client.get_annotations()
            && annotations.get("desiredConfig") != name
        {
            update_node(client, current, &client.get_machine_config(annotations.get("desiredConfig"))?, release)?;
        }
        sleep(POLL_INTERVAL);
    }
}

/// Every change drains and reboots: the stand-in has no node disruption policy.
fn update_node(client: &Client, current: &MachineConfig, desired: &MachineConfig, release: Release) -> Result<()> {
    if let Err(error) = desired.check_reconcilable(current) {
        return client.set_annotations(&[("state", "Unreconcilable"), ("reason", &error.to_string())]).map(drop);
    }
    client.set_annotations(&[("state", "Working")])?;
    request_drain_state(client, &format!("drain-{}", desired.metadata.name))?;
    desired.apply_over(current, release)?;
    reboot_and_wait()?
}

/// Returns when the drain controller has answered.
fn request_drain_state(client: &Client, request: &str) -> Result<()> {
    client.set_annotations(&[("desiredDrain", request)])?;
    loop {
        sleep(POLL_INTERVAL);
        if client.get_annotations().is_ok_and(|annotations| annotations.get("lastAppliedDrain") == request) {
            return Ok(());
        }
    }
}

fn reboot_and_wait() -> Result<!> {
    reboot()?;
    loop {
        std::thread::park();
    }
}
