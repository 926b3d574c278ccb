//! A disk for the controller that a test can fill: a tmpfs that only the controller sees, and that ends with it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::{Lab, Run};

const BYTES: usize = 64 << 20;

pub struct SmallDisk {
    /// The state directory, as the controller sees it.
    folder: PathBuf,
}

impl Lab {
    /// Restarts the controller on a small disk, runs `test`, then kills it and moves its state back.
    pub fn with_small_disk(&self, test: impl FnOnce(&SmallDisk) -> Result<()>) -> Result<()> {
        self.kill_controller()?;
        // A write-ahead log with room in it would go on taking writes.
        self.query_store("PRAGMA wal_checkpoint(TRUNCATE)")?;
        let state = self.path("controller");
        // The working directory stays the one below the mount.
        let script = format!(r#"cd "$0"; mount -t tmpfs -o size={BYTES} small "$0"; cp -a . "$0"; exec "$@""#);
        let mut serve = self.command("unshare");
        serve.args(["--mount", "sh", "-ec", &script]).arg(&state).arg("okdctl-controller");
        self.start_controller_by(serve)?;
        let controller = self.daemon("controller").process().context("the controller has ended")?;
        let disk = SmallDisk { folder: format!("/proc/{}/root{}", controller.pid, state.display()).into() };

        // Later tests need the state, even after a failed assertion.
        let result = catch_unwind(AssertUnwindSafe(|| test(&disk)));
        controller.signal(Signal::SIGSTOP);
        let moved = Command::new("cp").args(["--archive", "--no-target-directory"]).args([&disk.folder, &state]).run();
        self.kill_controller()?;
        result.unwrap_or_else(|panic| resume_unwind(panic)).and(moved.map(drop))
    }
}

impl SmallDisk {
    pub fn fill(&self) -> Result<()> {
        let written = std::fs::write(self.folder.join("filler"), vec![0; BYTES]);
        ensure!(matches!(&written, Err(error) if error.kind() == std::io::ErrorKind::StorageFull), "{written:?}");
        Ok(())
    }

    pub fn free(&self) -> Result<()> {
        Ok(std::fs::remove_file(self.folder.join("filler"))?)
    }
}
