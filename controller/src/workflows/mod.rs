//! One file for each command, and the parts that they share.

mod apply;
mod bootstrap;
mod configure;
mod credential;
mod drain;
mod firstboot;
mod install;
mod join;
mod join_plan;
mod late_nodes;
mod mcd_validation;
mod member;
mod os_update;
mod prefetch;
mod profile;
mod reboot;
mod recover;
mod remove;
mod restart;
mod settle;
mod stray_cordons;
mod upgrade;
mod validation;
mod watchdog;

use okdctl_proto::v1::{Spec, spec::Work};

pub use self::{
    late_nodes::label_late_nodes, profile::profile_of, reboot::awaits_reboot, stray_cordons::lift_stray_cordons,
    validation::validate,
};
use crate::{
    Controller,
    engine::{self, Halt, Halting, Pace, Run, StepKind},
};

/// Every workflow begins with it.
const CHECK: StepKind = StepKind::new("check", Pace::Look, "Mend the cause, and run the command again.");

/// Returns a few words on how the node ended.
pub async fn perform(run: &Run) -> Halting<String> {
    match &run.operation.spec.work {
        Some(Work::Join(options)) => Box::pin(join::join(run, options)).await,
        Some(Work::Check(options)) => Box::pin(join::check(run, options)).await,
        Some(Work::Upgrade(options)) => Box::pin(upgrade::upgrade(run, options)).await,
        Some(Work::Configure(_)) => Box::pin(configure::configure(run)).await,
        Some(Work::Reboot(options)) => Box::pin(restart::restart(run, options)).await,
        Some(Work::Install(options)) => Box::pin(install::install(run, options)).await,
        Some(Work::Recover(_)) => Box::pin(recover::recover(run)).await,
        Some(Work::Remove(options)) => Box::pin(remove::remove(run, options)).await,
        None => Err(Halt::refusal("this controller does not know that kind of operation")),
    }
}

/// Takes back what must not outlast a run that ends early. Returns what it did or found, under a heading.
pub async fn tidy(run: &Run) -> Halting<(&'static str, Vec<String>)> {
    let done = match &run.operation.spec.work {
        _ if run.operation.spec.dry_run => Vec::new(),
        Some(Work::Upgrade(_) | Work::Reboot(_) | Work::Remove(_)) => drain::tidy(run).await?,
        Some(Work::Configure(_)) => configure::roll_back(run).await?,
        Some(Work::Install(_)) => return Ok(("journal of bootkube.service", bootstrap::journal(run).await)),
        _ => Vec::new(),
    };
    Ok(("since then", done))
}

/// Recovery starts with the control plane. A roll starts with nodes that are down, which would hold up the others.
pub fn wave(controller: &Controller, spec: &Spec, name: &str) -> u8 {
    let node = controller.cluster.now().ok().and_then(|cluster| cluster.nodes.get(name));
    u8::from(match &spec.work {
        Some(Work::Recover(_)) => !node.is_some_and(|node| node.is_control_plane()),
        Some(Work::Upgrade(_) | Work::Reboot(_) | Work::Remove(_)) => {
            node.is_some_and(|node| !engine::is_down(controller, &node))
        }
        _ => false,
    })
}
