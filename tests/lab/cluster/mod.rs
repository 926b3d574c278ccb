//! The cluster, and the ways to talk to it as its admin.

pub(crate) mod control_plane;
pub mod daemon_sets;
pub mod okd;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::network::SERVICES_IPV4;
use crate::{Lab, Run};

pub const MCO_NAMESPACE: &str = "openshift-machine-config-operator";
pub const MCO_GROUP: &str = "machineconfiguration.openshift.io";
pub const MCO_API: &str = "/apis/machineconfiguration.openshift.io/v1";

impl Lab {
    pub fn kubeconfig(&self) -> PathBuf {
        self.path("kubeconfig")
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.command("kubectl").args(arguments).run()
    }

    /// Creates or updates objects.
    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let arguments = ["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-"];
        self.command("kubectl").args(arguments).run_with(list.to_string()).map(drop)
    }

    /// Reads a path of the API, such as `/api/v1/nodes/node-1`. Much cheaper than kubectl.
    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.api(path).run()?)?)
    }

    /// Applies a JSON merge patch to the object at `path`.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        let arguments = ["-XPATCH", "-HContent-Type: application/merge-patch+json", "-d", &patch.to_string()];
        self.api(path).args(arguments).run().map(drop)
    }

    /// Calls `on_event` with the type and the object of each event in a collection, until it returns a value.
    pub fn watch<T>(
        &self,
        collection: &str,
        timeout: Duration,
        mut on_event: impl FnMut(&str, &Value) -> Result<Option<T>>,
    ) -> Result<T> {
        // With no resourceVersion, the API server ends the watch if its cache of an idle collection is behind etcd.
        let mut curl =
            self.api(&format!("{collection}?watch=1&resourceVersion=0&timeoutSeconds={}", timeout.as_secs()));
        let mut curl = curl.args(["--no-buffer", "--max-time", "0"]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(curl.stdout.take().context("curl has no stdout")?).lines();
        let mut results = lines.map(|line| {
            let event: Value = serde_json::from_str(&line?)?;
            on_event(event["type"].as_str().unwrap_or_default(), &event["object"])
        });
        let result = results.find_map(Result::transpose);
        curl.kill()?;
        curl.wait()?;
        result.with_context(|| format!("the watch on {collection} ended"))?
    }

    /// curl, aimed at a path of the API.
    pub fn api(&self, path: &str) -> Command {
        let mut curl = self.curl();
        curl.arg("--cacert").arg(self.certificate_file("kube-ca"));
        curl.arg("--cert").arg(self.certificate_file("admin")).arg("--key").arg(self.key_file("admin"));
        curl.arg(format!("https://{SERVICES_IPV4}:6443{path}"));
        curl
    }

    /// A kubeconfig for `user`, a kubeconfig's user entry, that reaches the API at `host`.
    pub fn kubeconfig_for(&self, host: &str, user: Value) -> Result<String> {
        let ca = BASE64_STANDARD.encode(self.certificate("kube-ca")?);
        let cluster = json!({"server": format!("https://{host}:6443"), "certificate-authority-data": ca});
        Ok(serde_saphyr::to_string(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }))?)
    }

    /// The token that the MCS gives to anyone who asks.
    pub fn bootstrap_token(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.path("bootstrap-token"))?)
    }
}
