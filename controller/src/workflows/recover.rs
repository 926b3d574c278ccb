//! `okdctl recover`: a new credential for a node whose own has expired, with no reboot.

use okdctl_proto::now_ms;

use super::{
    CHECK, credential,
    member::{self, Needs},
    profile, settle,
};
use crate::{
    cluster::JOIN_PERMISSIONS,
    engine::{Halting, Pace, Run, StepKind},
};

const RENEW: StepKind = StepKind::new(
    "credential",
    Pace::Change,
    "Check that kube-controller-manager runs, and read the kubelet's journal.",
);

pub async fn recover(run: &Run) -> Halting<String> {
    let (member, is_expired) = run
        .step(&CHECK, |step| async move {
            let mut inspection = member::inspect(&step, Needs::Node, JOIN_PERMISSIONS).await?;
            inspection.checks.clock(step.timed_facts().await?.1);
            let is_expired = inspection.facts.kubelet_client_expires_ms.is_none_or(|end| end <= now_ms());
            Ok((inspection.conclude(&step)?, is_expired))
        })
        .await?;
    member::adopt(run, &member).await?;
    let (name, profile) = (&member.name, &profile::of_run(run)?);
    if is_expired {
        let renewed = run.step(&RENEW, |step| async move { credential::renew(&step, name, profile, false).await });
        // `settle` needs the site, and reports it if it cannot be read.
        tokio::join!(renewed, run.operation.site()).0?;
    }
    // The kubelet asks for a new serving certificate by itself, and the approver sees to that.
    settle::settle(run, member::returning(profile)).await?;
    Ok(if is_expired { "Ready, with a new credential" } else { "Ready; its credential had not expired" }.into())
}
