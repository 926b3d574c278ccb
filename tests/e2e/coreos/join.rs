//! Joins that succeed.

use anyhow::{Result, ensure};
use okdctl_lab::cluster::MCO_GROUP;
use okdctl_lab::cluster::okd::KERNEL_ARGUMENTS;
use okdctl_lab::registry::Registry;
use okdctl_lab::standins::proxy::Proxy;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::{Lab, Run, wait_for};
use serde_json::{Value, json};

use super::{
    add_node, add_node_with_drop_in, create_pool, get_added_kernel_arguments, get_booted_deployment,
    get_last_node_event, get_step,
};
use crate::preflight::{Report, snapshot};
use crate::support::{assert_mentions, files_with_secrets, join, run_pod};
use crate::watching::{start_join, wait_for_step};

tests![
    one_reboot_applies_the_os_image_and_kernel_arguments,
    a_dry_run_shows_the_os_before_and_after,
    a_staged_join_downloads_nothing,
    a_stage_fails_only_for_an_image_of_the_release,
    firstboot_applies_extensions_and_a_kernel_type_with_a_second_reboot,
    kernel_arguments_are_never_doubled,
    firstboot_repairs_a_stage_that_a_power_cut_discarded,
    a_stale_or_discarded_deployment_is_staged_again,
    the_rebase_uses_the_clusters_proxy,
    a_rename_does_not_restart_a_kubelet_that_waits_for_firstboot,
    a_removed_node_joins_again_after_a_reboot_clears_ovns_rule,
    removing_a_staged_node_discards_its_deployment,
    the_daemon_drains_and_updates_a_joined_node,
];

fn one_reboot_applies_the_os_image_and_kernel_arguments(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "once")?;
    node.sh("test ! -e /usr/bin/kubelet")?;
    let first_boot = node.boot_id()?;
    join(lab, &node)?;

    node.ensure_validated()?;
    assert_eq!(node.boots()?.len(), 2);
    let expected_image = format!("ostree-unverified-registry:{}", lab.images()?.node_os);
    assert_eq!(get_booted_deployment(&node)?["container-image-reference"], expected_image);
    assert_eq!(get_added_kernel_arguments(&node)?, KERNEL_ARGUMENTS.join(" "));
    assert_mentions(&node.sh("journalctl -b -u machine-config-daemon-firstboot")?, &["no changes were detected"]);
    assert_eq!(node.sh("head -n 1 /var/log/persist-nics")?, first_boot, "the old OS must pin its interface names");
    node.sh("! grep -r ip_forward /etc/sysctl.d/99-openshift.conf")?;
    assert_eq!(files_with_secrets(lab, &node, &["/run/okdctl", "/var/log", "/tmp"])?, "");
    assert_eq!(run_pod(lab, &node, "echo hello")?, "hello");
    assert_eq!(Report::of(lab, &["join", "once"], 0)?.ends(), ["once=unchanged"]);
    Ok(())
}

fn a_dry_run_shows_the_os_before_and_after(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "preview")?;
    let before = (snapshot(lab, &node)?, node.sh("rpm-ostree status --json")?);
    let report = Report::of(lab, &["join", "preview", "--dry-run"], 0)?;

    let changes = get_step(&report, "os")["changes"].as_array().unwrap();
    let boot_image = get_booted_deployment(&node)?["container-image-reference"].as_str().unwrap().to_owned();
    let arguments = node.sh("rpm-ostree kargs")?;
    assert_eq!(
        changes.iter().map(|change| change["summary"].as_str().unwrap()).collect::<Vec<_>>(),
        [
            format!("{boot_image} -> {}", lab.images()?.node_os),
            format!("{arguments} -> {arguments} {}", KERNEL_ARGUMENTS.join(" "))
        ]
    );
    assert_eq!((snapshot(lab, &node)?, node.sh("rpm-ostree status --json")?), before);
    Ok(())
}

fn a_staged_join_downloads_nothing(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "staged")?;
    let initial_bytes = lab.count_registry_bytes()?;
    Report::of(lab, &["join", "staged", "--stage"], 0)?;
    assert!(
        lab.count_registry_bytes()? > initial_bytes + 2_000_000,
        "the OS image and the network's images have 1 MB each"
    );
    assert_eq!((node.boots()?.len(), get_added_kernel_arguments(&node)?), (1, String::new()));
    assert_eq!(Report::of(lab, &["join", "staged", "--stage"], 0)?.ends(), ["staged=unchanged"]);

    let staged_bytes = lab.count_registry_bytes()?;
    join(lab, &node)?;
    node.ensure_validated()?;
    assert_eq!((lab.count_registry_bytes()?, node.boots()?.len()), (staged_bytes, 2));
    Ok(())
}

