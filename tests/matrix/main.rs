//! The fault matrix: every fault at every step of `join`, `upgrade` and `remove`.
//!
//! The real controller and agents run in this process, over real mTLS on loopback, on a paused clock. The hosts and
//! the cluster are stand-ins. `docs/faults.md` is the manual.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod cable;
mod cluster;
mod faults;
mod kernel;
mod leftovers;
mod node;
mod objects;
mod observer;
mod operator;
mod process;
mod rules;
mod scenario;
mod servers;
mod world;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use libtest_mimic::{Arguments, Trial};

use crate::faults::{Fault, Length};
use crate::observer::SEEN;
use crate::scenario::{Blow, Command};

fn main() -> Result<ExitCode> {
    okdctl_proto::tls::install_crypto_provider();
    observer::install();
    let seed: u64 =
        std::env::var("OKDCTL_MATRIX_SEED").map_or(Ok(1), |seed| seed.parse()).context("OKDCTL_MATRIX_SEED")?;
    let mut trials = Vec::new();
    for &command in Command::value_variants() {
        let steps = scenario::steps_of(command).map_err(|error| anyhow::anyhow!(with_log(&error)))?;
        for (row, step) in (0..).zip(steps) {
            for (column, &fault) in (0..).zip(Fault::value_variants()) {
                // Three seeds in a row give each case every length.
                let length = Length::value_variants()[(seed.wrapping_add(row + column) % 3) as usize];
                let name = format!("matrix::{}::{}::{}::{}", word(&command), step.name, word(&fault), word(&length));
                let blow = Blow { step: step.clone(), fault, length, seed: seed << 16 | trials.len() as u64 };
                trials.push(Trial::test(name, move || {
                    Ok(scenario::run(command, Some(&blow)).map_err(|error| with_log(&error))?)
                }));
            }
        }
    }
    trials.extend(leftovers::TESTS.map(|(name, test)| {
        Trial::test(format!("leftovers::{name}"), move || Ok(test().map_err(|error| with_log(&error))?))
    }));
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}

fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().into()
}

fn with_log(error: &anyhow::Error) -> String {
    SEEN.with_borrow(|seen| format!("{error:#}\n{}", seen.log.join("\n")))
}
