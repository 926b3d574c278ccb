//! `image prepare`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use okdctl_proto::{
    config::{AGENT_CONFIG, AgentConfig, parse_yaml, read_text},
    names::UnitName,
    profile::Generated,
    v1::Change,
};

use super::{Place, Recipe, discard};
use crate::{
    actions::{ensure, packages, swap},
    facts,
    formats::assignments,
    host::{
        Entry, Host,
        systemd::{UNIT_DIR, is_dependency_folder},
    },
    job::Job,
    undo::links_of,
};

pub const AGENT_UNIT: &str = "okdctl-agent.service";
/// On CoreOS this is in /var, which the rebase leaves alone.
pub const LOCAL_AGENT: &str = "/usr/local/bin/okdctl-agent";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub(super) place: Place,
    #[command(flatten)]
    recipe: Recipe,
    /// What `okdctl token create -o agent-config` printed; leave it out if first boot brings it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// KEY=VALUE lines, such as AWS_ACCESS_KEY_ID, for the node's environment file (profile origin only)
    #[arg(long, value_name = "FILE")]
    cloud_credentials: Option<PathBuf>,
}

pub async fn perform(job: &Job, options: &Options) -> Result<()> {
    let (profile, mut state) = options.recipe.read(&job.host)?;
    ensure!(
        state.sysctls.is_empty() && state.selinux_booleans.is_empty() && state.tuned_profile.is_empty(),
        "the profile's `image` has sysctls, SELinux booleans or a tuned profile: put them at its top level, for the join to apply"
    );
    let config = options
        .config
        .as_ref()
        .map(|path| read_text(path).and_then(|text| parse_yaml::<AgentConfig>(&text, path).map(|_| text)))
        .transpose()?;
    if let Some(path) = &options.cloud_credentials {
        let target = profile
            .cloud_credentials_file
            .as_ref()
            .context("this profile takes no cloud credentials: only origin does")?;
        let text = read_text(path)?;
        let values: Vec<_> = assignments::parse(&text)
            .map(|(key, value)| (key.trim_start_matches("export ").to_string(), value))
            .collect();
        ensure!(!values.is_empty(), "{} has no KEY=VALUE line", path.display());
        state.environment.entry(target.to_string()).or_default().values.extend(values);
    }

    packages::install(job, &state.packages).await?;
    if let Some(generated) = &profile.generated {
        remove_generated(job, generated)?;
    }
    if state.swap_off {
        swap::turn_off_at_boot(job)?;
    }
    ensure::write_files(job, &state)?;
    if let Some(path) =
        profile.cloud_credentials_file.as_ref().filter(|_| options.cloud_credentials.is_some() && !job.check_only)
    {
        job.write_file(&**path, &job.host.read(&**path)?.unwrap_or_default(), Some(0o600))?;
    }
    for unit in state.units.iter().filter(|unit| !unit.if_installed || job.host.has_unit_file(&unit.name)) {
        unit.enabled.map(|enabled| set_enabled(job, &unit.name.parse()?, enabled)).transpose()?;
    }
    set_enabled(job, &profile.node_service().parse()?, false)?;
    install_agent(job)?;
    config.map_or(Ok(()), |text| job.write_file(AGENT_CONFIG, text.as_bytes(), Some(0o600)))
}

fn remove_generated(job: &Job, generated: &Generated) -> Result<()> {
    if !job.host.exists(&*generated.marker) {
        return Ok(());
    }
    for (folder, kept) in &generated.clear {
        for path in job.host.list(&**folder)? {
            if !kept.iter().any(|name| path.ends_with(&**name))
                && !matches!(job.host.entry(&path), Ok(Entry::Directory { .. }))
            {
                discard(job, "file", &path)?;
            }
        }
    }
    // The marker last, so that a run that is cut short can be repeated.
    generated.remove.iter().chain([&generated.marker]).try_for_each(|path| discard(job, "file", Path::new(&**path)))
}

/// Where no package has brought it, the program installs itself.
fn install_agent(job: &Job) -> Result<()> {
    let (host, is_coreos) = (&job.host, facts::is_coreos(&job.host));
    if !host.has_program("okdctl-agent") || (is_coreos && !host.exists(LOCAL_AGENT)) {
        job.write_file(LOCAL_AGENT, &std::fs::read(std::env::current_exe()?)?, Some(0o755))?;
    }
    let own_unit = Path::new(UNIT_DIR).join(AGENT_UNIT);
    if !host.has_unit_file(AGENT_UNIT) || (is_coreos && !host.exists(&own_unit)) {
        job.write_file(own_unit, include_bytes!("../../../deploy/systemd/okdctl-agent.service"), Some(0o644))?;
    }
    set_enabled(job, &AGENT_UNIT.parse()?, true)
}

/// The links that start a unit at boot.
pub fn enabling_links(host: &Host, unit: &str) -> Result<Vec<PathBuf>> {
    Ok(links_of(unit, &host.unit_links()?)
        .into_keys()
        .filter(|link| link.parent().is_some_and(is_dependency_folder))
        .collect())
}

/// By links, since `systemctl --root` follows an image's links out of it.
fn set_enabled(job: &Job, unit: &UnitName, enabled: bool) -> Result<()> {
    let host = &job.host;
    if !enabled {
        return enabling_links(host, unit)?.iter().try_for_each(|link| discard(job, "link", link));
    }
    let Some(file) = host.unit_path(unit) else {
        ensure!(job.check_only, "the unit {unit} is not installed");
        job.report(Change::new("unit", unit, "enable"));
        return Ok(());
    };
    for (key, targets) in assignments::parse(&host.peek(&file)) {
        let folder = match key {
            "WantedBy" => "wants",
            "RequiredBy" => "requires",
            _ => continue,
        };
        for target in targets.split_whitespace() {
            job.link(Path::new(UNIT_DIR).join(format!("{}.{folder}/{unit}", target.parse::<UnitName>()?)), &file)?;
        }
    }
    Ok(())
}
