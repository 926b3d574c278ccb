//! Leaves one given boot, so that a resent command cannot reboot the host twice.

use anyhow::{Result, ensure};
use okdctl_proto::v1::{Change, Reboot};

use crate::{facts, host::Program, job::Job};

pub async fn perform(job: &Job, request: &Reboot) -> Result<()> {
    let boot_id = facts::boot_id(&job.host);
    ensure!(!boot_id.is_empty(), "the host has no boot ID, so the end of a reboot could not be told");
    if boot_id == request.leave_boot_id && job.plan(Change::new("host", "the host", "reboot")) {
        let finished = job.host.run_watching(&Program::new("systemctl", ["reboot"]), |_| {}).await?;
        // The shutdown may end systemctl before it has answered.
        if finished.code != 128 + nix::libc::SIGTERM {
            finished.ok()?;
        }
    }
    Ok(())
}
