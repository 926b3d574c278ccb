//! The agent checks each text itself, whatever the controller has let through.

use okdctl_proto::v1::{command::Action, *};

use crate::support::{Machine, command, fault};

fn environment(path: &str, key: &str, value: &str) -> Action {
    let values = Environment { values: [(key.into(), value.into())].into() };
    Action::Ensure(HostState { environment: [(path.into(), values)].into(), ..HostState::default() })
}

/// With `text` wherever a name, a path, a unit or an image belongs.
fn naming(text: &str) -> Vec<Action> {
    let (text, unit, state) = (|| text.to_string(), || format!("{text}.service"), HostState::default);
    let states = [
        HostState { packages: vec![Package { name: text(), version: String::new() }], ..state() },
        HostState { packages: vec![Package { name: "a".into(), version: text() }], ..state() },
        HostState { sysctls: [(text(), "1".into())].into(), ..state() },
        HostState { selinux_booleans: [(text(), true)].into(), ..state() },
        HostState { tuned_profile: text(), ..state() },
        HostState { system_users: vec![text()], ..state() },
        HostState { directories: [(text(), DirectoryState::default())].into(), ..state() },
        HostState { files: [(text(), FileState::default())].into(), ..state() },
        HostState { links: [(text(), "/a".into())].into(), ..state() },
        HostState { lines: [(text(), Lines::default())].into(), ..state() },
        HostState { units: vec![UnitState { name: unit(), ..UnitState::default() }], ..state() },
    ];
    let apply = ApplyConfig {
        release: "4.18".into(),
        image: "r.test/a".into(),
        node_name: "a".into(),
        ..ApplyConfig::default()
    };
    let actions = [
        environment(&text(), "A", "1"),
        environment("/etc/a", &text(), "1"),
        Action::PullImage(PullImage { image: text(), ..PullImage::default() }),
        Action::PullImage(PullImage { image: "r.test/a".into(), component: text(), ..PullImage::default() }),
        Action::ApplyConfig(ApplyConfig { image: text(), ..apply.clone() }),
        Action::ApplyConfig(ApplyConfig { node_name: text(), ..apply }),
        Action::RequestCredential(RequestCredential { node_name: text() }),
        Action::InstallCredential(InstallCredential { node_service: unit(), ..InstallCredential::default() }),
        Action::ReadJournal(ReadJournal { units: vec![unit()], ..ReadJournal::default() }),
        Action::InspectUnits(UnitNames { names: vec![unit()] }),
        Action::RunHooks(RunHooks { point: text(), node_name: "a".into() }),
        Action::StartService(StartService { unit: unit(), is_reloaded: false }),
        Action::StopNode(Service { unit: unit() }),
        Action::PrepareStorage(PrepareStorage { device: text() }),
        Action::OrderUnits(OrderUnits { restart: vec![unit()], launch: Vec::new() }),
        Action::OrderUnits(OrderUnits { restart: Vec::new(), launch: vec![unit()] }),
    ];
    states.into_iter().map(Action::Ensure).chain(actions).collect()
}

#[tokio::test]
async fn no_text_becomes_a_flag_another_path_or_a_new_line() {
    let forwarding = ("/proc/sys/net/ipv4/ip_forward", "0");
    let mut machine =
        Machine::with_files(&[("/sys/fs/selinux/enforce", "1"), ("/etc/open", "B=\"never closed\n"), forwarding]);
    let two_lines = || "1\nB=2".to_string();
    let lines = [("/etc/a".into(), Lines { lines: vec![two_lines()] })].into();
    let sysctls = [("net.ipv4.ip_forward".into(), two_lines())].into();
    let values = [
        (environment("/etc/a", "A", &two_lines()), "not one line"),
        (environment("/etc/open", "A", "a b"), "never closes"),
        (Action::Ensure(HostState { lines, ..HostState::default() }), "one line"),
        (Action::Ensure(HostState { sysctls, ..HostState::default() }), "one line"),
    ];
    let names = ["--flag", "/etc/../root/a", "/etc/a\nb", "a\x1b[2J"].into_iter().flat_map(naming);

    let files = |machine: &Machine| {
        let mut files = machine.root.snapshot();
        files.retain(|path, _| !path.starts_with(machine.root.path("/var")));
        files
    };
    let before = files(&machine);
    for (action, why) in names.map(|action| (action, "is not a valid")).chain(values) {
        let fault = fault(&machine.send(command(action.clone())).await);
        assert!(fault.contains(why), "{action:?}: {fault}");
    }
    assert_eq!((files(&machine), machine.programs.orders()), (before, Vec::new()));
}
