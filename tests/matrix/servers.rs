//! The stand-in API server, MCS and collector, on real sockets.

use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::cluster::{API_NAME, Cluster, Health, ignition};
use crate::objects::refusal;
use crate::observer::mark_activity;

type Body = UnsyncBoxBody<Bytes, !>;

/// One port serves the API and the configs. `is_cut_off` is that of the one node that faults befall.
pub async fn serve_cluster(
    cluster: Arc<Cluster>,
    listener: std::net::TcpListener,
    is_cut_off: watch::Receiver<bool>,
) -> Result<()> {
    let (listener, key) = (TcpListener::from_std(listener)?, KeyPair::generate()?);
    let mut params = CertificateParams::new([API_NAME.into()])?;
    params.distinguished_name.push(rcgen::DnType::CommonName, API_NAME);
    let chain = vec![params.signed_by(&key, &cluster.authority)?.into()];
    let tls = rustls::ServerConfig::builder_with_provider(okdctl_proto::tls::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key.into())?;
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        mark_activity();
        let (cluster, acceptor, is_cut_off) = (Arc::clone(&cluster), acceptor.clone(), is_cut_off.clone());
        tokio::spawn(async move {
            let mut health = cluster.health.subscribe();
            let serve = async {
                let service = service_fn(|request| respond(Arc::clone(&cluster), request, is_cut_off.clone()));
                anyhow::Ok(
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(acceptor.accept(socket).await?), service)
                        .await?,
                )
            };
            tokio::select! {
                biased;
                _ = health.wait_for(|health| *health == Health::Down) => {}
                _ = serve => {}
            }
        });
    }
}

async fn respond(
    cluster: Arc<Cluster>,
    request: Request<Incoming>,
    mut is_cut_off: watch::Receiver<bool>,
) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    if matches!(path, "/config/worker" | "/readyz") {
        is_cut_off.wait_for(|is_cut_off| !is_cut_off).await?;
    }
    let version = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
    if let Some(version) = version.filter(|_| query.contains("watch=true") && *cluster.health.borrow() == Health::Up) {
        return Ok(Response::new(events(&cluster, path.into(), version.parse()?)));
    }
    let body = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    let (status, answer) = match path {
        _ if query.contains("watch=true") => refusal(500, "InternalError"),
        "/config/worker" => (200, ignition("first")),
        _ => cluster.answer("okdctl", &head.method, (path, query), body),
    };
    Ok(Response::builder().status(status).body(Full::from(answer.to_string()).boxed_unsync())?)
}

fn events(cluster: &Cluster, collection: String, version: usize) -> Body {
    let stalls = cluster.objects.borrow().stalls;
    let lines = stream::unfold(Some((cluster.objects.subscribe(), version, collection)), move |state| async move {
        let (mut objects, seen, collection) = state?;
        let (events, next): (Vec<Value>, _) = {
            let objects =
                objects.wait_for(|objects| objects.history.len() > seen && objects.stalls == stalls).await.ok()?;
            let news =
                objects.history[seen..].iter().filter(|(of, _)| *of == collection).map(|(_, event)| event.clone());
            match seen < objects.compacted {
                true => (vec![json!({"type": "ERROR", "object": refusal(410, "Expired").1})], None),
                false => (news.collect(), Some(objects.history.len())),
            }
        };
        mark_activity();
        Some((stream::iter(events), next.map(|seen| (objects, seen, collection))))
    });
    StreamBody::new(lines.flatten().map(|event| Ok(Frame::data(format!("{event}\n").into())))).boxed_unsync()
}

/// Takes every export, or, while it is stopped, leaves each one unanswered.
pub async fn serve_collector(listener: std::net::TcpListener, is_stopped: watch::Receiver<bool>) -> Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let is_stopped = is_stopped.clone();
        let service = service_fn(move |_| {
            let mut is_stopped = is_stopped.clone();
            async move {
                is_stopped.wait_for(|is_stopped| !is_stopped).await?;
                let trailers = Frame::trailers([("grpc-status".parse()?, 0.into())].into_iter().collect());
                let frames = [Frame::data(Bytes::from_static(&[0; 5])), trailers].map(Ok::<_, !>);
                anyhow::Ok(Response::new(StreamBody::new(stream::iter(frames))))
            }
        });
        tokio::spawn(
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(listener.accept().await?.0), service),
        );
    }
}
