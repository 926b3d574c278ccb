//! A stand-in for the Machine Config Server. Like the real one, it reads the pool from the cluster on every request.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use okdctl_proto::names::Release;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::worker_config::{add_file, ignition_file};
use crate::Lab;
use crate::cluster::MCO_API;
use crate::network::API_INTERNAL_NAME;
use crate::settings::Settings;

pub const PORT: u16 = 22623;

/// What the MCS does in place of serving a config.
#[derive(Serialize, Deserialize)]
pub enum Fault {
    /// Answers with this status and no body.
    Status(u16),
    /// Answers 200 with this text.
    Body(String),
    /// Holds each request until the fault is changed.
    Stall,
}

impl Lab {
    pub fn set_mcs_fault(&self, fault: Option<Fault>) -> Result<()> {
        fs::write(self.path("mcs-fault.new"), serde_json::to_vec(&fault)?)?;
        Ok(fs::rename(self.path("mcs-fault.new"), self.path("mcs-fault"))?)
    }

    fn mcs_fault(&self) -> Option<Fault> {
        serde_json::from_slice(&fs::read(self.path("mcs-fault")).ok()?).ok()?
    }

    /// How many configs the MCS has been asked for from this IP address.
    pub fn mcs_requests_from(&self, address: &str) -> usize {
        let prefix = format!("MCS: {address} asks for /config/");
        self.daemon("services").log().lines().filter(|line| line.starts_with(&prefix)).count()
    }

    /// The pool's rendered config, plus the files that only the MCS adds.
    pub fn served_config(&self, pool: &str) -> Result<Value> {
        let pool = self.get(&format!("{MCO_API}/machineconfigpools/{pool}"))?;
        let side = if pool["status"]["updatedMachineCount"].as_u64() > Some(0) { "spec" } else { "status" };
        let name = pool[side]["configuration"]["name"].as_str().context("the pool has no configuration")?;
        self.as_served(name, self.get(&format!("{MCO_API}/machineconfigs/{name}"))?, &self.bootstrap_token()?)
    }

    pub(super) fn as_served(&self, name: &str, mut rendered: Value, token: &str) -> Result<Value> {
        let mut config = rendered["spec"]["config"].clone();

        let annotations = json!({
            "machineconfiguration.openshift.io/currentConfig": name,
            "machineconfiguration.openshift.io/desiredConfig": name,
            "machineconfiguration.openshift.io/state": "Done",
        });
        let kubeconfig = self.kubeconfig_for(API_INTERNAL_NAME, json!({"token": token}))?;
        let whole = serde_json::to_string_pretty(&rendered)?;
        // The real server's informer drops these from an object that arrives by a watch.
        rendered
            .as_object_mut()
            .context("the MachineConfig is no object")?
            .retain(|key, _| key != "apiVersion" && key != "kind");
        rendered["spec"]["config"] = json!({"ignition": {"version": config["ignition"]["version"]}});
        for (path, contents) in [
            ("/etc/kubernetes/kubelet-ca.crt", self.certificate("kube-ca")?),
            ("/etc/machine-config-daemon/node-annotations.json", annotations.to_string()),
            ("/etc/kubernetes/kubeconfig", kubeconfig),
            ("/etc/mcs-machine-config-content.json", whole),
            ("/etc/ignition-machine-config-encapsulated.json", rendered.to_string()),
        ] {
            add_file(&mut config, ignition_file(path, &contents, 0o644));
        }
        Ok(config)
    }
}

#[derive(Clone)]
pub enum Source {
    Cluster(Lab),
    /// On a bootstrap host: `mcs.crt`, `mcs.key`, and `POOL.json` for each pool that is served.
    Folder(PathBuf),
}

impl Source {
    fn fault(&self) -> Option<Fault> {
        if let Self::Cluster(lab) = self { lab.mcs_fault() } else { None }
    }

    fn get_release(&self) -> Result<Release> {
        Ok(if let Self::Cluster(lab) = self { lab.read_settings()? } else { Settings::default() }.release)
    }

    fn config(&self, pool: &str) -> Result<Value> {
        match self {
            Self::Cluster(lab) => lab.served_config(pool),
            Self::Folder(folder) => Ok(serde_json::from_slice(&fs::read(folder.join(format!("{pool}.json")))?)?),
        }
    }
}

pub fn serve_folder(folder: PathBuf) -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(serve(Source::Folder(folder)))
}

