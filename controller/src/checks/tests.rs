//! The checks that a container on the test's own host cannot fail, at their thresholds.

use okdctl_proto::{
    config::parse_yaml,
    names::Release,
    v1::{Facts, Grant, Survey},
};

use super::*;
use crate::{
    cluster::{NodeView, Site},
    fleet::{AgentRecord, Claim, Membership},
};

const GIB: u64 = 1 << 30;

/// The checks that are not plainly passed, once `spoil` has changed a fit host.
fn remarks(spoil: fn(&mut Facts, &mut Survey)) -> String {
    let mut facts = Facts { architecture: "amd64".into(), cpus: 2, memory_bytes: 7 * GIB, ..Facts::default() };
    let mut survey = Survey {
        free_disk_bytes: 10 * GIB,
        available_memory_bytes: 10 * GIB,
        ostree_booted: true,
        agent_path: "/usr/local/bin/okdctl-agent".into(),
        ..Survey::default()
    };
    install(&mut survey, "kubelet", "Kubernetes v1.31.4");
    install(&mut survey, "crio", "crio version 1.31.0");
    spoil(&mut facts, &mut survey);
    let profile = parse_yaml("runtime_service: crio.service", "profile".as_ref()).unwrap();
    let mut checks = Checks::new(&Spec::default(), &profile);
    let mut site = Site::to_install(Release(4, 18), Release(1, 31), "registry.test/release".parse().unwrap());
    site.architecture = Some("amd64".into());
    let (facts, survey, site, profile) = (&facts, &survey, &site, &profile);
    checks.host(&Host {
        facts,
        survey,
        site,
        profile,
        state: &Default::default(),
        rendered: None,
        keeps_swap: false,
        is_ours: false,
        is_staged: false,
    });
    not_passed(&checks)
}

fn not_passed(checks: &Checks) -> String {
    let results = checks.results.iter().filter(|result| result.verdict() != Verdict::Passed);
    results.map(|result| format!("{} {}", result.id, result.verdict().word())).collect::<Vec<_>>().join(", ")
}

fn install(survey: &mut Survey, program: &str, version: &str) {
    survey.programs.insert(program.into(), version.into());
}

#[test]
fn resources_are_judged_at_their_thresholds() {
    assert_eq!(remarks(|_, _| ()), "");
    assert_eq!(remarks(|facts, _| facts.architecture = "arm64".into()), "architecture failed");
    assert_eq!(remarks(|facts, _| facts.cpus = 1), "cpu failed");
    assert_eq!(remarks(|facts, _| facts.memory_bytes -= 1), "memory warning");
    assert_eq!(remarks(|facts, _| facts.memory_bytes = 1700 << 20), "memory warning");
    assert_eq!(remarks(|facts, _| facts.memory_bytes = (1700 << 20) - 1), "memory failed");
    assert_eq!(remarks(|_, survey| survey.free_disk_bytes -= 1), "disk failed");
    assert_eq!(remarks(|_, survey| survey.swap_used_bytes = 9 * GIB), "");
    assert_eq!(remarks(|_, survey| survey.swap_used_bytes = 9 * GIB + 1), "swap-memory failed");
}

#[test]
fn programs_are_within_the_skew_or_installable() {
    assert_eq!(remarks(|_, survey| install(survey, "kubelet", "Kubernetes v1.29.0")), "kubelet warning");
    assert_eq!(remarks(|_, survey| install(survey, "kubelet", "Kubernetes v1.28.9")), "kubelet failed");
    assert_eq!(remarks(|_, survey| install(survey, "crio", "crio version 1.32.0")), "runtime failed");
    assert_eq!(remarks(|_, survey| survey.programs.clear()), "kubelet failed, runtime failed");
    assert_eq!(remarks(|_, survey| survey.unavailable_packages.push("conmon".into())), "packages failed");
    let installable = |_: &mut Facts, survey: &mut Survey| {
        survey.programs.clear();
        survey.missing_tools.push("podman".into());
        survey.installable_packages = ["cri-o-1.31*", "openshift-kubelet-4.18*", "podman"].map(String::from).into();
    };
    assert_eq!(remarks(installable), "");
}

