//! Accepts connections, and ends each when its caller is revoked or stays a stranger too long.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use okdctl_proto::{
    limits::{AGENT_MESSAGE_BYTES, ENROLL_BYTES, MESSAGE_BYTES},
    text::cut,
    tls::{self, KEEPALIVE},
    v1::{agent_link_server::AgentLinkServer, enrollment_server::EnrollmentServer, operator_server::OperatorServer},
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{NoServerSessionStorage, WebPkiClientVerifier},
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout},
};
use tokio_rustls::TlsAcceptor;
use tonic::{Status, body::Body, codegen::Service, service::Routes};

use super::{
    access::Caller,
    agents::Agents,
    operator::Operators,
    quota::{Quota, Share},
};
use crate::{Controller, fleet::Role};

/// Connections that have shown no known key, in all and from one address. Past these, new ones are closed at once.
const MOST_STRANGERS: usize = 4096;
const MOST_STRANGERS_PER_ADDRESS: usize = 256;
/// For the handshake, and as long again for a stranger's calls.
const STRANGER_TIME: Duration = Duration::from_secs(15);
const MOST_CONNECTIONS_PER_AGENT: usize = 16;
const MOST_CONNECTIONS_PER_VIEWER: usize = 256;
const MACHINE_STREAMS: u32 = 2;
const USER_STREAMS: u32 = 16;
/// A refusal travels in a header, at up to three times its size, and a client drops headers over 16 KiB.
const REFUSAL_BYTES: usize = 4096;
const CERTIFICATE_RENEWAL: Duration = Duration::from_secs(24 * 3600);

/// What every connection shares.
#[derive(Clone)]
struct Gate {
    controller: Arc<Controller>,
    routes: Routes,
    /// These take an installer's files, and so much larger messages.
    admin_routes: Routes,
    quota: Quota,
}

pub async fn serve(controller: &Arc<Controller>, listener: TcpListener) -> Result<()> {
    let quota = Quota::default();
    let routes = |operator_bytes| {
        Routes::new(EnrollmentServer::new(Agents(Arc::clone(controller))).max_decoding_message_size(ENROLL_BYTES))
            .add_service(
                AgentLinkServer::new(Agents(Arc::clone(controller))).max_decoding_message_size(AGENT_MESSAGE_BYTES),
            )
            .add_service(
                OperatorServer::new(Operators(Arc::clone(controller), quota.clone()))
                    .max_decoding_message_size(operator_bytes),
            )
            .prepare()
    };
    let gate = Gate {
        controller: Arc::clone(controller),
        routes: routes(ENROLL_BYTES),
        admin_routes: routes(MESSAGE_BYTES),
        quota,
    };
    let mut authorities = controller.fleet.authority_changes();
    let (mut tls, mut issued) = (acceptor(controller)?, Instant::now());
    let mut warned: Option<Instant> = None;
    loop {
        let (socket, source) = match listener.accept().await {
            Ok((socket, peer)) => (socket, peer.ip().to_canonical()),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        if issued.elapsed() > CERTIFICATE_RENEWAL || authorities.borrow_and_update().has_changed() {
            (tls, issued) = (acceptor(controller)?, Instant::now());
        }
        let shares = || {
            Some([gate.quota.take(source, MOST_STRANGERS_PER_ADDRESS)?, gate.quota.take("strangers", MOST_STRANGERS)?])
        };
        if let Some(shares) = shares() {
            tokio::spawn(connection(gate.clone(), tls.clone(), socket, source, shares));
        } else if warned.is_none_or(|last| last.elapsed() > STRANGER_TIME) {
            tracing::warn!("closed a connection from {source}: too many others have not yet shown a known key");
            warned = Some(Instant::now());
        }
    }
}

fn acceptor(controller: &Controller) -> Result<TlsAcceptor> {
    let authority = controller.fleet.authority();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.trusted_pem().as_bytes()).flatten());
    let clients =
        WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).allow_unauthenticated().build()?;
    let (chain, key) = authority.issue_server(&controller.advertised)?;
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(
            CertificateDer::pem_slice_iter(chain.as_bytes()).flatten().collect(),
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        )?;
    config.alpn_protocols = vec![b"h2".into()];
    // A resumed session would skip the check of the certificate's dates.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

async fn connection(gate: Gate, tls: TlsAcceptor, socket: TcpStream, source: IpAddr, as_stranger: [Share; 2]) {
    // Only speed depends on it.
    let _ = socket.set_nodelay(true);
    let Ok(Ok(stream)) = Box::pin(timeout(STRANGER_TIME, tls.accept(socket))).await else { return };
    let caller =
        Caller::identify(&gate.controller.fleet, stream.get_ref().1.peer_certificates().and_then(<[_]>::first));
    let (revocation, time_left) = (caller.revocation().cloned(), caller.time_left());
    let (holder, most, streams, routes) = match &caller {
        Caller::Stranger => ("nobody", usize::MAX, MACHINE_STREAMS, gate.routes),
        Caller::Agent(agent, _) => (&*agent.id, MOST_CONNECTIONS_PER_AGENT, MACHINE_STREAMS, gate.routes),
        Caller::User(user) if user.record.role == Role::Admin => {
            (&*user.record.id, usize::MAX, USER_STREAMS, gate.admin_routes)
        }
        Caller::User(user) => (&*user.record.id, MOST_CONNECTIONS_PER_VIEWER, USER_STREAMS, gate.routes),
    };
    // One too many is answered, so that its holder learns why, but it has only a stranger's room and time.
    let share = gate.quota.take(holder, most);
    let has_room = share.is_some();
    let service = service_fn(move |mut request: http::Request<Incoming>| {
        let verdict = match has_room {
            true => caller.authorise(request.uri().path()),
            false => Err(Status::resource_exhausted(format!("this key is at its limit of {most} connections"))),
        };
        request.extensions_mut().insert(caller.clone());
        request.extensions_mut().insert(source);
        let mut routes = routes.clone();
        async move {
            match verdict {
                Ok(()) => routes.call(request).await.map(shorten_refusal),
                Err(refusal) => Ok::<_, !>(refusal.into_http()),
            }
        }
    });
    let serving = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .max_concurrent_streams(streams)
        .serve_connection(TokioIo::new(Box::new(stream)), service);
    match revocation.filter(|_| has_room) {
        Some(revoked) => {
            drop(as_stranger);
            revoked.run_until_cancelled(timeout(time_left, serving)).await;
        }
        None => drop(timeout(STRANGER_TIME, serving).await),
    }
}

fn shorten_refusal(response: http::Response<Body>) -> http::Response<Body> {
    match Status::from_header_map(response.headers()).filter(|status| status.message().len() > REFUSAL_BYTES) {
        Some(status) => Status::new(status.code(), format!("{}…", cut(status.message(), REFUSAL_BYTES))).into_http(),
        None => response,
    }
}
