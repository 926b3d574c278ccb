//! Canary secrets go through every command, and must turn up nowhere but in their own files.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use okdctl_lab::node::gates::add_gates;
use okdctl_lab::standins::proxy::{PASSWORD, Proxy};
use okdctl_lab::standins::worker_config::{add_file, ignition_file};
use okdctl_lab::tree::walk;
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::{Value, json};

use crate::preflight::set_for_now;
use crate::support::{assert_mentions, failure};
use crate::watching::start_join;
use crate::workloads::ProfileFile;

tests![no_canary_leaves_its_place];

const NODE: &str = "canary";
const KUBELET_KEY: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// The secrets whose shape gives them away, wherever a program prints them.
const PRINT_SECRETS: &str = "cat /etc/kubernetes/kubeconfig /etc/mco/proxy.env /etc/site/tls.pem /etc/okdctl/agent.yaml \
    /var/lib/kubelet/pki/kubelet-client-current.pem /var/lib/kubelet/config.json; echo; grep PASSWORD /etc/site/env";
const PRINTED: [&str; 7] = [
    "bootstrap token",
    "enrolment token",
    "kubelet's key",
    "private key",
    "profile's password",
    "proxy password",
    "pull secret",
];

/// Each secret's name, and the texts that betray it.
#[derive(Default)]
struct Canaries(Vec<(&'static str, Vec<String>)>);

impl Canaries {
    /// A part of a long secret betrays it too, so only its end is looked for.
    fn add(&mut self, name: &'static str, secret: &str) {
        let end = &secret[secret.len().saturating_sub(24)..];
        let as_numbers = end.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(",");
        // Inside a longer text, base64 has a spelling for each of three offsets.
        let in_base64 =
            (0..3).map(|offset| &end[offset..]).map(|rest| BASE64_STANDARD.encode(&rest[..rest.len() / 3 * 3]));
        self.0.push((name, in_base64.chain([end.into(), as_numbers]).collect()));
    }

    /// Makes up a secret, with characters that percent-encoding changes.
    fn plant(&mut self, name: &'static str) -> String {
        let secret = format!("{:08x}+{:08x}/", rand::random::<u32>(), rand::random::<u32>());
        self.add(name, &secret);
        secret
    }

    fn add_key(&mut self, name: &'static str, pem: &str) -> Result<()> {
        // The first line of the body is mostly a header that all keys share.
        let line = pem.lines().skip_while(|line| !line.contains("PRIVATE KEY")).nth(2).context("there is no key")?;
        self.add(name, &line[..24]);
        Ok(())
    }

    /// Sorted.
    fn found_in(&self, text: &str) -> Vec<&'static str> {
        let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
        let is_there = |form: &String| text.contains(form) || decoded.contains(form);
        let mut names: Vec<_> =
            self.0.iter().filter(|(_, forms)| forms.iter().any(is_there)).map(|(name, _)| *name).collect();
        names.sort();
        names.dedup();
        names
    }
}

/// The places to search. They are searched at the end, when every canary is known.
#[derive(Default)]
struct Places(Vec<(String, String)>);

impl Places {
    /// `landmark` shows that the text is the one that is meant.
    #[track_caller]
    fn add(&mut self, name: &str, landmark: &str, text: String) {
        assert_mentions(&text, &[landmark]);
        self.0.push((name.into(), text));
    }

    fn add_output(&mut self, lab: &Lab, arguments: &[&str], code: i32, landmark: &str) -> Result<()> {
        self.add(&format!("okdctl {}", arguments.join(" ")), landmark, failure(lab, arguments, code)?);
        Ok(())
    }
}

fn files_below(folder: &std::path::Path) -> Result<String> {
    let files = walk(folder)?.into_iter().filter(|path| path.is_file());
    files.map(|path| Ok(String::from_utf8_lossy_owned(fs::read(path)?))).collect()
}

fn no_canary_leaves_its_place(lab: &Lab) -> Result<()> {
    let node = lab.add_node(NODE, NodeOptions { edit: Some(&add_gates), ..Default::default() })?;
    let (mut canaries, mut places) = (Canaries::default(), Places::default());
    canaries.add("pull secret", &lab.registry_password()?);
    canaries.add("bootstrap token", &lab.bootstrap_token()?);
    canaries.add("proxy password", PASSWORD);
    let agent_config = fs::read_to_string(lab.agent_config())?;
    let token = agent_config.split_once("okd1.").and_then(|(_, rest)| rest.split(['.', '\n', '"']).nth(1));
    canaries.add("enrolment token", token.context("the agent's config has no token")?);

    let proxy = Proxy::start(lab)?;
    let _proxied = set_for_now(
        lab,
        "/apis/config.openshift.io/v1/proxies/cluster",
        "/status",
        json!({"httpsProxy": proxy.url()}),
    )?;
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/mco/proxy.env", &format!("HTTPS_PROXY={}\n", proxy.url()), 0o644));
    let mut serve_new_secrets = |canaries: &mut Canaries| -> Result<String> {
        let key = rcgen::KeyPair::generate()?.serialize_pem();
        canaries.add_key("private key", &key)?;
        add_file(&mut config, ignition_file("/etc/site/tls.pem", &key, 0o644));
        add_file(&mut config, ignition_file("/etc/site/private", &canaries.plant("0600 file"), 0o600));
        lab.set_pool(NODE, &config)?;
        Ok(config.to_string())
    };
    let served = serve_new_secrets(&mut canaries)?;
    let in_config = ["0600 file", "private key", "proxy password", "pull secret"];
    assert_eq!(canaries.found_in(&served), in_config, "the search sees through percent-encoding");
    for padding in ["", " ", "  "] {
        let encoded = BASE64_STANDARD.encode(format!("{padding}{}", proxy.url()));
        assert_eq!(canaries.found_in(&encoded), ["proxy password"], "the search sees through base64");
    }

    let mut auths: Value = serde_json::from_str(&lab.pull_secret()?)?;
    auths["auths"]["other.lab.test"] =
        json!({"auth": BASE64_STANDARD.encode(format!("site:{}", canaries.plant("--pull-secret")))});
    let pull_secret = tempfile::NamedTempFile::new()?;
    fs::write(&pull_secret, auths.to_string())?;
    let new_profile = |canaries: &mut Canaries| {
        let (password, plain) = (canaries.plant("profile's password"), canaries.plant("profile's variable"));
        ProfileFile::new(&format!(
            "extends: lab\nenvironment:\n  /etc/site/env: {{DB_PASSWORD: '{password}', LICENCE: '{plain}'}}\n"
        ))
    };
    let profile = new_profile(&mut canaries)?;
    let options = [NODE, "--pool", NODE, "-f", profile.path(), "--pull-secret", pull_secret.path().to_str().unwrap()];
    let join = [&["join"], &options[..]].concat();
    places.add_output(lab, &[&join[..], &["--dry-run"]].concat(), 0, "+HTTPS_PROXY=")?;

    // The daemon writes every file before it finds that this unit is missing.
    node.sh("mv /usr/lib/systemd/system/openvswitch.service /root")?;
    places.add_output(lab, &join, 1, "openvswitch.service does not exist")?;
    places.add_output(lab, &["explain", NODE], 0, "openvswitch.service does not exist")?;
    node.sh("mv /root/openvswitch.service /usr/lib/systemd/system")?;

    let (apply, reboot) = (node.shut("systemctl-preset")?, node.shut("systemctl-reboot")?);
    let id = start_join(lab, &options)?;
    apply.wait_until_reached()?;
    places.add("the node's processes", "--once-from", node.sh("ps -eww -o args")?);
    places.add("the daemon's unit", "--once-from", node.sh("systemctl show okdctl-mcd; podman inspect okdctl-mcd")?);
    apply.open()?;
    reboot.wait_until_reached()?;
    places.add("the agent's journal", "credential", node.sh("cat /var/lib/okdctl/journal.json")?);
    places.add("the first boot's journal", "okdctl-agent", whole_journal(&node)?);
    let dump = lab.query_store(".dump")?;
    let (secrets, others): (Vec<_>, Vec<_>) = dump.lines().partition(|row| row.starts_with("INSERT INTO secrets "));
    assert_eq!(
        canaries.found_in(&secrets.concat()),
        ["--pull-secret", "profile's password", "profile's variable", "pull secret"],
        "the operation's inputs, and no more"
    );
    places.add("the store's other tables", &id, others.join("\n"));
    reboot.open()?;
    places.add_output(lab, &["operation", "watch", &id], 0, "Ready")?;
    canaries.add_key("kubelet's key", &node.sh(&format!("cat {KUBELET_KEY}"))?)?;

    // Each of these replaces a secret, so its diff has the old one and the new one to hide.
    let profile = new_profile(&mut canaries)?;
    places.add_output(lab, &["configure", NODE, "-f", profile.path(), "--dry-run"], 0, "/etc/site/env")?;
    places.add_output(lab, &["configure", NODE, "-f", profile.path()], 0, NODE)?;
    serve_new_secrets(&mut canaries)?;
    places.add_output(lab, &["upgrade", NODE, "--dry-run"], 0, "/etc/site/tls.pem")?;
    let careless_hook = format!("#!/bin/sh\n{PRINT_SECRETS}; exit 1\n");
    let write_hook = ["install", "-D", "/dev/stdin", "/etc/okdctl/hooks/post-upgrade"];
    node.command(&write_hook)?.run_with(careless_hook)?;
    places.add("the second boot's journal", "kubelet", whole_journal(&node)?);
    places.add_output(lab, &["upgrade", NODE], 1, "DB_PASSWORD=<hidden>")?;
    places.add_output(lab, &["remove", NODE, "--dry-run"], 0, "/etc/site/private")?;
    places.add_output(lab, &["explain", NODE, "-o", "json"], 0, NODE)?;
    places.add("the node's journal", "okdctl-agent", whole_journal(&node)?);
    places.add("the calls of programs", "--authfile", node.calls()?);
    assert!(!proxy.take_tunnels().is_empty(), "the proxy's password was never used");

    // From here on the journal does hold secrets, which okdctl must not pass on.
    node.sh(&format!("{{ {PRINT_SECRETS}; }} | systemd-cat --identifier=careless"))?;
    wait_for("the journal to hold them", || {
        let found = canaries.found_in(&node.sh("journalctl --identifier=careless")?);
        (found == PRINTED).then_some(()).with_context(|| format!("it has {found:?}"))
    })?;
    places.add_output(lab, &["logs", NODE], 0, "DB_PASSWORD=<hidden>")?;
    places.add("the support bundle", "DB_PASSWORD=<hidden>", support_bundle(lab)?);
    add_records(lab, &mut places)?;

    let leaks = places.0.iter().map(|(place, text)| (place, canaries.found_in(text)));
    let leaks: Vec<_> = leaks.filter(|(_, found)| !found.is_empty()).collect();
    ensure!(leaks.is_empty(), "secrets have leaked: {leaks:#?}");
    Ok(())
}

/// With every field, such as the command line of whoever wrote an entry.
fn whole_journal(node: &Node) -> Result<String> {
    node.sh("journalctl --sync; journalctl --all --output=export")
}

fn support_bundle(lab: &Lab) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("bundle.tar.gz");
    lab.okdctl(&["support", NODE, "--file"]).arg(&archive).run()?;
    Command::new("tar").args(["--extract", "--to-stdout", "--file"]).arg(archive).run()
}

