use std::{collections::BTreeSet, sync::Arc};

use okdctl_proto::{
    tls,
    v1::{enrollment_client::EnrollmentClient, *},
};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status, client::Grpc, transport::Channel};

use crate::support::*;

/// How an empty message fares. `None` if it gets as far as the method itself.
async fn refusal(channel: Channel, call: &str) -> Option<Status> {
    let mut client = Grpc::new(channel);
    let answer = async {
        client.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let codec = tonic_prost::ProstCodec::<Empty, Empty>::default();
        client
            .server_streaming(tonic::Request::new(Empty {}), format!("/okdctl.v1.{call}").parse().unwrap(), codec)
            .await
    };
    answer.await.err().filter(|status| {
        !matches!(status.code(), Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition)
            && !status.message().contains("renews only")
    })
}

#[tokio::test]
async fn every_call_is_open_to_exactly_its_roles() {
    let (controller, other) = (Controller::start(), Controller::start());
    let (viewer, revoked_user) = (controller.user("vera", "viewer").await, controller.user("gone", "admin").await);
    let (agent, revoked_agent) = (controller.agent(facts("a")).await, controller.agent(facts("gone")).await);
    controller.admin().revoke_user(Name { name: "gone".into() }).await.unwrap();
    controller.admin().revoke_agents(named("gone")).await.unwrap();
    // With the very key that this controller knows as an admin's.
    let admin = controller.admin_party();
    let spec = UserSpec { name: "admin".into(), role: "admin".into(), ttl_ms: 3_600_000, csr_pem: admin.csr() };
    let certificate = Some(other.admin().create_user(spec).await.unwrap().into_inner().certificate_pem);
    let foreign = Party { certificate, ..admin.clone() };

    let all = every_call();
    let (enrol, attach) = ("Enrollment/Enroll", "AgentLink/Attach");
    let operator = all.iter().map(String::as_str).filter(|call| call.starts_with("Operator/"));
    let reading = ["ListNodes", "ListOperations", "Watch", "Explain", "GetAuthority", "RenewUser"]
        .map(|method| format!("Operator/{method}"));
    for (who, party, expected, code) in [
        ("no certificate", controller.newcomer(), BTreeSet::from([enrol]), Some(Code::Unauthenticated)),
        ("a revoked user", revoked_user, [enrol].into(), Some(Code::Unauthenticated)),
        ("a revoked agent", revoked_agent, [enrol].into(), Some(Code::Unauthenticated)),
        // The handshake fails, so the controller gives no status.
        ("another CA's admin", foreign, [].into(), None),
        ("an agent", agent, [enrol, attach].into(), Some(Code::PermissionDenied)),
        ("a viewer", viewer, reading.iter().map(String::as_str).chain([enrol]).collect(), Some(Code::PermissionDenied)),
        ("an admin", admin, operator.chain([enrol]).collect(), Some(Code::PermissionDenied)),
    ] {
        let mut open = BTreeSet::new();
        for call in &all {
            match refusal(controller.channel(&party), call).await {
                Some(status) => assert!(code.is_none_or(|code| code == status.code()), "{who}, {call}: {status}"),
                None => _ = open.insert(&**call),
            }
        }
        assert_eq!(open, expected, "{who}");
    }
}

#[tokio::test]
async fn a_false_controller_is_not_told_the_token() {
    let (genuine, impostor) = (Controller::start(), Controller::start());
    assert_refused(impostor.enrol(&genuine.newcomer(), "okd1.a.b", facts("a")).await, "UnknownIssuer");
    assert!(!impostor.http("/metrics").contains("reason="));
}

#[tokio::test]
async fn an_agents_certificate_cannot_pose_as_the_controller_whatever_it_asked_for() {
    let controller = Controller::start();
    let party = controller.newcomer();
    let mut wish = CertificateParams::new([tls::CONTROLLER_NAME.to_string()]).unwrap();
    wish.distinguished_name.push(DnType::CommonName, tls::CONTROLLER_NAME);
    wish.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::from_pem(&party.key).unwrap();
    let request = EnrollRequest {
        csr_pem: wish.serialize_request(&key).unwrap().pem().unwrap(),
        token: controller.token(TokenSpec::default()).await,
        facts: Some(facts(tls::CONTROLLER_NAME)),
    };
    let issued = EnrollmentClient::new(controller.channel(&party)).enroll(request).await.unwrap().into_inner();
    let chain = vec![CertificateDer::from_pem_slice(issued.certificate_pem.as_bytes()).unwrap()];
    let config = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions().unwrap();
    let config = config.with_no_client_auth().with_single_cert(chain, key.serialize_der().try_into().unwrap()).unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint =
        tls::endpoint(&listener.local_addr().unwrap().to_string().parse().unwrap(), &party.ca, None).unwrap();
    let pose = async { TlsAcceptor::from(Arc::new(config)).accept(listener.accept().await.unwrap().0).await };
    let (posed, dialled) = tokio::join!(pose, endpoint.connect());
    assert!(posed.is_err());
    assert_refused(dialled.map_err(|error| Status::from_error(error.into())), "invalid peer certificate");
}

#[tokio::test]
async fn revoking_cuts_open_streams_and_outlasts_a_crash() {
    let controller = Controller::start();
    let (user, agent) = (controller.user("olga", "admin").await, controller.agent(facts("a")).await);
    let watch = controller
        .operator(&user)
        .list_nodes(ListNodesRequest { selection: None, watch: true })
        .await
        .unwrap()
        .into_inner();
    let stream = controller.attach(&agent, facts("a")).await.unwrap();

    controller.operator(&user).revoke_agents(named("a")).await.unwrap();
    assert_ends(stream).await;
    assert_refused(controller.operator(&user).revoke_user(Name { name: "olga".into() }).await, "you are using");
    controller.admin().revoke_user(Name { name: "olga".into() }).await.unwrap();
    assert_ends(watch).await;

    let controller = controller.restart();
    assert_refused(
        controller.enrol(&agent, &controller.token(TokenSpec::default()).await, facts("a")).await,
        "revoked",
    );
    assert_refused(controller.operator(&user).list_tokens(Empty {}).await, "revoked");
}

#[tokio::test]
async fn a_users_time_ends_on_an_open_connection_too() {
    let controller = Controller::start();
    let party = controller.newcomer();
    let spec = UserSpec { name: "brief".into(), role: "admin".into(), ttl_ms: 8000, csr_pem: party.csr() };
    let certificate = Some(controller.admin().create_user(spec).await.unwrap().into_inner().certificate_pem);
    let mut brief = controller.operator(&Party { certificate, ..party });
    assert_ends(brief.list_nodes(ListNodesRequest { selection: None, watch: true }).await.unwrap().into_inner()).await;
    assert!(brief.list_tokens(Empty {}).await.is_err());
}
