//! The units of a node's config that the kubelet waits for at boot. Most retry forever and never enter the failed
//! state, so their journals show the failure.

use std::collections::HashSet;

use okdctl_proto::{
    ignition::{FIRSTBOOT_UNIT, MCD_PULL_UNIT},
    v1::{UnitNames, UnitStatus, command::Action, outcome::Answer},
};

use super::{ANSWER_TIME, EVIDENCE_LINES, Sight, journal, rules::Finding};
use crate::fleet::Agent;

/// A unit that has been starting for this long is reported. chrony normally synchronizes within 24 s.
const START_TIMEOUT_MS: i64 = 35_000;
/// After this many other messages, an error has been overcome.
const RECENT_MESSAGE_COUNT: usize = 3;
const RETRY_LOOP_REPEAT_COUNT: usize = 4;
/// How podman and the daemon announce an attempt.
const ATTEMPT_MARKERS: [&str; 2] = ["Trying to pull", "Running: "];
/// Part of the timestamp of podman's own events, such as `container died`.
const PODMAN_EVENT_MARKER: &str = " m=+";

/// What a unit is doing when it has been starting for `START_TIMEOUT_MS`.
#[derive(Clone, Copy, PartialEq)]
enum SlowStart {
    /// It may be downloading, unless its journal shows a retry loop.
    DownloadOrRetry,
    /// It logs harmless errors, and enters the failed state after a real one.
    Work,
    /// It has failed. The kubelet waits for it but does not require it.
    Failure,
}

struct BootUnit {
    name: &'static str,
    diagnosis_id: &'static str,
    slow_start: SlowStart,
    fix: &'static str,
}

/// In the order in which they start.
const BOOT_UNITS: [BootUnit; 7] = [
    BootUnit {
        name: MCD_PULL_UNIT,
        diagnosis_id: "mcd-pull",
        slow_start: SlowStart::DownloadOrRetry,
        fix: "Check the node's route to the registry, and the pull secret, mirrors and proxy in the cluster's config.",
    },
    BootUnit {
        name: FIRSTBOOT_UNIT,
        diagnosis_id: "firstboot",
        slow_start: SlowStart::DownloadOrRetry,
        fix: "Fix the error in its journal, which is usually about the pool's OS image, extensions or kernel type.",
    },
    BootUnit {
        name: "nodeip-configuration.service",
        diagnosis_id: "nodeip-configuration",
        slow_start: SlowStart::DownloadOrRetry,
        fix: "Give the host a default route or an address in the API's subnet, or set NODEIP_HINT in /etc/default/nodeip-configuration.",
    },
    BootUnit {
        name: "openvswitch.service",
        diagnosis_id: "openvswitch",
        slow_start: SlowStart::Work,
        fix: "Fix the error in its journal, then reboot the host.",
    },
    BootUnit {
        name: "ovs-configuration.service",
        diagnosis_id: "ovs-configuration",
        slow_start: SlowStart::Work,
        fix: "Fix the NetworkManager connection of the interface that has the default route, then reboot the host.",
    },
    BootUnit {
        name: "kubelet-auto-node-size.service",
        diagnosis_id: "kubelet-auto-node-size",
        slow_start: SlowStart::Work,
        fix: "Fix the error in its journal, then reboot the host.",
    },
    BootUnit {
        name: "chrony-wait.service",
        diagnosis_id: "chrony-wait",
        slow_start: SlowStart::Failure,
        fix: "Let the host reach the NTP servers in /etc/chrony.conf, or set others with a MachineConfig.",
    },
];

/// A unit that is starting or has failed.
#[derive(Default)]
pub(super) struct BlockingUnit {
    pub status: UnitStatus,
    /// Read only while the unit is starting.
    pub journal: Vec<String>,
}

pub(super) fn list_unit_names() -> impl Iterator<Item = &'static str> {
    BOOT_UNITS.iter().map(|unit| unit.name)
}