/// All that is kept once the operations have ended.
fn add_records(lab: &Lab, places: &mut Places) -> Result<()> {
    let mut operations = lab.list("operations")?;
    operations.retain(|operation| operation["nodes"] == json!([NODE]));
    assert_eq!(operations.len(), 8);
    for operation in &operations {
        let field = |name: &str| operation[name].as_str().with_context(|| format!("no {name} in {operation}"));
        let id = field("operation")?;
        let events = lab.okdctl(&["operation", "watch", id, "-o", "json"]).outcome()?.text();
        places.add(&format!("the events of {id}"), "check", events);
        let trace = wait_for("the operation's own span, which comes last", || {
            let trace = lab.trace(field("trace_id")?)?;
            let mut spans = trace["spans"].as_array().into_iter().flatten();
            spans.any(|span| span["operationName"] == operation["kind"]).then(|| trace.to_string()).context("not yet")
        })?;
        places.add(&format!("the trace of {id}"), "okdctl-agent", trace);
    }
    for kind in ["nodes", "operations", "tokens", "audit"] {
        places.add_output(lab, &["get", kind, "-o", "json"], 0, "items")?;
    }
    places.add("the controller's log", "upgrade-", lab.daemon("controller").log());
    places.add("the controller's files", "openvswitch.service does not exist", files_below(&lab.path("controller"))?);
    Ok(())
}
