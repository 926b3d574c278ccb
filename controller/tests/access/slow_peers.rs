//! One peer that never reads, or never stops writing, takes nothing from the others and fills no queue.

use okdctl_proto::v1::{agent_message::Body, operator_client::OperatorClient, *};
use tonic::transport::Channel;

use crate::{puppet::*, support::*};

/// The controller can send it one KiB that it has not read.
fn stalling_admin(controller: &Controller) -> OperatorClient<Channel> {
    OperatorClient::new(controller.endpoint(&controller.admin_party()).initial_stream_window_size(1024).connect_lazy())
}

#[tokio::test]
async fn a_watcher_that_does_not_read_holds_up_nobody_and_later_gets_the_present() {
    let controller = Controller::start();
    controller.agent(Facts { os_name: "a".repeat(7000), ..facts("a") }).await;
    let request = ListNodesRequest { selection: None, watch: true };
    let mut stalled = stalling_admin(&controller).list_nodes(request.clone()).await.unwrap().into_inner();
    let mut reading = controller.admin().list_nodes(request).await.unwrap().into_inner();
    reading.message().await.unwrap();

    let round_of = |list: Option<NodeList>| list.unwrap().nodes[0].labels.get("round").cloned();
    for round in 1..=10 {
        let set = [("round".into(), round.to_string())].into();
        let request = LabelRequest { selection: Some(named("a")), set, remove: Vec::new() };
        controller.admin().label_agents(request).await.unwrap();
        assert_eq!(round_of(eventually(reading.message()).await.unwrap()), Some(round.to_string()));
    }
    let mut stale = 0;
    while round_of(eventually(stalled.message()).await.unwrap()).as_deref() != Some("10") {
        stale += 1;
    }
    assert!(stale <= 3, "{stale} lists were kept for it");
}

#[tokio::test]
async fn an_agent_that_floods_a_reader_who_does_not_read_holds_up_nobody() {
    let controller = Controller::start();
    let (mut flooder, mut quiet) =
        (Puppet::attach(&controller, facts("flooder")).await, Puppet::attach(&controller, facts("quiet")).await);
    let stalled = stalling_admin(&controller).logs(logs_of("flooder")).await.unwrap().into_inner();
    let flooded = flooder.next_command().await;
    let flood = async |batches: usize| {
        for batch in 0..batches {
            flooder.output(&flooded, vec!["a".repeat(2048)]).await;
            flooder.say(Body::Hello(facts(&format!("flooder-{batch}")))).await;
        }
    };
    flood(1000).await;

    let others = async {
        let logs = controller.admin().logs(logs_of("quiet")).await.unwrap().into_inner();
        let command = quiet.next_command().await;
        quiet.output(&command, vec!["heard".into()]).await;
        quiet.end(&command, None).await;
        controller.agent(facts("newcomer")).await;
        read_all(logs).await
    };
    tokio::select! {
        () = flood(usize::MAX) => unreachable!(),
        logs = eventually(others) => assert_eq!(logs, [Lines { lines: vec!["heard".into()] }]),
    }

    flooder.end(&flooded, None).await;
    flooder.be_heard_as(&controller, "done").await;
    let kept = read_all(stalled).await.len();
    assert!((1..100).contains(&kept), "{kept} batches were kept for it");
}
