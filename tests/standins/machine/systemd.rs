//! systemd on a simulated host. A unit is enabled by its link, and only the kubelet does anything.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Machine, kubelet};

const WANTS: &str = "/etc/systemd/system/multi-user.target.wants";

impl Machine {
    pub(super) fn systemctl(self: &Arc<Self>, arguments: &[&str]) -> Result<String> {
        match arguments {
            ["show", _, "--", units @ ..] => {
                return Ok(units.iter().map(|unit| self.describe(unit)).collect::<Vec<_>>().join("\n"));
            }
            ["enable", "--", unit] => self.enable(unit)?,
            ["disable", "--", unit] => fs::remove_file(self.link_of(unit))?,
            ["stop", "--", unit] => self.stop(unit),
            ["start" | "restart", "--", unit] => {
                self.stop(unit);
                self.start(unit);
            }
            ["daemon-reload"] => {}
            ["reboot"] => self.state().reboots_ordered += usize::from(!self.reboot_is_ordered.send_replace(true)),
            _ => return self.unknown(arguments),
        }
        Ok(String::new())
    }

    fn file_of(&self, unit: &str) -> Option<String> {
        let paths = ["/etc", "/usr/lib"].map(|prefix| format!("{prefix}/systemd/system/{unit}"));
        paths.into_iter().find(|path| self.root.path(path).exists())
    }

    fn link_of(&self, unit: &str) -> PathBuf {
        self.root.path(WANTS).join(unit)
    }

    fn describe(&self, unit: &str) -> String {
        if self.file_of(unit).is_none() {
            return "LoadState=not-found\nActiveState=inactive\n".into();
        }
        let enabled = if self.link_of(unit).is_symlink() { "enabled" } else { "disabled" };
        let active = if self.state().running.contains_key(unit) { "active" } else { "inactive" };
        format!("LoadState=loaded\nUnitFileState={enabled}\nActiveState={active}\n")
    }

    pub(super) fn enable(&self, unit: &str) -> Result<()> {
        self.root.link(&format!("{WANTS}/{unit}"), &self.file_of(unit).context("the unit does not exist")?)
    }

    pub(super) fn start_enabled_units(self: &Arc<Self>) {
        for link in fs::read_dir(self.root.path(WANTS)).into_iter().flatten().flatten() {
            self.start(&link.file_name().to_string_lossy());
        }
    }

    fn start(self: &Arc<Self>, unit: &str) {
        let is_held = self.root.path(&format!("/etc/systemd/system/{unit}.d/00-okdctl-hold.conf")).exists();
        let Some(power) = self.state().power.clone().filter(|_| !is_held) else { return };
        let stop = power.child_token();
        self.state().running.insert(unit.into(), stop.clone());
        if unit == kubelet::UNIT {
            self.units.spawn(stop.run_until_cancelled_owned(Arc::clone(self).run_kubelet()));
        }
    }

    fn stop(&self, unit: &str) {
        self.state().running.remove(unit).inspect(|stop| stop.cancel());
    }
}
