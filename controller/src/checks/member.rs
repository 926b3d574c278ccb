//! The checks of commands that work on a host that is a node already.

use std::path::Path;

use okdctl_proto::{
    text::some_of,
    v1::{Facts, HostState},
};

use super::{Checks, Finding, Id, fit, unfit};
use crate::{
    cluster::{Forecast, MachineConfig, NodeView},
    fleet::AgentRecord,
};

fn listed(names: &[String]) -> String {
    some_of(names, 10)
}

fn forbidden(found: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::Forbidden(found.into(), remedy.into())
}

impl Checks {
    /// Returns whether the Node of the agent's name is this host. An agent that claims a name proves nothing by that:
    /// a join has to have bound it, or the Node has to be in the agent's present boot.
    pub fn member(
        &mut self,
        agent: &AgentRecord,
        node: Option<&NodeView>,
        is_anothers: bool,
        is_required: bool,
    ) -> bool {
        let (name, facts) = (agent.name(), &agent.facts);
        let own = node.filter(|node| !is_anothers && node.machine_id == facts.machine_id);
        let is_proven = own.is_some_and(|node| agent.claim.is_some() || node.is_in_boot_of(facts));
        let finding = match (node, own) {
            _ if is_proven => fit(format!("it is the Node {name}")),
            (_, Some(_)) => unfit(
                format!(
                    "the Node {name} has this host's machine-id, but was never bound to its agent, and is in another boot"
                ),
                "If you are sure that this host is that node, waive this check.",
            ),
            // Taken for no node, it would go down with its pods.
            (Some(node), None) if node.is_in_boot_of(facts) => forbidden(
                format!(
                    "this host runs the Node {name}, which has another machine-id, or a name that is not this agent's"
                ),
                "After a new machine-id, restart its kubelet. Otherwise `okdctl get nodes -o wide` shows who holds the name.",
            ),
            _ if !is_required => fit("it is not a node"),
            (Some(_), None) => {
                forbidden(format!("the Node {name} is another machine"), "Name the right host by its agent's ID.")
            }
            (None, None) => forbidden("it is not a node", format!("Run `okdctl join {name}` first.")),
        };
        self.add(Id::Member, finding);
        own.is_some()
    }

    pub fn not_control_plane(&mut self, node: &NodeView) {
        let refusal = || {
            forbidden(
                "it is a control-plane node",
                "Replace it by OKD's procedure, which takes its etcd member out first.",
            )
        };
        self.add(Id::ControlPlane, if node.is_control_plane() { refusal() } else { fit("it is a worker") });
    }

    pub fn gone(&mut self, sign_of_life: Option<&str>) {
        let finding = match sign_of_life {
            Some(sign) => unfit(sign, "Remove it while its agent runs, or switch the machine off."),
            None => fit("neither its agent nor its kubelet is heard from"),
        };
        self.add(Id::Gone, finding);
    }

    pub fn package_based(&mut self, facts: &Facts) {
        let refusal = || {
            forbidden(
                format!("{} is CoreOS", facts.os_name),
                "Leave it to the Machine Config Operator, which upgrades it with the cluster.",
            )
        };
        self.add(Id::Os, if facts.coreos { refusal() } else { fit(&facts.os_name) });
    }

    pub fn mco_idle(&mut self, node: &NodeView, has_daemon: bool) {
        let mcd = &node.mcd;
        let finding = if !has_daemon {
            fit("no machine-config-daemon runs on it")
        } else if mcd.is_idle() {
            fit(format!("its machine-config-daemon is done, at {}", mcd.current))
        } else {
            let found = format!(
                "its machine-config-daemon is not done: state {:?}, current {:?}, desired {:?} {}",
                mcd.state, mcd.current, mcd.desired, mcd.reason
            );
            forbidden(found.trim_end(), "Let it finish, or mend what it reports: okdctl never works against it.")
        };
        self.add(Id::McoIdle, finding);
    }

    pub fn mco_managed(&mut self, state: &HostState, config_name: &str, config: &MachineConfig) {
        let paths = [
            &state.files.keys().collect::<Vec<_>>(),
            &state.links.keys().collect(),
            &state.lines.keys().collect(),
            &state.environment.keys().collect(),
        ];
        let sysctl_file = (!state.sysctls.is_empty()).then(|| okdctl_proto::profile::SYSCTL_FILE.to_string());
        let is_managed = |path: &&String| config.paths.iter().any(|managed| Path::new(managed).starts_with(path));
        let files = paths.into_iter().flatten().copied().chain(&sysctl_file).filter(is_managed).cloned();
        let opposed = state
            .units
            .iter()
            .filter(|unit| unit.enabled.is_some_and(|on| config.enabled.get(&unit.name) == Some(&!on)));
        let clashes: Vec<_> = files.chain(opposed.map(|unit| unit.name.clone())).collect();
        self.add(
            Id::McoManaged,
            match &clashes[..] {
                [] => fit(format!("the profile touches nothing of {config_name}")),
                _ => forbidden(
                    format!("the Machine Config Operator manages {}", listed(&clashes)),
                    "Use a MachineConfig: any other change there degrades the node.",
                ),
            },
        );
    }

    pub fn drain(&mut self, forecast: &Forecast) {
        let budget = match (&forecast.blocked[..], &forecast.delayed[..]) {
            ([], []) => fit(format!("no budget holds any of the {} pods that must move", forecast.moving)),
            ([], delayed) => Finding::Doubtful(
                format!("no eviction is allowed just now for {}", listed(delayed)),
                "The drain waits for it.".into(),
            ),
            (blocked, _) => unfit(
                format!("no eviction is ever allowed for {}", listed(blocked)),
                "Add a replica or loosen the budget. --disable-eviction deletes pods against their budgets.",
            ),
        };
        self.add(Id::DrainBudget, budget);
        let or_forbidden = |pods: &[String], fine: &str, found: &str, remedy: &str| match pods {
            [] => fit(fine),
            _ => forbidden(format!("{found} {}", listed(pods)), remedy),
        };
        self.add(
            Id::DrainData,
            or_forbidden(
                &forecast.losing_data,
                "no data is lost unasked",
                "the emptyDir data would be lost of",
                "--delete-emptydir-data allows it.",
            ),
        );
        self.add(
            Id::DrainUnmanaged,
            or_forbidden(
                &forecast.unmanaged,
                "no pod is lost unasked",
                "no controller would bring back",
                "--force allows it.",
            ),
        );
    }
}
