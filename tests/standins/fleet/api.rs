//! The simulated kubelets' way to the real API server: one connection, on which the admin acts as each node.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use http::{Method, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use okdctl_lab::Lab;
use okdctl_lab::network::SERVICES_IPV4;
use okdctl_lab::standins::machine::Api;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;

pub struct Kubelets(SendRequest<Full<Bytes>>);

impl Kubelets {
    pub async fn connect(lab: &Lab) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(lab.certificate_file("kube-ca"))?)?;
        let (chain, key) = (
            vec![CertificateDer::from_pem_file(lab.certificate_file("admin"))?],
            PrivateKeyDer::from_pem_file(lab.key_file("admin"))?,
        );
        let tls = rustls::ClientConfig::builder_with_provider(okdctl_proto::tls::provider())
            .with_safe_default_protocol_versions()?;
        let mut tls = tls.with_root_certificates(roots).with_client_auth_cert(chain, key)?;
        tls.alpn_protocols = vec![b"h2".into()];
        let socket = tokio::net::TcpStream::connect((SERVICES_IPV4, 6443)).await?;
        socket.set_nodelay(true)?;
        let stream = tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(SERVICES_IPV4.try_into()?, socket).await?;
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// The API server closes a connection that has had no request for 90 s.
    pub async fn keep_open(self: Arc<Self>) -> Result<()> {
        loop {
            self.call("none", Method::GET, "/version", Value::Null).await?;
            tokio::time::sleep(std::time::Duration::from_secs(20)).await;
        }
    }
}

impl Api for Kubelets {
    fn call<'a>(
        &'a self,
        node: &'a str,
        method: Method,
        path: &'a str,
        body: Value,
    ) -> BoxFuture<'a, Result<(u16, Value)>> {
        Box::pin(async move {
            let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
            let request = Request::builder().method(method).uri(format!("https://{SERVICES_IPV4}:6443{path}"));
            let request =
                request.header("content-type", kind).header("impersonate-user", format!("system:node:{node}"));
            let body = if body.is_null() { String::new() } else { body.to_string() };
            let answer = self
                .0
                .clone()
                .send_request(request.header("impersonate-group", "system:nodes").body(body.into())?)
                .await?;
            Ok((answer.status().as_u16(), serde_json::from_slice(&answer.collect().await?.to_bytes())?))
        })
    }
}
