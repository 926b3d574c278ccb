//! Runs the cluster's machine-config-daemon in podman.

use std::{
    io::{Read, Seek, SeekFrom},
    time::Duration,
};

use anyhow::Result;
use okdctl_proto::{
    ignition::PROXY_FILE,
    names::{ImageRef, NodeName, Release},
    text::redact,
    v1::fault::Kind,
};
use tokio::time::{Instant, sleep};

use crate::{
    fault::KnownFault,
    host::{Host, Program},
    job::Job,
};

pub const TEMPORARY_PREFIX: &str = "mcd-";
pub const CURRENT_CONFIG: &str = "/etc/machine-config-daemon/currentconfig";
/// The name of the unit and of the container. systemd allows one unit of a name, so two daemons never run at once.
const DAEMON: &str = "okdctl-mcd";
const LOG_INTERVAL: Duration = Duration::from_millis(250);
/// The unit's own time limit comes this much before the command's, to leave time for cleaning up.
const CLEANUP_TIME: Duration = Duration::from_secs(15);
/// It takes seconds, and after an error the daemon would retry forever.
const PERSIST_NICS_TIMEOUT: Duration = Duration::from_secs(50);

pub struct Container {
    pub release: Release,
    pub image: ImageRef,
    /// podman records the proxy's URL, with any password, in the container's settings.
    pub uses_proxy: bool,
}

impl Container {
    /// `input` is an Ignition config or a MachineConfig.
    pub async fn run_once_from(&self, job: &Job, node_name: &NodeName, input: &[u8]) -> Result<()> {
        let arguments = ["start", "--node-name", node_name, "--skip-reboot", "--once-from"];
        run_in_unit(job, self, &arguments, Some(input), Duration::MAX).await
    }

    /// Pins the present names of the network interfaces, which another major version of the OS may name differently.
    pub async fn persist_interface_names(&self, job: &Job) -> Result<()> {
        let arguments = ["firstboot-complete-machineconfig", "--persist-nics"];
        run_in_unit(job, self, &arguments, None, PERSIST_NICS_TIMEOUT).await
    }
}

pub fn is_running(host: &Host) -> bool {
    host.exists(format!("/run/systemd/transient/{DAEMON}.service"))
}

/// A daemon outlives the agent that started it.
pub async fn wait_for_exit(job: &Job) {
    while is_running(&job.host) && !job.check_only {
        job.say("waiting for an earlier machine-config-daemon to end");
        sleep(LOG_INTERVAL).await;
    }
}

fn build_podman_command(host: &Host, Container { release, image, .. }: &Container, arguments: &[&str]) -> Vec<String> {
    const SYSTEMD_MOUNTS: [&str; 4] = ["-v", "/var/run/dbus:/var/run/dbus", "-v", "/run/systemd:/run/systemd"];
    let release = *release;
    let mut words =
        vec!["podman", "run", "--name", DAEMON, "--replace", "--pull=never", "--privileged", "--rm", "-v", "/:/rootfs"];
    // From 4.19 the daemon needs it. Before, it spares the host a bridge of podman's, and the time to make one.
    words.push("--net=host");
    if release > Release(4, 1) {
        words.push("--entrypoint=/usr/bin/machine-config-daemon");
    }
    if release <= Release(4, 8) {
        words.extend(SYSTEMD_MOUNTS);
    } else {
        words.push("--pid=host");
    }
    if release >= Release(4, 19) && host.exists("/usr/bin/rpm-ostree") {
        words.extend(["-v", "/usr/bin/rpm-ostree:/usr/bin/rpm-ostree"]);
    }
    words.push(image);
    words.extend(arguments);
    words.into_iter().map(String::from).collect()
}

