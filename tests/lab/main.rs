//! `cargo lab`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use okdctl_lab::bench::Bench;
use okdctl_lab::build::{Profile, cargo};
use okdctl_lab::keeper::Lease;
use okdctl_lab::lifecycle::LabOptions;
use okdctl_lab::process::{become_root, in_parallel};
use okdctl_lab::settings::{Model, Settings};
use okdctl_lab::standins::installer::KUBERNETES;
use okdctl_lab::{Lab, NodeOptions, install, postgres};
use okdctl_proto::names::Release;

/// A local cluster for okdctl to work on. OKDCTL_LAB names the lab, so that several can run at once.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Arguments {
    /// Start a lab with CoreOS nodes, run `okdctl join node-3`, and show the trace's URL
    Demo(Shape),
    /// Run every test, or those whose path holds FILTER
    Test {
        filter: Option<String>,
        /// Put this machine-config-daemon in the image, in place of the stand-in
        #[arg(long, value_name = "BINARY")]
        mcd: Option<PathBuf>,
    },
    /// Start a lab whose nodes are booted and enrolled, but not joined
    Up {
        #[command(flatten)]
        options: Shape,
        /// For `okdctl install`: no control plane, but a host named bootstrap and an installer's folder for one master
        #[arg(long, conflicts_with = "bare")]
        no_cluster: bool,
    },
    /// Run a command in the lab's network, with okdctl and kubectl configured
    Run {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Run a command as root on a node
    Node {
        name: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Kill the controller, or start it again
    #[command(subcommand)]
    Controller(Controller),
    /// Take the lab down, if it is up
    Down,
    /// Time okdctl against the bare commands and Ansible
    Bench(Bench),
    #[command(hide = true)]
    InstallForTests,
    #[command(hide = true)]
    Keep,
    #[command(hide = true)]
    Serve,
    #[command(hide = true)]
    Balance,
    #[command(hide = true)]
    BootstrapMcs { folder: PathBuf },
    #[command(hide = true)]
    Supervise { node: String },
}

#[derive(Subcommand)]
enum Controller {
    /// Send it SIGKILL
    Kill,
    /// Start it on the same state
    Start,
}

#[derive(clap::Args)]
struct Shape {
    /// How many nodes, named node-1 and so on
    #[arg(long, default_value_t = 3, value_name = "N")]
    nodes: u16,
    /// Make the last node a virtual machine, with swap and SELinux
    #[arg(long)]
    vm: bool,
    /// Make the nodes behave like CoreOS
    #[arg(long)]
    coreos: bool,
    /// The cluster's OKD release [default: 4.21 with --coreos, otherwise 4.18]
    #[arg(long, value_name = "MAJOR.MINOR")]
    okd_release: Option<Release>,
    /// The hardware that the nodes imitate
    #[arg(long, value_enum, default_value_t = Model::Instant)]
    model: Model,
    /// Run the builds that ship
    #[arg(long)]
    release: bool,
    /// Put this machine-config-daemon in the image, in place of the stand-in
    #[arg(long, value_name = "BINARY")]
    mcd: Option<PathBuf>,
    /// Leave out the controller and the agents
    #[arg(long)]
    bare: bool,
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let lab = Lab::from_env()?;
    let enter = || become_root().and_then(|()| lab.ensure_up());
    match Arguments::parse() {
        Arguments::Demo(options) => demo(&lab, options),
        Arguments::Test { filter, mcd } => test(filter, mcd),
        Arguments::Up { options, no_cluster } => up(&lab, options, no_cluster)?.release(),
        Arguments::Run { command } => {
            enter()?;
            Err(lab.command(&command[0]).args(&command[1..]).exec().into())
        }
        Arguments::Node { name, command } => {
            enter()?;
            Err(lab.node(&name)?.command(&command)?.exec().into())
        }
        Arguments::Controller(Controller::Kill) => enter().and_then(|()| lab.kill_controller()),
        Arguments::Controller(Controller::Start) => enter().and_then(|()| lab.start_controller()),
        Arguments::Down if !lab.exists() => Ok(()),
        Arguments::Down => become_root().and_then(|()| lab.down()),
        Arguments::Bench(bench) => bench.run(),
        Arguments::InstallForTests => {
            become_root()?;
            install::ansible()?;
            install::postgresql().map(|root| print!("{}", root.display()))
        }
        Arguments::Keep => lab.keep(),
        Arguments::Serve => lab.serve(),
        Arguments::Balance => lab.balance(),
        Arguments::BootstrapMcs { folder } => okdctl_lab::standins::mcs::serve_folder(folder),
        Arguments::Supervise { node } => lab.node(&node)?.supervise(),
    }
}

fn up(lab: &Lab, options: Shape, no_cluster: bool) -> Result<Lease> {
    let profile = if options.release { Profile::Release } else { Profile::Debug };
    profile.build()?;
    become_root()?;
    let defaults = if options.coreos { Settings::COREOS } else { Settings::PACKAGE_BASED };
    let settings =
        Settings { release: options.okd_release.unwrap_or(defaults.release), model: options.model, ..defaults };
    let lease = lab.up(&LabOptions { profile, settings, mcd: options.mcd, bare: options.bare, no_cluster })?;
    in_parallel(&(1..=options.nodes).collect::<Vec<_>>(), |&number| {
        let vm = options.vm && number == options.nodes;
        lab.add_node(&format!("node-{number}"), NodeOptions { vm, coreos: options.coreos, ..Default::default() })
    })?;
    if no_cluster {
        lab.add_bootstrap_node("bootstrap")?;
        let folder = lab.create_ignition_configs("cluster", 1, &[])?;
        eprintln!("Give `okdctl install` these: --dir={} {KUBERNETES}", folder.display());
    }
    eprintln!("The lab {:?} is up. Jaeger: {}  Logs: {}", lab.name(), lab.jaeger_url()?, lab.path("logs").display());
    Ok(lease)
}

fn demo(lab: &Lab, options: Shape) -> Result<()> {
    let lease = up(lab, Shape { coreos: true, ..options }, false)?;
    for (program, arguments) in [("okdctl", ["join", "node-3"]), ("kubectl", ["get", "nodes"])] {
        eprintln!("\n$ {program} {}", arguments.join(" "));
        ensure!(lab.command(program).args(arguments).status()?.success(), "{program} failed");
    }
    eprintln!("\nThe lab stays up, and the trace with it, until `cargo lab down`.");
    lease.release()
}

fn test(filter: Option<String>, mcd: Option<PathBuf>) -> Result<()> {
    Profile::Debug.build()?;
    // In a process of its own, so that cargo does not run as root.
    let install = std::process::Command::new(std::env::args_os().next().context("this program has no name")?)
        .arg("install-for-tests")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(install.status.success(), "cannot install what the tests need");
    let mut test = cargo();
    test.args(["test", "--no-fail-fast"]).args(filter).args(["--", "--include-ignored"]).env("OKDCTL_LAB_E2E", "1");
    test.env(postgres::ROOT_VARIABLE, String::from_utf8(install.stdout)?);
    if let Some(mcd) = mcd {
        test.env("OKDCTL_LAB_MCD", mcd.canonicalize().context("finding the machine-config-daemon")?);
    }
    Err(test.exec().into())
}

#[test]
fn every_command_is_well_formed() {
    <Arguments as clap::CommandFactory>::command().debug_assert();
}