pub(super) async fn find_blocking_units(agent: &Agent) -> Vec<BlockingUnit> {
    let request = Action::InspectUnits(UnitNames { names: list_unit_names().map(String::from).collect() });
    let statuses = agent.ask(request, ANSWER_TIME).await.and_then(Answer::units).unwrap_or_default().units;
    let mut units = Vec::new();
    for (name, status) in list_unit_names().zip(statuses) {
        let journal = match &*status.state {
            "activating" => journal(agent, &[name.into()], false, EVIDENCE_LINES).await,
            "failed" => Vec::new(),
            _ => continue,
        };
        units.push(BlockingUnit { status: UnitStatus { name: name.into(), ..status }, journal });
    }
    units
}

/// A failure comes before a unit that is only starting, since some of them run in parallel.
pub(super) fn evaluate_boot_units(sight: &Sight) -> Option<Finding> {
    let findings = sight.blocking_units.iter().filter_map(|blocking| {
        let unit = BOOT_UNITS.iter().find(|unit| unit.name == blocking.status.name)?;
        evaluate_unit(sight, unit, blocking)
    });
    findings.min_by_key(|finding| !finding.is_lasting)
}

fn evaluate_unit(sight: &Sight, unit: &BootUnit, BlockingUnit { status, journal }: &BlockingUnit) -> Option<Finding> {
    let name = unit.name;
    let create_finding = |cause: String| Finding::new(unit.diagnosis_id, cause, unit.fix).journal(name);
    if status.state == "failed" {
        let is_harmless =
            unit.slow_start == SlowStart::Failure && (sight.kubelet.has_job || sight.kubelet.state != "inactive");
        return (!is_harmless).then(|| create_finding(format!("{name} failed")).lasting_if(true));
    }
    let elapsed_ms = status.started_ms.map_or(0, |started_ms| sight.agent.facts.clock_ms.saturating_sub(started_ms));
    let waiting = format!("the kubelet waits for {name}, which has been starting for {} s", elapsed_ms / 1000);
    Some(match (unit.slow_start, find_repeated_error(journal)) {
        _ if elapsed_ms < START_TIMEOUT_MS => create_finding(waiting),
        (SlowStart::DownloadOrRetry, Some(error)) => {
            create_finding(format!("{name} keeps failing: {error}")).lasting_if(true)
        }
        // A node that has joined before returns by itself when the unit times out.
        (SlowStart::Failure, _) if sight.node.is_none() => create_finding(waiting).lasting_if(true),
        _ => Finding { is_slow: true, ..create_finding(waiting) },
    })
}

/// The error that a unit's journal ends with, or else a message that it repeats.
fn find_repeated_error(journal: &[String]) -> Option<&str> {
    let messages = || {
        let all = journal.iter().rev().map(|line| line.split_once("]:").map_or(&**line, |(_, message)| message).trim());
        all.filter(|message| !message.is_empty() && !message.contains(PODMAN_EVENT_MARKER))
    };
    // podman logs each line of a container twice.
    let mut seen = HashSet::new();
    let recent = messages().filter(|message| seen.insert(*message)).take(RECENT_MESSAGE_COUNT);
    let is_error = |message: &&str| ["error", "fail"].iter().any(|word| message.to_lowercase().contains(word));
    let is_repeated = |last: &&str| messages().filter(|message| message == last).count() >= RETRY_LOOP_REPEAT_COUNT;
    // An attempt that follows a single failure may be a silent download that succeeds.
    let error_times: HashSet<_> =
        journal.iter().filter(|line| is_error(&line.as_str())).map(|line| line.split(' ').next()).collect();
    let is_second_attempt = |message: &&str| {
        error_times.len() == 1 && !is_error(message) && ATTEMPT_MARKERS.iter().any(|text| message.contains(text))
    };
    recent
        .take_while(|message| !is_second_attempt(message))
        .find(is_error)
        .or_else(|| messages().next().filter(is_repeated))
}
