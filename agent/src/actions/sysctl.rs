//! Kernel settings, live and at later boots.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use anyhow::{Context, Result};
use okdctl_proto::{
    names::{Line, SysctlKey},
    profile::SYSCTL_FILE as FILE,
    v1::Change,
};

use crate::{formats::assignments, host::Host, job::Job};

/// Of two files with one name, the one in the later folder counts.
const FOLDERS: [&str; 5] =
    ["/lib/sysctl.d", "/usr/lib/sysctl.d", "/usr/local/lib/sysctl.d", "/run/sysctl.d", "/etc/sysctl.d"];

pub fn live_path(key: &SysctlKey) -> String {
    format!("/proc/sys/{}", key.replace('.', "/"))
}

pub fn set(job: &Job, wanted: &BTreeMap<String, String>) -> Result<()> {
    // Live first: a key or a value that the kernel refuses must not reach the file.
    for (key, value) in wanted {
        let (key, value): (SysctlKey, Line) = (key.parse()?, value.parse()?);
        let live = job.host.read(live_path(&key))?.with_context(|| format!("this kernel has no setting {key}"))?;
        let live = String::from_utf8_lossy(&live).trim().to_string();
        if !is_same(&live, &value) && job.plan(Change::new("sysctl", &key, format!("{live} to {value}"))) {
            job.remember(|log| {
                log.sysctls.entry(key.clone()).or_insert(live);
                Ok(())
            })?;
            job.host.overwrite(live_path(&key), &value)?;
        }
    }
    if wanted.is_empty() {
        return Ok(());
    }
    let values = wanted.iter().map(|(key, value)| (&**key, &**value)).collect();
    job.edit_file(FILE, 0o644, |text| assignments::set(text, &values, str::to_string))
}

/// The settings that, at boot, come after ours and end on another value.
pub fn overrides(host: &Host, wanted: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let mut by_name: BTreeMap<OsString, PathBuf> = BTreeMap::new();
    for folder in FOLDERS {
        let files =
            host.list(folder)?.into_iter().filter(|path| path.extension().is_some_and(|ending| ending == "conf"));
        by_name.extend(files.filter_map(|path| Some((path.file_name()?.into(), path))));
    }
    let ours = PathBuf::from(FILE).file_name().map(OsString::from);
    let later = by_name.into_iter().filter(|(name, _)| Some(name) > ours.as_ref()).map(|(_, path)| path);
    let mut last_word = BTreeMap::new();
    // `sysctl --system` and tuned read /etc/sysctl.conf last.
    for path in later.chain(["/etc/sysctl.conf".into()]) {
        for (key, value) in assignments::parse(&host.peek(&path)) {
            let key = key
                .trim_start_matches('-')
                .replace('/', ".")
                .replace("net.ipv4.conf.all.forwarding", "net.ipv4.ip_forward");
            last_word.insert(key, (value, path.clone()));
        }
    }
    let differs = |key: &String, value: &str| wanted.get(key).is_some_and(|ours| !is_same(ours, value));
    let overriding = last_word.iter().filter(|(key, (value, _))| differs(key, value));
    Ok(overriding.map(|(key, (value, path))| format!("{} sets {key}={value}", path.display())).collect())
}

fn is_same(one: &str, other: &str) -> bool {
    one.split_whitespace().eq(other.split_whitespace())
}
