//! Builds the programs that a lab runs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::checkout;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Profile {
    #[default]
    Debug,
    /// What ships.
    Release,
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(checkout(""));
    // `cargo run` sets these for this program. Some build scripts watch them, and would run again.
    let set_by_cargo = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| set_by_cargo(&name.to_string_lossy())) {
        cargo.env_remove(name);
    }
    cargo
}

fn build(arguments: &[&str]) -> Result<()> {
    // The build belongs to the user, who made it before asking for root.
    if std::env::var_os(crate::process::AFTER_SUDO).is_none() {
        ensure!(cargo().arg("build").args(arguments).status()?.success(), "the build failed");
    }
    Ok(())
}

fn debug_dir() -> Result<PathBuf> {
    let this = std::env::current_exe()?;
    Ok(this.ancestors().find(|dir| dir.ends_with("debug")).context("run the lab with `cargo lab`")?.into())
}

impl Profile {
    pub fn build(self) -> Result<()> {
        build(&["--bins"])?;
        if self == Self::Release {
            build(&["--release", "--package", "okdctl", "--package", "okdctl-controller"])?;
            build(&["--profile", "agent", "--package", "okdctl-agent"])?;
        }
        Ok(())
    }

    /// The simulated hosts, which on a debug build could not keep up with a controller that ships.
    pub fn build_fleet(self) -> Result<()> {
        if self == Self::Release {
            build(&["--release", "--package", "okdctl-lab", "--bin", "standin-fleet"])
        } else {
            Ok(())
        }
    }

    pub(crate) fn fleet_program(self) -> Result<PathBuf> {
        Ok(debug_dir()?.with_file_name(if self == Self::Debug { "debug" } else { "release" }).join("standin-fleet"))
    }

    /// Every program that a lab takes a copy of.
    pub(crate) fn programs(self) -> Result<Vec<PathBuf>> {
        let debug = debug_dir()?;
        let (product, agent) = match self {
            Self::Debug => (debug.to_owned(), debug.to_owned()),
            Self::Release => (debug.with_file_name("release"), debug.with_file_name("agent")),
        };
        Ok(vec![
            debug.join("lab"),
            debug.join("standin-mcd"),
            product.join("okdctl"),
            product.join("okdctl-controller"),
            agent.join("okdctl-agent"),
        ])
    }
}
