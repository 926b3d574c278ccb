//! Times the five commands for joined nodes, and finds okdctl's own share of each in its trace.

use std::fs::File;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use super::print_figures;
use super::turns::timed;
use crate::process::in_parallel;
use crate::standins::worker_config::{add_file, ignition_file};
use crate::{Lab, Node, NodeOptions, Run, wait_for};

/// Each with its options. All go one node at a time, so that no node's waiting hides the work on another.
const COMMANDS: [(&str, &[&str]); 5] = [
    ("upgrade", &[EVICT]),
    ("configure", &[]),
    ("reboot", &[EVICT]),
    ("recover", &["--parallel=1"]),
    ("remove", &[EVICT, "--yes"]),
];
/// Such a command finds a pod on each node.
const EVICT: &str = "--force";
/// Spans whose time is not okdctl's, by their first word. Any other span counts against it.
pub const PROGRAMS: [&str; 9] =
    ["crictl", "dnf", "kill", "podman", "rpm", "systemctl", "systemd-run", "umount", "update-ca-trust"];
pub const WAITS: [&str; 5] = ["drain", "reboot", "reconnect", "ready", "serving"];

pub fn measure(lab: &Lab, count: usize, rounds: u8, as_json: bool) -> Result<()> {
    let mut samples = COMMANDS.map(|_| Vec::new());
    for round in 1..=rounds {
        let names: Vec<_> = (1..=count).map(|number| format!("kept-{count}-{round}-{number}")).collect();
        let nodes = lab.add_nodes(&names, NodeOptions::default())?;
        lab.okdctl(&["join"]).args(&names).run()?;
        for ((command, options), samples) in COMMANDS.iter().zip(&mut samples) {
            if options.contains(&EVICT) {
                in_parallel(&nodes, |node| start_pod(lab, node))?;
            }
            let more = give_work(lab, &nodes, command)?;
            let mut okdctl = lab.configured(lab.path("bin/okdctl"));
            okdctl.args([command, "-o", "json"]).args(*options).args(more).args(&names);
            let (whole, events) = timed_in_network(lab, okdctl)?;
            let own = whole - seconds_of_others(lab, &events, count)?;
            eprintln!("{command}-{count}, round {round}: {whole:.2} s, of which okdctl's own {own:.2} s");
            samples.push([whole, own, own / whole]);
        }
        lab.reset()?;
    }

    for ((command, _), samples) in COMMANDS.iter().zip(samples) {
        report(&format!("{command}-{count}"), rounds, &samples, as_json);
    }
    Ok(())
}

/// Not through nsenter, whose own start would count as okdctl's time.
fn timed_in_network(lab: &Lab, mut command: Command) -> Result<(f64, String)> {
    let network = File::open(lab.namespace_file())?;
    let run = std::thread::spawn(move || {
        setns(network, CloneFlags::CLONE_NEWNET)?;
        timed(|| command.run())
    });
    run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A sample is the whole time, okdctl's own, and its share.
pub fn report(case: &str, rounds: u8, samples: &[[f64; 3]], as_json: bool) {
    let column = |index: usize| samples.iter().map(|sample| sample[index]).collect();
    print_figures(case, rounds, [("whole", column(0)), ("own", column(1)), ("own_share", column(2))], as_json);
}

/// It takes a second to end.
pub fn start_pod(lab: &Lab, node: &Node) -> Result<()> {
    let container = json!({"name": "main", "image": lab.images()?.shell, "args": ["sleep 100000"]});
    let spec = json!({"nodeName": node.name(), "terminationGracePeriodSeconds": 1, "containers": [container]});
    lab.apply(&[json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node.name()}, "spec": spec})])?;
    wait_for("the pod to run", || {
        let status = &lab.get(&format!("/api/v1/namespaces/default/pods/{}", node.name()))?["status"];
        (status["phase"] == "Running").then_some(()).with_context(|| status.to_string())
    })
}

/// Asks every Node for a MachineConfig that has `mark` in `/etc/upgraded`.
pub fn desire_new_config(lab: &Lab, mark: &str) -> Result<()> {
    let mut config = lab.worker_config()?;
    add_file(&mut config, ignition_file("/etc/upgraded", mark, 0o644));
    let desired = format!("machineconfiguration.openshift.io/desiredConfig={}", lab.set_pool("next", &config)?);
    lab.kubectl(&["annotate", "nodes", "--all", "--overwrite", &desired]).map(drop)
}

