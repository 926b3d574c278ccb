//! `join --dry-run` and `join --stage`.

use anyhow::Result;
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, NodeOptions, Run};
use serde_json::json;

use crate::preflight::{Report, snapshot};
use crate::support::assert_mentions;
use crate::workloads::assert_same_lines;

tests![
    a_dry_run_shows_the_changes_hides_secrets_and_touches_nothing,
    a_staged_node_waits_and_its_join_skips_what_still_holds
];

fn a_dry_run_shows_the_changes_hides_secrets_and_touches_nothing(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/site.conf", "colour=red\npassword=old-CANARY\n", 0o644);
    let node = lab.add_node("rehearsed", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let mut config = lab.worker_config()?;
    for (path, contents, mode) in [
        ("/etc/site.conf", "colour=blue\npassword=new-CANARY\n", 0o644),
        ("/etc/private.conf", "CANARY\n", 0o600),
        ("/etc/mco/proxy.env", "HTTPS_PROXY=http://site:CANARY@proxy.lab.test:3128\n", 0o644),
        ("/etc/site.pem", "-----BEGIN PRIVATE KEY-----\r\nCANARY\r\n-----END PRIVATE KEY-----\r\n", 0o644),
        ("/etc/site.yaml", "token: |\n  CANARY\nsize: 3\n", 0o644),
    ] {
        add_file(&mut config, ignition_file(path, contents, mode));
    }
    let unit =
        json!({"name": "site.service", "contents": "[Service]\nEnvironment=API_TOKEN=CANARY\nExecStart=/bin/true\n"});
    config["systemd"]["units"].as_array_mut().unwrap().push(unit);
    lab.set_pool("rehearsal", &config)?;
    let before = snapshot(lab, &node)?;

    let run =
        |options: &[&str]| lab.okdctl(&["join", "rehearsed", "--pool=rehearsal", "--dry-run"]).args(options).run();
    let shown = run(&[])?;
    let image = lab.images()?.mcd;
    assert_mentions(&shown, &["-colour=red", "+colour=blue", "+size: 3", "/etc/private.conf", "(content hidden)"]);
    assert_mentions(&shown, &["kubelet.service", "site.service", "net.ipv4.ip_forward", &image, "nothing was changed"]);
    for output in [shown, run(&["-o", "json"])?, run(&["--stage"])?, lab.daemon("controller").log()] {
        for secret in ["CANARY", &lab.registry_auth()?, &lab.bootstrap_token()?] {
            assert_eq!(output.lines().find(|line| line.contains(secret)), None);
        }
    }
    assert_same_lines(&before, &snapshot(lab, &node)?);
    Ok(())
}

fn a_staged_node_waits_and_its_join_skips_what_still_holds(lab: &Lab) -> Result<()> {
    let nodes = lab.add_nodes(&["staged", "overtaken"], NodeOptions::default())?;
    let mut config = lab.worker_config()?;
    lab.set_pool("moving", &config)?;
    let stagings = [["staged", "--pool=infra"], ["overtaken", "--pool=moving"]];
    okdctl_lab::process::in_parallel(&stagings, |[name, pool]| {
        Report::of(lab, &["join", name, pool, "--stage", "--label=rack=r1"], 0)
    })?;
    assert_eq!(nodes[0].boots()?.len(), 1);

    nodes[0].reboot()?;
    let kubelet =
        "systemctl is-system-running --wait >/dev/null || true; systemctl show --value -p ExecMainPID kubelet";
    assert_eq!(nodes[0].sh(kubelet)?, "0");
    assert_eq!(lab.kubectl(&["get", "nodes,csr", "-o", "name"])?, "");

    add_file(&mut config, ignition_file("/etc/newer.conf", "newer\n", 0o644));
    lab.set_pool("moving", &config)?;
    nodes[0].wait_for_agent("online")?;
    nodes[0].sh("systemd-run --unit=squatter --socket-property=ListenStream=10250 true")?;
    assert_eq!(Report::of(lab, &["check", "staged"], 3)?.with("failed"), ["kubelet-port"]);
    nodes[0].sh("systemctl stop squatter.socket")?;
    let report = Report::of(lab, &["join", "staged", "overtaken"], 0)?;
    for step in ["pull", "apply"] {
        assert!(!report.has_step("staged", step) && report.has_step("overtaken", step), "{step}");
    }
    assert_eq!(nodes[1].sh("cat /etc/newer.conf")?, "newer");
    for (node, pool) in nodes.iter().zip(["infra", "moving"]) {
        node.ensure_joined()?;
        let labels = &node.object()?["metadata"]["labels"];
        assert_eq!((&labels["rack"], &labels[format!("node-role.kubernetes.io/{pool}")]), (&json!("r1"), &json!("")));
    }
    Ok(())
}
