//! Makes the host what an undo log says that it was.

use std::path::Path;

use anyhow::Result;
use okdctl_proto::v1::Change;

use super::{apply_config::MADE_ALONG_THE_WAY, selinux, sysctl, trust};
use crate::{
    host::{
        Entry, Program,
        systemd::{UNIT_DIR, is_dependency_folder, systemctl},
    },
    job::Job,
    undo::{Original, UndoLog, links_of},
};

/// Goes on past what it cannot put back, and returns a line for each such thing. With them comes an error if the disk
/// refused a file: the log then holds the only copy of that, and must be kept.
pub async fn put_back(job: &Job, log: &UndoLog) -> Result<(Vec<String>, Result<()>)> {
    let mut left = Vec::new();
    let mut note = |result: Result<()>| left.extend(result.err().map(|error| format!("{error:#}")));
    let run = async |change: Change, program: Program| {
        if job.plan(change) { job.run(program).await.map(drop) } else { Ok(()) }
    };

    for (unit, _) in log.was_running.iter().filter(|(_, was_running)| !**was_running) {
        note(run(Change::new("unit", unit, "stop"), systemctl("stop", unit)).await);
    }
    // Before the files: of a path that both know, theirs is the earlier state.
    put_back_links(job, log)?;
    // Backwards, so that a folder comes after what is in it.
    let mut is_whole = Ok(());
    for (path, original) in log.paths.iter().rev() {
        match put_back_path(job, path, original) {
            Err(error) if error.is::<std::io::Error>() => is_whole = Err(error),
            other => note(other),
        }
    }
    if !job.check_only && *log != UndoLog::default() {
        let folders = job.host.list(UNIT_DIR)?.into_iter().filter(|path| is_dependency_folder(path));
        for folder in
            folders.filter(|folder| log.link_folders.as_ref().is_some_and(|earlier| !earlier.contains(folder)))
        {
            if job.host.list(&folder)?.is_empty() {
                note(job.host.remove(folder));
            }
        }
        note(job.host.reload_units().await);
        if log.paths.keys().any(|path| path.starts_with(okdctl_proto::ignition::ANCHORS)) {
            note(trust::extract(job).await);
        }
    }
    for (key, value) in &log.sysctls {
        if job.plan(Change::new("sysctl", key, format!("back to {value}"))) {
            note(job.host.overwrite(sysctl::live_path(key), value));
        }
    }
    if log.selinux_booleans.keys().filter(|name| job.plan(Change::new("selinux", name, "put back"))).count() > 0 {
        note(selinux::store(job, &log.selinux_booleans).await);
    }
    if let Some(profile) = &log.tuned_profile {
        let arguments = if profile.is_empty() {
            vec!["off"]
        } else {
            ["profile"].into_iter().chain(profile.split_whitespace()).collect()
        };
        note(run(Change::new("tuned", profile, "put back"), Program::new("tuned-adm", arguments)).await);
    }
    if log.had_swap {
        note(run(Change::new("swap", "swap.target", "turn on"), systemctl("restart", "swap.target")).await);
    }
    for (unit, _) in log.was_running.iter().filter(|(_, was_running)| **was_running) {
        note(run(Change::new("unit", unit, "start"), systemctl("start", unit)).await);
    }
    if !log.installed_packages.is_empty() {
        left.push(format!(
            "installed packages stay: {}",
            log.installed_packages.iter().cloned().collect::<Vec<_>>().join(", ")
        ));
    }
    Ok((left, is_whole))
}

fn put_back_links(job: &Job, log: &UndoLog) -> Result<()> {
    let (host, links) = (&job.host, job.host.unit_links()?);
    for (unit, earlier) in &log.unit_links {
        let now = links_of(unit, &links);
        if now != *earlier
            && job.plan(Change::new("unit", unit, if earlier.is_empty() { "disable" } else { "enable as before" }))
        {
            now.keys().filter(|link| !earlier.contains_key(*link)).try_for_each(|link| host.remove(link))?;
            for (link, target) in earlier {
                job.host.make_parent(link)?;
                host.replace_link(link, target)?;
            }
        }
    }
    Ok(())
}

fn put_back_path(job: &Job, path: &Path, original: &Original) -> Result<()> {
    let (host, name) = (&job.host, path.display());
    let (now, earlier) = (host.entry(path)?, original.content()?);
    let content = if matches!(now, Entry::File { .. }) { host.read(path)? } else { None };
    if now == original.entry && content.as_ref().is_none_or(|content| *content == earlier) {
        return Ok(());
    }
    if content.map_or(Ok(false), |content| original.is_edited(&content))? {
        let Entry::File { mode, owner } = original.entry else {
            anyhow::bail!("{name} stays: it was edited after okdctl made it")
        };
        let beside = format!("{name}.before-okdctl");
        if !job.check_only {
            host.replace(&beside, &earlier, mode, Some(owner))?;
        }
        anyhow::bail!("{name} stays: it was edited after okdctl changed it; the earlier content is in {beside}");
    }
    if !job.plan(Change::new("file", &name, if original.entry == Entry::Absent { "remove" } else { "put back" })) {
        return Ok(());
    }
    match (&original.entry, now) {
        (Entry::Absent, Entry::Directory { .. }) if MADE_ALONG_THE_WAY.iter().any(|own| path == Path::new(own)) => {
            let mounts = host.remove_tree(path)?;
            anyhow::ensure!(mounts.is_empty(), "{name} stays: it holds a mount");
            Ok(())
        }
        (Entry::Absent, Entry::Directory { .. }) if !host.list(path)?.is_empty() => {
            anyhow::bail!("{name} stays: it is not empty")
        }
        (Entry::Absent, _) => host.remove(path),
        (Entry::Directory { mode }, _) => host.make_directory(path, *mode),
        (Entry::Link { target }, _) => job.host.make_parent(path).and_then(|()| host.replace_link(path, target)),
        (Entry::File { mode, owner }, _) => {
            job.host.make_parent(path).and_then(|()| host.replace(path, &earlier, *mode, Some(*owner)))
        }
    }
}
