//! How many nodes are down at once, across all operations.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use okdctl_proto::{text::some_of, v1::State};
use tokio::{sync::Notify, time::Instant};

use super::{Halt, Halting, Step};
use crate::{Controller, cluster::NodeView, lock};

/// For nodes that are down with no operation at work on them.
const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A Node goes on reading Ready for about this long after its host has gone.
const STALE_READY: Duration = Duration::from_secs(60);

/// The nodes that operations have leave to take down, by their agent's ID. A resumed run takes its own again.
#[derive(Default)]
pub(super) struct Slots {
    held: Mutex<HashMap<String, Holder>>,
    freed: Notify,
}

struct Holder {
    node: String,
    is_control_plane: bool,
}

impl Slots {
    pub fn free(&self, agent: &str) {
        lock(&self.held).remove(agent);
        self.freed.notify_waiters();
    }
}

pub fn is_down(controller: &Controller, node: &NodeView) -> bool {
    let has_just_gone = controller.fleet.holder_of(&node.name).is_some_and(|agent| match agent.time_away() {
        None => !node.is_in_boot_of(&agent.record().facts),
        Some(away) => away < STALE_READY,
    });
    is_out_of_service(node) || has_just_gone
}

fn is_out_of_service(node: &NodeView) -> bool {
    !node.is_ready || node.is_cordoned || node.mcd.state == "Working"
}

/// The nodes that are in the way, if any, and whether an operation has one of them.
fn obstacles(
    held: &HashMap<String, Holder>,
    down: &[&NodeView],
    node: &NodeView,
    limit: usize,
) -> Option<(Vec<String>, bool)> {
    let held = held.values().map(|holder| (&holder.node, holder.is_control_plane, true));
    // A node that is down already adds nothing by going down again. An agent that is away is no proof of that.
    let is_up = !(is_out_of_service(node) && down.iter().any(|other| other.name == node.name));
    let counts = |other: &&&NodeView| {
        is_up || (node.is_ready && node.is_control_plane() && other.is_control_plane() && !other.is_ready)
    };
    let mut others: Vec<_> =
        held.chain(down.iter().filter(counts).map(|other| (&other.name, other.is_control_plane(), false))).collect();
    others.retain(|(name, ..)| **name != node.name);
    others.sort_by_key(|(name, _, is_held)| (*name, !is_held));
    others.dedup_by_key(|(name, ..)| *name);
    if others.len() < limit {
        others.retain(|(_, is_control_plane, _)| *is_control_plane && node.is_control_plane());
    }
    let is_passing = others.iter().any(|(.., is_held)| *is_held);
    (!others.is_empty()).then(|| (others.into_iter().map(|(name, ..)| name.clone()).collect(), is_passing))
}

impl Step<'_> {
    /// Waits until this node may go down. The leave lasts until the run ends. `is_resumed` is for a node that this
    /// operation has taken down already.
    pub async fn take_slot(&self, name: &str, is_resumed: bool) -> Halting {
        let (operation, cluster) = (&self.run.operation, self.run.operation.cluster().await?);
        let (controller, limit) = (&operation.controller, operation.spec.parallel.max(1) as usize);
        let (slots, mut give_up, mut told) = (&controller.engine.slots, Instant::now() + PATIENCE, Vec::new());
        loop {
            let (mut changes, freed) = (cluster.nodes.changes(), slots.freed.notified());
            let node = cluster.nodes.get(name).unwrap_or_default();
            if !is_resumed && operation.has_failed_enough() {
                return Err(Halt {
                    state: State::Skipped,
                    ..Halt::failure("it was not taken down, because others had failed (--max-failures)")
                });
            }
            let (names, is_passing) = {
                let mut held = lock(&slots.held);
                let down = cluster.nodes.filter(|node| is_down(controller, node));
                match obstacles(&held, &down.iter().map(|node| &**node).collect::<Vec<_>>(), &node, limit)
                    .filter(|_| !is_resumed)
                {
                    Some(found) => found,
                    None => {
                        held.insert(
                            self.run.agent.id.clone(),
                            Holder { node: name.into(), is_control_plane: node.is_control_plane() },
                        );
                        return Ok(());
                    }
                }
            };
            let rule = if names.len() < limit {
                "no two control-plane nodes may be".into()
            } else {
                format!("--max-unavailable is {limit}")
            };
            let why = format!("down or cordoned: {}; {rule}", some_of(&names, 10));
            if is_passing {
                give_up = Instant::now() + PATIENCE;
            } else if Instant::now() > give_up {
                return Err(Halt::failure(why));
            }
            let woken = tokio::time::timeout(LOOK_INTERVAL, async {
                tokio::select! {
                    _ = changes.recv() => {}
                    () = freed => {}
                }
            });
            // A node that was uncordoned a moment ago is not worth a line.
            if woken.await.is_err() && std::mem::replace(&mut told, names.clone()) != names {
                self.warn(&format!("waiting; {why}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, is_ready: bool) -> NodeView {
        let role = if name.starts_with('m') { "master" } else { "worker" };
        NodeView {
            name: name.into(),
            is_ready,
            labels: [(format!("node-role.kubernetes.io/{role}"), String::new())].into(),
            ..NodeView::default()
        }
    }

    #[test]
    fn a_ready_node_whose_agent_is_away_still_waits_for_the_others() {
        let (own, other) = (node("w1", true), node("w2", false));
        assert_eq!(obstacles(&HashMap::new(), &[&own, &other], &own, 1), Some((vec!["w2".into()], false)));
    }

    #[test]
    fn nodes_that_are_down_or_held_count_against_the_limit() {
        for (name, held, down, limit, expected) in [
            ("w1", "", "", 1, ""),
            ("w1", "w2", "", 1, "w2"),
            ("w1", "", "w2", 1, "w2"),
            ("w1", "w2", "w2", 2, ""),
            ("w1", "w2", "w3", 2, "w2 w3"),
            ("w1", "", "w1 w2", 1, ""),
            ("w1", "w2", "w1 w2", 1, "w2"),
            ("m1", "w1", "", 5, ""),
            ("m1", "m2", "w1", 5, "m2"),
            ("m1", "", "m2", 5, "m2"),
            ("m1", "", "m1 m2", 5, ""),
        ] {
            let holder =
                |name: &str| (name.to_string(), Holder { node: name.into(), is_control_plane: name.starts_with('m') });
            let down: Vec<_> = down.split_whitespace().map(|name| node(name, false)).collect();
            let own = node(name, !down.iter().any(|node| node.name == name));
            let found = obstacles(
                &held.split_whitespace().map(holder).collect(),
                &down.iter().collect::<Vec<_>>(),
                &own,
                limit,
            );
            assert_eq!(found.unwrap_or_default().0.join(" "), expected, "{name} with {held:?} held");
        }
    }
}