/// In a unit of its own, writing to a file, so that it outlives the agent and still leaves no secret behind.
/// The path of `input`, if any, becomes the last argument.
async fn run_in_unit(
    job: &Job,
    container: &Container,
    arguments: &[&str],
    input: Option<&[u8]>,
    timeout: Duration,
) -> Result<()> {
    let input = input.map(|content| job.host.temporary_secret(TEMPORARY_PREFIX, content)).transpose()?;
    let log = job.host.temporary_secret(TEMPORARY_PREFIX, b"")?;
    let (input_path, log_path) = (input.as_ref().map(|file| file.path().display().to_string()), log.path().display());
    let limit = job
        .deadline
        .saturating_duration_since(Instant::now())
        .saturating_sub(CLEANUP_TIME)
        .min(timeout)
        .as_secs()
        .max(1);
    let properties = [
        "Type=oneshot".into(),
        format!("TimeoutStartSec={limit}"),
        "TimeoutStopSec=5".into(),
        format!("StandardOutput=file:{log_path}"),
        "StandardError=inherit".into(),
        format!("ExecStopPost=/bin/rm -f {log_path} {}", input_path.as_deref().unwrap_or_default()),
    ];
    let program = Program::new("systemd-run", ["--quiet", "--collect", "--unit", DAEMON])
        .with(properties.map(|property: String| format!("--property={property}")))
        .with(container.uses_proxy.then(|| format!("--property=EnvironmentFile=-{PROXY_FILE}")))
        .with(build_podman_command(&job.host, container, arguments))
        .with(input_path);

    let started = Instant::now();
    let follow_log = async {
        let mut shown = None;
        loop {
            sleep(LOG_INTERVAL).await;
            let last = last_lines(log.as_file()).pop();
            if last != shown {
                last.iter().for_each(|line| job.say(line));
                shown = last;
            }
        }
    };
    let finished = tokio::select! {
        finished = job.host.run_watching(&program, |_| {}) => finished?,
        never = follow_log => never,
    };
    if finished.code == 0 {
        return Ok(());
    }
    let fault = if started.elapsed().as_secs() >= limit {
        KnownFault::lasting(Kind::Timeout, format!("the machine-config-daemon did not end in {limit} s"))
    } else {
        KnownFault::lasting(Kind::Program, "the machine-config-daemon failed")
    };
    // The container is outside the unit, and survives a podman that was killed.
    let remove = job.host.run(Program::new("podman", ["rm", "--force", "--ignore", DAEMON]));
    if !matches!(tokio::time::timeout(CLEANUP_TIME / 2, remove).await, Ok(Ok(_))) {
        job.warn(&format!("cannot remove the container {DAEMON}"));
    }
    let output = Some(last_lines(log.as_file())).filter(|lines| !lines.is_empty()).unwrap_or(finished.tail);
    Err(KnownFault { output, ..fault }.into())
}

/// From an open file, which stays readable after the unit has removed it.
fn last_lines(mut log: &std::fs::File) -> Vec<String> {
    const BYTES: u64 = 32 * 1024;
    let mut bytes = Vec::new();
    let start = log.metadata().map_or(0, |meta| meta.len().saturating_sub(BYTES));
    let _ = log.seek(SeekFrom::Start(start)).and_then(|_| log.take(BYTES).read_to_end(&mut bytes));
    let text = redact(&String::from_utf8_lossy(&bytes));
    // A line that was cut may have lost what marks it as a secret.
    let lines: Vec<_> = text.lines().skip(usize::from(start > 0)).map(String::from).collect();
    lines.rchunks(20).next().unwrap_or_default().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_gets_its_own_flags() {
        let flags = ["--entrypoint=/usr/bin/machine-config-daemon", "/run/systemd:/run/systemd", "--pid=host"];
        for (release, expected) in [
            (Release(4, 1), [false, true, false]),
            (Release(4, 8), [true, true, false]),
            (Release(4, 9), [true, false, true]),
            (Release(4, 18), [true, false, true]),
            (Release(5, 0), [true, false, true]),
        ] {
            let container = Container { release, image: "r.test/mcd".parse().unwrap(), uses_proxy: false };
            let words = build_podman_command(&Host::this_machine(), &container, &[]);
            assert_eq!(flags.map(|flag| words.iter().any(|word| word == flag)), expected, "{release}");
        }
    }
}
