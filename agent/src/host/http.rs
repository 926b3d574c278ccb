//! An HTTPS GET that tells DNS, TCP, proxy, TLS and HTTP faults apart.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{Request, Response, Uri, header};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::{
    client::proxy::matcher::{Intercept, Matcher},
    rt::TokioIo,
};
use okdctl_proto::{
    limits::IGNITION_BYTES,
    v1::{Endpoint, Proxy, fault::Kind},
};
use rustls::{
    CertificateError, ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::fault::KnownFault;

const STAGE_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

pub struct Client {
    url: Uri,
    /// The certificate must carry one of these.
    names: Vec<ServerName<'static>>,
    proxy: Option<Intercept>,
    tls: TlsConnector,
}

impl Client {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let url: Uri = endpoint.url.parse().with_context(|| format!("{:?} is not a URL", endpoint.url))?;
        ensure!(url.scheme_str() == Some("https"), "{url} is not an https URL");
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(endpoint.ca_pem.as_bytes()).flatten());
        ensure!(!roots.is_empty(), "there is no CA certificate to verify {url} with");
        let hosts: Vec<_> =
            [&*endpoint.server_name, bare_host(&url)].into_iter().filter(|name| !name.is_empty()).collect();
        let mut names =
            hosts.iter().map(|name| ServerName::try_from(name.to_string())).collect::<Result<Vec<_>, _>>()?;
        names.dedup();
        let proxy = endpoint.proxy.as_ref().and_then(|proxy| proxy_for(proxy, &hosts));
        let config = ClientConfig::builder_with_provider(okdctl_proto::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { url, names, proxy, tls: Arc::new(config).into() })
    }

    pub fn route(&self) -> String {
        match self.proxy.as_ref().and_then(|proxy| proxy.uri().authority()) {
            Some(proxy) => format!("through proxy {proxy}"),
            None => "direct".into(),
        }
    }

    /// Any status is an answer.
    pub async fn get(&self, accept: &str) -> Result<Response<Bytes>, KnownFault> {
        let fetch = async {
            let request = Request::get(self.url.path_and_query().map_or("/", |target| target.as_str()))
                .header(header::HOST, self.url.authority().map_or("", |authority| authority.as_str()))
                .header(header::USER_AGENT, concat!("okdctl-agent/", env!("CARGO_PKG_VERSION")))
                .header(header::ACCEPT, accept);
            let (head, body) = exchange(self.connect().await?, request, Kind::Http).await?.into_parts();
            match within(BODY_TIMEOUT, Kind::Http, Limited::new(body, IGNITION_BYTES).collect()).await? {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => Err(KnownFault::lasting(
                    Kind::Http,
                    format!("the answer is larger than the limit of {} MiB", IGNITION_BYTES >> 20),
                )),
                Err(error) => Err(KnownFault::passing(Kind::Http, error.to_string())),
            }
        };
        fetch.await.map_err(|fault| self.describe(fault))
    }

    pub fn describe(&self, fault: KnownFault) -> KnownFault {
        let layer = fault.kind.as_str_name().trim_start_matches("KIND_");
        KnownFault { message: format!("{layer} fault at {} ({}): {}", self.url, self.route(), fault.message), ..fault }
    }

    async fn connect(&self) -> Result<TlsStream<Box<dyn Connection>>, KnownFault> {
        let mut mismatch = KnownFault::lasting(Kind::Tls, "the URL names no host");
        for name in &self.names {
            let connection = self.dial().await?;
            let error = match within(STAGE_TIMEOUT, Kind::Tls, self.tls.connect(name.clone(), connection)).await? {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })) => {
                    mismatch = KnownFault::lasting(Kind::Tls, error.to_string());
                }
                Some(tls_error) => return Err(KnownFault::lasting(Kind::Tls, explain_tls(tls_error))),
                // A load balancer with no backend accepts, then hangs up.
                None => return Err(KnownFault::passing(Kind::Tls, error.to_string())),
            }
        }
        Err(mismatch)
    }

    async fn dial(&self) -> Result<Box<dyn Connection>, KnownFault> {
        let Some(proxy) = &self.proxy else { return Ok(Box::new(open(&self.url, 443).await?)) };
        if proxy.uri().scheme_str() != Some("http") {
            return Err(KnownFault::lasting(Kind::Proxy, "only a proxy with an http:// URL is supported"));
        }
        let stream = open(proxy.uri(), 80).await.map_err(|fault| KnownFault { kind: Kind::Proxy, ..fault })?;
        let target = format!("{}:{}", self.url.host().unwrap_or_default(), self.url.port_u16().unwrap_or(443));
        let mut request = Request::connect(&target).header(header::HOST, &target);
        if let Some(credentials) = proxy.basic_auth() {
            request = request.header(header::PROXY_AUTHORIZATION, credentials);
        }
        let response = exchange(stream, request, Kind::Proxy).await?;
        let status = response.status();
        if !status.is_success() {
            let refusal = KnownFault::lasting(Kind::Proxy, format!("the proxy answered {status}"));
            return Err(KnownFault { is_passing: status.is_server_error(), ..refusal });
        }
        let tunnel =
            hyper::upgrade::on(response).await.map_err(|error| KnownFault::passing(Kind::Proxy, error.to_string()))?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// A server that is exempt under any of its names is reached directly.
fn proxy_for(proxy: &Proxy, hosts: &[&str]) -> Option<Intercept> {
    let matcher = Matcher::builder()
        .https(proxy.https.as_str())
        .no(proxy.no_proxy.to_lowercase().replace("*.", "."))
        .build_lossy();
    let intercept = |host: &&str| {
        let url = if host.contains(':') { format!("https://[{host}]") } else { format!("https://{host}") };
        matcher.intercept(&url.to_lowercase().parse().ok()?)
    };
    hosts.iter().map(intercept).collect::<Option<Vec<_>>>()?.pop()
}

async fn open(url: &Uri, default_port: u16) -> Result<TcpStream, KnownFault> {
    let (host, port) = (bare_host(url), url.port_u16().unwrap_or(default_port));
    let addresses: Vec<SocketAddr> = within(STAGE_TIMEOUT, Kind::Dns, tokio::net::lookup_host((host, port)))
        .await?
        .map_err(|error| KnownFault::passing(Kind::Dns, format!("{host} does not resolve: {error}")))?
        .collect();
    let mut last = KnownFault::passing(Kind::Dns, format!("{host} has no address"));
    for address in addresses {
        match within(STAGE_TIMEOUT, Kind::Tcp, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                // Only speed depends on it.
                let _ = stream.set_nodelay(true);
                return Ok(stream);
            }
            Ok(Err(error)) => last = KnownFault::passing(Kind::Tcp, format!("{address}: {error}")),
            Err(fault) => last = fault,
        }
    }
    Err(last)
}

