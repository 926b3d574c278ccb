//! Each rule, on a working node with one thing changed.

use std::sync::Arc;

use okdctl_proto::v1::{Evidence, Facts, Failure, Operation, UnitStatus};

use super::{Sight, boot_units::BlockingUnit, rules::judge};
use crate::{
    cluster::{Holdup, NodeView},
    fleet::{AgentRecord, Claim, Membership, Placement},
};

const NOW: i64 = 1_800_000_000_000;
const NO_NETWORK: &str = "Ready=False: NetworkReady=false reason:NetworkPluginNotReady";

fn working() -> Sight {
    let facts = Facts {
        hostname: "Node-3".into(),
        boot_id: "now".into(),
        clock_ms: NOW,
        kubelet_client_expires_ms: Some(NOW + 1),
        kubelet_serving_expires_ms: Some(NOW + 1),
        ..Facts::default()
    };
    let claim = Claim {
        name: "node-3".parse().unwrap(),
        membership: Membership::Joined,
        placement: Placement::default(),
        profile: None,
    };
    let unit =
        |name: &str| UnitStatus { name: name.into(), installed: true, state: "active".into(), ..UnitStatus::default() };
    Sight {
        name: "node-3".into(),
        now_ms: NOW,
        agent: Arc::new(AgentRecord { facts, claim: Some(claim), ..AgentRecord::default() }),
        is_online: true,
        node: Some(Arc::new(NodeView { boot_id: "now".into(), is_ready: true, ..NodeView::default() })),
        kubelet: unit("kubelet.service"),
        runtime: unit("crio.service"),
        ..Sight::default()
    }
}

fn facts(sight: &mut Sight) -> &mut Facts {
    &mut Arc::make_mut(&mut sight.agent).facts
}

fn node(sight: &mut Sight) -> &mut NodeView {
    Arc::make_mut(sight.node.as_mut().unwrap())
}

type Edit = fn(&mut Sight);

const OFFLINE: Edit = |sight| sight.is_online = false;
const NO_NODE: Edit = |sight| sight.node = None;
const NO_CREDENTIAL: Edit = |sight| facts(sight).kubelet_client_expires_ms = None;
const NOT_SERVING: Edit = |sight| facts(sight).kubelet_serving_expires_ms = None;
const AT_WORK: Edit = |sight| sight.operation = Some("join-1".into());
const NOT_READY: Edit = |sight| node(sight).is_ready = false;
const CORDONED: Edit = |sight| node(sight).is_cordoned = true;
const LACKS_NETWORK: Edit = |sight| node(sight).complaints = vec![NO_NETWORK.into()];
const KUBELET_OFF: Edit = |sight| sight.kubelet.state = "inactive".into();
const CRASHING: Edit = |sight| (sight.kubelet.state, sight.kubelet.restarts) = ("activating".into(), 3);
const SWAP: Edit = |sight| facts(sight).active_swap = vec!["/dev/sda2".into()];
const EXPIRED: Edit = |sight| facts(sight).kubelet_client_expires_ms = Some(NOW - 1);

fn failed_at(step: &str) -> Option<(Operation, Failure)> {
    let evidence = vec![Evidence { source: "its last lines".into(), lines: vec!["denied".into()] }];
    Some((
        Operation { id: "join-1".into(), retry_options: "--file FILE".into(), ..Operation::default() },
        Failure { step: step.into(), cause: "it broke".into(), evidence, ..Failure::default() },
    ))
}

/// The kubelet's start job waits, and `name` has been in `state` for `seconds`.
fn block_kubelet(sight: &mut Sight, name: &str, state: &str, seconds: i64, messages: &[&str]) {
    (sight.node, sight.kubelet.state, sight.kubelet.has_job) = (None, "inactive".into(), true);
    let (name, started_ms) = (format!("{name}.service"), Some(NOW - seconds * 1000));
    let journal = messages
        .iter()
        .zip(10..)
        .map(|(message, second)| format!("2027-01-01T00:00:{second}+0000 sh[7]: {message}"))
        .collect();
    let status = UnitStatus { name, state: state.into(), started_ms, ..UnitStatus::default() };
    sight.blocking_units.push(BlockingUnit { status, journal });
}

const PULL: &str = "machine-config-daemon-pull";
const FIRSTBOOT: &str = "machine-config-daemon-firstboot";
const RECOVERED: [&str; 4] = ["Error: timeout", "Trying to pull", "Getting image source signatures", "Copying blob"];

