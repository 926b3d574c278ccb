//! The daemon's requests to the API server, through the host's curl.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::machine_config::MachineConfig;
use crate::run;

const PREFIX: &str = "machineconfiguration.openshift.io/";
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// The Node's annotations that have the MCO's prefix, without it.
pub struct Annotations(BTreeMap<String, String>);

impl Annotations {
    pub fn from_json(annotations: &Value) -> Self {
        let entries = annotations.as_object().into_iter().flatten();
        Self(
            entries
                .filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value.as_str()?.into())))
                .collect(),
        )
    }

    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn list_entries(&self) -> Vec<(&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect()
    }
}

pub struct Client {
    server: String,
    node_name: String,
    token: String,
}

impl Client {
    pub fn new(node_name: String, token: String) -> Result<Self> {
        let kubeconfig: Value = serde_saphyr::from_str(&fs::read_to_string("/etc/kubernetes/kubeconfig")?)?;
        let server = kubeconfig["clusters"][0]["cluster"]["server"].as_str().context("the kubeconfig has no server")?;
        Ok(Self { server: server.into(), node_name, token })
    }

    fn send_request(&self, path: &str, options: &[&str]) -> Result<String> {
        let url = format!("{}{path}", self.server);
        let common = ["-fsS", "--max-time", "10", "--cacert", "/etc/kubernetes/kubelet-ca.crt", &url];
        run("curl", &[&common, options].concat())
    }

    /// As the real daemon does, it uses the kubelet's credential for its Node.
    fn send_node_request(&self, options: &[&str]) -> Result<Annotations> {
        let path = format!("/api/v1/nodes/{}", self.node_name);
        let node = self.send_request(&path, &[&["--cert", KUBELET_CERTIFICATE], options].concat())?;
        Ok(Annotations::from_json(&serde_json::from_str::<Value>(&node)?["metadata"]["annotations"]))
    }

    pub fn get_annotations(&self) -> Result<Annotations> {
        self.send_node_request(&[])
    }

    pub fn set_annotations(&self, entries: &[(&str, &str)]) -> Result<Annotations> {
        let annotations: BTreeMap<_, _> =
            entries.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value)).collect();
        let patch = json!({"metadata": {"annotations": annotations}}).to_string();
        self.send_node_request(&["-XPATCH", "-HContent-Type: application/merge-patch+json", "-d", &patch])
    }

    pub fn get_machine_config(&self, name: &str) -> Result<MachineConfig> {
        let path = format!("/apis/{PREFIX}v1/machineconfigs/{name}");
        let text = self.send_request(&path, &["--oauth2-bearer", &self.token]);
        MachineConfig::parse(text.with_context(|| format!("missing MachineConfig {name}"))?.as_bytes())
    }
}
