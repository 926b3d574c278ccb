//! `cargo lab bench`: chooses the cases, and gives them a lab.

mod agent_cost;
mod coreos;
mod figures;
pub mod fleet;
mod growth;
mod history;
mod inputs;
mod install;
mod join;
mod journal;
mod maintenance;
mod playbooks;
mod takeover;
mod turns;
mod upgrade;
mod upstream;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use crate::Lab;
use crate::build::Profile;
use crate::lifecycle::LabOptions;
use crate::process::become_root;
use crate::settings::{Model, Settings};
use figures::print_figures;
pub use join::join_by_script;
use playbooks::Playbooks;

#[derive(clap::Args)]
pub struct Bench {
    /// Without one, every case runs
    case: Option<Case>,
    /// Print one JSON object a case, with times in seconds
    #[arg(long)]
    json: bool,
    /// How many runs of each side
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Use debug builds, not the ones that ship
    #[arg(long)]
    debug: bool,
    /// Put this machine-config-daemon in the image, in place of the stand-in
    #[arg(long, value_name = "BINARY")]
    mcd: Option<PathBuf>,
    /// Run the playbooks of this openshift-ansible checkout, in place of the lab's own
    #[arg(long, value_name = "DIR")]
    playbook: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    #[value(name = "coreos-1")]
    Coreos1,
    #[value(name = "join-1", alias = "staged-1")]
    Join1,
    #[value(name = "join-10")]
    Join10,
    #[value(name = "join-25")]
    Join25,
    #[value(name = "upgrade-5")]
    Upgrade5,
    #[value(name = "maintenance-1")]
    Maintenance1,
    #[value(name = "maintenance-10")]
    Maintenance10,
    Install,
    Takeover,
    History,
    Inputs,
    Journal,
    #[value(name = "agents-10000")]
    Agents10000,
    #[value(name = "fleet-10")]
    Fleet10,
    #[value(name = "fleet-200")]
    Fleet200,
    #[value(name = "fleet-2000")]
    Fleet2000,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let profile = if self.debug { Profile::Debug } else { Profile::Release };
        profile.build()?;
        let cases = self.case.map_or(Case::value_variants().to_vec(), |case| vec![case]);
        if cases.iter().any(Case::is_simulated) {
            profile.build_fleet()?;
        }
        become_root()?;
        let lab = Lab::private("bench")?;
        let playbooks = || Playbooks::new(&lab, self.playbook.as_deref());
        cases.into_iter().try_for_each(|case| {
            let settings = match case {
                Case::Coreos1 => Settings { model: Model::Server, ..Settings::COREOS },
                _ => Settings::PACKAGE_BASED,
            };
            let options = LabOptions { profile, settings, mcd: self.mcd.clone(), ..Default::default() };
            let _lease = (!matches!(case, Case::Install)).then(|| lab.up(&options)).transpose()?;
            match case {
                Case::Coreos1 => coreos::measure(&lab, self.rounds, self.json),
                Case::Join1 => join::measure(&lab, &playbooks()?, 1, self.rounds, self.json),
                Case::Join10 => join::measure(&lab, &playbooks()?, 10, self.rounds, self.json),
                Case::Join25 => join::measure(&lab, &playbooks()?, 25, self.rounds, self.json),
                Case::Upgrade5 => upgrade::measure(&lab, &playbooks()?, 5, self.rounds, self.json),
                Case::Maintenance1 => maintenance::measure(&lab, 1, self.rounds, self.json),
                Case::Maintenance10 => maintenance::measure(&lab, 10, self.rounds, self.json),
                Case::Install => install::measure(&options, self.rounds, self.json),
                Case::Agents10000 => fleet::measure_idle(&lab, profile, 10_000, self.json),
                Case::Fleet10 => fleet::measure_joins(&lab, profile, 10, self.json),
                Case::Fleet200 => fleet::measure_joins(&lab, profile, 200, self.json),
                Case::Fleet2000 => fleet::measure_joins(&lab, profile, 2000, self.json),
                Case::Takeover => takeover::measure(&lab, self.rounds, self.json),
                Case::History => history::measure(&lab, self.rounds, self.json),
                Case::Inputs => inputs::measure(&lab, self.rounds, self.json),
                Case::Journal => journal::measure(&lab, self.rounds, self.json),
            }
        })
    }
}

impl Case {
    fn is_simulated(&self) -> bool {
        matches!(self, Self::Agents10000 | Self::Fleet10 | Self::Fleet200 | Self::Fleet2000)
    }
}
