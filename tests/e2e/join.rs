//! `okdctl join`.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use okdctl_lab::network::SERVICES_IPV4;
use okdctl_lab::standins::mcs::Fault;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run, wait_for};
use serde_json::{Value, json};

use crate::support::{assert_mentions, failure, file_listing, files_with_secrets, join, run_pod};
use crate::watching::start_join;

tests![
    a_vm_keeps_its_settings_and_selinux_labels_across_the_reboot,
    a_node_reboots_once_and_runs_pods,
    one_trace_holds_all_three_programs,
    a_controller_killed_in_mid_join_finishes_it,
    the_cli_follows_a_join_through_kills_of_the_controller,
    a_csr_filed_with_the_bootstrap_token_stays_unapproved,
    joining_a_joined_node_changes_nothing,
    an_unknown_or_offline_node_is_refused,
    a_failing_mcd_is_explained_and_leaves_no_secret,
    a_package_based_node_is_validated_where_the_daemon_runs,
    a_joined_node_with_a_stopped_kubelet_is_not_reported_as_joined,
];

fn a_node_reboots_once_and_runs_pods(lab: &Lab) -> Result<()> {
    let node = lab.add_node("plain", NodeOptions::default())?;
    let first_boot = node.boot_id()?;
    join(lab, &node)?;

    assert_eq!(node.boots()?, [first_boot, node.boot_id()?]);
    assert_eq!(run_pod(lab, &node, "echo hello from a pod")?, "hello from a pod");
    assert_eq!(node.sh("sysctl -n net.ipv4.ip_forward")?, "1");
    assert_mentions(&node.sh("cat /etc/sysctl.d/99-openshift.conf")?, &["net.ipv4.ip_forward"]);
    assert_eq!(files_with_secrets(lab, &node, &["/run/okdctl", "/var/log", "/tmp"])?, "");
    Ok(())
}

fn one_trace_holds_all_three_programs(lab: &Lab) -> Result<()> {
    let node = lab.add_node("traced", NodeOptions::default())?;
    let events = join(lab, &node)?;
    let ids: BTreeSet<_> = events.iter().filter_map(|event| event["trace_id"].as_str()).collect();
    assert_eq!(ids.len(), 1, "{ids:?}");
    let booted: u64 = node.sh("date +%s%6N --date=\"$(stat --format=%y /var/log/boot-ids)\"")?.parse()?;

    wait_for("the whole trace", || {
        let trace = lab.trace(ids.first().unwrap())?;
        let spans = trace["spans"].as_array().context("no spans")?;
        let starts = |service: &str| -> Vec<u64> {
            let own =
                spans.iter().filter(|s| trace["processes"][s["processID"].as_str().unwrap()]["serviceName"] == service);
            own.filter_map(|span| span["startTime"].as_u64()).collect()
        };
        ensure!(!starts("okdctl").is_empty(), "no span of the CLI");
        ensure!(!starts("okdctl-controller").is_empty(), "no span of the controller");
        ensure!(starts("okdctl-agent").iter().any(|start| *start < booted), "no span of the agent before the reboot");
        ensure!(starts("okdctl-agent").iter().any(|start| *start > booted), "no span of the agent after the reboot");
        Ok(())
    })
}

