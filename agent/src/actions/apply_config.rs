//! Applies an Ignition config with the cluster's own machine-config-daemon.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use okdctl_proto::{
    ignition::{File, Ignition, is_needed_for_a_pull, list_ignition_only_sections},
    names::UnitName,
    v1::{ApplyConfig, Change},
};

use super::{config, mcd};
use crate::{
    facts,
    formats::{
        assignments::{self, append_lines},
        machine_config::{ENCAPSULATED_CONFIG, EncapsulatedConfig},
    },
    host::{
        Entry, Host,
        systemd::{UNIT_DIR, is_dependency_folder, is_running, systemctl},
    },
    job::Job,
    undo::links_of,
};

/// The daemon, podman and the kubelet fill these by themselves. One that a join brought about goes whole.
pub const MADE_ALONG_THE_WAY: [&str; 4] =
    ["/etc/machine-config-daemon", "/etc/kubernetes", "/etc/cni", "/etc/containers/networks"];
pub const HOLD_FILE: &str = "00-okdctl-hold.conf";
const CORE_HOME: &str = "/home/core";

pub fn hold_drop_in(unit: &UnitName) -> PathBuf {
    Path::new(UNIT_DIR).join(format!("{unit}.d/{HOLD_FILE}"))
}

pub async fn perform(job: &Job, request: &ApplyConfig) -> Result<()> {
    let container =
        mcd::Container { release: request.release.parse()?, image: request.image.parse()?, uses_proxy: false };
    let node_name = request.node_name.parse()?;
    let config = &*config::load(job, request.config.as_ref()).await?;
    let is_coreos = facts::is_coreos(&job.host);
    mcd::wait_for_exit(job).await;
    if !request.hold_unit.is_empty() {
        // The preflight checks read the pool earlier, and it may have changed since.
        let sections = list_ignition_only_sections(&config.raw, is_coreos)?;
        ensure!(sections.is_empty(), "the served config has {}, which only Ignition applies", sections.join(", "));
        hold(job, &request.hold_unit.parse()?).await?;
    }
    let paths = plan(job, config, is_coreos, !request.hold_unit.is_empty())?;
    if !job.check_only {
        job.remember(|log| {
            paths
                .iter()
                .map(PathBuf::as_path)
                .chain(MADE_ALONG_THE_WAY.map(Path::new))
                .try_for_each(|path| log.keep_path(&job.host, path))?;
            log.keep_unit_links(&job.host, config.units.iter().map(|unit| &unit.name))
        })?;
        // On CoreOS, a unit that is not installed comes with the rebase.
        let input = config
            .for_daemon(|path, file| whole(&job.host, path, file), |unit| !is_coreos || job.host.has_unit_file(unit))?;
        // A failed run leaves files too.
        paths.iter().for_each(|path| job.schedule_relabel(path));
        let result = container.run_once_from(job, &node_name, &input).await;
        let links = job.host.unit_links()?;
        for link in config.units.iter().flat_map(|unit| links_of(&unit.name, &links).into_keys()) {
            link.ancestors().take(2).for_each(|path| job.schedule_relabel(path));
        }
        result?;
        sync(&job.host, &paths)?;
    }
    // A bootstrap host is held for nothing, and has no first boot.
    if is_coreos && !request.hold_unit.is_empty() { prepare_first_boot(job, config) } else { Ok(()) }
}

/// A kubelet with a config and no credential would file bootstrap CSRs without end.
async fn hold(job: &Job, unit: &UnitName) -> Result<()> {
    let drop_in = hold_drop_in(unit);
    let text = format!(
        "# okdctl removes this file when the join goes on.\n[Unit]\nConditionPathExists=!{}\n",
        drop_in.display()
    );
    job.write_file(&drop_in, text.as_bytes(), None)?;
    if job.host.unit_statuses(std::slice::from_ref(unit)).await?.iter().any(is_running)
        && job.plan(Change::new("unit", unit, "stop"))
    {
        job.run(systemctl("stop", unit)).await?;
    }
    Ok(())
}