fn build_daemon_set(name: &str, image: &str, node_selector: Value) -> Value {
    let pod = json!({"nodeSelector": node_selector, "containers": [{"name": "main", "image": image}]});
    let labels = json!({"app": name});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

fn a_stage_fails_only_for_an_image_of_the_release(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "partial")?;
    let [third_party, of_release] =
        ["vendor", "okd"].map(|path| format!("{}/{path}/missing:1", Registry::Private.host()));
    lab.apply(&[
        build_daemon_set("third-party", &third_party, json!({"kubernetes.io/os": "linux"})),
        build_daemon_set("short-name", "nginx", json!({})),
        build_daemon_set("gpu", &of_release, json!({"gpu": "yes"})),
    ])?;
    let report = Report::of(lab, &["join", node.name(), "--stage"], 0)?;
    assert_mentions(get_last_node_event(&report)["summary"].as_str().unwrap(), &[&third_party, "nginx"]);

    let report = Report::of(lab, &["join", node.name(), "--stage", "--label=gpu=yes"], 1)?;
    let failure = &get_last_node_event(&report)["failure"];
    assert_eq!(failure["step"], "prefetch");
    assert_mentions(failure["cause"].as_str().unwrap(), &[&of_release]);
    Ok(())
}

fn firstboot_applies_extensions_and_a_kernel_type_with_a_second_reboot(lab: &Lab) -> Result<()> {
    create_pool(lab, "extended", json!({"extensions": ["usbguard"], "kernelType": "realtime"}))?;
    let node = add_node(lab, "extended")?;
    let report = Report::of(lab, &["join", "extended", "--pool=extended"], 0)?;

    report.assert_check("os-update", "warning", &["second reboot", "extensions usbguard", "kernel type realtime"]);
    assert_eq!(
        get_step(&report, "firstboot")["summary"],
        "firstboot rebooted the host again, for extensions and the kernel type"
    );
    assert_eq!(node.boots()?.len(), 3);
    assert_mentions(&get_booted_deployment(&node)?["requested-packages"].to_string(), &["usbguard", "kernel-rt-core"]);
    assert_eq!(get_added_kernel_arguments(&node)?, KERNEL_ARGUMENTS.join(" "));
    node.ensure_validated()
}

fn kernel_arguments_are_never_doubled(lab: &Lab) -> Result<()> {
    create_pool(
        lab,
        "tuned",
        json!({"kernelArguments": ["nosmt", "hugepagesz=1G hugepages=4", "hugepagesz=2M", "hugepages=4"]}),
    )?;
    // The second host has a later argument already, so only firstboot can put them in order.
    for (name, present, verdict, reboot_count) in
        [("ordered", "nosmt", "passed", 1), ("unordered", "hugepagesz=2M", "warning", 2)]
    {
        let node = add_node(lab, name)?;
        node.sh(&format!("rpm-ostree kargs --append={present}"))?;
        node.reboot()?;
        Report::of(lab, &["join", name, "--pool=tuned"], 0)?.assert_check("os-update", verdict, &["reboot"]);
        assert_eq!(get_added_kernel_arguments(&node)?, "nosmt hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=4");
        assert_eq!(node.boots()?.len(), 2 + reboot_count, "{name}");
    }
    Ok(())
}

fn firstboot_repairs_a_stage_that_a_power_cut_discarded(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "unplugged")?;
    Report::of(lab, &["join", "unplugged", "--stage"], 0)?;
    node.cut_power()?;
    node.start()?;
    wait_for("firstboot to reboot", || {
        node.sh("test $(wc -l </var/log/boot-ids) = 3 && systemctl is-active okdctl-agent")
    })?;
    node.wait_for_agent("online")?;
    assert!(node.object().is_err(), "the kubelet of a staged node must not start");

    let report = Report::of(lab, &["join", "unplugged"], 0)?;
    assert_eq!(get_step(&report, "firstboot")["summary"].as_str().unwrap_or_default(), "");
    assert_eq!(get_added_kernel_arguments(&node)?, KERNEL_ARGUMENTS.join(" "));
    node.ensure_validated()
}

fn a_stale_or_discarded_deployment_is_staged_again(lab: &Lab) -> Result<()> {
    create_pool(lab, "isolated", json!({"kernelArguments": ([&KERNEL_ARGUMENTS[..], &["isolcpus=1"]].concat())}))?;
    let node = add_node(lab, "restaged")?;
    Report::of(lab, &["join", "restaged", "--stage", "--pool=isolated"], 0)?;
    Report::of(lab, &["join", "restaged", "--stage", "--pool=worker"], 0)?;
    assert!(node.sh("rpm-ostree kargs")?.ends_with(&KERNEL_ARGUMENTS.join(" ")));

    node.sh("rpm-ostree cleanup -p")?;
    join(lab, &node)?;
    assert_eq!((node.boots()?.len(), get_added_kernel_arguments(&node)?), (2, KERNEL_ARGUMENTS.join(" ")));
    Ok(())
}

