//! The keys of a profile, how they merge, and how they become a `HostState`.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{ProfileError, Variables};
use crate::{
    names::{EnvKey, HostPath, InvalidName, Line, SimpleName, SysctlKey, UnitName, Word},
    v1,
};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub(super) extends: Option<SimpleName>,
    node_service: Option<UnitName>,
    runtime_service: Option<UnitName>,
    /// On the node: verifies the API of a cluster that does not publish its CA.
    pub api_ca_file: Option<HostPath>,
    operating_systems: Option<Vec<Word>>,
    pub ignore_checks: Vec<Word>,
    packages: Option<Vec<Line>>,
    swap: Option<Swap>,
    sysctls: BTreeMap<SysctlKey, Line>,
    selinux_booleans: BTreeMap<Word, bool>,
    tuned_profile: Option<Word>,
    directories: BTreeMap<HostPath, Directory>,
    files: BTreeMap<HostPath, File>,
    links: BTreeMap<HostPath, Line>,
    lines: BTreeMap<HostPath, Vec<Line>>,
    environment: BTreeMap<HostPath, BTreeMap<EnvKey, Line>>,
    units: Vec<Unit>,
    /// What `image prepare` applies in place of the keys above, but for `packages` and `swap`.
    image: Option<Box<Profile>>,
    /// In `image`: config that packages generate, which a clone must not inherit.
    pub generated: Option<Generated>,
    /// In `image`: the environment file that takes --cloud-credentials.
    pub cloud_credentials_file: Option<HostPath>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generated {
    /// Nothing is removed unless this file exists.
    pub marker: HostPath,
    #[serde(default)]
    pub remove: Vec<HostPath>,
    /// Folders whose files go, but for those named.
    #[serde(default)]
    pub clear: BTreeMap<HostPath, Vec<Line>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Swap {
    Off,
    Keep,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Directory {
    mode: Option<Mode>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    content: String,
    mode: Option<Mode>,
    #[serde(default)]
    backup: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Unit {
    name: UnitName,
    enabled: Option<bool>,
    running: Option<bool>,
    #[serde(default)]
    if_installed: bool,
    #[serde(default)]
    retries: u8,
}

/// Octal, as chmod reads it, whether or not it is quoted or starts with a zero.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Mode(u32);

impl TryFrom<String> for Mode {
    type Error = InvalidName;
    fn try_from(text: String) -> Result<Self, InvalidName> {
        let bits = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|bits| *bits <= 0o7777);
        bits.map(Self).ok_or_else(|| InvalidName::new(&text, "mode", "write it in octal, such as 0644"))
    }
}

impl Profile {
    pub fn node_service(&self) -> &str {
        self.node_service.as_deref().unwrap_or("kubelet.service")
    }

    pub fn runtime_service(&self) -> &str {
        self.runtime_service.as_deref().unwrap_or("crio.service")
    }

    /// Values of os-release's `ID` or `ID_LIKE`; empty for any.
    pub fn operating_systems(&self) -> &[Word] {
        self.operating_systems.as_deref().unwrap_or_default()
    }

    /// The profile of a golden image.
    pub fn for_image(&self) -> Self {
        let image = self.image.as_deref().cloned().unwrap_or_default();
        let packages = [&self.packages, &image.packages].into_iter().flatten().flatten().cloned().collect();
        Self {
            packages: Some(packages),
            swap: image.swap.or(self.swap),
            node_service: self.node_service.clone(),
            ..image
        }
    }

    /// Maps merge by key and units by name; other values replace the base's.
    pub(super) fn over(self, mut base: Self) -> Self {
        base.ignore_checks.extend(self.ignore_checks);
        base.sysctls.extend(self.sysctls);
        base.selinux_booleans.extend(self.selinux_booleans);
        base.directories.extend(self.directories);
        base.files.extend(self.files);
        base.links.extend(self.links);
        base.lines.extend(self.lines);
        for (path, values) in self.environment {
            base.environment.entry(path).or_default().extend(values);
        }
        for unit in self.units {
            match base.units.iter_mut().find(|earlier| earlier.name == unit.name) {
                Some(earlier) => *earlier = unit,
                None => base.units.push(unit),
            }
        }
        Self {
            node_service: self.node_service.or(base.node_service),
            runtime_service: self.runtime_service.or(base.runtime_service),
            api_ca_file: self.api_ca_file.or(base.api_ca_file),
            image: match (self.image, base.image) {
                (Some(own), Some(inherited)) => Some(Box::new(own.over(*inherited))),
                (own, inherited) => own.or(inherited),
            },
            generated: self.generated.or(base.generated),
            cloud_credentials_file: self.cloud_credentials_file.or(base.cloud_credentials_file),
            operating_systems: self.operating_systems.or(base.operating_systems),
            packages: self.packages.or(base.packages),
            swap: self.swap.or(base.swap),
            tuned_profile: self.tuned_profile.or(base.tuned_profile),
            ..base
        }
    }

    pub fn render(&self, variables: &Variables) -> Result<v1::HostState, ProfileError> {
        let fill = |text: &Line| variables.fill(text);
        let package = |text: &Line| -> Result<_, ProfileError> {
            let text = fill(text)?;
            let (name, version) = text.split_once('=').unwrap_or((&text, ""));
            Ok(v1::Package { name: name.trim().parse::<Word>()?.to_string(), version: version.trim().into() })
        };
        Ok(v1::HostState {
            packages: self.packages.iter().flatten().map(package).collect::<Result<_, _>>()?,
            swap_off: self.swap == Some(Swap::Off),
            sysctls: convert(&self.sysctls, fill)?,
            selinux_booleans: convert(&self.selinux_booleans, |on| Ok(*on))?,
            tuned_profile: self.tuned_profile.as_deref().unwrap_or_default().into(),
            directories: convert(&self.directories, |folder| {
                Ok(v1::DirectoryState { mode: folder.mode.map(|mode| mode.0) })
            })?,
            files: convert(&self.files, |file| {
                Ok(v1::FileState {
                    content: variables.fill(&file.content)?,
                    mode: file.mode.map(|mode| mode.0),
                    backup: file.backup,
                })
            })?,
            links: convert(&self.links, fill)?,
            lines: convert(&self.lines, |lines| {
                Ok(v1::Lines { lines: lines.iter().map(fill).collect::<Result<_, _>>()? })
            })?,
            environment: convert(&self.environment, |values| Ok(v1::Environment { values: convert(values, fill)? }))?,
            units: self.units.iter().map(Unit::render).collect(),
            system_users: Vec::new(),
        })
    }
}

impl Unit {
    fn render(&self) -> v1::UnitState {
        v1::UnitState {
            name: self.name.to_string(),
            enabled: self.enabled,
            running: self.running,
            if_installed: self.if_installed,
            retries: self.retries.into(),
        }
    }
}

fn convert<K: ToString, V, W>(
    map: &BTreeMap<K, V>,
    render: impl Fn(&V) -> Result<W, ProfileError>,
) -> Result<BTreeMap<String, W>, ProfileError> {
    map.iter().map(|(key, value)| Ok((key.to_string(), render(value)?))).collect()
}
