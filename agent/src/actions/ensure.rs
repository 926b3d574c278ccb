//! Makes the host match a `HostState`.

use anyhow::Result;
use okdctl_proto::{
    names::{EnvKey, HostPath, Line, Word},
    v1::{Change, HostState},
};

use super::{packages, parse_all, selinux, swap, sysctl, units};
use crate::{
    formats::assignments::{self, append_lines},
    host::Program,
    job::Job,
};

/// Packages come first, since they bring the booleans, units and files that the rest adjusts.
pub async fn perform(job: &Job, state: &HostState) -> Result<()> {
    packages::install(job, &state.packages).await?;
    if state.swap_off {
        swap::turn_off(job).await?;
    }
    sysctl::set(job, &state.sysctls)?;
    selinux::set(job, &state.selinux_booleans).await?;
    for user in parse_all::<Word>(&state.system_users)? {
        let is_known = job.host.peek("/etc/passwd").lines().any(|line| line.split(':').next() == Some(&user));
        if !is_known && job.plan(Change::new("user", &user, "create")) {
            job.run(Program::new("useradd", ["--system", "--no-create-home", "--shell=/sbin/nologin", &user])).await?;
        }
    }
    job.labelling(async { write_files(job, state) }).await?;
    if !state.tuned_profile.is_empty() {
        set_tuned_profile(job, &state.tuned_profile.parse()?).await?;
    }
    units::set(job, &state.units).await.map(drop)
}

pub fn write_files(job: &Job, state: &HostState) -> Result<()> {
    for (path, folder) in &state.directories {
        job.directory(&path.parse::<HostPath>()?, folder.mode)?;
    }
    for (path, file) in &state.files {
        let path: HostPath = path.parse()?;
        if let Some(earlier) =
            job.host.read(&*path)?.filter(|earlier| file.backup && earlier != file.content.as_bytes())
        {
            let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
            job.write_file(format!("{path}.{time}~"), &earlier, Some(0o600))?;
        }
        job.write_file(&*path, file.content.as_bytes(), file.mode)?;
    }
    for (path, target) in &state.links {
        job.link(&*path.parse::<HostPath>()?, &*target.parse::<Line>()?)?;
    }
    for (path, wanted) in &state.lines {
        let wanted: Vec<Line> = parse_all(&wanted.lines)?;
        job.edit_file(&path.parse::<HostPath>()?, 0o644, |text| {
            let missing = wanted.iter().filter(|line| !text.lines().any(|present| present.trim() == line.trim()));
            append_lines(text.into(), missing.map(Line::to_string))
        })?;
    }
    for (path, environment) in &state.environment {
        for (key, value) in &environment.values {
            key.parse::<EnvKey>()?;
            // The value may be a secret, so the error must not quote it.
            anyhow::ensure!(value.parse::<Line>().is_ok(), "the value of {key} is not one line");
        }
        let values = environment.values.iter().map(|(key, value)| (&**key, &**value)).collect();
        let path: HostPath = path.parse()?;
        anyhow::ensure!(
            !assignments::has_unclosed_quote(&job.host.peek(&*path)),
            "{path} has a quote that never closes"
        );
        // Only systemd reads it, and it may hold credentials.
        job.edit_file(&path, 0o600, |text| assignments::set(text, &values, assignments::quote))?;
    }
    Ok(())
}

async fn set_tuned_profile(job: &Job, profile: &Word) -> Result<()> {
    if !job.host.has_program("tuned-adm") {
        job.warn(&format!("tuned is not installed, so its profile {profile} is not set"));
        return Ok(());
    }
    let active = job.host.peek("/etc/tuned/active_profile").trim().to_string();
    if active != **profile && job.plan(Change::new("tuned", profile, "activate")) {
        job.remember(|log| {
            log.tuned_profile.get_or_insert(active);
            Ok(())
        })?;
        job.run(Program::new("tuned-adm", ["profile", profile])).await?;
    }
    Ok(())
}
