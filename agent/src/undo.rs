//! What the host was before okdctl changed it. Only the first state of anything is kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use base64::prelude::*;
use okdctl_proto::{
    names::{SysctlKey, UnitName, Word},
    sha256_hex,
};
use serde::{Deserialize, Serialize};

use crate::{
    host::{
        Entry, Host,
        systemd::{UNIT_DIR, is_dependency_folder},
    },
    state::{read_state, write_state},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Book {
    /// Since before the join, for `remove`.
    Join,
    /// Since before a `configure` that has not yet proved itself.
    Trial,
}

impl Book {
    pub fn path(self) -> &'static str {
        match self {
            Self::Join => "/var/lib/okdctl/undo.json",
            Self::Trial => "/var/lib/okdctl/trial.json",
        }
    }

    pub fn read(self, host: &Host) -> Result<UndoLog> {
        read_state(host, self.path())
    }

    /// Returns once the addition is on disk, so that the change itself may follow.
    pub fn add(self, host: &Host, addition: impl FnOnce(&mut UndoLog) -> Result<()>) -> Result<()> {
        let before = self.read(host)?;
        let mut log = before.clone();
        addition(&mut log)?;
        if log == before { Ok(()) } else { write_state(host, self.path(), &log) }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UndoLog {
    pub paths: BTreeMap<PathBuf, Original>,
    /// For each unit, the links that enabled it, with their targets.
    pub unit_links: BTreeMap<UnitName, BTreeMap<PathBuf, PathBuf>>,
    /// The `.wants` and `.requires` folders that there were.
    pub link_folders: Option<BTreeSet<PathBuf>>,
    pub was_running: BTreeMap<UnitName, bool>,
    pub sysctls: BTreeMap<SysctlKey, String>,
    pub selinux_booleans: BTreeMap<Word, bool>,
    pub had_swap: bool,
    pub tuned_profile: Option<String>,
    pub installed_packages: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Original {
    pub entry: Entry,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    content_base64: String,
    /// Of what okdctl wrote there, which tells an administrator's later edit. Absent for the cluster's own files.
    #[serde(default)]
    written_sha256: Option<String>,
    /// Each of okdctl's writes kept the rest of what the file held.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_amended: bool,
}

/// What okdctl is about to leave in a file.
pub struct Writing<'a> {
    pub content: &'a [u8],
    pub is_amendment: bool,
}

impl Original {
    pub fn content(&self) -> Result<Vec<u8>> {
        Ok(BASE64_STANDARD.decode(&self.content_base64)?)
    }

    /// Whether `found` is neither what okdctl wrote nor what was there before.
    pub fn is_edited(&self, found: &[u8]) -> Result<bool> {
        Ok(self.written_sha256.as_ref().is_some_and(|ours| sha256_hex(found) != *ours) && found != self.content()?)
    }

    /// An amendment keeps an administrator's edit, so it does not make the file okdctl's again.
    fn follow(&mut self, later: &Self) -> Result<()> {
        let amends_file = later.was_amended && matches!(later.entry, Entry::File { .. });
        if !(amends_file && self.is_edited(&later.content()?)?) {
            self.written_sha256.clone_from(&later.written_sha256);
        }
        self.was_amended &= later.was_amended;
        Ok(())
    }
}

impl UndoLog {
    /// The folders that hold its paths and links.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.paths.keys().chain(self.unit_links.values().flat_map(BTreeMap::keys)).filter_map(|path| path.parent())
    }

    /// Keeps what is at `path`, and which of its folders do not exist yet.
    pub fn keep_path(&mut self, host: &Host, path: &Path) -> Result<()> {
        self.keep_for_writing(host, path, None)
    }

    pub fn keep_for_writing(&mut self, host: &Host, path: &Path, writing: Option<Writing>) -> Result<()> {
        for folder in path.ancestors().skip(1).take_while(|folder| !host.exists(folder)) {
            self.keep_entry(host, folder, None)?;
        }
        self.keep_entry(host, path, writing)
    }

    fn keep_entry(&mut self, host: &Host, path: &Path, writing: Option<Writing>) -> Result<()> {
        let entry = host.entry(path)?;
        let content = if matches!(entry, Entry::File { .. }) { host.read(path)? } else { None };
        let content_base64 = BASE64_STANDARD.encode(content.unwrap_or_default());
        let was_amended = writing.as_ref().is_some_and(|writing| writing.is_amendment);
        let written_sha256 = writing.map(|writing| sha256_hex(writing.content));
        self.keep(path.into(), Original { entry, content_base64, written_sha256, was_amended })
    }

    fn keep(&mut self, path: PathBuf, found: Original) -> Result<()> {
        match self.paths.get_mut(&path) {
            Some(first) => first.follow(&found)?,
            None => drop(self.paths.insert(path, found)),
        }
        Ok(())
    }

    pub fn keep_unit_links<'a>(&mut self, host: &Host, units: impl IntoIterator<Item = &'a UnitName>) -> Result<()> {
        let links = host.unit_links()?;
        for unit in units {
            self.unit_links.entry(unit.clone()).or_insert_with(|| links_of(unit, &links));
        }
        let folders = host.list(UNIT_DIR)?.into_iter().filter(|path| is_dependency_folder(path));
        self.link_folders.get_or_insert_with(|| folders.collect());
        Ok(())
    }

    /// Takes in a later log. Where both know a thing, this one's earlier state stands.
    pub fn absorb(&mut self, later: Self) -> Result<()> {
        fn fill<K: Ord, V>(earlier: &mut BTreeMap<K, V>, mut later: BTreeMap<K, V>) {
            later.append(earlier);
            *earlier = later;
        }
        later.paths.into_iter().try_for_each(|(path, found)| self.keep(path, found))?;
        fill(&mut self.unit_links, later.unit_links);
        fill(&mut self.was_running, later.was_running);
        fill(&mut self.sysctls, later.sysctls);
        fill(&mut self.selinux_booleans, later.selinux_booleans);
        self.link_folders = self.link_folders.take().or(later.link_folders);
        self.tuned_profile = self.tuned_profile.take().or(later.tuned_profile);
        self.had_swap |= later.had_swap;
        self.installed_packages.extend(later.installed_packages);
        Ok(())
    }
}

pub fn links_of(unit: &str, links: &[(PathBuf, PathBuf)]) -> BTreeMap<PathBuf, PathBuf> {
    links.iter().filter(|(link, target)| link.ends_with(unit) || target.ends_with(unit)).cloned().collect()
}
