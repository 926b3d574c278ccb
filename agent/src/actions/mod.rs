//! The typed actions. Each looks first, changes only what differs, and can run twice.

pub mod apply_config;
mod config;
pub mod credential;
pub mod ensure;
mod hooks;
pub mod leave;
pub mod mcd;
pub mod packages;
mod pull_image;
mod put_back;
mod read_journal;
mod reboot;
mod selinux;
mod service;
mod stage_os;
mod storage;
mod survey;
pub mod swap;
pub mod sweep;
mod sysctl;
mod trust;
mod units;

use std::str::FromStr;

use anyhow::Result;
use okdctl_proto::v1::{Lines, UnitStatuses, command::Action, outcome::Answer};

use crate::{facts, job::Job};

pub async fn perform(job: &Job, action: &Action) -> Result<Option<Answer>> {
    job.labelling(Box::pin(dispatch(job, action))).await
}

async fn dispatch(job: &Job, action: &Action) -> Result<Option<Answer>> {
    let silent = |()| None;
    Ok(match action {
        Action::ReportFacts(_) => Some(Answer::Facts(facts::gather(&job.host))),
        Action::Survey(request) => Some(Answer::Survey(survey::perform(job, request).await?)),
        Action::Probe(request) => Some(Answer::Text(config::probe(job, request).await?)),
        Action::FetchConfig(source) => Some(Answer::Config(config::summarise(job, source).await?)),
        Action::Ensure(state) => silent(ensure::perform(job, state).await?),
        Action::InstallTrust(source) => silent(trust::perform(job, source).await?),
        Action::PullImage(request) => Some(Answer::Text(pull_image::perform(job, request).await?)),
        Action::ApplyConfig(request) => silent(apply_config::perform(job, request).await?),
        Action::RequestCredential(request) => Some(Answer::Text(credential::request(job, request).await?)),
        Action::InstallCredential(request) => silent(credential::install(job, request).await?),
        Action::Reboot(request) => silent(reboot::perform(job, request).await?),
        Action::ReadJournal(request) => silent(read_journal::perform(job, request).await?),
        Action::InspectUnits(units) => {
            Some(Answer::Units(UnitStatuses { units: job.host.unit_statuses(&parse_all(&units.names)?).await? }))
        }
        Action::UpgradePackages(request) => silent(packages::upgrade(job, request).await?),
        Action::RunHooks(request) => silent(hooks::perform(job, request).await?),
        Action::StartService(request) => silent(service::start(job, request).await?),
        Action::EndTrial(request) if request.keep => silent(service::keep_trial(job, request)?),
        Action::EndTrial(request) => Some(Answer::Left(Lines { lines: service::undo_trial(job, request).await? })),
        Action::StopNode(service) => silent(leave::stop_node(job, &service.unit.parse()?).await?),
        Action::Restore(request) => Some(Answer::Left(Lines { lines: leave::restore(job, request).await? })),
        Action::PrepareStorage(request) => silent(storage::perform(job, request).await?),
        Action::OrderUnits(request) => silent(units::restart_and_launch(job, request).await?),
        Action::StageOs(request) => Some(Answer::Left(Lines { lines: stage_os::perform(job, request).await? })),
        // The executor's own business.
        Action::Release(_) => None,
    })
}

/// Any other action runs to its end, even when its operation is over.
pub fn can_stop_anywhere(action: &Action) -> bool {
    !action.changes_host() || matches!(action, Action::PullImage(_))
}

fn parse_all<T: FromStr>(texts: &[String]) -> Result<Vec<T>, T::Err> {
    texts.iter().map(|text| text.parse()).collect()
}