#[test]
fn coreos_needs_no_programs_but_a_disk_and_a_lasting_agent() {
    assert_eq!(remarks(|facts, survey| (facts.coreos, survey.programs) = (true, [].into())), "");
    assert_eq!(remarks(|facts, survey| (facts.coreos, survey.ostree_booted) = (true, false)), "os failed");
    assert_eq!(remarks(|facts, survey| (facts.coreos, survey.ostree_live) = (true, true)), "os failed");
    assert_eq!(remarks(|facts, _| (facts.coreos, facts.os_id) = (true, "fedora".into())), "os failed");
    assert_eq!(
        remarks(|facts, survey| (facts.coreos, survey.agent_path) = (true, "/usr/bin/okdctl-agent".into())),
        "agent-survives failed"
    );
}

#[test]
fn a_clock_may_be_half_a_minute_off() {
    for (offset_ms, expected) in [(-30_000, ""), (30_000, ""), (30_001, "clock failed"), (-30_001, "clock failed")] {
        let mut checks = Checks::new(&Spec::default(), &Profile::default());
        checks.clock(offset_ms);
        assert_eq!(not_passed(&checks), expected);
    }
}

#[test]
fn an_invalid_name_cannot_be_waived() {
    for (name, expected) in [("node-1", ""), ("localhost", "name waived"), ("node_1", "name failed")] {
        let mut checks =
            Checks::new(&Spec { ignore_checks: vec!["all".into()], ..Spec::default() }, &Profile::default());
        checks.name(name, &AgentRecord::default());
        assert_eq!(not_passed(&checks), expected);
    }
}

#[test]
fn a_node_cannot_join_again_under_a_new_name_or_leave_its_tokens_pattern() {
    let claim = Claim {
        name: "w-1".parse().unwrap(),
        membership: Membership::Joined,
        placement: Default::default(),
        profile: None,
    };
    let member = AgentRecord { claim: Some(claim), ..AgentRecord::default() };
    let narrow =
        AgentRecord { grant: Grant { name_pattern: "w-?".into(), ..Grant::default() }, ..AgentRecord::default() };
    for agent in [member, narrow] {
        for (name, expected) in [("w-1", ""), ("master-1", "name failed")] {
            let mut checks =
                Checks::new(&Spec { ignore_checks: vec!["all".into()], ..Spec::default() }, &Profile::default());
            checks.name(name, &agent);
            assert_eq!(not_passed(&checks), expected);
        }
    }
}

#[test]
fn the_manual_has_a_row_for_every_check() {
    let manual = include_str!("../../../docs/checks.md");
    for id in IDS {
        assert!(manual.contains(&format!("\n| `{id}` |")), "{id}");
    }
}

#[test]
fn a_host_whose_kubelet_reports_a_node_never_passes_for_no_node() {
    let facts = Facts { hostname: "n".into(), machine_id: "new".into(), boot_id: "b".into(), ..Facts::default() };
    let agent = AgentRecord { facts, ..AgentRecord::default() };
    for (machine_id, boot_id, is_anothers, expected) in
        [("old", "b", false, "member failed"), ("new", "b", true, "member failed"), ("old", "other", false, "")]
    {
        let node = NodeView { machine_id: machine_id.into(), boot_id: boot_id.into(), ..NodeView::default() };
        let mut checks = Checks::new(&Spec::default(), &Default::default());
        assert!(!checks.member(&agent, Some(&node), is_anothers, false));
        assert_eq!(not_passed(&checks), expected);
    }
}

#[test]
fn a_cluster_that_shows_no_ca_for_its_mcs_is_told_where_one_is() {
    let release = "4.18".parse().unwrap();
    let site = crate::cluster::Site::to_install(release, release, "r.test/okd".parse().unwrap());
    let mut checks = Checks::new(&Spec::default(), &Profile::default());
    checks.endpoints(&site, Ok("direct".into()), Some(Err(Halt::failure("there is no CA certificate"))));
    let mcs = checks.results.last().unwrap();
    assert!(mcs.verdict() == Verdict::Failed && mcs.remedy.contains("`user-data`"), "{mcs:?}");
}
