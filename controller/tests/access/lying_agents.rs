use okdctl_proto::v1::{outcome::Answer, *};

use crate::{puppet::*, support::*};

const HOSTILE: &str = "../../x\n\u{1b}[2J\u{9b}\u{202e}\0";

fn is_harmless(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() || c == '\u{202e}')
}

#[tokio::test]
async fn an_agent_cannot_answer_for_another_even_with_its_commands_id() {
    let controller = Controller::start();
    let (mut honest, liar) =
        (Puppet::attach(&controller, facts("honest")).await, Puppet::attach(&controller, facts("liar")).await);
    let logs = controller.admin().logs(logs_of("honest")).await.unwrap().into_inner();
    let command = honest.next_command().await;

    liar.output(&command, vec!["forged".into()]).await;
    liar.end(&command, Some(Answer::Fault(Fault::default()))).await;
    liar.be_heard_as(&controller, "heard").await;
    honest.output(&command, vec!["genuine".into()]).await;
    honest.end(&command, None).await;
    assert_eq!(read_all(logs).await, [Lines { lines: vec!["genuine".into()] }]);
}

#[tokio::test]
async fn a_hosts_name_and_addresses_are_harmless_however_they_arrive() {
    let controller = Controller::start();
    let hostile = |name: &str| Facts {
        addresses: vec![format!("10.0.0.1{HOSTILE}"), "10.0.0.2".into()],
        ..facts(&format!("{name}{HOSTILE}{}", "x".repeat(4000)))
    };
    assert_refused(controller.enrol(&controller.newcomer(), "", hostile("waiting")).await, "approve");
    controller.agent(hostile("enrolled")).await;
    let party = controller.agent(facts("a")).await;
    let _stream = controller.attach(&party, Facts { kubelet_node_name: HOSTILE.into(), ..hostile("b") }).await.unwrap();
    let mut renamed = Puppet::attach(&controller, facts("c")).await;
    let logs = controller.admin().logs(logs_of("c")).await.unwrap().into_inner();
    let command = renamed.next_command().await;
    renamed.end(&command, Some(Answer::Facts(hostile("answered")))).await;
    read_all(logs).await;

    let lists = read_all(controller.admin().list_nodes(ListNodesRequest::default()).await.unwrap().into_inner()).await;
    assert_eq!(lists[0].nodes.len(), 4);
    for node in &lists[0].nodes {
        assert!(node.name.contains("[2j") && is_harmless(&node.name) && node.name.len() < 300, "{:?}", node.name);
        assert_eq!(node.facts.as_ref().unwrap().addresses, ["10.0.0.2"]);
    }
}

#[tokio::test]
async fn a_bundle_takes_no_path_and_no_escape_from_its_node() {
    let controller = Controller::start();
    let hostile = Facts { addresses: vec!["10.0.0.1".into()], os_name: HOSTILE.into(), ..facts(HOSTILE) };
    let puppet = Puppet::attach(&controller, hostile.clone()).await;
    tokio::spawn(puppet.serve_bundle(hostile, HOSTILE, vec![vec![HOSTILE.into()]]));

    let files = read_all(controller.admin().support(named("10.0.0.1")).await.unwrap().into_inner()).await;
    for SupportFile { path, content } in &files {
        assert!(path.starts_with("node-") && !path.contains("..") && is_harmless(path), "{path:?}");
        assert!(content.split('\n').all(is_harmless), "{path}: {content:?}");
    }
    let content = |name| &files.iter().find(|file| file.path.ends_with(name)).expect(name).content;
    assert_eq!(content("/journal/kubelet.service.log"), "../../x\n\\u{1b}[2J\\u{9b}\\u{202e}\\u{0}\n");
    assert_eq!(serde_json::from_str::<serde_json::Value>(content("/agent.json")).unwrap()["facts"]["os_name"], HOSTILE);
}

#[tokio::test]
async fn a_users_text_is_refused_before_it_is_stored() {
    let controller = Controller::start();
    controller.agent(facts("a")).await;
    let mut admin = controller.admin();
    for text in ["--flag", "a\nb", "a\u{1b}[2J", "../a"] {
        let label = |key: &str, value: &str| [(key.to_string(), value.to_string())].into();
        for set in [label(text, "a"), label("a", text)] {
            let request = LabelRequest { selection: Some(named("a")), set, remove: Vec::new() };
            assert_refused(admin.label_agents(request).await, "not a valid label");
        }
        let grant = Some(Grant { labels: label("a", text), ..Grant::default() });
        assert_refused(admin.create_token(TokenSpec { grant, ..TokenSpec::default() }).await, "not a valid label");
        assert_refused(
            admin.create_user(UserSpec { name: text.into(), ..UserSpec::default() }).await,
            "not a valid name",
        );

        let (join, valid) = (Join::default, install(&controller, "a"));
        let Some(spec::Work::Install(options)) = valid.spec.clone().unwrap().work else { unreachable!() };
        for work in [
            spec::Work::Join(Join { pool: text.into(), ..join() }),
            spec::Work::Join(Join { labels: label("a", text), ..join() }),
            spec::Work::Join(Join { taints: vec![format!("{text}:NoSchedule")], ..join() }),
            spec::Work::Install(Install { release_image: text.into(), ..options.clone() }),
            spec::Work::Install(Install { pause_image: text.into(), ..options.clone() }),
            spec::Work::Install(Install { storage_device: text.into(), ..options.clone() }),
            spec::Work::Install(Install { exclude_services: vec![format!("{text}.service")], ..options }),
        ] {
            let spec = Some(Spec { work: Some(work), ..Spec::default() });
            assert_refused(admin.start(StartRequest { spec, ..valid.clone() }).await, "not a valid");
        }
        let spec = valid.spec.clone().map(|spec| Spec { profile: text.into(), ..spec });
        assert_refused(admin.start(StartRequest { spec, ..valid }).await, "not a valid name");
    }
}
