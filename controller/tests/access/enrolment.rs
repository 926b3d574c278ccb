use futures::future::join_all;
use okdctl_proto::{token, v1::*};

use crate::support::*;

#[tokio::test]
async fn a_token_admits_only_within_its_limits() {
    let controller = Controller::start();
    let enrol = async |token: &str, name: &str| controller.enrol(&controller.newcomer(), token, facts(name)).await;

    assert_refused(
        enrol(&controller.token(TokenSpec { ttl_ms: Some(0), ..TokenSpec::default() }).await, "a").await,
        "expired",
    );
    assert_refused(controller.enrol(&controller.admin_party(), "", facts("a")).await, "a user's");
    let revoked = controller.token(TokenSpec::default()).await;
    assert_refused(enrol(&format!("{revoked}x"), "a").await, "unknown");
    controller.admin().revoke_token(Name { name: token::id_of(&revoked).unwrap().into() }).await.unwrap();
    assert_refused(enrol(&revoked, "a").await, "revoked");

    let grant =
        Grant { name_pattern: "w-?.*".into(), labels: [("rack".into(), "a".into())].into(), ..Grant::default() };
    let narrow = controller.token(TokenSpec { uses: Some(1), grant: Some(grant), ..TokenSpec::default() }).await;
    assert_refused(enrol(&narrow, "w-10.test").await, "this name");
    let admitted = enrol(&format!("{narrow}\r\n"), "W-1.test").await.unwrap();
    assert_refused(enrol(&narrow, "w-2.test").await, "spent");
    controller.enrol(&admitted, &narrow, facts("w-1.test")).await.expect("a known key renews, whatever its token");

    let selection = Some(Selection { selector: "rack=a".into(), ..Selection::default() });
    let mut lists =
        controller.admin().list_nodes(ListNodesRequest { selection, watch: false }).await.unwrap().into_inner();
    assert_eq!(
        lists.message().await.unwrap().unwrap().nodes.iter().map(|node| &*node.name).collect::<Vec<_>>(),
        ["w-1.test"]
    );
    let tokens = controller.admin().list_tokens(Empty {}).await.unwrap().into_inner().tokens;
    assert_eq!(tokens.iter().map(|token| token.used).sum::<u32>(), 1);
    let (stored, secret) = (controller.stored(), narrow.rsplit('.').next().unwrap());
    assert!(stored.contains(token::id_of(&narrow).unwrap()) && !stored.contains(secret));

    let metrics = controller.http("/metrics");
    for line in [
        "okdctl_enrolments_refused_total{reason=\"spent\"} 1",
        "okdctl_agents{state=\"offline\"} 1",
        "expiry_timestamp_seconds{kind=\"ca\"}",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    assert!(
        controller.http("/healthz").starts_with("HTTP/1.1 200")
            && controller.http("/readyz").starts_with("HTTP/1.1 503")
    );
}

#[tokio::test]
async fn a_raced_token_admits_as_many_as_it_says_also_across_a_crash() {
    let controller = Controller::start();
    let token = controller.token(TokenSpec { uses: Some(3), ..TokenSpec::default() }).await;
    let parties: Vec<_> = (0..20).map(|_| controller.newcomer()).collect();
    let results = join_all(parties.iter().map(|party| controller.enrol(party, &token, facts("racer")))).await;
    assert_eq!(results.iter().flatten().count(), 3);

    let controller = controller.restart();
    assert_refused(controller.enrol(&controller.newcomer(), &token, facts("late")).await, "spent");
    assert_eq!(controller.nodes().await.len(), 3);
}

#[tokio::test]
async fn an_agent_without_a_token_waits_in_a_bounded_queue() {
    let controller = Controller::start();
    let waiting = controller.newcomer();
    assert_refused(controller.enrol(&waiting, "", facts("polite")).await, "okdctl agent approve");
    assert_eq!(controller.nodes().await, ["polite:pending"]);
    for _ in 1..32 {
        assert_refused(controller.enrol(&controller.newcomer(), "", facts("crowd")).await, "okdctl agent approve");
    }
    assert_refused(controller.enrol(&controller.newcomer(), "", facts("crowd")).await, "is full");
    assert!(!controller.stored().contains("crowd"));

    assert_refused(controller.admin().approve_agents(named("crowd")).await, "could be any of");
    controller.admin().approve_agents(named("polite")).await.unwrap();
    let _stream = controller
        .attach(&controller.enrol(&waiting, "", facts("polite")).await.unwrap(), facts("polite"))
        .await
        .unwrap();
    assert!(controller.nodes().await.contains(&"polite:online".into()));
}

#[tokio::test]
async fn other_hardware_with_the_same_key_is_quarantined_even_while_the_original_is_away() {
    let controller = Controller::start();
    let machine = |name: &str| Facts { system_uuid: format!("uuid-{name}"), ..facts(name) };
    let party = controller.agent(machine("original")).await;
    assert_refused(controller.attach(&party, machine("copy")).await, "quarantined");
    let _stream = controller.attach(&party, machine("original")).await.unwrap();
    assert_eq!(controller.nodes().await, ["copy:quarantined", "original:online"]);
}

#[tokio::test]
async fn a_stream_that_no_longer_answers_gives_way_to_the_next_boot() {
    let controller = Controller::start();
    let party = controller.agent(facts("cut")).await;
    let half_open = controller.attach(&party, facts("cut")).await.unwrap();
    let _next = controller.attach(&party, Facts { boot_id: "next".into(), ..facts("cut") }).await.unwrap();
    assert_ends(half_open).await;
    assert_eq!(controller.nodes().await, ["cut:online"]);
}
