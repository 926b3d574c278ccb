//! `okdctl reboot`.

use okdctl_proto::v1::Drain;

use super::{
    CHECK, drain,
    member::{self, Needs},
    profile, reboot, settle,
};
use crate::engine::{Halting, Run};

pub async fn restart(run: &Run, options: &Drain) -> Halting<String> {
    let member = run
        .step(&CHECK, |step| async move {
            let mut inspection = member::inspect(&step, Needs::Host, &drain::permissions(options)).await?;
            drain::forecast(run, &mut inspection, options).await?;
            inspection.conclude(&step)
        })
        .await?;
    if member.node_uid.is_none() {
        reboot::reboot(run, &member.boot_id).await?;
        return Ok("rebooted; it is not a node".into());
    }
    member::adopt(run, &member).await?;
    drain::wait_for_slot(run, &member.name, reboot::is_ordered(run)).await?;
    if !reboot::is_ordered(run) {
        drain::cordon_and_drain(run, &member.name, options).await?;
    }
    reboot::reboot(run, &member.boot_id).await?;
    settle::settle(run, member::returning(&*profile::of_run(run)?)).await?;
    drain::uncordon(run, &member.name).await?;
    Ok("rebooted, and Ready".into())
}
