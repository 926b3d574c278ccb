//! Writes a config's files and units. Nothing is started, and nothing is rolled back.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

use crate::ignition::{Config, File, Unit};
use crate::{Release, run};

pub const UNITS: &str = "/etc/systemd/system";

pub fn write_config(config: &Config, release: Release) -> Result<()> {
    write_files(&config.storage.files)?;
    write_units(&config.systemd.units, release)
}

pub fn remove_dropped_paths(old: &Config, new: &Config) -> Result<()> {
    let list_paths = |config: &Config| {
        let mut paths: BTreeSet<_> = config.storage.files.iter().map(|file| file.path.clone()).collect();
        for unit in &config.systemd.units {
            paths.insert(format!("{UNITS}/{}", unit.name));
            paths.extend(unit.dropins.iter().map(|drop_in| format!("{UNITS}/{}.d/{}", unit.name, drop_in.name)));
        }
        paths
    };
    list_paths(old).difference(&list_paths(new)).try_for_each(|path| remove_if_present(Path::new(path)))
}

fn write_files(files: &[File]) -> Result<()> {
    for file in files {
        eprintln!("I Writing file {:?}", file.path);
        let contents = file.decode().with_context(|| format!("could not decode file {:?}", file.path))?;
        replace(Path::new(&file.path), &contents, file.mode.unwrap_or(0o644))?;
    }
    Ok(())
}

fn write_units(units: &[Unit], release: Release) -> Result<()> {
    let is_installed = |unit: &Unit| {
        [UNITS, "/usr/lib/systemd/system"].iter().any(|directory| Path::new(directory).join(&unit.name).exists())
    };
    for unit in units {
        write_unit(unit)?;
        if unit.enabled.is_none()
            && let Err(error) = run("systemctl", &["preset", &unit.name])
        {
            eprintln!("I Could not reset unit preset for {}, skipping: {error}", unit.name);
        }
    }
    for (verb, is_enabled) in [("enable", true), ("disable", false)] {
        let mut arguments = vec![verb];
        // Before release 4.20, a unit that is not installed is fatal.
        let selected =
            units.iter().filter(|unit| unit.enabled == Some(is_enabled) && (release < (4, 20) || is_installed(unit)));
        arguments.extend(selected.map(|unit| unit.name.as_str()));
        if arguments.len() > 1 {
            run("systemctl", &arguments).with_context(|| format!("could not {verb} units"))?;
        }
    }
    Ok(())
}

fn write_unit(unit: &Unit) -> Result<()> {
    for drop_in in &unit.dropins {
        let path = Path::new(UNITS).join(format!("{}.d/{}", unit.name, drop_in.name));
        match drop_in.contents.as_deref() {
            None | Some("") => remove_if_present(&path)?,
            Some(contents) => replace(&path, contents.as_bytes(), 0o644)?,
        }
    }
    let path = Path::new(UNITS).join(&unit.name);
    if unit.mask == Some(true) {
        remove_if_present(&path)?;
        symlink("/dev/null", path)?;
    } else if let Some(contents) = unit.get_contents() {
        eprintln!("I Writing systemd unit {:?}", unit.name);
        replace(&path, contents.as_bytes(), 0o644)?;
    }
    Ok(())
}

pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || -> Result<()> {
        let directory = path.parent().context("it is the root")?;
        fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(contents)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        Ok(file.persist(path)?.sync_all()?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