async fn exchange(
    stream: impl Connection + 'static,
    request: http::request::Builder,
    kind: Kind,
) -> Result<Response<Incoming>, KnownFault> {
    let request = request.body(Empty::<Bytes>::new()).map_err(|error| KnownFault::lasting(kind, error.to_string()))?;
    let send = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    within(BODY_TIMEOUT, kind, send).await?.map_err(|error| KnownFault::passing(kind, error.to_string()))
}

async fn within<T>(limit: Duration, kind: Kind, work: impl Future<Output = T>) -> Result<T, KnownFault> {
    timeout(limit, work).await.map_err(|_| KnownFault::passing(kind, format!("no answer in {} s", limit.as_secs())))
}

fn explain_tls(error: &rustls::Error) -> String {
    let date = |time: &rustls::pki_types::UnixTime| {
        okdctl_proto::rfc3339(i64::try_from(time.as_secs()).unwrap_or(i64::MAX).saturating_mul(1000))
    };
    match error {
        rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { time, not_after }) => {
            format!("its certificate expired at {}, and this node's clock says {}", date(not_after), date(time))
        }
        rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext { time, not_before }) => {
            format!("its certificate is valid from {}, and this node's clock says {}", date(not_before), date(time))
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not signed by the CA that the cluster publishes".into()
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_honoured_in_each_form_that_people_write() {
        for (no_proxy, hosts, is_direct) in [
            ("", &["api-int.example.com"][..], false),
            (".example.com", &["api-int.example.com"], true),
            ("other, *.Example.com", &["api-int.example.com"], true),
            ("ample.com", &["api-int.example.com"], false),
            ("10.0.0.0/24", &["api-int.example.com", "10.0.0.5"], true),
            ("api-int.example.com", &["api-int.example.com", "10.0.0.5"], true),
            ("10.0.1.0/24", &["10.0.0.5"], false),
            ("fd00::/64", &["fd00::5"], true),
            ("fd01::/64", &["fd00::5"], false),
            ("*", &["api-int.example.com", "10.0.0.5"], true),
        ] {
            let proxy = Proxy { https: "http://u:p@proxy:3128".into(), no_proxy: no_proxy.into(), ..Proxy::default() };
            assert_eq!(proxy_for(&proxy, hosts).is_none(), is_direct, "{no_proxy} {hosts:?}");
        }
    }
}
