//! Waits until the cluster's machine-config-daemon has validated a node.

use std::time::Duration;

use okdctl_proto::names::Release;
use tokio::time::timeout;

use super::settle::wait_for_facts;
use crate::{
    cluster::{Cluster, McdView, NodeView},
    engine::{Halt, Halting, Pace, Run, Step, StepKind},
};

const ACCEPT: StepKind = StepKind::new(
    "accept",
    Pace::Wait,
    "Read the log of this node's machine-config-daemon pod: `kubectl get pods -n openshift-machine-config-operator -o wide` names it.",
);

/// The first release whose daemon requests an uncordon from the drain controller.
const DRAIN_CONTROLLER_RELEASE: Release = Release(4, 11);
/// The daemon reports any sync error as Degraded, and retries. After a retry that succeeds, it waits 10 s to set Done.
const DEGRADED_TIMEOUT: Duration = Duration::from_secs(25);

pub async fn wait_for_validation(run: &Run, cluster: &Cluster, name: &str) -> Halting {
    run.step(&ACCEPT, |step| async move {
        let has_drain_controller = run.operation.site().await?.release >= DRAIN_CONTROLLER_RELEASE;
        let is_validated = async {
            if !has_drain_controller {
                wait_for_facts(run, |facts| facts.mcd_accepted).await;
            }
            let is_done = if has_drain_controller { McdView::is_validated } else { McdView::is_idle };
            cluster.nodes.wait(name, |node| report_state(&step, &node?.mcd, is_done)).await
        };
        tokio::select! {
            () = is_validated => Ok(()),
            mcd = wait_for_persistent_failure(cluster, name) => {
                Err(Halt::symptom(format!("the machine-config-daemon reports {}: {}", mcd.state, mcd.reason)))
            }
        }
    })
    .await
}

/// Returns `Some` once `is_done` holds.
fn report_state(step: &Step<'_>, mcd: &McdView, is_done: fn(&McdView) -> bool) -> Option<()> {
    if is_done(mcd) {
        step.summarise(format!("validated against {}", mcd.current));
        return Some(());
    }
    step.say(&if mcd.is_degraded() {
        format!("the machine-config-daemon reports {}: {}", mcd.state, mcd.reason)
    } else if mcd.current != mcd.desired {
        format!("waiting for the machine-config-daemon to update the node from {} to {}", mcd.current, mcd.desired)
    } else if mcd.desired_drain != mcd.last_applied_drain {
        format!("waiting for the machine-config-controller to apply desiredDrain {}", mcd.desired_drain)
    } else {
        "waiting for the cluster's machine-config-daemon to validate the node".into()
    });
    None
}

async fn wait_for_persistent_failure(cluster: &Cluster, name: &str) -> McdView {
    let get_failure = |node: Option<&NodeView>| node.map(|node| node.mcd.clone()).filter(McdView::is_degraded);
    loop {
        let failure = cluster.nodes.wait(name, get_failure).await;
        let recovery = cluster.nodes.wait(name, |node| get_failure(node).is_none().then_some(()));
        if timeout(DEGRADED_TIMEOUT, recovery).await.is_err() {
            return get_failure(cluster.nodes.get(name).as_deref()).unwrap_or(failure);
        }
    }
}
