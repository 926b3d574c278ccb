//! `okdctl configure`.

use anyhow::Result;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run};

use crate::support::{assert_mentions, failure};
use crate::workloads::{ProfileFile, changing_nothing, joined_node};

tests![a_kubelet_restarts_on_a_change_and_is_rolled_back_from_a_broken_one, the_origin_profile_sets_up_a_3x_node];

fn a_kubelet_restarts_on_a_change_and_is_rolled_back_from_a_broken_one(lab: &Lab) -> Result<()> {
    let node = joined_node(lab, "tuned")?;
    let with_level = |level: &str, more: &str| {
        let environment = format!("environment:\n  /etc/kubernetes/kubelet-env: {{KUBELET_LOG_LEVEL: '{level}'}}");
        ProfileFile::new(&format!("extends: lab\n{environment}\n{more}"))
    };
    let running_level = || node.sh("grep -aoE -e '--v=[0-9]+' /proc/$(systemctl show -P MainPID kubelet)/cmdline");
    let good = with_level("3", "files:\n  /etc/site/name: {content: '{{ node.name }}', mode: 0640}\n")?;
    let configure = ["configure", "tuned", "-f", good.path()];

    let plan = changing_nothing(lab, &node, &[&configure[..], &["--dry-run"]].concat())?;
    assert_mentions(&plan, &["/etc/kubernetes/kubelet-env", "/etc/site/name", "restart"]);
    lab.okdctl(&configure).run()?;
    assert_eq!(running_level()?, "--v=3");
    assert_eq!(node.sh("stat --format=%a /etc/site/name; cat /etc/site/name")?, "640\ntuned");
    changing_nothing(lab, &node, &configure)?;

    let broken = with_level("loud", "files:\n  /etc/site/name: {content: other}\n  /etc/new/file: {content: new}\n")?;
    let output = failure(lab, &["configure", "tuned", "-f", broken.path()], 1)?;
    assert_mentions(&output, &["trying once more", r#"invalid argument \"loud\""#, "put back"]);
    assert_eq!(running_level()?, "--v=3");
    assert_eq!(node.sh("test ! -e /etc/new; cat /etc/site/name")?, "tuned");
    changing_nothing(lab, &node, &configure)?;

    for (part, path) in [
        ("files:\n  /etc/kubernetes/kubelet.conf: {content: ''}", "/etc/kubernetes/kubelet.conf"),
        ("lines:\n  /etc/systemd/system/kubelet.service: ['#']", "/etc/systemd/system/kubelet.service"),
        ("units: [{name: openvswitch.service, enabled: false}]", "openvswitch.service"),
    ] {
        let managed = ProfileFile::new(part)?;
        let output = failure(lab, &["configure", "tuned", "-f", managed.path(), "--ignore-preflight-errors=all"], 3)?;
        assert_mentions(&output, &[path, "Use a MachineConfig"]);
    }
    for (text, word) in [("swap: off\nsysctl: {}\n", "sysctl"), ("swap: off\nselinux_booleans: {a: often}\n", "bool")] {
        let mistyped = ProfileFile::new(text)?;
        let output = failure(lab, &["configure", "tuned", "-f", mistyped.path()], 2)?;
        assert_mentions(&output, &[mistyped.path(), "line 2", word]);
    }
    let unlabelled = ProfileFile::new("files: {/etc/rack: {content: '{{ node.labels.rack }}'}}")?;
    let output = failure(lab, &["configure", "tuned", "-f", unlabelled.path()], 3)?;
    assert_mentions(&output, &["node.labels.rack", "give the node the label"]);
    assert_eq!(node.boots()?.len(), 2);
    node.ensure_joined()
}

/// In place of 3.x's program: it runs for as long as its config is one.
const OPENSHIFT: &str = r#"#!/bin/sh
grep -q '^kind: NodeConfig' "${3#--config=}" || { echo "could not load the node's config"; exit 1; }
exec sleep infinity
"#;
const TUNED_ADM: &str = "#!/bin/sh\nmkdir -p /etc/tuned; echo \"$2\" >/etc/tuned/active_profile\n";
/// Fails at its first start.
const DEP_UNIT: &str = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/sh -c '! mkdir /run/dep-tried'\n\
                        [Install]\nWantedBy=multi-user.target\n";

fn the_origin_profile_sets_up_a_3x_node(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| {
        root.write("/usr/bin/openshift", OPENSHIFT, 0o755)?;
        root.write("/usr/sbin/tuned-adm", TUNED_ADM, 0o755)?;
        root.write("/usr/lib/systemd/system/origin-node-dep.service", DEP_UNIT, 0o644)?;
        root.write("/etc/origin/node/node-config.yaml", "earlier\n", 0o644)?;
        root.write("/etc/sysconfig/origin-node", "# Ours\nOPTIONS=--loglevel=9\nIMAGE_VERSION=v3.7\n", 0o644)
    };
    let node = lab.add_node("origin", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let configure = ["configure", "origin", "--profile", "origin"];
    changing_nothing(lab, &node, &[&configure[..], &["--dry-run"]].concat())?;
    lab.okdctl(&configure).run()?;

    let units = "for unit in openvswitch origin-node-dep origin-node; do systemctl is-enabled $unit; systemctl is-active $unit; done";
    assert_eq!(node.sh(units)?, ["enabled\nactive"; 3].join("\n"));
    assert_eq!(
        node.sh("cd /etc/origin/node; test -d pods; stat --format=%a node-config.yaml; cat node-config.yaml.*~")?,
        "600\nearlier"
    );
    let config = node.sh("cat /etc/origin/node/node-config.yaml")?;
    assert_mentions(&config, &["nodeName: origin", &format!("nodeIP: \"{}\"", node.ipv4())]);
    assert_eq!(
        node.sh("cat /etc/tuned/active_profile /etc/sysconfig/origin-node")?,
        "atomic-guest\n# Ours\nOPTIONS=--loglevel=2\nIMAGE_VERSION=v3.7\nCONFIG_FILE=/etc/origin/node/node-config.yaml"
    );
    changing_nothing(lab, &node, &configure)?;

    let broken = ProfileFile::new("extends: origin\nfiles:\n  /etc/origin/node/node-config.yaml: {content: oops}\n")?;
    let output = failure(lab, &["configure", "origin", "-f", broken.path()], 1)?;
    assert_mentions(&output, &["could not load the node's config", "put back"]);
    assert_eq!(node.sh("systemctl is-active --quiet origin-node; cat /etc/origin/node/node-config.yaml")?, config);
    Ok(())
}
