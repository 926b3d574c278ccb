//! From what is seen to one cause. Causes come before their symptoms, and the first rule that holds wins.

use okdctl_proto::{
    ignition::FIRSTBOOT_UNIT,
    rfc3339,
    v1::{Diagnosis, Evidence},
};

use super::{Sight, boot_units::evaluate_boot_units};
use crate::{
    cluster::{Holdup, NodeView, UNINITIALIZED_TAINT},
    fleet::Membership,
};

pub const HEALTHY: &str = "healthy";
/// Fewer may only mean that the kubelet started before what it needs.
const CRASH_LOOP: u32 = 3;
const MOST_CLOCK_OFFSET_MS: u64 = 5 * 60 * 1000;

pub struct Finding {
    pub diagnosis: Diagnosis,
    /// The units whose journals belong to the evidence.
    pub journals: Vec<String>,
    /// Waiting does not mend it.
    pub is_lasting: bool,
    /// Waiting may resolve it, but it has taken long enough to tell the operator.
    pub is_slow: bool,
}

impl Finding {
    pub(super) fn new(id: &str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        let diagnosis = Diagnosis { id: id.into(), cause: cause.into(), fix: fix.into(), ..Diagnosis::default() };
        Self { diagnosis, journals: Vec::new(), is_lasting: false, is_slow: false }
    }

    fn evidence(mut self, source: &str, lines: &[String]) -> Self {
        self.diagnosis
            .evidence
            .extend((!lines.is_empty()).then(|| Evidence { source: source.into(), lines: lines.into() }));
        self
    }

    pub(super) fn journal(mut self, unit: &str) -> Self {
        self.journals.push(unit.into());
        self
    }

    pub(super) fn lasting_if(self, is_lasting: bool) -> Self {
        Self { is_lasting, ..self }
    }
}

pub fn lacks_network(node: &NodeView) -> bool {
    node.complaints
        .iter()
        .any(|complaint| complaint.contains("NetworkPluginNotReady") || complaint.starts_with("NetworkUnavailable"))
}

pub fn judge(sight: &Sight) -> Finding {
    let rules = [
        unseen,
        not_joined,
        not_rebooted,
        host,
        evaluate_boot_units,
        evaluate_firstboot,
        services,
        registration,
        evaluate_taints,
        readiness,
        serving,
        leftovers,
    ];
    let healthy = || Finding::new(HEALTHY, "nothing is wrong: the node is Ready, and its agent is online", "");
    let mut finding = rules.iter().find_map(|rule| rule(sight)).unwrap_or_else(healthy);
    finding.diagnosis.node = sight.name.clone();
    finding
}

fn unseen(sight: &Sight) -> Option<Finding> {
    if !sight.is_online {
        let seen = rfc3339(sight.agent.last_seen_ms);
        return Some(match sight.node.as_ref().filter(|node| node.is_ready) {
            Some(_) => Finding::new(
                "agent-offline",
                format!("the agent has been away since {seen}, though the Node still reads Ready"),
                "On the host, `systemctl status okdctl-agent` says why. If the host is down, the Node follows within a minute.",
            ),
            None => Finding::new(
                "host-down",
                format!("the host is off, stuck in its boot or cut off: its agent was last seen at {seen}"),
                "Look at its console, its power and its network.",
            ),
        });
    }
    let why = sight.blind.as_ref()?;
    Some(Finding::new(
        "no-cluster",
        format!("the controller cannot see the cluster: {why}"),
        "Check its kubeconfig and the API server.",
    ))
}

fn not_joined(sight: &Sight) -> Option<Finding> {
    let (name, facts) = (&sight.name, &sight.agent.facts);
    let is_this_host = sight.node.as_ref().is_some_and(|node| node.is_in_boot_of(facts));
    let has_credential = sight.agent.claim.is_some() && facts.kubelet_client_expires_ms.is_some();
    let reboot_failed = sight.last_failure.as_ref().is_some_and(|(_, failure)| failure.step == "reboot");
    if is_this_host || (has_credential && !reboot_failed) {
        return None;
    }
    Some(match (&sight.operation, &sight.last_failure, sight.agent.membership()) {
        (Some(id), ..) => Finding::new(
            "in-progress",
            format!("operation {id} is at work on it"),
            format!("Follow it with `okdctl operation watch {id}`."),
        ),
        (None, Some((operation, failure)), _) => {
            let cause = format!("operation {} stopped at step {}: {}", operation.id, failure.step, failure.cause);
            let mut finding = Finding::new(
                "operation-failed",
                cause,
                format!("{} To go on from there, run `{}`.", failure.remedy, operation.retry_command()).trim(),
            );
            finding.diagnosis.evidence = failure.evidence.clone();
            finding
        }
        (None, None, Some(Membership::Staged { .. })) => {
            Finding::new("staged", "it is staged, and its kubelet is held back", format!("Run `okdctl join {name}`."))
        }
        (None, None, _) => Finding::new("not-joined", "it has not joined", format!("Run `okdctl join {name}`.")),
    })
}