fn the_rebase_uses_the_clusters_proxy(lab: &Lab) -> Result<()> {
    let (proxy, mut config) = (Proxy::start(lab)?, lab.worker_config()?);
    add_file(&mut config, ignition_file("/etc/mco/proxy.env", &format!("HTTPS_PROXY={}\n", proxy.url()), 0o600));
    lab.set_pool("proxied", &config)?;
    let node = add_node(lab, "proxied")?;
    node.sh("iptables -A OUTPUT -p tcp --dport 5000:5001 -j REJECT")?;
    Report::of(lab, &["join", "proxied", "--pool=proxied", "--stage"], 0)?;
    assert_mentions(&node.sh("rpm-ostree status --json")?, &[&lab.images()?.node_os]);
    Ok(())
}

fn a_rename_does_not_restart_a_kubelet_that_waits_for_firstboot(lab: &Lab) -> Result<()> {
    // As on AWS, the name arrives early in the boot. Firstboot then waits for the test.
    let settings = "ExecStartPre=sh -c 'echo KUBELET_NODE_NAME=ip-1.ec2.test >/etc/kubernetes/kubelet-env'\n\
                    ExecStartPre=sh -c 'until test -e /run/resume; do sleep 0.1; done'";
    let node = add_node_with_drop_in(lab, "renamed", "machine-config-daemon-firstboot.service", settings)?;
    let id = start_join(lab, &["renamed"])?;
    wait_for_step(lab, &id, "reissue", "done")?;
    assert_eq!(node.sh("systemctl show --value --property=ActiveState kubelet")?, "inactive");

    node.sh("touch /run/resume")?;
    lab.okdctl(&["operation", "watch", &id]).run()?;
    assert_eq!(lab.get("/api/v1/nodes/ip-1.ec2.test")?["status"]["nodeInfo"]["bootID"], node.boot_id()?);
    assert_eq!(node.boots()?.len(), 2);
    Ok(())
}

fn a_removed_node_joins_again_after_a_reboot_clears_ovns_rule(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "rejoined")?;
    join(lab, &node)?;
    node.sh("iptables -A OUTPUT -p tcp -m tcp --dport 22623 --syn -j REJECT")?;
    Report::of(lab, &["remove", "rejoined", "--yes"], 0)?;
    Report::of(lab, &["join", "rejoined"], 3)?.assert_check("mcs", "failed", &["port 22623", "okdctl reboot"]);

    Report::of(lab, &["reboot", "rejoined"], 0)?;
    join(lab, &node)?;
    assert_eq!((node.boots()?.len(), get_added_kernel_arguments(&node)?), (4, KERNEL_ARGUMENTS.join(" ")));
    node.ensure_validated()
}

fn removing_a_staged_node_discards_its_deployment(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "withdrawn")?;
    let before = node.sh("rpm-ostree status --json")?;
    Report::of(lab, &["join", "withdrawn", "--stage"], 0)?;
    assert_ne!(node.sh("rpm-ostree status --json")?, before);
    Report::of(lab, &["remove", "withdrawn", "--yes"], 0)?;
    node.reboot()?;
    assert_eq!(node.sh("rpm-ostree status --json")?, before);
    assert_eq!(files_with_secrets(lab, &node, &["/etc", "/var/lib/kubelet"])?, "");
    Ok(())
}

/// The lab's MCO works, and it takes over from what the join left on the host.
fn the_daemon_drains_and_updates_a_joined_node(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "updated")?;
    join(lab, &node)?;
    run_pod(lab, &node, "true")?;
    let config = create_pool(lab, "next", json!({"kernelArguments": ["psi=0", "quiet"]}))?;
    lab.kubectl(&["annotate", "--overwrite", "node", "updated", &format!("{MCO_GROUP}/desiredConfig={config}")])?;
    wait_for("the update", || {
        let object = node.object()?;
        ensure!(
            object["metadata"]["annotations"][format!("{MCO_GROUP}/currentConfig")] == config,
            "{}",
            object["metadata"]
        );
        node.ensure_validated()
    })?;
    assert_eq!((node.boots()?.len(), &*get_added_kernel_arguments(&node)?), (3, "psi=0 quiet"));
    assert_eq!(
        (lab.kubectl(&["get", "pods", "-o", "name"])?, &node.object()?["spec"]["unschedulable"]),
        (String::new(), &Value::Null)
    );
    Ok(())
}
