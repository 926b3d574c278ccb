//! Swap off, now and at later boots, wherever it comes from.

use std::path::{Path, PathBuf};

use anyhow::Result;
use okdctl_proto::v1::Change;

use crate::{
    formats::{assignments::value_of, fstab},
    host::{
        Host, Program,
        systemd::{UNIT_DIR, VENDOR_UNIT_DIRS},
    },
    job::Job,
};

const FSTAB: &str = "/etc/fstab";
const ZRAM_CONFIG_DIRS: [&str; 4] = ["/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd"];
const GENERATED_UNIT_DIRS: [&str; 3] =
    ["/run/systemd/generator", "/run/systemd/generator.early", "/run/systemd/generator.late"];

pub struct Area {
    pub device: String,
    pub used_bytes: u64,
}

pub fn active(host: &Host) -> Vec<Area> {
    let area = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, _, _, used_kib, ..] => {
            Some(Area { device: device.into(), used_bytes: used_kib.parse::<u64>().ok()?.saturating_mul(1024) })
        }
        _ => None,
    };
    host.peek("/proc/swaps").lines().filter_map(area).collect()
}

pub fn turn_off_at_boot(job: &Job) -> Result<()> {
    let host = &job.host;
    let fstab = host.read(FSTAB)?.unwrap_or_default();
    let edited = fstab::without_swap(&fstab);
    let units = swap_units(host)?;
    if edited != fstab || !units.is_empty() || !active(host).is_empty() {
        // With fstab's entry gone, systemd would find a swap partition by its type, and hang it on this target.
        job.link(Path::new(UNIT_DIR).join("swap.target"), "/dev/null")?;
    }
    if edited != fstab {
        job.write_file(FSTAB, &edited, None)?;
    }
    for unit in units {
        job.link(Path::new(UNIT_DIR).join(unit), "/dev/null")?;
    }
    Ok(())
}

pub async fn turn_off(job: &Job) -> Result<()> {
    turn_off_at_boot(job)?;
    let areas = active(&job.host);
    for area in &areas {
        job.report(Change::new("swap", &area.device, "turn off"));
    }
    if !areas.is_empty() && !job.check_only {
        job.remember(|log| {
            log.had_swap = true;
            Ok(())
        })?;
        job.run(Program::new("swapoff", ["--all"])).await?;
    }
    Ok(())
}

/// The names of swap units, other than those that fstab gives.
fn swap_units(host: &Host) -> Result<Vec<PathBuf>> {
    let mut names = zram_units(host)?;
    for folder in [UNIT_DIR].iter().chain(&VENDOR_UNIT_DIRS).chain(&GENERATED_UNIT_DIRS) {
        let units = host.list(folder)?.into_iter().filter(|path| path.extension().is_some_and(|kind| kind == "swap"));
        let own = units.filter(|path| value_of(&host.peek(path), "SourcePath").as_deref() != Some(FSTAB));
        names.extend(own.filter_map(|path| Some(PathBuf::from(path.file_name()?))));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// The swap unit that zram-generator would make of each device in its config and its drop-ins.
/// Masking these spares the devices that hold a file system, as emptying the config would not.
fn zram_units(host: &Host) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for folder in ZRAM_CONFIG_DIRS {
        let config = format!("{folder}/zram-generator.conf");
        for path in host.list(format!("{config}.d"))?.into_iter().chain([config.into()]) {
            let text = host.peek(path);
            let numbers =
                text.lines().filter_map(|line| line.trim().strip_prefix("[zram")?.split_once(']')?.0.parse().ok());
            names.extend(numbers.map(|number: u32| PathBuf::from(format!("dev-zram{number}.swap"))));
        }
    }
    Ok(names)
}

/// What else would turn swap on at boot. These are other programs' files, so they are reported and not edited.
pub fn foreign_sources(host: &Host) -> Result<Vec<String>> {
    let has_line = |path: &Path, matches: fn(&str) -> bool| {
        host.peek(path).lines().any(|line| !line.trim_start().starts_with('#') && matches(line))
    };
    let calls_swapon: fn(&str) -> bool = |line| line.split(|c: char| !c.is_alphanumeric()).any(|word| word == "swapon");
    let mut found = Vec::new();

    let links = host.unit_links()?.into_iter().map(|(link, _)| link);
    let services = links.filter(|link| link.extension().is_some_and(|kind| kind == "service"));
    let scripts = ["/etc/rc.local", "/etc/crontab", "/var/spool/cron/root"].map(PathBuf::from);
    for path in services.chain(scripts).chain(host.list("/etc/cron.d")?) {
        let is_swap_service = ["zramswap.service", "dphys-swapfile.service"].iter().any(|name| path.ends_with(name));
        if (is_swap_service && !host.peek(&path).is_empty()) || has_line(&path, calls_swapon) {
            found.push(path);
        }
    }
    let cloud_configs = host.list("/etc/cloud/cloud.cfg.d")?.into_iter().chain(["/etc/cloud/cloud.cfg".into()]);
    found.extend(cloud_configs.filter(|path| has_line(path, |line| line.starts_with("swap:"))));
    if value_of(&host.peek("/etc/waagent.conf"), "ResourceDisk.EnableSwap").as_deref() == Some("y") {
        found.push("/etc/waagent.conf".into());
    }
    Ok(found.iter().map(|path| path.display().to_string()).collect())
}
