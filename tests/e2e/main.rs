//! End-to-end tests. Each has a lab to itself while it runs, which is then reset for the next.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

/// Lists a module's tests: functions that take the lab and return `Result<()>`.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}

mod access;
mod checks;
mod cli;
mod configure;
mod coreos;
mod deploy;
mod dry_run;
mod enrolment;
mod explain;
mod faults;
mod fleet;
mod image;
mod install;
mod join;
mod lab;
mod operations;
mod preflight;
mod reboot;
mod recover;
mod remove;
mod secrets;
mod sites;
mod standby;
mod support;
mod upgrade;
mod watching;
mod workloads;

use std::panic::catch_unwind;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Failed, Trial};
use okdctl_lab::Lab;
use okdctl_lab::keeper::Lease;
use okdctl_lab::lifecycle::LabOptions;
use okdctl_lab::process::{become_root, last_lines};
use okdctl_lab::settings::Settings;

type Test = (&'static str, fn(&Lab) -> Result<()>);

const MODULES: &[&[Test]] = &[
    // First, since its VM takes longest.
    join::TESTS,
    access::TESTS,
    checks::TESTS,
    cli::TESTS,
    configure::TESTS,
    deploy::TESTS,
    dry_run::TESTS,
    explain::TESTS,
    enrolment::TESTS,
    faults::TESTS,
    fleet::TESTS,
    image::TESTS,
    install::TESTS,
    lab::TESTS,
    operations::TESTS,
    reboot::TESTS,
    recover::TESTS,
    remove::TESTS,
    secrets::TESTS,
    sites::TESTS,
    standby::TESTS,
    upgrade::TESTS,
    // Last, because their labs replace the others.
    coreos::join::TESTS,
    coreos::refusals::TESTS,
    coreos::diagnoses::TESTS,
];

/// Tests spend much of their time waiting, so two labs fill two cores.
const LABS: usize = 2;
const DEADLINE: Duration = Duration::from_secs(480);

type IdleLabs = Mutex<Vec<(Lab, Lease)>>;

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    let is_enabled = std::env::var_os("OKDCTL_LAB_E2E").is_some() || arguments.ignored || arguments.include_ignored;
    let idle_labs = Arc::new(IdleLabs::default());
    let trials = MODULES.concat().into_iter().map(|(path, test)| {
        let (idle_labs, name) = (Arc::clone(&idle_labs), path.trim_start_matches("e2e::"));
        let settings = if name.starts_with("coreos::") { Settings::COREOS } else { Settings::PACKAGE_BASED };
        let run_in_lab = move || {
            let (lab, lease) =
                acquire_lab(&idle_labs, settings).map_err(|error| format!("starting a lab: {error:#}"))?;
            let result = run(&lab, test);
            idle_labs.lock().unwrap().push((lab, lease));
            result
        };
        Trial::test(name, run_in_lab).with_ignored_flag(!is_enabled)
    });
    let trials: Vec<_> = trials.collect();
    let selected_count = trials.iter().filter(|trial| !arguments.is_filtered_out(trial)).count();

    arguments.test_threads = Some(arguments.test_threads.unwrap_or(LABS).clamp(1, selected_count.max(1)));
    if selected_count > 0 && !arguments.list {
        if is_enabled {
            become_root()?;
        } else {
            println!(
                "Leaving out {selected_count} end-to-end tests, which need root and a lab. `cargo lab test` runs them."
            );
        }
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// An idle lab with other settings is taken down and replaced.
fn acquire_lab(idle_labs: &IdleLabs, settings: Settings) -> Result<(Lab, Lease)> {
    let idle = idle_labs.lock().unwrap().pop();
    if let Some((lab, lease)) = idle
        && lab.read_settings()? == settings
    {
        return Ok((lab, lease));
    }
    let (lab, mcd) = (Lab::private("test")?, std::env::var_os("OKDCTL_LAB_MCD").map(Into::into));
    let lease = lab.up(&LabOptions { settings, mcd, ..Default::default() })?;
    Ok((lab, lease))
}

fn run(lab: &Lab, test: fn(&Lab) -> Result<()>) -> Result<(), Failed> {
    let logged_before = lab.daemon("controller").log().len();
    let result = within_deadline(lab, || catch_unwind(|| test(lab))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        Err(anyhow!("{}", message.unwrap_or("the test panicked")))
    });
    let result = result.map_err(|error| format!("{error:#}\n{}", evidence(lab, logged_before)));
    let reset = lab.reset().map_err(|error| format!("resetting the lab: {error:#}"));
    Ok(result.and(reset)?)
}

/// An operation may wait for half an hour, so those of a test that is past its deadline are cancelled.
fn within_deadline<T>(lab: &Lab, test: impl FnOnce() -> T) -> T {
    let (_running, ended) = mpsc::channel::<()>();
    let lab = lab.clone();
    std::thread::spawn(move || {
        while ended.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
            eprintln!(
                "A test in the lab {} is late. Cancelling its operations: {:?}",
                lab.name(),
                lab.cancel_operations()
            );
        }
    });
    test()
}

/// The logs that the reset is about to destroy, or to bury.
fn evidence(lab: &Lab, logged_before: usize) -> String {
    let log = lab.daemon("controller").log();
    let mut evidence = format!("--- controller\n{}\n", last_lines(log.get(logged_before..).unwrap_or(&log), 30));
    for node in lab.nodes().unwrap_or_default().iter().take(3) {
        let journal = node.sh("journalctl -n 15 -u okdctl-agent; journalctl -n 15 -u kubelet");
        evidence += &format!("--- {}\n{}\n", node.name(), journal.unwrap_or_else(|error| error.to_string()));
    }
    evidence
}
