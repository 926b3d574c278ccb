//! What tests of several subjects share.

use anyhow::{Context, Result, ensure};
use okdctl_lab::{Lab, Node, Run, wait_for};
use serde_json::{Value, json};

/// Runs an okdctl command that must succeed, and returns its events.
pub fn events(lab: &Lab, arguments: &[&str]) -> Result<Vec<Value>> {
    let output = lab.okdctl(arguments).args(["-o", "json"]).run()?;
    output.lines().map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))).collect()
}

/// Joins the node, and checks that the cluster agrees.
pub fn join(lab: &Lab, node: &Node) -> Result<Vec<Value>> {
    let events = events(lab, &["join", node.name()])?;
    node.ensure_joined()?;
    Ok(events)
}

/// Runs an okdctl command that must exit with `code`, and returns all that it printed.
pub fn failure(lab: &Lab, arguments: &[&str], code: i32) -> Result<String> {
    let outcome = lab.okdctl(arguments).outcome()?;
    ensure!(
        outcome.code == Some(code),
        "okdctl {arguments:?} gave {:?}, not {code}:\n{}",
        outcome.code,
        outcome.text()
    );
    Ok(outcome.text())
}

/// Repeats a command whose short timeout may, on a busy machine, run out before it gets to what is tested.
pub fn fails_saying(lab: &Lab, arguments: &[&str], code: i32, phrases: &[&str]) -> Result<String> {
    wait_for("the command to get far enough", || {
        let output = failure(lab, arguments, code)?;
        ensure!(phrases.iter().all(|phrase| output.contains(phrase)), "not all of {phrases:?} are in:\n{output}");
        Ok(output)
    })
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}

/// Has the scheduler put a pod on the node, and returns its log once it has run `script` to the end.
pub fn run_pod(lab: &Lab, node: &Node, script: &str) -> Result<String> {
    let name = format!("on-{}", node.name());
    lab.apply(&[json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node.name()},
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": lab.images()?.shell, "args": [script]}],
        },
    })])?;
    wait_for("the pod to finish", || {
        let status = &lab.get(&format!("/api/v1/namespaces/default/pods/{name}"))?["status"];
        (status["phase"] == "Succeeded").then_some(()).with_context(|| status.to_string())
    })?;
    lab.kubectl(&["logs", &name])
}

/// The path, inode, mode and time of change of everything in the places that a join writes to.
pub fn file_listing(node: &Node) -> Result<String> {
    node.sh("find /etc /usr/local -printf '%p %i %m %C@\\n' | sort")
}

/// The files below `directories` that hold the pull secret or the bootstrap token.
pub fn files_with_secrets(lab: &Lab, node: &Node, directories: &[&str]) -> Result<String> {
    // A config holds them percent-encoded, so look for their longest runs of letters and digits.
    let secrets = [lab.registry_auth()?, lab.bootstrap_token()?];
    let mut grep = node.command(&["grep", "--recursive", "--files-with-matches", "--devices=skip"])?;
    for secret in &secrets {
        let runs = secret.split(|c: char| !c.is_ascii_alphanumeric());
        grep.args(["-e", runs.max_by_key(|run| run.len()).unwrap()]);
    }
    let outcome = grep.args(directories).outcome()?;
    ensure!(matches!(outcome.code, Some(0 | 1)), "grep failed: {}", outcome.stderr);
    Ok(outcome.stdout)
}