/// What the file is to hold. An appendix that is there already is not added again.
fn whole(host: &Host, path: &str, file: &File) -> Result<Vec<u8>> {
    let mut content = if file.is_appendix { host.read(path)?.unwrap_or_default() } else { Vec::new() };
    if !content.ends_with(&file.content) {
        content.extend(&file.content);
    }
    Ok(content)
}

/// Reports what the daemon will change, and returns every path that it may write.
fn plan(job: &Job, config: &Ignition, is_coreos: bool, is_first: bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let compare = |path: &str, content: &[u8], mode| {
        job.compare_file(path.as_ref(), content, Some(mode))
            .map(|found| found.into_iter().for_each(|(change, _)| job.report(change)))
    };
    for (path, file) in &config.files {
        paths.push(PathBuf::from(&**path));
        // The dry run of a join has shown the trust step's files already.
        let is_shown = job.check_only && is_first && is_needed_for_a_pull(path);
        if &**path != ENCAPSULATED_CONFIG && !is_shown {
            compare(path, &whole(&job.host, path, file)?, file.mode)?;
        }
    }
    let links = job.host.unit_links()?;
    for unit in &config.units {
        for (path, text) in unit.files()? {
            if !text.is_empty() {
                compare(&path, text.as_bytes(), 0o644)?;
            }
            paths.push(PathBuf::from(&*path));
        }
        let links = links_of(&unit.name, &links);
        let is_masked = links.values().any(|target| target == Path::new("/dev/null"));
        let text = unit
            .contents
            .clone()
            .filter(|text| !text.is_empty())
            .or_else(|| Some(job.host.peek(job.host.unit_path(&unit.name)?)));
        // A unit that names no place to be linked from stays as it is. On CoreOS, the rebase brings the missing ones.
        let can_be_enabled = text.map_or(!is_coreos, |text| {
            assignments::parse(&text).any(|(key, _)| matches!(key, "WantedBy" | "RequiredBy" | "Alias"))
        });
        match (unit.mask, unit.enabled) {
            (Some(true), _) if !is_masked => job.report(Change::new("unit", &unit.name, "mask")),
            (_, Some(true)) if links.is_empty() && can_be_enabled => {
                job.report(Change::new("unit", &unit.name, "enable"))
            }
            (_, Some(false)) if !links.is_empty() && !is_masked => {
                job.report(Change::new("unit", &unit.name, "disable"))
            }
            _ => {}
        }
    }
    Ok(paths)
}

/// Success is journalled next, so a power cut must not be able to take the files back.
fn sync(host: &Host, paths: &[PathBuf]) -> Result<()> {
    let link_folders = host.list(UNIT_DIR)?.into_iter().filter(|path| is_dependency_folder(path)).collect::<Vec<_>>();
    let all: BTreeSet<_> = paths.iter().chain(&link_folders).flat_map(|path| path.ancestors()).collect();
    all.into_iter().try_for_each(|path| host.sync(path))
}

fn prepare_first_boot(job: &Job, config: &Ignition) -> Result<()> {
    job.write_file(ENCAPSULATED_CONFIG, &EncapsulatedConfig::extract(config)?.serialize_for_firstboot()?, Some(0o644))?;
    if config.core_ssh_keys.is_empty() || !job.host.exists(CORE_HOME) {
        return Ok(());
    }
    // Ignition would have written these; neither run of the daemon does.
    let [ssh, folder, keys] =
        [".ssh", ".ssh/authorized_keys.d", ".ssh/authorized_keys.d/ignition"].map(|name| format!("{CORE_HOME}/{name}"));
    if [&ssh, &folder, &keys].iter().any(|path| matches!(job.host.entry(path), Ok(Entry::Link { .. }))) {
        job.warn(&format!("{ssh} holds a link, which root must not follow, so the cluster's SSH keys are not written"));
        return Ok(());
    }
    job.directory(&ssh, Some(0o700))?;
    job.directory(&folder, Some(0o700))?;
    job.edit_file(&keys, 0o600, |text| {
        append_lines(text.into(), config.core_ssh_keys.iter().filter(|key| !text.contains(*key)).cloned())
    })?;
    if job.check_only {
        Ok(())
    } else {
        [ssh, folder, keys].iter().try_for_each(|path| job.host.give_to_owner_of(path, CORE_HOME))
    }
}
