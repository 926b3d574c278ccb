use std::collections::BTreeSet;

use okdctl_proto::{token, v1::*};

use crate::{puppet::*, support::*};

/// They change nothing that the controller decides by. Any other call must leave its mark below.
const UNRECORDED: [&str; 11] = [
    "AgentLink/Attach",
    "Operator/Explain",
    "Operator/GetAuthority",
    "Operator/ListAudit",
    "Operator/ListNodes",
    "Operator/ListOperations",
    "Operator/ListTokens",
    "Operator/ListUsers",
    "Operator/Logs",
    "Operator/ReportSpans",
    "Operator/Watch",
];

#[tokio::test]
async fn every_change_is_on_record_with_who_asked_also_after_a_crash() {
    let controller = Controller::start();
    let party = controller.user("olga", "admin").await;
    let mut olga = controller.operator(&party);

    let token = olga.create_token(TokenSpec::default()).await.unwrap().into_inner().token;
    let token_id = token::id_of(&token).unwrap();
    controller.enrol(&controller.newcomer(), &token, facts("by-token")).await.unwrap();
    olga.revoke_token(Name { name: token.clone() }).await.unwrap();
    assert_refused(controller.enrol(&controller.newcomer(), "", facts("by-hand")).await, "approve");
    olga.approve_agents(named("by-hand")).await.unwrap();
    let set = [("rack".into(), "a".into())].into();
    olga.label_agents(LabelRequest { selection: Some(named("by-hand")), set, remove: Vec::new() }).await.unwrap();
    olga.support(named("by-hand")).await.unwrap();
    olga.revoke_agents(named("by-hand")).await.unwrap();

    let csr_pem = controller.newcomer().csr();
    olga.create_user(UserSpec { name: "vera".into(), role: "viewer".into(), ttl_ms: 60_000, csr_pem }).await.unwrap();
    olga.revoke_user(Name { name: "vera".into() }).await.unwrap();

    // Refused while its host is unknown, and then held open by a host that does not answer.
    let request = install(&controller, "mute");
    let operation = olga.start(request.clone()).await.unwrap().into_inner().operation;
    read_all(olga.watch(WatchRequest { operation: operation.clone(), follow: true }).await.unwrap().into_inner()).await;
    let mut mute = Puppet::attach(&controller, facts("mute")).await;
    let retry = RetryRequest { operation: operation.clone(), secrets: request.secrets };
    eventually(async { while olga.retry(retry.clone()).await.unwrap().into_inner().attached {} }).await;
    mute.next_command().await;
    olga.cancel(Name { name: operation.clone() }).await.unwrap();

    olga.rotate_authority(Empty {}).await.unwrap();
    let renewed = olga.renew_user(RenewRequest { csr_pem: party.csr() }).await.unwrap().into_inner();
    let authority = olga.retire_authority(RetireRequest { force: true }).await.unwrap().into_inner().id;

    let controller = controller.restart();
    let party = Party { certificate: Some(renewed.certificate_pem), ca: renewed.ca_pem, ..party };
    let audit =
        controller.operator(&party).list_audit(ListOperationsRequest { limit: 100 }).await.unwrap().into_inner();
    let expected = [
        ("Operator/CreateToken", "olga", "create token", token_id),
        ("Enrollment/Enroll", &format!("token {token_id}"), "enrol", "by-token"),
        ("Operator/RevokeToken", "olga", "revoke token", token_id),
        ("Operator/ApproveAgents", "olga", "enrol", "by-hand"),
        ("Operator/LabelAgents", "olga", "label", "by-hand"),
        ("Operator/Support", "olga", "collect support bundle", "by-hand"),
        ("Operator/RevokeAgents", "olga", "revoke", "by-hand"),
        ("Operator/CreateUser", "olga", "create user", "vera"),
        ("Operator/RevokeUser", "olga", "revoke user", "vera"),
        ("Operator/Start", "olga", "start install", &operation),
        ("Operator/Retry", "olga", "retry install", &operation),
        ("Operator/Cancel", "olga", "cancel", &operation),
        ("Operator/RotateAuthority", "olga", "rotate CA", &authority),
        ("Operator/RenewUser", "olga", "renew user", "olga"),
        ("Operator/RetireAuthority", "olga", "retire previous CA", &authority),
    ];
    for (call, who, action, subject) in expected {
        let is_it = |entry: &&AuditEntry| entry.who == who && entry.action == action && entry.subject.contains(subject);
        assert_eq!(audit.entries.iter().filter(is_it).count(), 1, "{call}: {audit:#?}");
    }
    let judged: BTreeSet<_> = expected.iter().map(|(call, ..)| *call).chain(UNRECORDED).map(String::from).collect();
    assert_eq!(judged, every_call());
}
