//! Each of the controller's limits in `docs/limits.md`, from just past it. The figures are the manual's.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use futures::future::select_all;
use okdctl_proto::{
    tls,
    v1::{enrollment_client::EnrollmentClient, *},
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::AsyncReadExt,
    net::{TcpSocket, TcpStream},
};
use tokio_rustls::TlsConnector;

use crate::{puppet::*, support::*};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

fn loopback(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, last)
}

async fn dial(controller: &Controller, from: Ipv4Addr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from((from, 0))).unwrap();
    socket.connect(controller.address.to_string().parse().unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_message_is_as_large_as_its_sender_is_trusted() {
    let controller = Controller::start();
    let enrol = async |token: usize, name: usize| {
        controller.enrol(&controller.newcomer(), &"a".repeat(token), facts(&"a".repeat(name))).await
    };
    assert_refused(enrol(63 * KIB, 1).await, "unknown");
    assert_refused(enrol(64 * KIB, 1).await, "the limit is: 65536 bytes");
    assert_refused(enrol(0, 8 * KIB).await, "over 8 KiB");

    let viewer = controller.user("vera", "viewer").await;
    let explain = async |bytes| controller.operator(&viewer).explain(Name { name: "a".repeat(bytes) }).await;
    assert_refused(explain(64 * KIB).await, "the limit is: 65536 bytes");
    assert_refused(explain(63 * KIB).await, "no agent is called");

    let spans = |bytes| Spans { spans: vec![Span { name: "a".repeat(bytes), ..Span::default() }] };
    controller.admin().report_spans(spans(64 * MIB)).await.unwrap();
    assert_refused(controller.admin().report_spans(spans(65 * MIB)).await, "the limit is: 68157440 bytes");

    let mut puppet = Puppet::attach(&controller, facts("a")).await;
    puppet.output(&Command::default(), vec!["a".repeat(4 * MIB - KIB)]).await;
    puppet.be_heard_as(&controller, "heard").await;
    puppet.output(&Command::default(), vec!["a".repeat(4 * MIB)]).await;
    let end = eventually(async {
        while puppet.incoming.message().await?.is_some() {}
        Ok(())
    });
    assert_refused(end.await, "the limit is: 4194304 bytes");
}

#[tokio::test]
async fn a_request_names_at_most_a_hundred_thousand_nodes() {
    let controller = Controller::start();
    let selection = Some(Selection { targets: vec![Target::default(); 100_001], ..Selection::default() });
    assert_refused(controller.admin().list_nodes(ListNodesRequest { selection, watch: false }).await, "at most 100000");
}

#[tokio::test]
async fn the_queue_for_approval_is_bounded_over_all_addresses_and_keeps_no_token_holder_out() {
    let controller = Controller::start();
    let party = controller.newcomer();
    for last in 2..=10 {
        let channel = controller.endpoint(&party).local_address(Some(loopback(last).into())).connect_lazy();
        for _ in 0..32 {
            let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
            let request = EnrollRequest { csr_pem: Party { key, ..party.clone() }.csr(), ..EnrollRequest::default() };
            let answer = EnrollmentClient::new(channel.clone()).enroll(request).await;
            assert_refused(answer, if last < 10 { "agent approve" } else { "is full" });
        }
    }
    controller.agent(facts("invited")).await;
    assert_eq!(controller.nodes().await.len(), 256 + 1);
}

#[tokio::test]
async fn silent_connections_are_bounded_leave_room_for_others_and_end() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, most_files) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most_files, most_files).unwrap();
    let controller = Controller::start();
    let (mut admin, mut sockets) = (controller.admin(), Vec::new());
    for last in 2..18 {
        for _ in 0..256 {
            sockets.push(dial(&controller, loopback(last)).await);
            // Its answer shows that the controller has accepted all before it, so the kernel's queue never fills.
            if sockets.len() % 512 == 1 {
                controller.nodes().await;
            }
        }
        assert_eq!(dial(&controller, loopback(last)).await.read(&mut [0]).await.unwrap(), 0);
        admin.list_tokens(Empty {}).await.expect("a connection with a known key goes on");
    }
    assert_eq!(dial(&controller, loopback(18)).await.read(&mut [0]).await.unwrap(), 0);
    assert!(sockets.last().unwrap().try_read(&mut [0]).is_err(), "one was closed while an earlier one still waits");

    assert_eq!(eventually(sockets.last_mut().unwrap().read(&mut [0])).await.unwrap(), 0);
    assert!(controller.nodes().await.is_empty());
}

