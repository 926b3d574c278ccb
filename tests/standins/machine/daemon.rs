//! The machine-config-daemon of a simulated host, in its transient unit.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use okdctl_proto::ignition::Ignition;

use super::Machine;

const TRANSIENT_UNIT: &str = "/run/systemd/transient/okdctl-mcd.service";
/// Spread over its files, so that a power cut can fall between two.
const RUN_TIME: Duration = Duration::from_millis(800);

impl Machine {
    pub(super) async fn run_daemon(self: &Arc<Self>, arguments: &[&str]) -> Result<()> {
        let property = |name: &str| {
            let value = arguments.iter().find_map(|word| word.strip_prefix("--property=")?.strip_prefix(name));
            value.map(String::from).with_context(|| format!("the unit has no {name}"))
        };
        let limit = Duration::from_secs(property("TimeoutStartSec=")?.parse()?);
        let removed_at_stop = property("ExecStopPost=/bin/rm -f ")?;
        let input = arguments.last().context("no input")?.to_string();
        if self.root.path(TRANSIENT_UNIT).exists() {
            self.state().abuses.insert("a second machine-config-daemon was started".into());
            bail!("the unit exists already");
        }
        self.root.write(TRANSIENT_UNIT, "", 0o644)?;
        let (machine, power) = (Arc::clone(self), self.state().power.clone().context("it is off")?);
        let unit = async move {
            let ended = tokio::time::timeout(limit, machine.apply(&input)).await;
            removed_at_stop.split(' ').for_each(|path| drop(fs::remove_file(path)));
            fs::remove_file(machine.root.path(TRANSIENT_UNIT))?;
            ended?
        };
        self.units.spawn(power.run_until_cancelled_owned(unit)).await?.context("the power is off")?
    }

    async fn apply(&self, input: &str) -> Result<()> {
        self.start_podman().await;
        let config = Ignition::parse(fs::read(input)?.into())?;
        self.state().needs_reboot = true;
        // The units come first, as the worse order: a kubelet may then start on half a config.
        for unit in &config.units {
            for (path, text) in unit.files()?.iter().filter(|(_, text)| !text.is_empty()) {
                self.store(path, text.as_bytes(), 0o644)?;
            }
            if unit.enabled == Some(true) && unit.has_contents() {
                self.enable(&unit.name)?;
            }
        }
        for (path, file) in &config.files {
            tokio::time::sleep(RUN_TIME / u32::try_from(config.files.len())?).await;
            self.store(path, &file.content, file.mode)?;
        }
        Ok(())
    }
}
