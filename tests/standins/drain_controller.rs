//! A stand-in for the MCO's drain controller. It carries out a Node's `desiredDrain`, and answers in `lastAppliedDrain`.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::Lab;
use crate::cluster::MCO_GROUP;

const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The Nodes whose request is being carried out.
static ACTIVE_NODES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn get_pending_request(node: &Value) -> Option<&str> {
    let get_annotation = |key| node["metadata"]["annotations"][format!("{MCO_GROUP}/{key}")].as_str();
    get_annotation("desiredDrain").filter(|request| Some(*request) != get_annotation("lastAppliedDrain"))
}

/// A drain can take long, so each Node gets a thread.
pub(crate) fn handle_node(lab: &Lab, name: &str, node: &Value) {
    let lock_active_nodes = || ACTIVE_NODES.lock().unwrap_or_else(PoisonError::into_inner);
    if get_pending_request(node).is_none() || !lock_active_nodes().insert(name.into()) {
        return;
    }
    let (lab, name) = (lab.clone(), name.to_owned());
    std::thread::spawn(move || {
        loop {
            // Read under the lock, so that a request cannot arrive unseen just before this thread ends.
            let mut active_nodes = lock_active_nodes();
            let node = lab.get(&format!("/api/v1/nodes/{name}")).unwrap_or_default();
            let Some(request) = get_pending_request(&node) else {
                active_nodes.remove(&name);
                return;
            };
            drop(active_nodes);
            if let Err(error) = apply_request(&lab, &name, request) {
                eprintln!("Cannot apply {request} to {name}: {error:#}");
                std::thread::sleep(RETRY_DELAY);
            }
        }
    });
}

/// As upstream does, it forces the drain, deletes emptyDir data, and uncordons whoever had cordoned.
fn apply_request(lab: &Lab, name: &str, request: &str) -> Result<()> {
    let mut patch = json!({"metadata": {"annotations": {format!("{MCO_GROUP}/lastAppliedDrain"): request}}});
    match request.split('-').next() {
        Some("uncordon") => patch["spec"] = json!({"unschedulable": null}),
        Some("drain") => {
            lab.kubectl(&["drain", name, "--force", "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=90s"])?;
        }
        _ => bail!("desiredDrain starts with neither drain nor uncordon"),
    }
    lab.patch(&format!("/api/v1/nodes/{name}"), &patch)
}