/// What is changed; the ID; words of the cause, the fix or the evidence; whether waiting is in vain.
#[rustfmt::skip]
const CASES: &[(&[Edit], &str, &str, bool)] = &[
    (&[], "healthy", "nothing is wrong", false),
    (&[OFFLINE], "agent-offline", "still reads Ready", false),
    (&[OFFLINE, NOT_READY, KUBELET_OFF], "host-down", "console", false),
    (&[NO_NODE, |s| s.blind = Some("refused".into())], "no-cluster", "refused", false),
    (&[NO_NODE, NO_CREDENTIAL, KUBELET_OFF], "not-joined", "okdctl join node-3", false),
    (&[NO_CREDENTIAL, |s| node(s).boot_id = "another host's".into()], "not-joined", "has not joined", false),
    (&[NO_NODE, NO_CREDENTIAL, AT_WORK], "in-progress", "operation watch join-1", false),
    (&[NO_NODE, NO_CREDENTIAL, |s| s.last_failure = failed_at("pull")], "operation-failed", "denied", false),
    (&[NO_NODE, KUBELET_OFF, |s| s.last_failure = failed_at("reboot")], "operation-failed", "retry join-1 --file FILE`", false),
    (&[|s| s.last_failure = failed_at("ready")], "healthy", "Ready", false),
    (
        &[NO_NODE, NO_CREDENTIAL, |s| Arc::make_mut(&mut s.agent).set_membership(Membership::Staged { digest: String::new() })],
        "staged", "held back", false,
    ),
    (&[NO_NODE, KUBELET_OFF, |s| s.awaits_reboot = true], "not-rebooted", "same boot", false),
    (&[CRASHING, |s| facts(s).hostname = "fedora".into()], "renamed", "fedora, and joined as node-3", false),
    (&[|s| facts(s).kubelet_node_name = "ip-1".into()], "renamed", "KUBELET_NODE_NAME", false),
    (&[|s| facts(s).clock_ms = 0], "clock", "1970", false),
    (&[EXPIRED, |s| facts(s).clock_ms = i64::MAX], "clock", "Set the clock", false),
    (&[CRASHING, |s| facts(s).disk_is_full = true], "disk-full", "no space left", false),
    (&[|s| facts(s).clock_ms += 60_000], "healthy", "Ready", false),
    (&[EXPIRED, CRASHING, |s| s.pending_csrs = vec!["csr-1".into()]], "credential-expired", "csr-1", true),
    (&[NO_NODE, KUBELET_OFF, |s| (facts(s).coreos, facts(s).firstboot_pending) = (true, true)], "firstboot", "firstboot.service", false),
    (&[|s| block_kubelet(s, PULL, "activating", 35, &["Error: no route", "Trying to pull", "Error: no route", "Trying to pull"])], "mcd-pull", "keeps failing: Error: no route", true),
    (&[|s| block_kubelet(s, PULL, "activating", 34, &["Error: no route"])], "mcd-pull", "starting for 34 s", false),
    (&[|s| block_kubelet(s, PULL, "activating", 600, &RECOVERED)], "mcd-pull", "starting for 600 s", false),
    (&[|s| block_kubelet(s, FIRSTBOOT, "activating", 40, &["W error: bad", "W error: bad", "Sleeping", "Sleeping"])], "firstboot", "error: bad", true),
    (&[|s| block_kubelet(s, FIRSTBOOT, "activating", 90, &["nice failed; retrying...", "Running: nice podman pull -q"])], "firstboot", "starting for", false),
    (&[|s| block_kubelet(s, "chrony-wait", "activating", 90, &[]), |s| s.node = Some(Arc::default())], "chrony-wait", "starting for", false),
    (&[|s| block_kubelet(s, FIRSTBOOT, "failed", 0, &[])], "firstboot", "firstboot.service failed", true),
    (&[|s| block_kubelet(s, "nodeip-configuration", "activating", 40, &["no address"; 4])], "nodeip-configuration", "no address", true),
    (&[|s| block_kubelet(s, "nodeip-configuration", "activating", 40, &["Error: x", "", "UTC m=+1 container died", "UTC m=+2 container remove"])], "nodeip-configuration", "Error: x", true),
    (&[|s| block_kubelet(s, "ovs-configuration", "activating", 90, &["Error: unknown connection"])], "ovs-configuration", "starting for", false),
    (&[|s| block_kubelet(s, "ovs-configuration", "failed", 1, &[])], "ovs-configuration", "failed", true),
    (&[|s| block_kubelet(s, "openvswitch", "failed", 1, &[])], "openvswitch", "failed", true),
    (&[|s| block_kubelet(s, "kubelet-auto-node-size", "failed", 1, &[])], "kubelet-auto-node-size", "failed", true),
    (&[|s| block_kubelet(s, PULL, "activating", 40, &[]), |s| block_kubelet(s, "chrony-wait", "activating", 40, &[])], "chrony-wait", "NTP", true),
    (&[|s| block_kubelet(s, "chrony-wait", "activating", 24, &[])], "chrony-wait", "starting for 24 s", false),
    (&[|s| block_kubelet(s, "chrony-wait", "failed", 180, &[])], "kubelet-down", "is not running", false),
    (&[|s| block_kubelet(s, "chrony-wait", "failed", 180, &[]), |s| s.kubelet.has_job = false], "chrony-wait", "failed", true),
    (&[|s| node(s).taints = vec!["node.cloudprovider.kubernetes.io/uninitialized=true:NoSchedule".parse().unwrap()]], "uninitialized", "cloud-controller-manager", false),
    (&[KUBELET_OFF, |s| s.runtime.state = "failed".into()], "runtime-down", "crio.service is failed", true),
    (&[KUBELET_OFF, |s| s.runtime.state = "activating".into()], "runtime-down", "activating", false),
    (&[CRASHING, SWAP], "swap-on", "/dev/sda2", true),
    (&[SWAP], "healthy", "Ready", false),
    (&[KUBELET_OFF, SWAP], "kubelet-down", "is not running", false),
    (&[CRASHING, NO_NODE], "kubelet-down", "keeps stopping, so no Node and no CSR", true),
    (&[CRASHING, |s| s.kubelet.restarts = 2], "kubelet-down", "keeps stopping", false),
    (&[|s| s.kubelet.restarts = 9], "healthy", "Ready", false),
    (&[NO_NODE], "not-registered", "no Node and no CSR", false),
    (&[NO_NODE, |s| s.pending_csrs = vec!["csr-1 for node-3.lab".into()]], "not-registered", "node-3.lab", false),
    (&[NOT_READY, |s| node(s).is_silent = true], "not-reporting", "do not reach", false),
    (&[|s| node(s).boot_id = "earlier".into()], "not-reporting", "do not reach", false),
    (&[NOT_READY, LACKS_NETWORK], "network-not-ready", "none on this node", false),
    (&[NOT_READY, LACKS_NETWORK, |s| s.network.pods = vec!["ovn: ErrImagePull".into()]], "network-not-ready", "ErrImagePull", false),
    (&[NOT_READY, LACKS_NETWORK, |s| s.network.failed_creations = vec!["forbidden".into()]], "network-pods-missing", "forbidden", true),
    (&[NOT_READY, |s| node(s).complaints = vec!["Ready=False: PLEG".into()]], "not-ready", "PLEG", false),
    (&[|s| s.unreachable = Some("no route".into())], "kubelet-unreachable", "no route", false),
    (&[NOT_SERVING, |s| s.unreachable = Some("tls".into())], "no-serving-certificate", "serverTLSBootstrap", false),
    (&[NOT_SERVING, |s| s.serving_holdups = vec![Holdup::Refused("not among".into())]], "serving-refused", "not among", true),
    (&[NOT_SERVING, |s| s.serving_holdups = vec![Holdup::Delayed("503".into())]], "serving-pending", "503", false),
    (&[|s| s.serving_holdups = vec![Holdup::Refused("not among".into())]], "healthy", "Ready", false),
    (&[CORDONED, |s| (node(s).mcd.state, node(s).mcd.reason) = ("Degraded".into(), "drift".into())], "mcd-degraded", "Degraded: drift", false),
    (&[|s| node(s).complaints = vec!["DiskPressure=True".into()]], "pressure", "DiskPressure", false),
    (&[CORDONED, |s| Arc::make_mut(&mut s.agent).awaits_hooks = true], "hooks-pending", "upgrade node-3", false),
    (&[CORDONED], "cordoned", "uncordon node-3", false),
    (&[CORDONED, AT_WORK], "healthy", "Ready", false),
];

#[test]
fn each_fault_is_named_by_its_cause_and_not_by_its_symptoms() {
    for (place, (edits, id, words, is_lasting)) in CASES.iter().enumerate() {
        let mut sight = working();
        edits.iter().for_each(|edit| edit(&mut sight));
        let found = judge(&sight);
        let told = format!("{:?} {:?}", found.diagnosis, found.journals);
        assert_eq!((&*found.diagnosis.id, found.is_lasting), (*id, *is_lasting), "case {place}: {told}");
        assert!(told.contains(words), "case {place}: {told}");
        assert_eq!(found.diagnosis.fix.is_empty(), *id == "healthy", "case {place}: {told}");
    }
}

#[test]
fn the_manual_lists_each_id() {
    let manual = include_str!("../../../docs/troubleshooting.md");
    for (_, id, ..) in CASES {
        assert!(manual.contains(&format!("| `{id}` |")), "{id}");
    }
}
