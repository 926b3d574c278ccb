//! Containers' storage: the overlay driver, and a device of its own where one is named.

use std::{io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use okdctl_proto::{
    names::HostPath,
    v1::{Change, PrepareStorage},
};

use crate::{
    formats::assignments::{self, append_lines, value_of},
    host::Program,
    job::Job,
};

const CONFIG: &str = "/etc/containers/storage.conf";
const FOLDER: &str = "/var/lib/containers";
/// Tells a device that an earlier attempt formatted from anyone else's.
const LABEL: &str = "okdctl-ctr";
/// A database on a raw device has no signature that blkid knows, but it does not start with zeros.
const BLANK_BYTES: u64 = 1 << 20;

pub async fn perform(job: &Job, request: &PrepareStorage) -> Result<()> {
    if !request.device.is_empty() {
        use_device(job, &request.device.parse()?).await?;
    }
    job.edit_file(CONFIG, 0o644, |text| match value_of(text, "driver") {
        Some(_) => assignments::set(text, &[("driver", "overlay")].into(), |driver| format!("\"{driver}\"")),
        None if text.contains("[storage]") => text.replacen("[storage]", "[storage]\ndriver = \"overlay\"", 1),
        None => format!("[storage]\ndriver = \"overlay\"\nrunroot = \"/run/containers/storage\"\ngraphroot = \"{FOLDER}/storage\"\n{text}"),
    })
}

async fn use_device(job: &Job, device: &HostPath) -> Result<()> {
    let host = &job.host;
    ensure!(host.canonical(&**device)?.starts_with("/dev") && host.exists(&**device), "there is no device {device}");
    ensure!(host.has_program("mkfs.xfs"), "mkfs.xfs is not installed");
    let probe = async || {
        const NOTHING_FOUND: i32 = 2;
        let found = host.run_watching(&Program::new("blkid", ["--probe", "--output=export", device]), |_| {}).await?;
        anyhow::Ok(if found.code == NOTHING_FOUND { String::new() } else { found.ok()? })
    };
    let (mut signature, is_mounted) = (probe().await?, host.mounts_below(FOLDER.as_ref())?.contains(Path::new(FOLDER)));
    if value_of(&signature, "LABEL").as_deref() != Some(LABEL) {
        if let Some(kind) = value_of(&signature, "TYPE").or_else(|| value_of(&signature, "PTTYPE")) {
            bail!("{device} is not blank: it holds {kind}");
        }
        let mut start = Vec::new();
        std::fs::File::open(host.locate(&**device)?)?.take(BLANK_BYTES).read_to_end(&mut start)?;
        ensure!(start.iter().all(|byte| *byte == 0), "{device} is not blank: it holds data of an unknown kind");
        ensure!(!is_mounted, "{FOLDER} is on a file system of its own already");
        if !job.plan(Change::new("device", device, format!("format as XFS, and mount on {FOLDER}"))) {
            return Ok(());
        }
        job.run(Program::new("mkfs.xfs", ["-L", LABEL, device])).await?;
        signature = probe().await?;
    }
    let source = format!("UUID={}", value_of(&signature, "UUID").with_context(|| format!("{device} has no UUID"))?);
    job.directory(FOLDER, None)?;
    job.edit_file("/etc/fstab", 0o644, |text| {
        append_lines(
            text.into(),
            (!text.contains(&source)).then(|| format!("{source} {FOLDER} xfs defaults,prjquota 0 0")),
        )
    })?;
    if !is_mounted && job.plan(Change::new("mount", FOLDER, "mount")) {
        job.run(Program::new("mount", [FOLDER])).await?;
    }
    if host.has_program("restorecon") && !job.check_only {
        job.run(Program::new("restorecon", [FOLDER])).await?;
    }
    Ok(())
}
