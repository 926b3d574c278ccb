//! Fetches the Ignition config, once for each operation and boot.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::StatusCode;
use okdctl_proto::{
    config::parse_yaml,
    ignition::Ignition,
    names::HostPath,
    sha256_hex,
    v1::{ConfigSource, ConfigSummary, Endpoint, Probe, config_source::Source, fault::Kind},
};
use serde_json::Value;

use crate::{facts, fault::KnownFault, formats::machine_config::EncapsulatedConfig, host::http::Client, job::Job};

/// Without it the server answers in spec 2.2, which cannot express every config.
const ACCEPT: &str = "application/vnd.coreos.ignition+json;version=3.5.0, */*;q=0.1";
const MCS_PORTS: [u16; 2] = [22623, 22624];

pub async fn load(job: &Job, source: Option<&ConfigSource>) -> Result<Arc<Ignition>> {
    Ok(load_with_route(job, source).await?.0)
}

async fn load_with_route(job: &Job, source: Option<&ConfigSource>) -> Result<(Arc<Ignition>, String)> {
    match source.and_then(|source| source.source.as_ref()).context("the command names no config")? {
        Source::Server(endpoint) => job.scratch.config.get_or_try_init(|| fetch(job, endpoint)).await.cloned(),
        Source::Inline(raw) => {
            Ok((Ignition::parse(raw.clone().into()).context("the config")?.into(), "from the controller".into()))
        }
    }
}

async fn fetch(job: &Job, endpoint: &Endpoint) -> Result<(Arc<Ignition>, String)> {
    let client = Client::new(endpoint)?;
    let attempt = async || {
        let response = client.get(ACCEPT).await?;
        let status = response.status();
        let meaning = match status {
            StatusCode::OK => return Ok(response.into_body()),
            StatusCode::INTERNAL_SERVER_ERROR => ", as it does for a pool that it does not know",
            StatusCode::BAD_REQUEST => ", as it does for an Ignition spec that it cannot serve",
            _ => "",
        };
        let fault = KnownFault::lasting(Kind::Http, format!("the server answered {status}{meaning}"));
        let is_passing = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
        Err(client.describe(KnownFault { is_passing, ..fault }).into())
    };
    let body = match job.retrying(Duration::from_millis(endpoint.patience_ms), attempt).await {
        Ok(body) => body,
        Err(error) => return Err(diagnose_blocked_port(job, endpoint, error).await),
    };
    Ok((Ignition::parse(body).with_context(|| format!("the answer of {}", endpoint.url))?.into(), client.route()))
}

/// OVN-Kubernetes blocks the server's ports on every node, and its rules outlast the node's removal.
async fn diagnose_blocked_port(job: &Job, endpoint: &Endpoint, error: anyhow::Error) -> anyhow::Error {
    let is_tcp_failure = error.downcast_ref::<KnownFault>().is_some_and(|fault| fault.kind == Kind::Tcp);
    let port = endpoint.url.parse::<http::Uri>().ok().and_then(|url| url.port_u16());
    match port.filter(|port| is_tcp_failure && MCS_PORTS.contains(port)) {
        Some(port) if job.host.has_reject_rule(port).await => {
            let message = format!("{error:#}; a firewall rule on this host rejects connections to port {port}");
            KnownFault::lasting(Kind::McsBlocked, message).into()
        }
        _ => error,
    }
}

pub async fn summarise(job: &Job, source: &ConfigSource) -> Result<ConfigSummary> {
    let (config, route) = load_with_route(job, Some(source)).await?;
    let document = |path: &str| {
        config.text(path).and_then(|text| parse_yaml::<Value>(text, path.as_ref()).ok()).unwrap_or_default()
    };
    let annotations = document("/etc/machine-config-daemon/node-annotations.json");
    let kubelet = document("/etc/kubernetes/kubelet.conf");
    // The check of the OS update reports an invalid one.
    let encapsulated = EncapsulatedConfig::extract(&config).ok().filter(|_| facts::is_coreos(&job.host));
    let extensions_image = encapsulated.and_then(|encapsulated| encapsulated.extensions_image);
    Ok(ConfigSummary {
        sha256: sha256_hex(&config.raw),
        bytes: config.raw.len().try_into()?,
        files: config.files.len().try_into()?,
        units: config.units.len().try_into()?,
        route,
        images: config.list_images().iter().map(ToString::to_string).chain(extensions_image).collect(),
        name: annotations["machineconfiguration.openshift.io/currentConfig"].as_str().unwrap_or_default().into(),
        uses_swap: kubelet["failSwapOn"] == false && kubelet["memorySwap"]["swapBehavior"] == "LimitedSwap",
    })
}

/// Returns the route. A server that wants credentials has still been reached.
pub async fn probe(job: &Job, request: &Probe) -> Result<String> {
    let mut endpoint = request.endpoint.clone().context("the command names no endpoint")?;
    if !endpoint.ca_file.is_empty() {
        endpoint.ca_pem = job.host.peek(&*endpoint.ca_file.parse::<HostPath>()?);
    }
    let client = Client::new(&endpoint)?;
    let attempt = async || match client.get("*/*").await?.status() {
        StatusCode::OK | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ok(client.route()),
        status => Err(client.describe(KnownFault::passing(Kind::Http, format!("the server answered {status}"))).into()),
    };
    job.retrying(Duration::from_millis(endpoint.patience_ms), attempt).await
}
