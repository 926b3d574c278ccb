//! Joins at sites with proxies, mirrors, IPv6, unsteady servers and rebuilt hosts.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result};
use okdctl_lab::cluster::MCO_NAMESPACE;
use okdctl_lab::network::{SERVICES_IPV4, SERVICES_IPV6};
use okdctl_lab::node::Agent;
use okdctl_lab::registry::Registry;
use okdctl_lab::standins::mcs::Fault;
use okdctl_lab::standins::proxy::{PASSWORD, Proxy};
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, install, pki, wait_for};
use serde_json::json;

use crate::preflight::{Report, Restore, set, set_for_now};
use crate::support::{assert_mentions, failure};

tests![
    the_first_pull_uses_the_sites_proxy_mirror_and_pull_secret,
    a_host_in_capitals_joins_over_ipv6_through_a_passing_fault,
    only_a_rebuilt_host_may_replace_a_node_and_keeps_its_place,
    a_join_resumes_under_a_new_ca_through_clock_steps_and_beside_a_proxy,
];

const PROXY: &str = "/apis/config.openshift.io/v1/proxies/cluster";

fn the_first_pull_uses_the_sites_proxy_mirror_and_pull_secret(lab: &Lab) -> Result<()> {
    // No name resolves, so only the proxy leads to the registry.
    let edit = |root: &Tree| root.write("/etc/hosts", "127.0.0.1 localhost\n", 0o644);
    let node = lab.add_node("walled-in", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let proxy = Proxy::start(lab)?;
    let _proxied = set_for_now(lab, PROXY, "/status", json!({"httpsProxy": proxy.url().replace("site:", "other:")}))?;
    let denied = failure(lab, &["check", "walled-in"], 3)?;
    assert_mentions(&denied, &["PROXY fault", "407", "noProxy"]);
    assert!(!denied.contains(PASSWORD), "{denied}");

    let through = format!("through proxy {}", proxy.address);
    for (no_proxy, route, tunnels) in [
        ("10.78.0.0/16", &*through, 2),
        (".lab.test", "direct", 0),
        ("*.lab.test", "direct", 0),
        ("10.77.0.0/16", "direct", 0),
    ] {
        set(lab, PROXY, "/status", &json!({"httpsProxy": proxy.url(), "noProxy": no_proxy}))?;
        let report = Report::of(lab, &["check", "walled-in"], 0)?;
        report.assert_check("api", "passed", &[route]);
        report.assert_check("mcs", "passed", &[route]);
        assert_eq!(proxy.take_tunnels().len(), tunnels, "{no_proxy}");
    }

    // Only the release image names the daemon's image, and only the mirror has the release image.
    let (images, registry) = (lab.images()?, Registry::Private.host());
    let daemon_set = format!("/apis/apps/v1/namespaces/{MCO_NAMESPACE}/daemonsets/machine-config-daemon");
    let _unnamed = set_for_now(lab, &daemon_set, "/spec/template/spec/containers/1/name", json!("other"))?;
    let release = json!(images.release.replace(&registry, "origin.invalid"));
    let _far =
        set_for_now(lab, "/apis/config.openshift.io/v1/clusterversions/version", "/status/desired/image", release)?;
    let mirrors =
        format!("[[registry]]\nlocation = 'origin.invalid/okd'\n[[registry.mirror]]\nlocation = '{registry}/okd'\n");
    let mirrors_file = ignition_file("/etc/containers/registries.conf", &mirrors, 0o644);
    let stale_secret = json!({"auths": {&registry: {"auth": "bGFiOnN0YWxl"}}}).to_string();
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/mco/proxy.env", &format!("HTTPS_PROXY={}\n", proxy.url()), 0o644));
    add_file(&mut config, ignition_file("/var/lib/kubelet/config.json", &stale_secret, 0o600));
    config["storage"]["files"].as_array_mut().unwrap().push(mirrors_file.clone());
    lab.set_pool("mirrored", &config)?;

    let stage = ["join", "walled-in", "--pool=mirrored", "--stage"];
    let refused_pull = failure(lab, &stage, 1)?;
    assert_mentions(&refused_pull, &["at step pull", "pull secret"]);
    assert!(!refused_pull.contains("retrying") && !refused_pull.contains(PASSWORD), "{refused_pull}");
    assert_eq!(node.sh("cat /etc/containers/registries.conf")?, mirrors.trim_end(), "the later of its two copies");

    add_file(&mut config, mirrors_file);
    lab.set_pool("mirrored", &config)?;
    let secret = tempfile::NamedTempFile::new()?;
    let with_secret = [&stage[..], &["--pull-secret", secret.path().to_str().unwrap()]].concat();
    fs::write(&secret, "{\n\"auths\": {},}")?;
    assert_mentions(&failure(lab, &with_secret, 2)?, &[secret.path().to_str().unwrap(), "trailing comma at line 2"]);
    fs::write(&secret, format!("\u{feff}{}\r\n", lab.pull_secret()?))?;
    Report::of(lab, &with_secret, 0)?;
    node.sh(&format!("podman image exists {}", images.mcd))?;
    assert_eq!(proxy.take_tunnels(), [registry, Registry::Public.host()], "the pause image is staged too");
    Ok(())
}

fn a_host_in_capitals_joins_over_ipv6_through_a_passing_fault(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| {
        let config = fs::read_to_string(lab.agent_config())?;
        let config = config.replace(&format!("{SERVICES_IPV4}:7443"), &format!("'[{SERVICES_IPV6}]:7443'"));
        root.write("/etc/okdctl/agent.yaml", config, 0o600)?;
        root.write("/etc/hostname", "Six.Example.COM\n", 0o644)
    };
    let node = lab.add_node("six.example.com", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    assert_mentions(&node.sh("ss -Htn dport = :7443")?, &[SERVICES_IPV6]);
    let infrastructure = "/apis/config.openshift.io/v1/infrastructures/cluster";
    let addresses = "/status/platformStatus/baremetal/apiServerInternalIPs";
    let _ipv6 = set_for_now(lab, infrastructure, addresses, json!([SERVICES_IPV6]))?;

    lab.set_mcs_fault(Some(Fault::Status(503)))?;
    let mut join = lab.okdctl(&["join", "SIX", "-o", "json"]).stdout(Stdio::piped()).spawn()?;
    let mut shown = String::new();
    for line in BufReader::new(join.stdout.take().unwrap()).lines() {
        let line = line?;
        if line.contains("retrying") {
            lab.set_mcs_fault(None)?;
        }
        shown += &line;
    }
    assert!(join.wait()?.success(), "{shown}");
    assert_mentions(
        &shown,
        &["503 Service Unavailable; retrying", "https://[fd77::1]:6443", "name is six.example.com"],
    );
    assert_eq!(lab.mcs_requests_from(&node.ipv4()), 0);
    node.ensure_joined()
}

fn only_a_rebuilt_host_may_replace_a_node_and_keeps_its_place(lab: &Lab) -> Result<()> {
    let old = lab.add_node("phoenix", NodeOptions::default())?;
    Report::of(lab, &["join", "phoenix", "--pool=infra", "--label=rack=r2", "--taint=db=only:NoSchedule"], 0)?;
    lab.kubectl(&["label", "node", "phoenix", "node.kubernetes.io/added=later"])?;
    let assert_placed = |node: &serde_json::Value| {
        let labels = &node["metadata"]["labels"];
        assert_eq!(
            [&labels["node-role.kubernetes.io/infra"], &labels["rack"], &labels["node.kubernetes.io/added"]],
            ["", "r2", "later"]
        );
        let taint = json!({"key": "db", "value": "only", "effect": "NoSchedule"});
        assert!(node["spec"]["taints"].as_array().unwrap().contains(&taint), "{}", node["spec"]);
    };
    let first = old.object()?;
    assert_placed(&first);

    let edit = |root: &Tree| root.write("/etc/hostname", "phoenix\n", 0o644);
    let new =
        lab.add_node("ashes", NodeOptions { edit: Some(&edit), agent: Agent::Installed, ..Default::default() })?;
    let wait_for_refusal = |options: &[&str], phrase: &str| {
        wait_for(phrase, || {
            let report =
                Report::of(lab, &[&["check", &*new.ipv4(), "--ignore-preflight-errors=all"], options].concat(), 3)?;
            let check = report.checks().get("name-taken").context("no agent yet")?.to_string();
            check.contains(phrase).then_some(()).context(check)
        })
    };
    wait_for_refusal(&["--replace"], "is Ready, and is another machine")?;
    Report::of(lab, &["join", &new.ipv4(), "--replace", "--yes"], 3)?;

    old.stop()?;
    // The cluster would say so itself, most of a minute later.
    set(lab, "/api/v1/nodes/phoenix/status", "/status/conditions", &json!([{"type": "Ready", "status": "Unknown"}]))?;
    wait_for_refusal(&[], "add --replace")?;
    assert_mentions(&failure(lab, &["join", "phoenix", "--replace"], 2)?, &["--yes"]);
    assert_mentions(&failure(lab, &["join", "phoenix", "--replace", "--dry-run"], 0)?, &["revoke", "delete"]);
    assert_eq!(old.object()?["metadata"]["uid"], first["metadata"]["uid"]);

    Report::of(lab, &["join", "phoenix", "--replace", "--yes"], 0)?;
    let second = old.object()?;
    assert_placed(&second);
    assert_ne!(second["metadata"]["uid"], first["metadata"]["uid"]);
    assert_eq!(second["status"]["nodeInfo"]["bootID"], new.boot_id()?);
    assert_mentions(&new.sh("cat /etc/machine-config-daemon/node-annotations.json")?, &["rendered-infra-"]);
    assert_mentions(&failure(lab, &["check", &old.ipv4()], 3)?, &["no agent is called"]);

    // With the Node deleted by hand, what its join was asked for is still known.
    new.stop()?;
    lab.kubectl(&["delete", "node", "phoenix"])?;
    let third =
        lab.add_node("embers", NodeOptions { edit: Some(&edit), agent: Agent::Installed, ..Default::default() })?;
    let report = wait_for("the third host", || Report::of(lab, &["check", &third.ipv4(), "--replace"], 0))?;
    report.assert_check("pool", "passed", &["infra serves"]);
    Ok(())
}

/// Refuses the first pull. In the second, the agent's clock leaps two days ahead.
const LEAPING_PODMAN: &str = r#"#!/bin/sh
if [ "$1" = pull ]; then
    mkdir /root/refused 2>/dev/null && echo denied >&2 && exit 125
    date +%s >/root/times; echo +2d >/etc/faketimerc; date +%s >>/root/times
fi
exec /usr/bin/podman "$@"
"#;
/// Then it falls back, to three hours behind.
const FALLING_SYSTEMD_RUN: &str = "#!/bin/sh\necho -3h >/etc/faketimerc\nexec /usr/bin/systemd-run \"$@\"\n";

fn a_join_resumes_under_a_new_ca_through_clock_steps_and_beside_a_proxy(lab: &Lab) -> Result<()> {
    let library = install::faketime()?;
    let edit = |root: &Tree| {
        let faked =
            "[Service]\nEnvironment=LD_PRELOAD=/usr/lib/faketime.so DONT_FAKE_MONOTONIC=1 FAKETIME_NO_CACHE=1\n";
        root.copy(&library, "/usr/lib/faketime.so")?;
        root.write("/etc/systemd/system/okdctl-agent.service.d/clock.conf", faked, 0o644)?;
        root.write("/etc/faketimerc", "+0\n", 0o644)?;
        root.write("/usr/local/bin/podman", LEAPING_PODMAN, 0o755)?;
        root.write("/usr/local/bin/systemd-run", FALLING_SYSTEMD_RUN, 0o755)
    };
    let node = lab.add_node("belated", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    // As the cluster's config does: every service gets the proxy, and the controller's address is not exempt.
    let (proxy, mut config) = (Proxy::start(lab)?, lab.worker_config()?);
    let defaults =
        format!("[Manager]\nDefaultEnvironment=HTTPS_PROXY={0} https_proxy={0} NO_PROXY=.lab.test\n", proxy.url());
    add_file(&mut config, ignition_file("/etc/systemd/system.conf.d/10-default-env.conf", &defaults, 0o644));
    lab.set_pool("proxied", &config)?;
    let first = Report::of(lab, &["join", "belated", "--pool=proxied", "--timeout=5m"], 1)?;
    let retry = ["operation", "retry", first.0[0]["operation"].as_str().context("no ID")?];

    let rotate = |end_year| {
        lab.rotate_mcs_authority(end_year)?;
        set(
            lab,
            "/api/v1/namespaces/kube-system/configmaps/root-ca",
            "/data/ca.crt",
            &json!(lab.certificate("root-ca")?),
        )
    };
    {
        let _renewed = Restore(|| rotate(pki::FAR_YEAR).and_then(|()| lab.render_standard_pools()));
        rotate(2020)?;
        assert_mentions(&failure(lab, &retry, 1)?, &["TLS fault", ":22623", "expired at 2020-01-01", "CA rotation"]);
    }
    Report::of(lab, &retry, 0)?;

    node.ensure_joined()?;
    assert_eq!(node.boots()?.len(), 2);
    assert_eq!(node.sh("{ read a; read b; } </root/times; echo $(((b - a) / 86400)); cat /etc/faketimerc")?, "2\n-3h");
    node.sh("grep -z ^HTTPS_PROXY= /proc/$(systemctl show --property=MainPID --value okdctl-agent)/environ")?;
    assert_eq!(proxy.take_tunnels(), [""; 0]);
    Ok(())
}