/// Read for each connection, so that a test can renew the certificate.
pub fn acceptor(source: &Source) -> Result<tokio_rustls::TlsAcceptor> {
    let (certificate, key) = match source {
        Source::Cluster(lab) => (lab.certificate_file("mcs"), lab.key_file("mcs")),
        Source::Folder(folder) => (folder.join("mcs.crt"), folder.join("mcs.key")),
    };
    let (chain, key) = (vec![CertificateDer::from_pem_file(certificate)?], PrivateKeyDer::from_pem_file(key)?);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(tls.with_no_client_auth().with_single_cert(chain, key)?).into())
}

pub(crate) async fn serve(source: Source) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(("::", PORT)).await?;
    loop {
        let (stream, peer) = listener.accept().await?;
        let source = source.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| {
                println!("MCS: {} asks for {}", peer.ip().to_canonical(), request.uri());
                answer(&source, request)
            });
            let stream = TokioIo::new(acceptor(&source)?.accept(stream).await?);
            anyhow::Ok(hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await?)
        });
    }
}

async fn answer(source: &Source, request: Request<hyper::body::Incoming>) -> Result<Response<Full<Bytes>>> {
    let respond = |status, body: String| {
        Ok(Response::builder().status(status).header("content-type", "application/json").body(body.into())?)
    };
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return respond(StatusCode::METHOD_NOT_ALLOWED, String::new());
    }
    let Some(pool) = request.uri().path().strip_prefix("/config/") else {
        let status = if request.uri().path() == "/healthz" { StatusCode::OK } else { StatusCode::NOT_FOUND };
        return respond(status, String::new());
    };
    while let Some(fault) = source.fault() {
        match fault {
            Fault::Status(status) => return respond(StatusCode::from_u16(status)?, String::new()),
            Fault::Body(body) => return respond(StatusCode::OK, body),
            Fault::Stall => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
        }
    }
    let accept = request.headers().get("accept").and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    let Some(version) = spec_version(accept, source.get_release()?) else {
        return respond(StatusCode::BAD_REQUEST, String::new());
    };
    match tokio::task::block_in_place(|| source.config(pool)) {
        Ok(config) => respond(StatusCode::OK, convert(config, version).to_string()),
        Err(error) => {
            println!("MCS: cannot serve {pool}: {error:#}");
            respond(StatusCode::INTERNAL_SERVER_ERROR, String::new())
        }
    }
}

/// The spec that `release` serves for an Accept header, if it serves any.
fn spec_version(accept: &str, release: Release) -> Option<&'static str> {
    let ignition = accept.split(',').find_map(|kind| kind.trim().strip_prefix("application/vnd.coreos.ignition+json"));
    let asked = ignition.and_then(|kind| kind.split(';').find_map(|option| option.trim().strip_prefix("version=")));
    let mut numbers = asked.unwrap_or("2.2.0").split('.').map(str::parse::<u32>);
    match (numbers.next()?.ok()?, numbers.next()?.ok()?) {
        (2, 2..) => Some("2.2.0"),
        (3, 1) => Some("3.1.0"),
        (3, 2) => Some("3.2.0"),
        (3, 3) => Some("3.3.0"),
        (3, 5..) if release >= Release(4, 19) => Some("3.5.0"),
        (3, 4..) => Some("3.4.0"),
        _ => None,
    }
}

/// Covers the fields that rendered configs use.
fn convert(mut config: Value, version: &str) -> Value {
    config["ignition"]["version"] = version.into();
    if version.starts_with('2') {
        for file in config["storage"]["files"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            file.remove("overwrite");
            file.insert("filesystem".into(), "root".into());
        }
    }
    config
}

#[test]
fn the_accept_header_chooses_the_spec() {
    let ignition = |version| {
        spec_version(&format!("application/vnd.coreos.ignition+json;version={version}, */*;q=0.1"), Release(4, 18))
    };
    assert_eq!(ignition("3.5.0"), Some("3.4.0"));
    assert_eq!(ignition("3.2.0"), Some("3.2.0"));
    assert_eq!(ignition("4.0.0"), None);
    assert_eq!(spec_version("*/*", Release(4, 18)), Some("2.2.0"));
    assert_eq!(spec_version("application/vnd.coreos.ignition+json;version=3.6.0", Release(4, 19)), Some("3.5.0"));
}
