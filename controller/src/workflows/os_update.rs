//! Stages the pool's OS image and kernel arguments before the reboot of a CoreOS host.

use okdctl_proto::{
    names::NodeName,
    v1::{ConfigSource, StageOs, command::Action, outcome::Answer},
};

use crate::engine::{Halting, Pace, Run, Step, StepKind};

const OS: StepKind = StepKind::new(
    "os",
    Pace::Change,
    "Check that the node can pull the MachineConfig's osImageURL with the cluster's pull secret, and `rpm-ostree status` on the host.",
);

/// Returns what the update would leave to firstboot.
pub async fn preview_update(step: &Step<'_>, source: ConfigSource) -> Halting<Vec<String>> {
    let outcome =
        step.run_in_check_mode(Action::StageOs(StageOs { config: Some(source), ..StageOs::default() })).await?;
    Ok(outcome.answer.and_then(Answer::left).unwrap_or_default().lines)
}

pub async fn stage_update(run: &Run, source: &ConfigSource, mcd_image: String, name: &NodeName) -> Halting {
    run.step(&OS, |step| async move {
        let release = run.operation.site().await?.release.to_string();
        let request = StageOs { config: Some(source.clone()), image: mcd_image, node_name: name.to_string(), release };
        let left_to_firstboot = step.ask(Action::StageOs(request), Answer::left).await?.lines;
        if !left_to_firstboot.is_empty() {
            step.summarise(format!("left to firstboot: {}", left_to_firstboot.join(", ")));
        }
        Ok(())
    })
    .await
}