fn a_controller_killed_in_mid_join_finishes_it(lab: &Lab) -> Result<()> {
    let node = lab.add_node("interrupted", NodeOptions::default())?;
    // The stall keeps the join from ending before the controller does.
    lab.set_mcs_fault(Some(Fault::Stall))?;
    let mut cli =
        lab.okdctl(&["join", node.name(), "-o", "json"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut events = serde_json::Deserializer::from_reader(cli.stdout.take().unwrap()).into_iter::<Value>();
    let first = events.next().context("the join printed nothing")??;
    let id = first["operation"].as_str().context("the event names no operation")?;
    wait_for("the join to reach the MCS", || {
        (lab.mcs_requests_from(&node.ipv4()) > 0).then_some(()).context("no request")
    })?;
    lab.kill_controller()?;
    cli.kill()?;
    cli.wait()?;
    lab.set_mcs_fault(None)?;
    assert_eq!(node.boots()?.len(), 1);

    lab.start_controller()?;
    lab.okdctl(&["operation", "watch", id]).run()?;
    node.ensure_joined()?;
    assert_eq!(node.boots()?.len(), 2);
    Ok(())
}

fn the_cli_follows_a_join_through_kills_of_the_controller(lab: &Lab) -> Result<()> {
    let node = lab.add_node("harried", NodeOptions::default())?;
    let mut cli =
        lab.okdctl(&["join", node.name(), "-o", "json"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut kills_left = BTreeSet::from(["pull", "apply", "credential", "reboot", "ready"]);
    for event in serde_json::Deserializer::from_reader(cli.stdout.take().unwrap()).into_iter::<Value>() {
        if kills_left.remove(event?["step"].as_str().unwrap_or_default()) {
            lab.kill_controller()?;
            lab.start_controller()?;
        }
    }
    assert!(cli.wait()?.success());
    assert!(kills_left.is_empty(), "the join had no such steps: {kills_left:?}");
    node.ensure_joined()?;
    assert_eq!(node.boots()?.len(), 2);
    Ok(())
}

fn a_csr_filed_with_the_bootstrap_token_stays_unapproved(lab: &Lab) -> Result<()> {
    let node = lab.add_node("node-3", NodeOptions::default())?;
    let mut subject = rcgen::CertificateParams::default();
    subject.distinguished_name.push(rcgen::DnType::CommonName, "system:node:node-3");
    subject.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    let request = subject.serialize_request(&rcgen::KeyPair::generate()?)?.pem()?;
    let csr = json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": "stranger"},
        "spec": {
            "request": BASE64_STANDARD.encode(request),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    });
    let kubeconfig = tempfile::NamedTempFile::new()?;
    std::fs::write(&kubeconfig, lab.kubeconfig_for(SERVICES_IPV4, json!({"token": lab.bootstrap_token()?}))?)?;
    lab.command("kubectl")
        .env("KUBECONFIG", kubeconfig.path())
        .args(["create", "-f", "-"])
        .run_with(csr.to_string())?;

    join(lab, &node)?;
    let filed = lab.get("/apis/certificates.k8s.io/v1/certificatesigningrequests/stranger")?;
    assert_eq!(filed["spec"]["username"], "system:serviceaccount:openshift-machine-config-operator:node-bootstrapper");
    assert_eq!(filed["status"], json!({}));
    Ok(())
}

fn joining_a_joined_node_changes_nothing(lab: &Lab) -> Result<()> {
    let node = lab.add_node("twice", NodeOptions::default())?;
    join(lab, &node)?;
    let state = || -> Result<_> {
        let kubelet = node.sh("systemctl show --property=InvocationID kubelet; ls -i /var/lib/kubelet/pki")?;
        let csrs = lab.kubectl(&["get", "csr", "-o", "name"])?;
        Ok((node.boots()?, kubelet, csrs, node.object()?["metadata"]["uid"].clone(), file_listing(&node)?))
    };
    let before = state()?;
    join(lab, &node)?;
    assert_eq!(state()?, before);
    Ok(())
}

fn an_unknown_or_offline_node_is_refused(lab: &Lab) -> Result<()> {
    let node = lab.add_node("sleeper", NodeOptions::default())?;
    assert_mentions(&failure(lab, &["join", "sleepre"], 3)?, &["sleepre", "sleeper"]);

    node.stop()?;
    node.wait_for_agent("offline")?;
    assert_mentions(&failure(lab, &["join", "sleeper"], 3)?, &["sleeper", "offline"]);
    assert_eq!(lab.mcs_requests_from(&node.ipv4()), 0);
    Ok(())
}

fn a_failing_mcd_is_explained_and_leaves_no_secret(lab: &Lab) -> Result<()> {
    // The config enables this unit without bringing it, which is fatal to the daemon.
    let edit = |root: &Tree| root.remove("/usr/lib/systemd/system/openvswitch.service");
    let node = lab.add_node("doomed", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let output = failure(lab, &["join", node.name()], 1)?;

    assert_mentions(&output, &["doomed", "apply", "openvswitch.service does not exist"]);
    assert!(!output.contains(&lab.registry_auth()?) && !output.contains(&lab.bootstrap_token()?));
    assert_eq!(files_with_secrets(lab, &node, &["/run/okdctl", "/var/log", "/tmp"])?, "");
    assert_ne!(files_with_secrets(lab, &node, &["/etc/kubernetes"])?, "", "the search finds a secret that is there");
    assert_eq!(node.boots()?.len(), 1);
    Ok(())
}

fn a_package_based_node_is_validated_where_the_daemon_runs(lab: &Lab) -> Result<()> {
    let node = lab.add_node("validated", NodeOptions { runs_daemon: true, ..Default::default() })?;
    join(lab, &node)?;
    node.ensure_validated()
}

fn a_joined_node_with_a_stopped_kubelet_is_not_reported_as_joined(lab: &Lab) -> Result<()> {
    let node = lab.add_node("stopped", NodeOptions::default())?;
    join(lab, &node)?;
    node.sh("systemctl stop kubelet")?;
    let id = start_join(lab, &[node.name()])?;
    wait_for("the join to reject the stale Ready condition", || {
        let output = lab.command("timeout").args(["2", "okdctl", "operation", "watch", &id, "-o", "json"]).outcome()?;
        ensure!(output.stdout.contains("report from a running kubelet.service"), "{}", output.text());
        Ok(())
    })?;
    node.sh("systemctl start kubelet")?;
    lab.okdctl(&["operation", "watch", &id]).run().map(drop)
}

fn a_vm_keeps_its_settings_and_selinux_labels_across_the_reboot(lab: &Lab) -> Result<()> {
    let node = lab.add_vm("virtual")?;
    let settings =
        "swapon --show=NAME --noheadings | sort; sysctl net.ipv4.ip_forward; getsebool container_manage_cgroup";
    assert_eq!(
        node.sh(settings)?,
        "/swap-in-fstab\n/swap-in-unit\nnet.ipv4.ip_forward = 0\ncontainer_manage_cgroup --> off"
    );
    // The lab adds the agent's and the profile's units to the disk from outside the VM, so they have no label.
    node.sh("restorecon -R /etc/systemd/system")?;
    // The policy gives these another type than a new file inherits from /etc.
    let mut config = lab.worker_config()?;
    let labelled_paths = ["/etc/resolv.conf.okd", "/etc/NetworkManager/dispatcher.d/30-resolv-prepender"];
    labelled_paths.iter().for_each(|path| add_file(&mut config, ignition_file(path, "", 0o644)));
    lab.set_pool("labelled", &config)?;
    lab.okdctl(&["join", node.name(), "--pool=labelled"]).run()?;
    node.ensure_joined()?;

    assert_eq!(node.boots()?.len(), 2);
    assert_eq!(node.sh(settings)?, "net.ipv4.ip_forward = 1\ncontainer_manage_cgroup --> on");
    let types = node.sh(&format!("stat --format=%C {} | cut -d: -f3", labelled_paths.join(" ")))?;
    assert_eq!(types.lines().filter(|name| name.ends_with("_t") && *name != "etc_t").count(), 2, "{types}");
    let written =
        "/etc/resolv.conf.okd /etc/NetworkManager /etc/crio /usr/local/bin /etc/systemd/system/kubelet.service*";
    assert_eq!(node.sh(&format!("restorecon -nvR {written}"))?, "");
    Ok(())
}
