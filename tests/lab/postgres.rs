//! A throwaway PostgreSQL server. The controller's tests include this file too, so it uses nothing of the lab.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tempfile::TempDir;

/// Names the folder below which Debian's packages are unpacked: `/`, if they are installed. `cargo lab test` sets it.
pub const ROOT_VARIABLE: &str = "OKDCTL_LAB_POSTGRESQL";
pub const PASSWORD: &str = "canary-of-the-database";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    server: Child,
    folder: TempDir,
}

/// Where it listens besides its socket.
pub struct Network<'a> {
    pub namespace: &'a Path,
    pub address: &'a str,
    pub certificate: &'a Path,
    pub key: &'a Path,
}

impl Postgres {
    pub fn from_env() -> Result<Self> {
        let root = std::env::var_os(ROOT_VARIABLE).with_context(|| format!("{ROOT_VARIABLE} is not set"))?;
        Self::start(root.as_ref(), None)
    }

    pub fn start(root: &Path, network: Option<Network>) -> Result<Self> {
        let version = fs::read_dir(root.join("usr/lib/postgresql"))?.flatten().map(|entry| entry.path()).max();
        let programs = version.context("no PostgreSQL is there")?.join("bin");
        let folder = tempfile::tempdir()?;
        let give = |path: &Path| if geteuid().is_root() { chown(path, Some(NOBODY), Some(NOBODY)) } else { Ok(()) };
        let put = |name: &str, content: &[u8]| -> Result<PathBuf> {
            let path = folder.path().join(name);
            fs::write(&path, content)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok(give(&path).map(|()| path)?)
        };
        give(folder.path())?;
        let command = |program: &str| {
            let mut command = Command::new(if network.is_some() { "nsenter" } else { "env" });
            command.args(network.iter().map(|network| format!("--net={}", network.namespace.display())));
            command.args(["setpriv", "--pdeathsig=QUIT"]);
            if geteuid().is_root() {
                command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()]);
            }
            command.env("LD_LIBRARY_PATH", root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)));
            command.arg(programs.join(program)).arg("-D").arg(folder.path().join("data")).current_dir(&folder);
            command
        };
        let mut create = command("initdb");
        create.args(["--username=okdctl", "--auth=scram-sha-256", "--no-sync", "--no-locale", "--encoding=UTF8"]);
        let created = create.arg("--pwfile").arg(put("password", PASSWORD.as_bytes())?).output()?;
        ensure!(created.status.success(), "initdb failed: {}", String::from_utf8_lossy(&created.stderr));

        let mut serve = command("postgres");
        serve.arg("-k").arg(folder.path()).args(["-h", network.as_ref().map_or("", |network| network.address)]);
        // These leave nothing behind a server that is killed.
        serve.args(["--dynamic_shared_memory_type=mmap", "--shared_buffers=16MB"]);
        let mut rules = String::from("local all all scram-sha-256\n");
        if let Some(Network { certificate, key, .. }) = &network {
            rules += "hostssl all all all scram-sha-256\n";
            serve.arg("--ssl=on").arg(format!("--ssl_key_file={}", put("key", &fs::read(key)?)?.display()));
            serve.arg(format!("--ssl_cert_file={}", put("certificate", &fs::read(certificate)?)?.display()));
        }
        put("data/pg_hba.conf", rules.as_bytes())?;
        let log = folder.path().join("log");
        let mut postgres = Self { server: serve.stderr(File::create(&log)?).spawn()?, folder };
        while !fs::read_to_string(&log)?.contains("ready to accept connections") {
            ensure!(postgres.server.try_wait()?.is_none(), "PostgreSQL has ended: {}", fs::read_to_string(&log)?);
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(postgres)
    }

    /// Through its socket.
    pub fn url(&self) -> String {
        format!("postgres://okdctl:{PASSWORD}@localhost/postgres?host={}", self.folder.path().display())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // It may have ended already.
        if let (Ok(None), Ok(pid)) = (self.server.try_wait(), self.server.id().try_into()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGQUIT);
            let _ = self.server.wait();
        }
    }
}
