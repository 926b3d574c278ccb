//! Joins of CoreOS nodes, in labs with the settings of `cargo lab up --coreos`.

pub mod diagnoses;
pub mod join;
pub mod refusals;

use anyhow::{Context, Result};
use okdctl_lab::cluster::MCO_API;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions};
use serde_json::{Value, json};

use crate::preflight::Report;

fn add_node(lab: &Lab, name: &str) -> Result<Node> {
    lab.add_node(name, NodeOptions { coreos: true, ..Default::default() })
}

/// `service_settings` are lines for the `[Service]` section of a drop-in of `unit`.
fn add_node_with_drop_in(lab: &Lab, name: &str, unit: &str, service_settings: &str) -> Result<Node> {
    let (path, text) =
        (format!("/etc/systemd/system/{unit}.d/90-test.conf"), format!("[Service]\n{service_settings}\n"));
    let edit = |root: &Tree| root.write(&path, &text, 0o644);
    lab.add_node(name, NodeOptions { coreos: true, edit: Some(&edit), ..Default::default() })
}

/// Creates a pool whose MachineConfig is the standard one with `spec_patch` merged in. Returns the MachineConfig's name.
fn create_pool(lab: &Lab, pool: &str, spec_patch: Value) -> Result<String> {
    let name = lab.set_pool(pool, &lab.worker_config()?)?;
    lab.patch(&format!("{MCO_API}/machineconfigs/{name}"), &json!({"spec": spec_patch}))?;
    Ok(name)
}

fn get_booted_deployment(node: &Node) -> Result<Value> {
    let status: Value = serde_json::from_str(&node.sh("rpm-ostree status --json")?)?;
    let mut deployments = status["deployments"].as_array().into_iter().flatten();
    deployments.find(|deployment| deployment["booted"] == true).cloned().context("no deployment is booted")
}

/// The arguments of the running boot, after those of the boot image.
fn get_added_kernel_arguments(node: &Node) -> Result<String> {
    Ok(node.sh("cat /proc/cmdline")?.trim_prefix("rw ignition.platform.id=metal").trim().into())
}

fn get_last_node_event(report: &Report) -> &Value {
    report.0.iter().rfind(|event| event["event"] == "node").unwrap()
}

fn get_step<'a>(report: &'a Report, name: &str) -> &'a Value {
    report.0.iter().rfind(|event| event["event"] == "step" && event["step"] == name).unwrap()
}