fn not_rebooted(sight: &Sight) -> Option<Finding> {
    let fix =
        "On the host, `systemctl list-jobs` shows what the shutdown waits for. If nothing does, reboot it yourself.";
    sight
        .awaits_reboot
        .then(|| Finding::new("not-rebooted", "the host took the order to reboot, and is still in the same boot", fix))
}

fn host(sight: &Sight) -> Option<Finding> {
    let (name, facts) = (&sight.name, &sight.agent.facts);
    let offset_ms = facts.clock_ms.saturating_sub(sight.now_ms).unsigned_abs();
    if facts.node_name() != *name {
        let fix = if facts.kubelet_node_name.is_empty() {
            format!("Run `hostnamectl set-hostname {name}`, stop what renames it, and restart its kubelet.")
        } else {
            format!("Its KUBELET_NODE_NAME says so: set that back to {name}, or remove the node and join it again.")
        };
        Some(Finding::new("renamed", format!("the host calls itself {}, and joined as {name}", facts.node_name()), fix))
    } else if offset_ms > MOST_CLOCK_OFFSET_MS {
        let cause = format!("the host's clock says {}, so it cannot judge certificates", rfc3339(facts.clock_ms));
        Some(Finding::new("clock", cause, "Set the clock, and keep it set: `chronyc makestep`."))
    } else if facts.disk_is_full {
        Some(Finding::new(
            "disk-full",
            "there is no space left for /var/lib/kubelet",
            "Free some, and restart the kubelet.",
        ))
    } else if let Some(end) = facts.kubelet_client_expires_ms.filter(|end| *end < sight.now_ms) {
        let finding = Finding::new(
            "credential-expired",
            format!("the kubelet's certificate expired at {}", rfc3339(end)),
            format!("Run `okdctl recover {name}`."),
        );
        Some(finding.evidence("pending CSRs", &sight.pending_csrs).lasting_if(true))
    } else {
        None
    }
}

fn evaluate_firstboot(sight: &Sight) -> Option<Finding> {
    let facts = &sight.agent.facts;
    (facts.coreos && facts.firstboot_pending && sight.node.is_none()).then(|| {
        let fix =
            "If its journal shows no progress, reboot the host: firstboot runs again at each boot until it succeeds.";
        Finding::new("firstboot", format!("{FIRSTBOOT_UNIT} has not finished"), fix).journal(FIRSTBOOT_UNIT)
    })
}

fn evaluate_taints(sight: &Sight) -> Option<Finding> {
    sight.node.as_ref().filter(|node| node.is_uninitialized()).map(|_| {
        Finding::new(
            "uninitialized",
            format!("the Node has the taint {UNINITIALIZED_TAINT}, so it gets no workloads"),
            "The cluster's cloud provider does not know this machine: read the log of the cloud-controller-manager. A machine outside that cloud cannot join such a cluster.",
        )
    })
}

fn services(sight: &Sight) -> Option<Finding> {
    let (kubelet, runtime, swap) = (&sight.kubelet, &sight.runtime, &sight.agent.facts.active_swap);
    let runtime_is_down = runtime.installed && runtime.state != "active";
    // With no state, systemd did not answer.
    if kubelet.state.is_empty() || (kubelet.state == "active" && !runtime_is_down) {
        return None;
    }
    let is_lasting = [kubelet, runtime]
        .iter()
        .any(|unit| unit.state == "failed" || (unit.state != "active" && unit.restarts >= CRASH_LOOP));
    let finding = if runtime_is_down {
        Finding::new(
            "runtime-down",
            format!("{} is {}", runtime.name, runtime.state),
            "Mend what its journal names, and start it.",
        )
        .journal(&runtime.name)
        .journal(&kubelet.name)
    } else if !swap.is_empty() && kubelet.restarts > 0 {
        let cause = format!("the kubelet keeps stopping, and swap is on: {}", swap.join(", "));
        Finding::new("swap-on", cause, "Run `swapoff -a`, and disable what turns it on at boot.").journal(&kubelet.name)
    } else {
        let how = if kubelet.restarts > 0 { "keeps stopping" } else { "is not running" };
        let effect = if sight.node.is_none() { ", so no Node and no CSR has arrived from it" } else { "" };
        Finding::new(
            "kubelet-down",
            format!("{} {how}{effect}", kubelet.name),
            "Mend what the last error in its journal names, and start it.",
        )
        .journal(&kubelet.name)
        .journal(&runtime.name)
    };
    Some(finding.lasting_if(is_lasting))
}

