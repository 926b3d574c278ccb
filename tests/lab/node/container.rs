//! A node as a systemd-nspawn container, in a user namespace that keeps it from the host's kernel.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::{Node, UID_BASE};
use crate::daemon::Process;
use crate::install;
use crate::network::BRIDGE;

/// How systemd-nspawn says that the container wants to reboot.
const REBOOT: i32 = 133;
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const FIRMWARE_MESSAGE: &str = "lab: rebooting through the firmware";

impl Node {
    pub(super) fn start_container(&self) -> Result<()> {
        self.power().start(self.lab.command(self.lab.path("bin/lab")).args(["supervise", &self.name]))
    }

    pub(super) fn container_init(&self) -> Option<Process> {
        self.power().process()?.child_named("systemd-nspawn")?.child_named("systemd")
    }

    pub(super) fn container_command(&self, words: &[impl AsRef<OsStr>]) -> Result<Command> {
        let init = self.container_init().with_context(|| format!("{} is not running", self.name))?;
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin").env("HOME", "/root");
        // A shell forks in nsenter's place. A node that shuts down stops all its processes for a moment, and nsenter
        // would then stop itself too, for good.
        command.args(["--all", "--no-fork", "--target", &init.pid.to_string(), "--"]);
        command.args(["sh", "-c", r#"(exec "$@"); exit"#, "sh"]).args(words);
        Ok(command)
    }

    pub fn count_firmware_reboots(&self) -> usize {
        self.power().log().matches(FIRMWARE_MESSAGE).count()
    }

    /// Boots the container again and again, until it halts.
    pub fn supervise(&self) -> Result<()> {
        let firmware_time = self.lab.read_settings()?.model.get_parameters().firmware_time;
        self.mount_root()?;
        loop {
            // This process is in that network already, and its own /run hides the way there.
            self.remove_port(Command::new("ip"))?;
            let mut nspawn = self.nspawn()?.spawn()?;
            // systemd-nspawn creates the port.
            while self.limit_download_rate(Command::new("tc")).is_err() && nspawn.try_wait()?.is_none() {
                sleep(PORT_POLL_INTERVAL);
            }
            let status = nspawn.wait()?;
            if status.code() != Some(REBOOT) {
                ensure!(status.success(), "systemd-nspawn: {status}");
                return Ok(());
            }
            println!("{FIRMWARE_MESSAGE}");
            sleep(firmware_time);
        }
    }

    /// In a mount namespace of this process's own, so that nothing is ever left mounted.
    fn mount_root(&self) -> Result<()> {
        let (none, lower) = (None::<&str>, install::container_root()?);
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
        mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), none)?;
        let (upper, work, root) = (self.path("files"), self.path("work"), self.path("root"));
        fs::create_dir_all(&work)?;
        fs::create_dir_all(&root)?;
        let lower =
            std::env::join_paths([self.path("ssh"), self.path("image"), lower].iter().filter(|layer| layer.exists()))?;
        let layers = format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
        mount(Some("overlay"), &root, Some("overlay"), MsFlags::empty(), Some(layers.as_str()))
            .context("mounting the root")
    }

    fn nspawn(&self) -> Result<Command> {
        // A shell joins the node's control groups, so that this process stays outside them and can renew them.
        const JOIN: &str = r#"while [ "$1" != -- ]; do echo $$ >"$1"; shift; done; shift; exec "$@""#;
        let mut nspawn = Command::new("sh");
        nspawn.args(["-ec", JOIN, "sh"]).args(self.lab.create_node_cgroups(&self.name, UID_BASE)?);
        nspawn.args([
            "--",
            "systemd-nspawn",
            "--boot",
            "--quiet",
            "--register=no",
            "--keep-unit",
            "--console=read-only",
        ]);
        nspawn.args(["--resolv-conf=off", "--timezone=off", "--link-journal=no", "--capability=all"]);
        nspawn.args([format!("--private-users={UID_BASE}:65536"), "--private-users-ownership=off".into()]);
        nspawn.args([format!("--machine=n{}", self.hardware.slot.0), format!("--network-bridge={BRIDGE}")]);
        nspawn.args(["--system-call-filter=@keyring bpf", "--directory"]).arg(self.path("root"));
        // The node's own net.* sysctls are then real.
        nspawn.env("SYSTEMD_NSPAWN_API_VFS_WRITABLE", "network");

        // An overlay cannot sit on an overlay. What a test put in these directories moves with them.
        for name in ["containerd", "containers", "kubelet"] {
            let (volume, prepared) = (self.path(name), self.path("files/var/lib").join(name));
            if !volume.exists() {
                if prepared.exists() { fs::rename(prepared, &volume) } else { fs::create_dir(&volume) }?;
                chown(&volume, Some(UID_BASE), Some(UID_BASE))?;
            }
            nspawn.arg(format!("--bind={}:/var/lib/{name}", volume.display()));
        }
        Ok(nspawn)
    }
}
