//! A stand-in for the machine-config-daemon in its three roles: once-from, firstboot and the DaemonSet's daemon.
//! It shares no code with the agent, and fails on what the real one of the image's release rejects.

mod api;
mod apply;
mod daemon;
mod firstboot;
mod ignition;
mod machine_config;
mod os;
mod validation;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::machine_config::MachineConfig;

const ENCAPSULATED: &str = "/etc/ignition-machine-config-encapsulated.json";
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// The major and minor version of the image's OKD release.
type Release = (u32, u32);

#[derive(Parser)]
#[command(name = "machine-config-daemon")]
enum Arguments {
    Start {
        #[arg(long, env = "NODE_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        node_name: String,
        #[arg(long)]
        once_from: Option<PathBuf>,
        #[arg(long)]
        skip_reboot: bool,
        #[arg(long, required_unless_present = "once_from")]
        payload_version: Option<String>,
    },
    FirstbootCompleteMachineconfig {
        #[arg(long)]
        persist_nics: bool,
    },
}

fn main() -> ExitCode {
    match run_role(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("F machine-config-daemon: {error:#}");
            ExitCode::from(255)
        }
    }
}

fn run_role(arguments: Arguments) -> Result<()> {
    ensure!(Path::new("/rootfs/etc/machine-id").exists(), "the host is not mounted: pass -v /:/rootfs");
    let release = fs::read_to_string("/etc/okd-release")?;
    let (major, minor) = release.split_once('.').context("/etc/okd-release is not MAJOR.MINOR")?;
    let release = (major.parse()?, minor.parse()?);
    match arguments {
        Arguments::Start { once_from: Some(input), skip_reboot, .. } => {
            enter_host()?;
            apply_once(&input, release, skip_reboot)
        }
        Arguments::Start { node_name, .. } => {
            let token = fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/token")?;
            enter_host()?;
            daemon::run(&api::Client::new(node_name, token)?, release)
        }
        Arguments::FirstbootCompleteMachineconfig { persist_nics: true } => {
            let output = tempfile::NamedTempFile::new()?;
            let arguments = ["persist-nic-names", "--root", "/rootfs", "--kargs-out", &output.path().to_string_lossy()];
            run("/usr/bin/nmstatectl", &arguments).map(drop)
        }
        Arguments::FirstbootCompleteMachineconfig { .. } => {
            enter_host()?;
            firstboot::retry_until_complete(release);
            Ok(())
        }
    }
}

/// Checks the podman flags that can be seen from inside, then makes the host's root its own.
fn enter_host() -> Result<()> {
    ensure!(fs::read_to_string("/proc/1/comm")?.trim() == "systemd", "systemd is out of reach: pass --pid=host");
    let status = fs::read_to_string("/proc/self/status")?;
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:")).context("no capabilities")?;
    ensure!(u64::from_str_radix(capabilities.trim(), 16)? & CAP_SYS_ADMIN != 0, "not privileged: pass --privileged");
    std::os::unix::fs::chroot("/rootfs")?;
    std::env::set_current_dir("/")?;
    if os::is_coreos()? { os::initialize() } else { Ok(()) }
}

fn apply_once(input: &Path, release: Release, skip_reboot: bool) -> Result<()> {
    let text = fs::read(input).with_context(|| format!("open {}", input.display()))?;
    match (ignition::parse(&text, release), MachineConfig::parse_typed(&text)) {
        (Ok(config), _) => {
            apply::write_config(&config, release)?;
            apply::remove_if_present(Path::new(ENCAPSULATED))?;
        }
        (_, Ok(config)) => config.apply_over(&MachineConfig::create_empty(), release)?,
        (Err(error), _) => return Err(error.context("unable to decipher onceFrom config type")),
    }
    if skip_reboot {
        eprintln!("I Skipping reboot");
        return Ok(());
    }
    reboot()
}

fn reboot() -> Result<()> {
    run("systemd-run", &["--unit", "machine-config-daemon-reboot", "systemctl", "reboot"]).map(drop)
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output().with_context(|| format!("running {program}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}
