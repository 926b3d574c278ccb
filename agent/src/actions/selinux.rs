//! SELinux booleans. `setsebool -P` rebuilds the policy, so it runs once, and only for what differs.

use std::collections::BTreeMap;

use anyhow::Result;
use okdctl_proto::{names::Word, v1::Change};

use crate::{
    formats::assignments::value_of,
    host::{Host, Program},
    job::Job,
};

pub async fn set(job: &Job, wanted: &BTreeMap<String, bool>) -> Result<()> {
    if !job.host.has_selinux() {
        return Ok(());
    }
    let mut differing = BTreeMap::new();
    for (name, on) in wanted {
        let name: Word = name.parse()?;
        let Some(live) = job.host.read(format!("/sys/fs/selinux/booleans/{name}"))? else {
            job.warn(&format!("this host's SELinux policy has no boolean {name}"));
            continue;
        };
        let is_on = live.starts_with(b"1");
        if (is_on != *on || stored(&job.host, &name) != Some(*on))
            && job.plan(Change::new("selinux", &name, if *on { "turn on" } else { "turn off" }))
        {
            job.remember(|log| {
                log.selinux_booleans.entry(name.clone()).or_insert(is_on);
                Ok(())
            })?;
            differing.insert(name, *on);
        }
    }
    store(job, &differing).await
}

pub async fn store(job: &Job, booleans: &BTreeMap<Word, bool>) -> Result<()> {
    if !booleans.is_empty() {
        let settings = booleans.iter().map(|(name, on)| format!("{name}={}", u8::from(*on)));
        job.run_to_its_end(Program::new("setsebool", ["-P"]).with(settings)).await?;
    }
    Ok(())
}

/// The value that an administrator set for later boots. A live value alone may not outlast this one.
fn stored(host: &Host, name: &str) -> Option<bool> {
    let policy = value_of(&host.peek("/etc/selinux/config"), "SELINUXTYPE")?;
    let value = |store| value_of(&host.peek(format!("{store}/selinux/{policy}/active/booleans.local")), name);
    value("/var/lib").or_else(|| value("/etc")).map(|value| value == "1")
}