#[tokio::test]
async fn a_stranger_cannot_stay_past_the_handshake_either() {
    let controller = Controller::start();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(controller.newcomer().ca.as_bytes()).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions().unwrap();
    let connector = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    let name = tls::CONTROLLER_NAME.try_into().unwrap();
    let mut stream = connector.connect(name, dial(&controller, loopback(1)).await).await.unwrap();
    let end = eventually(stream.read_to_end(&mut Vec::new())).await;
    assert_eq!(end.unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn a_known_key_is_told_when_it_has_too_many_connections() {
    let controller = Controller::start();
    let (agent, viewer) = (controller.agent(facts("a")).await, controller.user("vera", "viewer").await);
    for (party, most) in [(agent, 16), (viewer, 256)] {
        let mut held = Vec::new();
        for _ in 0..most {
            let mut client = controller.operator(&party);
            assert_refused(client.list_tokens(Empty {}).await, "may not make this call");
            held.push(client);
        }
        assert_refused(
            controller.operator(&party).list_tokens(Empty {}).await,
            &format!("limit of {most} connections"),
        );
    }
}

#[tokio::test]
async fn a_viewer_cannot_bury_an_agent_in_questions() {
    let controller = Controller::start();
    let (_mute, viewer) = (Puppet::attach(&controller, facts("a")).await, controller.user("vera", "viewer").await);
    let explain = async |_| controller.operator(&viewer).explain(Name { name: "a".into() }).await;
    let (first, ..) = select_all((0..17).map(explain).map(Box::pin)).await;
    assert_refused(first, "limit of 16 diagnoses");
}

#[tokio::test]
async fn a_step_keeps_300_short_lines_of_progress() {
    let controller = Controller::start();
    let mut puppet = Puppet::attach(&controller, facts("a")).await;
    let operation = controller.admin().start(install(&controller, "a")).await.unwrap().into_inner().operation;
    let command = puppet.next_command().await;
    for batch in 0..4 {
        puppet.output(&command, (0..100).map(|line| format!("{batch} {line} {}", "a".repeat(KIB))).collect()).await;
    }
    puppet.end(&command, Some(outcome::Answer::Facts(facts("a")))).await;
    puppet.next_command().await;

    let events = controller.admin().watch(WatchRequest { operation, follow: false }).await.unwrap().into_inner();
    let lengths = read_all(events).await.into_iter().filter_map(|event| match event.body {
        Some(event::Body::Progress(progress)) => Some(progress.text.len()),
        _ => None,
    });
    assert_eq!(lengths.collect::<Vec<_>>(), [400; 300]);
}

#[tokio::test]
async fn an_agents_output_is_cut_whatever_the_agent_does() {
    let controller = Controller::start();
    let mut puppet = Puppet::attach(&controller, facts("a")).await;
    let logs = controller.admin().logs(logs_of("a")).await.unwrap().into_inner();
    let command = puppet.next_command().await;
    puppet.output(&command, vec![String::new(); 257]).await;
    puppet.output(&command, vec![format!("a{}", "é".repeat(4 * KIB))]).await;
    puppet.end(&command, None).await;
    let batches = read_all(logs).await;
    assert_eq!((batches[0].lines.len(), batches[1].lines[0].len()), (256, 8 * KIB - 1));

    tokio::spawn(puppet.serve_bundle(facts("a"), "a.service", vec![vec!["a".into(); 256]; 40]));
    let files = read_all(controller.admin().support(named("a")).await.unwrap().into_inner()).await;
    assert_eq!(files.last().unwrap().content.lines().count(), 10_000);
}

#[tokio::test]
async fn a_journal_of_long_lines_ends_at_its_size() {
    let controller = Controller::start();
    let mut puppet = Puppet::attach(&controller, facts("a")).await;
    tokio::spawn(async move {
        loop {
            let command = puppet.next_command().await;
            if matches!(&command.action, Some(command::Action::ReadJournal(read)) if read.previous_boot) {
                for _ in 0..3 {
                    puppet.output(&command, vec!["a".repeat(8 * KIB); 256]).await;
                }
            }
            puppet.end(&command, Some(outcome::Answer::Facts(facts("a")))).await;
        }
    });
    let mut admin = controller.admin().max_decoding_message_size(usize::MAX);
    let files = read_all(admin.support(named("a")).await.unwrap().into_inner()).await;
    assert_eq!(files.last().unwrap().content.lines().count(), 4 * MIB / (8 * KIB));
}
