//! Sysctls and SELinux booleans.

use okdctl_proto::v1::{HostState, SurveyHost, command::Action, outcome::Answer};

use crate::support::{Machine, command, fault};

const LIVE: &str = "/proc/sys/net/ipv4/ip_forward";
const STORED: &str = "/etc/sysctl.d/99-openshift.conf";
const SELINUX: [(&str, &str); 2] =
    [("/sys/fs/selinux/enforce", "1"), ("/etc/selinux/config", "SELINUXTYPE=targeted\n")];

fn sysctl(key: &str, value: &str) -> HostState {
    HostState { sysctls: [(key.into(), value.into())].into(), ..HostState::default() }
}

fn booleans(names: &[&str]) -> HostState {
    HostState { selinux_booleans: names.iter().map(|name| (name.to_string(), true)).collect(), ..HostState::default() }
}

#[tokio::test]
async fn a_sysctl_is_set_live_and_for_later_boots_beside_the_files_other_lines() {
    let mut machine =
        Machine::with_files(&[(LIVE, "0\n"), (STORED, "# ours\nnet.ipv4.ip_forward = 0\nvm.swappiness=1")]);
    let changes = machine.ensure(sysctl("net.ipv4.ip_forward", "1")).await;

    assert_eq!(changes, ["sysctl net.ipv4.ip_forward: 0 to 1", &format!("file {STORED}: change")]);
    assert_eq!(machine.root.read(LIVE).unwrap(), "1");
    assert_eq!(machine.root.read(STORED).unwrap(), "# ours\nnet.ipv4.ip_forward=1\nvm.swappiness=1");
}

#[tokio::test]
async fn a_sysctl_that_is_right_only_for_now_is_stored() {
    let mut machine = Machine::with_files(&[("/proc/sys/net/ipv4/ip_local_port_range", "1024\t65000\n")]);
    let changes = machine.ensure(sysctl("net.ipv4.ip_local_port_range", "1024 65000")).await;
    assert_eq!(changes, [format!("file {STORED}: create, mode 0644")]);
}

#[tokio::test]
async fn a_sysctl_that_cannot_be_set_does_not_reach_the_file() {
    let mut machine = Machine::with_files(&[(LIVE, "0\n"), ("/etc/shadow", "as it was")]);
    for (key, value, why) in [
        ("net.nothing", "1", "no setting net.nothing"),
        ("../../etc/shadow", "1", "shadow"),
        ("net.ipv4.ip_forward", "1\nvm.x=1", "line"),
    ] {
        let told = fault(&machine.send(command(Action::Ensure(sysctl(key, value)))).await);
        assert!(told.contains(why), "{told}");
    }
    assert_eq!(
        [STORED, LIVE, "/etc/shadow"].map(|path| machine.root.read(path)),
        [None, Some("0\n".into()), Some("as it was".into())]
    );
}

#[tokio::test]
async fn only_a_file_with_the_last_word_counts_as_an_override() {
    let (off, on) = ("net.ipv4.ip_forward = 0\n", "net.ipv4.ip_forward = 1\n");
    let cases: [(&[_], _); 6] = [
        (&[("/etc/sysctl.d/50-early.conf", off), ("/etc/sysctl.d/zz.conf.bak", off)], None),
        (&[("/usr/lib/sysctl.d/zz.conf", "-net/ipv4/ip_forward=0\n")], Some("/usr/lib/sysctl.d/zz.conf")),
        (&[("/usr/lib/sysctl.d/zz.conf", off), ("/etc/sysctl.d/zz.conf", "")], None),
        (&[("/etc/sysctl.d/zy.conf", off), ("/etc/sysctl.d/zz.conf", on)], None),
        (&[("/etc/sysctl.conf", "net.ipv4.conf.all.forwarding=0\n")], Some("/etc/sysctl.conf")),
        (&[("/etc/sysctl.conf", "#net.ipv4.ip_forward=0\n")], None),
    ];
    for (files, culprit) in cases {
        let request = SurveyHost { sysctls: sysctl("net.ipv4.ip_forward", "1").sysctls, ..SurveyHost::default() };
        let survey =
            Machine::with_files(files).send(command(Action::Survey(request))).await.answer.and_then(Answer::survey);
        let expected = Vec::from_iter(culprit.map(|path| format!("{path} sets net.ipv4.ip_forward=0")));
        assert_eq!(survey.unwrap().sysctl_overrides, expected, "{files:?}");
    }
}

#[tokio::test]
async fn booleans_that_differ_now_or_at_the_next_boot_are_stored_in_one_call() {
    let mut machine = Machine::with_files(&SELINUX);
    for (name, live) in [("off", "0 0"), ("on_for_now", "1 1"), ("on_for_good", "1 1")] {
        machine.root.write(&format!("/sys/fs/selinux/booleans/{name}"), live);
    }
    machine.root.write("/var/lib/selinux/targeted/active/booleans.local", "on_for_good=1\n");
    machine.ensure(booleans(&["off", "on_for_now", "on_for_good", "unknown"])).await;

    assert_eq!(machine.programs.orders(), ["setsebool -P off=1 on_for_now=1"]);
    assert!(machine.said.contains(&"this host's SELinux policy has no boolean unknown".into()));
}

#[tokio::test]
async fn booleans_are_skipped_where_selinux_is_off() {
    let mut machine = Machine::with_files(&SELINUX[1..]);
    assert_eq!(machine.ensure(booleans(&["container_manage_cgroup"])).await, [""; 0]);
    assert_eq!(machine.said, [""; 0]);
}
