//! Packages, through rpm and dnf.

use std::fmt;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use okdctl_proto::{
    names::Word,
    v1::{Change, Package, UpgradePackages},
};

use crate::{
    host::{Host, Program},
    job::Job,
};

/// On disk, and open to root alone, so that what is left there can be removed without care.
pub const SCRATCH_DIR: &str = "/var/cache";
pub const SCRATCH_PREFIX: &str = "okdctl-dnf-";
const NAME_AND_VERSION: &str = "%{name} %{version}\\n";

#[derive(Clone)]
pub struct Wanted {
    name: Word,
    version: Option<Word>,
}

impl Wanted {
    fn parse(package: &Package) -> Result<Self> {
        let version = Some(&package.version).filter(|version| !version.is_empty());
        Ok(Self { name: package.name.parse()?, version: version.map(|version| version.parse()).transpose()? })
    }

    /// The name of the first package with a fitting version, among lines of names and versions.
    fn find<'a>(&self, lines: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
        let fits = |version: &str| {
            self.version.as_ref().is_none_or(|prefix| format!("{version}.").starts_with(&format!("{prefix}.")))
        };
        lines
            .into_iter()
            .filter_map(|line| line.split_once(' '))
            .find(|(_, version)| fits(version))
            .map(|(name, _)| name)
    }

    /// As dnf takes it. A version that is given whole is followed by a dash and the release.
    fn pattern(&self) -> String {
        self.version.as_ref().map_or_else(|| self.name.to_string(), |version| format!("{}-{version}[.-]*", self.name))
    }
}

/// As a profile has it.
impl fmt::Display for Wanted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.version.as_ref().map_or(Ok(()), |version| write!(out, "={version}"))
    }
}

/// Each package, under the name of the installed one that provides it, and whether there is such a one.
async fn look(host: &Host, packages: &[Package]) -> Result<Vec<(Wanted, bool)>> {
    let check = async |package: &Package| {
        let wanted = Wanted::parse(package)?;
        if !host.has_program("rpm") {
            return Ok((wanted, false));
        }
        let query = Program::new("rpm", ["--query", "--queryformat", NAME_AND_VERSION, "--whatprovides", &wanted.name]);
        let providers = host.run_watching(&query, |_| {}).await?.ok().unwrap_or_default();
        anyhow::Ok(match wanted.find(providers.lines()) {
            Some(name) => (Wanted { name: name.parse()?, ..wanted }, true),
            None => (wanted, false),
        })
    };
    try_join_all(packages.iter().map(check)).await
}

/// Those that are not installed at a wanted version.
pub async fn missing(host: &Host, packages: &[Package]) -> Result<Vec<Wanted>> {
    Ok(look(host, packages)
        .await?
        .into_iter()
        .filter(|(_, is_installed)| !is_installed)
        .map(|(wanted, _)| wanted)
        .collect())
}

/// Keeps a look at the repositories from changing the host: dnf's cache and logs go to a folder that is removed again.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new(host: &Host) -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(host.locate(SCRATCH_DIR)?)?))
    }

    fn options(&self) -> [String; 3] {
        ["cachedir", "logdir", "persistdir"].map(|option| format!("--setopt={option}={}", self.0.path().display()))
    }
}

fn repoquery(question: &[&str]) -> Program {
    Program::new("dnf", ["repoquery", "--quiet", "--queryformat", NAME_AND_VERSION]).with(question)
}

/// Whether a repository offers each package.
pub async fn on_offer(host: &Host, packages: &[Wanted]) -> Result<Vec<bool>> {
    if packages.is_empty() || !host.has_program("dnf") {
        return Ok(vec![false; packages.len()]);
    }
    let (scratch, mut offered) = (Scratch::new(host)?, Vec::new());
    for package in packages {
        let providers = host.run(repoquery(&["--whatprovides", &package.name]).with(scratch.options())).await?;
        offered.push(package.find(providers.lines()).is_some());
    }
    Ok(offered)
}

pub async fn install(job: &Job, packages: &[Package]) -> Result<()> {
    let missing = missing(&job.host, packages).await?;
    job.remember(|log| {
        log.installed_packages.extend(missing.iter().map(Wanted::to_string));
        Ok(())
    })?;
    run_dnf(job, &missing, "install", &[]).await
}

pub async fn upgrade(job: &Job, request: &UpgradePackages) -> Result<()> {
    let packages = look(&job.host, &request.packages).await?;
    let mut upgrades = String::new();
    // The install after a download goes by the same metadata, so that it needs no repository while the node is down.
    let freshness = if request.download_only { "--refresh" } else { "--setopt=*.metadata_expire=never" };
    if packages.iter().any(|(_, is_installed)| *is_installed) {
        let scratch = job.check_only.then(|| Scratch::new(&job.host)).transpose()?;
        upgrades =
            job.host.run(repoquery(&["--upgrades", freshness]).with(scratch.iter().flat_map(Scratch::options))).await?;
    }
    let has_upgrade = |wanted: &Wanted| {
        wanted.find(upgrades.lines().filter(|line| line.split(' ').next() == Some(&wanted.name))).is_some()
    };
    let due: Vec<_> = packages
        .into_iter()
        .filter(|(wanted, is_installed)| !is_installed || has_upgrade(wanted))
        .map(|(wanted, _)| wanted)
        .collect();
    match request.download_only {
        true => run_dnf(job, &due, "download", &["--best", "--downloadonly"]).await,
        false => run_dnf(job, &due, "upgrade", &["--best", freshness]).await,
    }
}

async fn run_dnf(job: &Job, packages: &[Wanted], verb: &str, options: &[&str]) -> Result<()> {
    let names: Vec<_> = packages.iter().map(Wanted::to_string).collect();
    names.iter().for_each(|name| job.report(Change::new("package", name, verb)));
    if names.is_empty() || job.check_only {
        return Ok(());
    }
    ensure!(job.host.has_program("dnf"), "this host lacks {}, and has no dnf to install with", names.join(", "));
    let dnf = Program::new("dnf", ["install", "--assumeyes"]).with(options).with(packages.iter().map(Wanted::pattern));
    if options.contains(&"--downloadonly") { job.run(dnf).await } else { job.run_to_its_end(dnf).await }.map(drop)
}
