//! Compares the host with a MachineConfig.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::apply::UNITS;
use crate::ignition::Config;
use crate::machine_config::Spec;
use crate::os;

const FILE_TYPE_REGULAR: u32 = 0o100_000;
/// The daemon rewrites these from the ControllerConfig.
const IGNORED_PATHS: [&str; 2] = ["/etc/kubernetes/kubelet-ca.crt", "/etc/mco/internal-registry-pull-secret.json"];

pub fn validate_os(spec: &Spec) -> Result<()> {
    let booted = os::get_booted_image()?;
    ensure!(booted == spec.os_image_url, "expected target osImageURL {:?}, have {booted:?}", spec.os_image_url);
    let actual = os::get_kernel_arguments()?;
    let mut missing = spec.split_kernel_arguments();
    missing.retain(|expected| !actual.iter().any(|argument| argument == expected));
    ensure!(missing.is_empty(), "missing expected kernel arguments: [{}]", missing.join(" "));
    Ok(())
}

/// The files, units and drop-ins that have contents.
pub fn validate_files(config: &Config) -> Result<()> {
    for file in config.storage.files.iter().filter(|file| !IGNORED_PATHS.contains(&file.path.as_str())) {
        validate_file(&file.path, &file.decode()?, file.mode.unwrap_or(0o644))?;
    }
    for unit in config.systemd.units.iter().filter(|unit| unit.mask != Some(true)) {
        let drop_ins = unit.dropins.iter().map(|drop_in| (format!("{}.d/{}", unit.name, drop_in.name), drop_in));
        for (name, entry) in drop_ins.chain([(unit.name.clone(), unit)]) {
            if let Some(contents) = entry.get_contents() {
                validate_file(&format!("{UNITS}/{name}"), contents.as_bytes(), 0o644)?;
            }
        }
    }
    Ok(())
}

pub fn validate_enablement(config: &Config) -> Result<()> {
    let units = config.systemd.units.iter().filter(|unit| unit.get_contents().is_some() && unit.mask != Some(true));
    let expected: Vec<_> = units.filter_map(|unit| Some((&unit.name, unit.enabled?))).collect();
    let output = Command::new("systemctl").arg("is-enabled").args(expected.iter().map(|(name, _)| name)).output()?;
    for ((name, is_enabled), actual) in expected.iter().zip(String::from_utf8(output.stdout)?.lines()) {
        let is_wrong = if *is_enabled { matches!(actual, "disabled" | "masked") } else { actual == "enabled" };
        ensure!(!is_wrong, "unit {name:?} expected enabled={is_enabled}, but systemd reports {actual:?}");
    }
    Ok(())
}

fn validate_file(path: &str, contents: &[u8], mode: u32) -> Result<()> {
    let actual_mode = fs::symlink_metadata(path).with_context(|| format!("could not stat file {path:?}"))?.mode();
    ensure!(actual_mode == FILE_TYPE_REGULAR | mode, "mode mismatch for file: {path:?}; expected: {mode:#o}");
    ensure!(fs::read(path)? == contents, "content mismatch for file {path:?}");
    Ok(())
}