/// Leaves the command something to change on every node. Returns the arguments that this takes.
fn give_work(lab: &Lab, nodes: &[Node], command: &str) -> Result<Vec<String>> {
    match command {
        "upgrade" => desire_new_config(lab, "yes")?,
        "configure" => {
            let profile = lab.path("verbose.yaml");
            std::fs::write(&profile, "environment: {/etc/kubernetes/kubelet-env: {KUBELET_LOG_LEVEL: '3'}}")?;
            return Ok(vec![format!("--file={}", profile.display())]);
        }
        "recover" => {
            in_parallel(nodes, |node| node.sh("systemctl stop kubelet; rm /var/lib/kubelet/pki/*"))?;
        }
        _ => {}
    }
    Ok(Vec::new())
}

/// The time in which an external program ran, or a node, its kubelet or its pods were waited for.
fn seconds_of_others(lab: &Lab, events: &str, count: usize) -> Result<f64> {
    let spans = whole_trace(lab, events, count)?;
    let others = spans.iter().filter(|span| is_named(span, &PROGRAMS) || is_named(span, &WAITS));
    Ok(covered(others.filter_map(interval).collect()) as f64 / 1e6)
}

/// The spans of an operation and of its nodes never are: `reboot` is the name of a command as well as of a step.
pub fn is_named(span: &Value, first_words: &[&str]) -> bool {
    let is_operation = span["tags"].as_array().into_iter().flatten().any(|tag| tag["key"] == "okdctl.operation");
    let first_word = span["operationName"].as_str().and_then(|name| name.split(' ').next());
    !is_operation && first_word.is_some_and(|word| first_words.contains(&word))
}

/// In microseconds.
pub fn interval(span: &Value) -> Option<(u64, u64)> {
    let start = span["startTime"].as_u64()?;
    Some((start, start + span["duration"].as_u64()?))
}

/// The spans of a command that printed `events` and changed `count` nodes.
pub fn whole_trace(lab: &Lab, events: &str, count: usize) -> Result<Vec<Value>> {
    let events = events.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let changed = events.iter().filter(|event| event["event"] == "node" && event["state"] == "done");
    ensure!(changed.count() == count, "the command did not change every node");
    let id = events.first().and_then(|event| event["trace_id"].as_str()).context("no event names the trace")?;
    let steps = events.iter().filter(|event| event["event"] == "step" && !event["seconds"].is_null()).count();
    // The agents' spans are exported apart from the controller's. One that is late would count as okdctl's own time.
    std::thread::sleep(std::time::Duration::from_secs(1));
    wait_for("the whole trace", || {
        let spans = lab.trace(id)?["spans"].as_array().cloned().context("it has no spans")?;
        let named = |name: &Value| events.iter().any(|event| event["step"] == *name);
        ensure!(spans.iter().filter(|span| named(&span["operationName"])).count() >= steps, "steps are missing");
        // The root ends last.
        let is_root = |span: &Value| span["references"].as_array().is_none_or(Vec::is_empty);
        spans.iter().any(is_root).then_some(spans).context("the root is missing")
    })
}

/// The length of the intervals' union.
pub fn covered(mut intervals: Vec<(u64, u64)>) -> u64 {
    intervals.sort();
    let add = |(total, reached): (u64, u64), (start, end): (u64, u64)| {
        (total + end.saturating_sub(start.max(reached)), end.max(reached))
    };
    intervals.into_iter().fold((0, 0), add).0
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_reboot_command_is_not_taken_for_its_step() {
        let span = |name, tag| serde_json::json!({"operationName": name, "tags": [{"key": tag}]});
        assert!(super::is_named(&span("reboot", "node"), &super::WAITS));
        assert!(!super::is_named(&span("reboot node-3", "okdctl.operation"), &super::WAITS));
    }

    #[test]
    fn overlapping_time_counts_once() {
        assert_eq!(super::covered(vec![(20, 25), (1, 10), (2, 4), (8, 12)]), 16);
    }
}
