//! Times an install of three masters and two workers, and finds okdctl's own share of it in its trace.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::maintenance::{PROGRAMS, WAITS, covered, interval, is_named, report, whole_trace};
use crate::lifecycle::LabOptions;
use crate::process::in_parallel;
use crate::standins::installer::KUBERNETES;
use crate::{Lab, NodeOptions, Run};

/// Named for their roles.
const HOSTS: [&str; 6] = ["bootstrap-1", "master-1", "master-2", "master-3", "worker-1", "worker-2"];
const MORE_PROGRAMS: [&str; 2] = ["kubelet", "useradd"];
/// A host that waits for the others' checks counts as waiting, because those checks count.
/// `sign` waits for a controller-manager that is still starting.
const MORE_WAITS: [&str; 6] = ["all-fit", "config", "api", "sign", "masters", "bootkube"];

pub fn measure(options: &LabOptions, rounds: u8, as_json: bool) -> Result<()> {
    let mut samples = Vec::new();
    for round in 1..=rounds {
        let lab = Lab::private("bench-install")?;
        let _lease = lab.up(&LabOptions { no_cluster: true, ..options.clone() })?;
        in_parallel(&HOSTS, |name| {
            let (role, _) = name.split_once('-').context("no role")?;
            if role == "bootstrap" {
                lab.add_bootstrap_node(name)
            } else {
                lab.add_node(name, NodeOptions::default())
            }?;
            lab.okdctl(&["agent", "label", name, &format!("role={role}")]).run()
        })?;
        let folder = lab.create_ignition_configs("cluster", 3, &[])?;
        let started = Instant::now();
        let events = lab.okdctl(&["install", KUBERNETES, "-o", "json", "--dir"]).arg(folder).run()?;
        let whole = started.elapsed().as_secs_f64();
        let (runs, working) = seconds_of_runs(&whole_trace(&lab, &events, HOSTS.len())?);
        let own = whole - runs + working;
        eprintln!(
            "install, round {round}: {whole:.2} s, of which okdctl's own {own:.2} s, {working:.2} s in hosts' runs"
        );
        samples.push([whole, own, own / whole]);
    }
    report("install", rounds, &samples, as_json);
    Ok(())
}

/// The time in which any host's run was under way, and in which any was neither in a program nor waiting. Some host
/// is nearly always waiting, and that must not hide the work on another.
fn seconds_of_runs(spans: &[Value]) -> (f64, f64) {
    let by_id: HashMap<_, _> = spans.iter().map(|span| (&span["spanID"], span)).collect();
    let is_below = |span: &Value, run: &Value| {
        let parent = |span: &&Value| by_id.get(&span["references"][0]["spanID"]).copied();
        std::iter::successors(Some(span), parent).any(|above| above["spanID"] == run["spanID"])
    };
    let names = [&PROGRAMS[..], &MORE_PROGRAMS, &WAITS, &MORE_WAITS].concat();
    let is_run = |span: &&Value| HOSTS.iter().any(|host| span["operationName"] == format!("install {host}"));
    let (mut runs, mut gaps) = (Vec::new(), Vec::new());
    for (run, (mut reached, end)) in spans.iter().filter(is_run).filter_map(|run| Some((run, interval(run)?))) {
        runs.push((reached, end));
        let mut others: Vec<_> =
            spans.iter().filter(|span| is_named(span, &names) && is_below(span, run)).filter_map(interval).collect();
        others.sort();
        for (from, to) in others.into_iter().chain([(end, end)]) {
            gaps.extend((reached < from).then_some((reached, from)));
            reached = reached.max(to);
        }
    }
    (covered(runs) as f64 / 1e6, covered(gaps) as f64 / 1e6)
}