fn registration(sight: &Sight) -> Option<Finding> {
    let fix = "Its journal has the error: usually the node cannot resolve or reach api-int on port 6443.";
    let finding = match &sight.node {
        None if sight.pending_csrs.is_empty() => {
            Finding::new("not-registered", "the kubelet runs, but no Node and no CSR has arrived from it", fix)
        }
        None => Finding::new(
            "not-registered",
            "the kubelet runs but has not registered, and CSRs under this or a near name are pending",
            "If they are this host's, its kubelet uses another name, or not the credential that okdctl installed: compare its flags.",
        ),
        Some(node) if node.is_silent || !node.is_in_boot_of(&sight.agent.facts) => {
            Finding::new("not-reporting", "the kubelet runs, but its reports do not reach the API server", fix)
                .evidence("the Node's conditions", &node.complaints)
        }
        Some(_) => return None,
    };
    Some(
        finding.evidence("pending CSRs", &sight.pending_csrs).journal(&sight.kubelet.name).journal(&sight.runtime.name),
    )
}

fn readiness(sight: &Sight) -> Option<Finding> {
    let (node, network) = (sight.node.as_ref().filter(|node| !node.is_ready)?, &sight.network);
    let finding = match (lacks_network(node), network.failed_creations.is_empty()) {
        (true, false) => Finding::new(
            "network-pods-missing",
            "the cluster network's pods cannot be created",
            "Mend what the event names; the node then turns Ready by itself.",
        )
        .lasting_if(true),
        (true, true) => Finding::new(
            "network-not-ready",
            "the cluster's network has not started on this node",
            format!(
                "Read the logs of the network's pods: `kubectl get pods -A --field-selector spec.nodeName={}` lists them.",
                sight.name
            ),
        ),
        (false, _) => Finding::new(
            "not-ready",
            "the kubelet reports that the node is not Ready",
            "Mend what the condition names.",
        )
        .journal(&sight.kubelet.name)
        .journal(&sight.runtime.name),
    };
    let pods =
        if network.pods.is_empty() && lacks_network(node) { &["none on this node".into()][..] } else { &network.pods };
    Some(
        finding
            .evidence("the Node's conditions", &node.complaints)
            .evidence("network pods", pods)
            .evidence("events", &network.failed_creations),
    )
}

fn serving(sight: &Sight) -> Option<Finding> {
    if sight.agent.facts.kubelet_serving_expires_ms > Some(sight.now_ms) {
        let why = sight.unreachable.as_ref()?;
        let fix = "Open port 10250 from the control plane to this node: logs, exec and metrics need it.";
        return Some(Finding::new(
            "kubelet-unreachable",
            format!("the API server cannot reach the kubelet: {why}"),
            fix,
        ));
    }
    // One request that may yet be approved is enough.
    Some(match sight.serving_holdups.iter().min_by_key(|holdup| matches!(holdup, Holdup::Refused(_))) {
        Some(Holdup::Delayed(why)) => Finding::new(
            "serving-pending",
            format!("the kubelet's serving CSR is not approved yet: {why}"),
            "okdctl keeps trying. If this lasts, read the controller's log.",
        ),
        Some(Holdup::Refused(why)) => Finding::new(
            "serving-refused",
            format!("the kubelet's serving CSR is not approved: {why}"),
            "Mend that, and okdctl approves it unasked. Each name and address in it must be this node's alone.",
        )
        .evidence("pending CSRs", &sight.pending_csrs)
        .lasting_if(true),
        None => Finding::new(
            "no-serving-certificate",
            "the kubelet has no serving certificate, and no CSR for one is waiting",
            "Check serverTLSBootstrap in its config, and that the Node has addresses.",
        )
        .journal(&sight.kubelet.name),
    })
}

/// The node works, and something about it still deserves a word.
fn leftovers(sight: &Sight) -> Option<Finding> {
    let (name, node) = (&sight.name, sight.node.as_ref()?);
    if node.mcd.is_degraded() {
        let cause = format!("the machine-config-daemon reports {}: {}", node.mcd.state, node.mcd.reason);
        Some(Finding::new("mcd-degraded", cause, "Put back what it names, or change the MachineConfig to match."))
    } else if !node.complaints.is_empty() {
        Some(
            Finding::new("pressure", "the node is Ready, but short of a resource", "Free what the condition names.")
                .evidence("the Node's conditions", &node.complaints),
        )
    } else if node.is_cordoned && sight.operation.is_none() && sight.agent.awaits_hooks {
        Some(Finding::new(
            "hooks-pending",
            "the node stays cordoned, because its pre-uncordon hooks have not passed since its upgrade",
            format!("Mend what they report, and run `okdctl upgrade {name}`."),
        ))
    } else if node.is_cordoned && sight.operation.is_none() {
        Some(Finding::new(
            "cordoned",
            "the node is cordoned, so it gets no new pods",
            format!("If that is not meant, run `kubectl uncordon {name}`."),
        ))
    } else {
        None
    }
}
