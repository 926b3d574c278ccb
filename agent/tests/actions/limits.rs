//! The agent's limits in `docs/limits.md`, from just past them.

use std::sync::Arc;

use okdctl_proto::{
    limits::AGENT_MESSAGE_BYTES,
    tls,
    v1::{Command, ConfigSource, Endpoint, FileState, HostState, command::Action, config_source::Source},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

use crate::support::{Machine, command, fault};

#[tokio::test]
async fn a_served_config_that_never_ends_is_refused() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_string()]).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], own.signing_key.serialize_der().try_into().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/config/worker", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let socket = listener.accept().await.unwrap().0;
        let mut stream = TlsAcceptor::from(Arc::new(config.unwrap())).accept(socket).await.unwrap();
        stream.read_u8().await.unwrap();
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        while stream.write_all(&[b' '; 1 << 16]).await.is_ok() {}
    });

    let source = Some(Source::Server(Endpoint { url, ca_pem: own.cert.pem(), ..Endpoint::default() }));
    let fault = fault(&Machine::with_files(&[]).send(command(Action::FetchConfig(ConfigSource { source }))).await);
    assert!(fault.contains("larger than the limit of 64 MiB"), "{fault}");
}

#[tokio::test]
async fn diffs_past_their_limit_are_left_out_and_their_changes_are_not() {
    let file = FileState { content: "a".repeat(240 * 1024), ..FileState::default() };
    let files = (1..=9).map(|number| (format!("/etc/{number}"), file.clone())).collect();
    let dry_run = Command { check_only: true, ..command(Action::Ensure(HostState { files, ..HostState::default() })) };
    let changes = Machine::with_files(&[]).send(dry_run).await.changes;
    let is_left_out: Vec<_> = changes.iter().map(|change| change.diff.contains("over their limit")).collect();
    assert_eq!(is_left_out, [&[false; 8][..], &[true]].concat());
}

#[tokio::test]
async fn changes_past_their_limit_are_counted_so_that_the_outcome_fits_a_message() {
    const COUNT: usize = 5000;
    let folder = vec!["a".repeat(200); 4].join("/");
    let files = (0..COUNT).map(|number| (format!("/etc/{folder}/{number}"), FileState::default())).collect();
    let dry_run = Command { check_only: true, ..command(Action::Ensure(HostState { files, ..HostState::default() })) };
    let outcome = Machine::with_files(&[]).send(dry_run).await;
    let (rest, listed) = outcome.changes.split_last().unwrap();
    assert_eq!((&*rest.kind, &rest.target), ("more", &format!("{} changes", COUNT - listed.len())));
    assert!(listed.len() > 1000 && serde_json::to_vec(&outcome).unwrap().len() < AGENT_MESSAGE_BYTES);
}
