//! The lab is as strict as it claims, so that other tests' passing means something.

use anyhow::Result;
use okdctl_lab::bench::join_by_script;
use okdctl_lab::node::Agent;
use okdctl_lab::{Lab, Node, NodeOptions, Run};

use crate::support::{assert_mentions, run_pod};

tests![the_floor_script_joins_a_node, the_image_needs_trust_the_secret_and_every_flag, a_node_survives_a_power_cut];

fn bare_node(lab: &Lab, name: &str) -> Result<Node> {
    lab.add_node(name, NodeOptions { agent: Agent::Absent, ..Default::default() })
}

fn the_floor_script_joins_a_node(lab: &Lab) -> Result<()> {
    let node = bare_node(lab, "by-script")?;
    join_by_script(lab, std::slice::from_ref(&node))?;
    node.ensure_joined()?;
    assert_eq!(run_pod(lab, &node, "echo hello")?, "hello");
    Ok(())
}

fn the_image_needs_trust_the_secret_and_every_flag(lab: &Lab) -> Result<()> {
    let (node, images) = (bare_node(lab, "strict")?, lab.images()?);
    let refusal = |script: &str| format!("{:#}", node.sh(script).expect_err(script));
    let pull = format!("podman pull {}", images.mcd);
    assert_mentions(&refusal(&pull), &["unknown authority"]);

    let trust = "install -D /dev/stdin /etc/pki/ca-trust/source/anchors/lab.crt && update-ca-trust extract";
    node.command(&["sh", "-c", trust])?.run_with(lab.certificate("registry-ca")?)?;
    assert_mentions(&refusal(&pull), &["authentication required"]);

    node.command(&["tee", "/run/secret"])?.run_with(lab.pull_secret()?)?;
    node.sh(&format!("{pull} {} --authfile /run/secret", images.release))?;
    let named = node.sh(&format!("podman run --rm --net=none {} image machine-config-operator", images.release))?;
    assert_eq!(named, images.mcd);

    node.sh(r#"echo '{"ignition": {"version": "3.4.0"}}' >/run/empty.ign"#)?;
    let flags = "--privileged --pid=host --volume=/:/rootfs --entrypoint=/usr/bin/machine-config-daemon";
    let apply =
        format!("podman run --rm {flags} {} start --node-name n --once-from /run/empty.ign --skip-reboot", images.mcd);
    node.sh(&apply)?;
    // The real daemon needs some of these only for a fuller config.
    if std::env::var_os("OKDCTL_LAB_MCD").is_none() {
        for flag in flags.split(' ') {
            refusal(&apply.replace(flag, ""));
        }
    }
    Ok(())
}

fn a_node_survives_a_power_cut(lab: &Lab) -> Result<()> {
    let edit = |root: &okdctl_lab::tree::Tree| root.write("/etc/before-first-boot", "here", 0o644);
    let node = lab.add_node("sturdy", NodeOptions { agent: Agent::Absent, edit: Some(&edit), ..Default::default() })?;
    node.sh("touch /run/lost /etc/kept")?;
    node.cut_power()?;
    assert!(node.sh("true").is_err());
    node.start()?;
    node.reboot()?;
    node.stop()?;
    node.start()?;
    assert_eq!(node.sh("test ! -e /run/lost; test -e /etc/kept; cat /etc/before-first-boot")?, "here");
    assert_eq!(node.boots()?.len(), 4);
    Ok(())
}
