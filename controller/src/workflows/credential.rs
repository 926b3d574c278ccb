//! The kubelet's credential: the agent makes the key, and the controller gets that one request signed.

use okdctl_proto::{
    names::NodeName,
    profile::Profile,
    v1::{Change, InstallCredential, OrderUnits, RequestCredential, command::Action, fault::Kind, outcome::Answer},
};

use crate::engine::{Halting, Pace, Run, Step, StepKind};

const SIGN: StepKind =
    StepKind::new("sign", Pace::Change, "Check that kube-controller-manager runs: it signs what okdctl approves.")
        .aside();
const CREDENTIAL: StepKind = StepKind::new("credential", Pace::Change, "Check the disk under /var/lib/kubelet.");

/// Its key is in the agent's memory alone, so the certificate is worth nothing unless the join goes on.
pub async fn sign(run: &Run, name: &NodeName) -> Halting<String> {
    run.step(&SIGN, |step| async move { issue(&step, name).await }).await
}

/// Returns the boot in which the host became ready to reboot.
pub async fn install(run: &Run, name: &NodeName, profile: &Profile, certificate_pem: String) -> Halting<String> {
    let request =
        InstallCredential { certificate_pem, node_service: profile.node_service().into(), restart: false, fresh: true };
    run.step(&CREDENTIAL, |step| async move { deliver(&step, name, request).await }).await
}

/// For a kubelet that is to restart on it. `fresh` also drops its kubeconfig and its serving certificate.
pub async fn renew(step: &Step<'_>, name: &NodeName, profile: &Profile, fresh: bool) -> Halting<String> {
    // systemd reads the kubelet's unit anew while the cluster signs.
    let (certificate_pem, _) =
        tokio::try_join!(issue(step, name), step.act(Action::OrderUnits(OrderUnits::default())))?;
    let request =
        InstallCredential { certificate_pem, node_service: profile.node_service().into(), restart: true, fresh };
    deliver(step, name, request).await
}

pub async fn issue(step: &Step<'_>, name: &NodeName) -> Halting<String> {
    if !step.plan(Change::new("csr", format!("system:node:{name}"), "submit and approve")) {
        return Ok(String::new());
    }
    let request =
        step.ask(Action::RequestCredential(RequestCredential { node_name: name.to_string() }), Answer::text).await?;
    step.say("waiting for the cluster to sign the kubelet's certificate");
    Ok(step.run.operation.cluster().await?.issue_client_certificate(name, &request).await?)
}

/// Asks for another certificate whenever the agent has restarted and lost the key. Returns the boot that took it.
pub async fn deliver(step: &Step<'_>, name: &NodeName, mut request: InstallCredential) -> Halting<String> {
    for _ in 0..3 {
        match step.act(Action::InstallCredential(request.clone())).await {
            Err(halt) if halt.kind == Kind::KeyLost => {
                step.warn("the agent has restarted and lost the new key; making another");
                request.certificate_pem = issue(step, name).await?;
            }
            installed => return Ok(installed?.boot_id),
        }
    }
    Ok(step.act(Action::InstallCredential(request)).await?.boot_id)
}
