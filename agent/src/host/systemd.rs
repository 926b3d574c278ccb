//! Units, through `systemctl`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
pub use okdctl_proto::ignition::UNIT_DIR;
use okdctl_proto::{names::UnitName, v1::UnitStatus};

use super::{Entry, Host, Program};

const PROPERTIES: &str = "--property=LoadState,UnitFileState,ActiveState,NRestarts,NeedDaemonReload,Type,SubState,Job,\
    ExecMainCode,ExecMainStatus,ConditionResult,ConditionTimestampMonotonic,ExecMainStartTimestamp";
pub const VENDOR_UNIT_DIRS: [&str; 3] =
    ["/usr/lib/systemd/system", "/lib/systemd/system", "/usr/local/lib/systemd/system"];

pub fn systemctl(verb: &str, unit: &str) -> Program {
    Program::new("systemctl", [verb, "--", unit])
}

pub fn is_running(status: &UnitStatus) -> bool {
    !matches!(&*status.state, "inactive" | "failed")
}

impl Host {
    /// One status for each name, in order.
    pub async fn unit_statuses(&self, names: &[UnitName]) -> Result<Vec<UnitStatus>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let show = ["show", PROPERTIES, "--"];
        // systemctl prints timestamps in its local time zone.
        let environment = vec![("TZ".into(), "UTC".into())];
        let text = self.run(Program { environment, ..Program::new("systemctl", show).with(names) }).await?;
        let statuses: Vec<_> =
            names.iter().zip(text.split("\n\n")).map(|(name, block)| parse_status(name, block)).collect();
        ensure!(statuses.len() == names.len(), "systemctl show described {} of {} units", statuses.len(), names.len());
        Ok(statuses)
    }

    pub async fn reload_units(&self) -> Result<()> {
        self.run(Program::new("systemctl", ["daemon-reload"])).await.map(drop)
    }

    /// Every link that enables, aliases or masks a unit, with its target.
    pub fn unit_links(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut paths = self.list(UNIT_DIR)?;
        for folder in paths.clone().iter().filter(|path| is_dependency_folder(path)) {
            paths.extend(self.list(folder)?);
        }
        let link = |path: PathBuf| match self.entry(&path) {
            Ok(Entry::Link { target }) => Some((path, target)),
            _ => None,
        };
        Ok(paths.into_iter().filter_map(link).collect())
    }

    pub fn unit_path(&self, name: &str) -> Option<PathBuf> {
        [UNIT_DIR]
            .into_iter()
            .chain(VENDOR_UNIT_DIRS)
            .map(|folder| Path::new(folder).join(name))
            .find(|path| self.exists(path))
    }

    pub fn has_unit_file(&self, name: &str) -> bool {
        self.unit_path(name).is_some()
    }
}

pub fn is_dependency_folder(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "wants" || ending == "requires")
}

fn parse_status(name: &str, block: &str) -> UnitStatus {
    let property =
        |key: &str| block.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default();
    // One that was stopped half-way, or never started for a dependency's failure, is dead too.
    let has_succeeded = property("ExecMainCode") == "1" && property("ExecMainStatus") == "0";
    let was_skipped = property("ConditionResult") == "no" && property("ConditionTimestampMonotonic") != "0";
    UnitStatus {
        name: name.into(),
        installed: property("LoadState") != "not-found",
        // A static or generated unit is neither.
        enabled: match property("UnitFileState") {
            "enabled" => Some(true),
            "disabled" | "masked" | "enabled-runtime" | "linked" => Some(false),
            _ => None,
        },
        state: property("ActiveState").into(),
        restarts: property("NRestarts").parse().unwrap_or_default(),
        needs_reload: property("NeedDaemonReload") == "yes",
        has_ended: property("Job").is_empty()
            && matches!(property("SubState"), "dead" | "exited")
            && (has_succeeded || was_skipped),
        reports_ready: property("Type").starts_with("notify"),
        started_ms: parse_timestamp_ms(property("ExecMainStartTimestamp")),
        has_job: !property("Job").is_empty(),
    }
}

/// Parses `Thu 2027-01-07 00:47:36 UTC`.
fn parse_timestamp_ms(text: &str) -> Option<i64> {
    let date_and_time = text.split_once(' ')?.1.strip_suffix(" UTC")?;
    Some(format!("{date_and_time}Z").parse::<jiff::Timestamp>().ok()?.as_millisecond())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_unit_that_never_started_has_no_timestamp() {
        assert_eq!(super::parse_timestamp_ms("Fri 1970-01-02 00:00:01 UTC"), Some(86_401_000));
        assert_eq!(["", "n/a"].map(super::parse_timestamp_ms), [None, None]);
    }

    #[test]
    fn only_a_service_that_succeeded_or_was_skipped_has_ended() {
        for (properties, has_ended) in [
            ("SubState=exited ExecMainCode=1 ExecMainStatus=0", true),
            ("SubState=dead ConditionResult=no ConditionTimestampMonotonic=7", true),
            ("SubState=dead ExecMainCode=1 ExecMainStatus=0 Job=4", false),
            ("SubState=dead ExecMainCode=2 ExecMainStatus=15", false),
            ("SubState=dead ExecMainCode=0 ExecMainStatus=0 ConditionResult=no ConditionTimestampMonotonic=0", false),
        ] {
            assert_eq!(super::parse_status("a", &properties.replace(' ', "\n")).has_ended, has_ended, "{properties}");
        }
    }
}
