//! `firstboot-complete-machineconfig`: brings a CoreOS host to the encapsulated MachineConfig.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::machine_config::MachineConfig;
use crate::{ENCAPSULATED, Release, os, reboot};

pub fn retry_until_complete(release: Release) {
    while let Err(error) = complete_config(release) {
        eprintln!("W error: {error:#}\nI Sleeping 1 minute for retry");
        std::thread::sleep(Duration::from_mins(1));
    }
}

fn complete_config(release: Release) -> Result<()> {
    let new = MachineConfig::parse(&fs::read(ENCAPSULATED).context(ENCAPSULATED)?)?;
    // The host is assumed to have no extensions and the default kernel. Arguments are compared with whole entries, in
    // order, and with duplicates.
    let mut old = MachineConfig::create_empty();
    old.spec.os_image_url = os::get_booted_image()?;
    old.spec.kernel_arguments = os::get_kernel_arguments()?;
    old.spec.kernel_arguments.retain(|argument| new.spec.kernel_arguments.contains(argument));
    let differences = [
        ("osUpdate", old.spec.os_image_url != new.spec.os_image_url),
        ("kargs", old.spec.kernel_arguments != new.spec.kernel_arguments),
        ("kernelType", new.spec.get_kernel_type() != "default"),
        ("extensions", !new.spec.extensions.is_empty()),
    ];
    let names = format!("from {} to {}", old.metadata.name, new.metadata.name);
    if differences.iter().all(|(_, differs)| !differs) {
        eprintln!("I skipping reboot since no changes were detected {names}");
        return Ok(fs::remove_file(ENCAPSULATED)?);
    }
    let fields = differences.map(|(name, differs)| format!("{name}:{differs}")).join(" ");
    eprintln!("I Changes detected {names}: &{{{fields}}}");
    new.apply_over(&old, release)?;
    fs::rename(ENCAPSULATED, format!("{ENCAPSULATED}.bak"))?;
    reboot()
}
