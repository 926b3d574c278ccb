//! The manifests, packages and units in `deploy/`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use okdctl_lab::cluster::MCO_NAMESPACE;
use okdctl_lab::node::Agent;
use okdctl_lab::process::in_parallel;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run, checkout, wait_for};

use crate::support::assert_mentions;

tests![
    the_manifests_are_accepted_and_their_pod_is_admitted_as_restricted,
    the_controllers_account_has_its_permissions_and_no_more,
    the_packages_make_a_bastion_with_an_unprivileged_controller,
];

fn the_manifests_are_accepted_and_their_pod_is_admitted_as_restricted(lab: &Lab) -> Result<()> {
    let apply = |folder: &str, options: &[&str]| {
        let mut kubectl = lab.command("kubectl");
        kubectl.args(["apply", "--validate=strict", "--warnings-as-errors"]).args(options);
        kubectl.arg("--kustomize").arg(checkout("deploy/kubernetes").join(folder)).run()
    };
    lab.apply(&[serde_json::json!({
        "apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "openshift-machine-api"},
    })])?;
    // The lab itself has applied the bastion's, and the other component.
    apply("components/user-data", &["--dry-run=server"])?;
    apply("in-cluster", &[])?;
    let admitted = wait_for("the pod", || lab.get("/api/v1/namespaces/okdctl/pods/okdctl-controller-0"));
    let delete = ["delete", "statefulsets,services,pods,pvc", "--all", "--namespace=okdctl", "--wait=false"];
    lab.kubectl(&delete)?;
    assert_eq!(admitted?["spec"]["serviceAccountName"], "okdctl-controller");

    let plain_pod = lab.kubectl(&["run", "plain", "--image=plain", "--namespace=okdctl", "--dry-run=server"]);
    assert_mentions(&format!("{:#}", plain_pod.unwrap_err()), &["violates PodSecurity \"restricted"]);
    Ok(())
}

fn the_controllers_account_has_its_permissions_and_no_more(lab: &Lab) -> Result<()> {
    let kubectl = |words: &str| {
        let mut kubectl = lab.command("kubectl");
        Ok(kubectl.arg("--kubeconfig").arg(lab.controller_kubeconfig()).args(words.split(' ')).outcome()?.stdout)
    };
    assert_mentions(&kubectl("auth whoami")?, &["system:serviceaccount:okdctl:okdctl-controller"]);
    let questions = [
        // The lab has neither a Network, a rotated CA nor the network's namespaces, so no join would miss these.
        (&*format!("get configmaps/machine-config-server-ca -n {MCO_NAMESPACE}"), "yes"),
        ("list events -n openshift-ovn-kubernetes", "yes"),
        ("get servicecidrs/kubernetes", "yes"),
        // Without it a drain is only slower.
        ("watch pods -A", "yes"),
        ("patch daemonsets -A", "no"),
        ("get secrets/pull-secret -n openshift-config", "no"),
        ("get configmaps/other -n kube-system", "no"),
        ("create pods", "no"),
        ("patch machineconfigs.machineconfiguration.openshift.io", "no"),
        ("approve signers.certificates.k8s.io/kubernetes.io/kube-apiserver-client", "no"),
    ];
    let answers = in_parallel(&questions, |(question, _)| kubectl(&format!("auth can-i {question}")))?;
    for ((question, expected), answer) in questions.iter().zip(answers) {
        assert_eq!(answer.trim(), *expected, "{question}");
    }
    Ok(())
}

/// The bastion's half of docs/getting-started.md.
fn the_packages_make_a_bastion_with_an_unprivileged_controller(lab: &Lab) -> Result<()> {
    let folder = tempfile::tempdir_in(lab.dir())?;
    let packages =
        in_parallel(&["okdctl", "okdctl-controller"], |name| lab.build_rpm(name, &folder.path().join(name)))?;
    let edit = |root: &Tree| {
        let mut rpm = Command::new("rpm");
        rpm.arg("--root").arg(&root.0).args(["--install", "--nodeps", "--noscripts"]).args(&packages).run()?;
        root.write("/root/kubeconfig", fs::read(lab.controller_kubeconfig())?, 0o600)
    };
    let bastion =
        lab.add_node("bastion", NodeOptions { agent: Agent::Absent, edit: Some(&edit), ..Default::default() })?;
    // The node has no rpm to run it.
    let post = Command::new("rpm").args(["--query", "--queryformat=%{POSTIN}", "--package"]).arg(&packages[1]).run()?;
    bastion.sh(&post)?;
    assert_eq!(bastion.sh("systemctl show --value --property=ActiveState okdctl-controller")?, "inactive");

    bastion.sh("install --mode=640 --group=okdctl /root/kubeconfig /etc/okdctl/kubeconfig")?;
    bastion
        .sh("systemctl enable --now okdctl-controller")
        .with_context(|| bastion.sh("journalctl --lines=20 --unit=okdctl-controller").unwrap_or_default())?;
    wait_for("the controller to reach the cluster", || bastion.sh("curl --fail --silent 127.0.0.1:7444/readyz"))?;
    let status = bastion.sh("cat /proc/$(systemctl show --value --property=MainPID okdctl-controller)/status")?;
    let user = format!("Uid:\t{}\t", bastion.sh("id --user okdctl")?);
    assert_mentions(&status, &[&user, "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"]);
    assert_mentions(&bastion.sh("kubectl-okd token create -o agent-config")?, &[&format!("{}:7443", bastion.ipv4())]);
    bastion.sh("cd /usr/share; test -s man/man1/okdctl-join.1.gz; bash -n bash-completion/completions/okdctl").map(drop)
}
