//! Whether the host is who it says, and nobody else is.

use std::sync::Arc;

use okdctl_proto::{names::NodeName, v1::Facts};

use super::{Checks, Finding, Id, fit, unfit};
use crate::{
    cluster::{Cluster, NodeView},
    fleet::{Agent, AgentRecord, Membership, Roster},
};

/// All who have a stake in the name that `agent` reports.
pub struct Owners<'a> {
    pub agent: &'a Agent,
    pub facts: &'a Facts,
    pub node: Option<&'a NodeView>,
    /// Another agent, to which the name is bound.
    pub holder: Option<Arc<Agent>>,
    pub namesakes: &'a [Arc<Agent>],
}

pub enum Ownership {
    Free,
    /// The Node is this very host.
    Ours,
    ToReplace,
    Taken,
}

impl Checks {
    pub fn name(&mut self, name: &str, agent: &AgentRecord) {
        let remedy = "Give the host a name of its own: `hostnamectl set-hostname NAME`.";
        let member =
            agent.claim.as_ref().filter(|claim| matches!(claim.membership, Membership::Joined | Membership::Adopted));
        let finding = if let Err(invalid) = name.parse::<NodeName>() {
            Finding::Forbidden(invalid.to_string(), remedy.into())
        } else if !agent.may_be_called(name) {
            Finding::Forbidden(
                format!("the host calls itself {name}, and its token admits only {}", agent.grant.name_pattern),
                remedy.into(),
            )
        } else if name.contains("localhost") {
            unfit(format!("the host calls itself {name}"), remedy)
        } else if let Some(claim) = member.filter(|claim| *claim.name != *name) {
            let found = format!("the host joined as {}, and now calls itself {name}", claim.name);
            Finding::Forbidden(found, "Give it its name back, or `okdctl remove` it first.".into())
        } else {
            fit(format!("the node's name is {name}"))
        };
        self.add(Id::Name, finding);
    }

    pub fn name_is_free(&mut self, owners: &Owners<'_>, replace: bool) -> Ownership {
        let Owners { agent, facts, node, holder, namesakes } = owners;
        let is_claimed = agent.record().claim.as_ref().is_some_and(|claim| *claim.name == facts.node_name());
        let is_ours =
            node.is_some_and(|node| node.machine_id == facts.machine_id && (is_claimed || node.is_in_boot_of(facts)));
        let rival = namesakes.iter().find(|other| other.id != agent.id && other.is_online()).filter(|_| !is_claimed);
        let taken = |found: String, remedy: &str| (Ownership::Taken, Finding::Forbidden(found, remedy.into()));
        let rename = "Rename this host: `hostnamectl set-hostname NAME`.";
        let rebuilt = "If this host is that machine rebuilt, add --replace. Otherwise rename it.";

        let (ownership, finding) = match (node, holder) {
            (Some(_), None) if is_ours => (Ownership::Ours, fit("the Node of this name is this host")),
            (Some(_), Some(holder)) if is_ours => taken(
                format!("this host's Node is bound to its earlier key, {}", holder.describe()),
                &format!("Run `okdctl agent revoke {}`, then join again.", holder.short_id()),
            ),
            (Some(node), _) if node.is_ready => {
                taken(format!("the Node {} is Ready, and is another machine", node.name), rename)
            }
            (Some(node), _) if node.is_control_plane() => {
                taken(format!("{} is a control-plane Node", node.name), rename)
            }
            _ if let Some(rival) = rival => {
                taken(format!("{} is online under the same name", rival.describe()), rename)
            }
            (None, None) => (Ownership::Free, fit("no Node and no other agent has this name")),
            _ if replace => (Ownership::ToReplace, fit("the name's earlier owner is gone, and is to be replaced")),
            (Some(node), _) => taken(format!("the Node {} is another machine, and is not Ready", node.name), rebuilt),
            (None, Some(holder)) => {
                taken(format!("the name is bound to {}, which is offline", holder.describe()), rebuilt)
            }
        };
        self.add(Id::NameTaken, finding);
        ownership
    }

    pub fn machine_id(&mut self, agent: &Agent, facts: &Facts, roster: &Roster, cluster: Option<&Cluster>) {
        let (id, name) = (&facts.machine_id, facts.node_name());
        // A host of the same name is the name check's business: it may be this one, before a rebuild.
        let agents =
            roster.with_machine_id(id).iter().filter(|other| other.id != agent.id && other.record().name() != name);
        let mut nodes = cluster.map(|cluster| cluster.nodes_with_machine_id(id)).unwrap_or_default();
        nodes.retain(|node| node.name != name && roster.named(&node.name).is_empty());
        let twins: Vec<_> = agents
            .map(|other| other.describe())
            .chain(nodes.iter().map(|node| format!("the Node {}", node.name)))
            .take(5)
            .collect();
        let remedy = "Run `rm /etc/machine-id; systemd-machine-id-setup`, and seal the image before cloning it.";
        let finding = match &twins[..] {
            _ if id.is_empty() || id == "uninitialized" => unfit("the host has no machine-id", remedy),
            [] => fit("no other machine has it"),
            _ => unfit(format!("the machine-id {id} is also that of {}", twins.join(", ")), remedy),
        };
        self.add(Id::Machine, finding);
    }
}
