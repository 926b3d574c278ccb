//! The kubelet of a simulated host: it registers, reports its boot, and asks for a serving certificate.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::*;
use futures::future::BoxFuture;
use http::Method;
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Machine;

pub(super) const UNIT: &str = "kubelet.service";
pub const NODES: &str = "/api/v1/nodes";
pub const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
const PAUSE: Duration = Duration::from_secs(1);

pub trait Api: Send + Sync {
    /// One request as that node, with the answer's status and body. A PATCH is a merge patch.
    fn call<'a>(
        &'a self,
        node: &'a str,
        method: Method,
        path: &'a str,
        body: Value,
    ) -> BoxFuture<'a, Result<(u16, Value)>>;
}

impl Machine {
    pub(super) async fn run_kubelet(self: Arc<Self>) {
        let credential = self.read(CLIENT_CERTIFICATE);
        if !(credential.contains("BEGIN CERTIFICATE") && credential.contains("PRIVATE KEY")) {
            self.state().abuses.insert("the kubelet started with no credential".into());
            return;
        }
        sleep(PAUSE).await;
        let labels = json!({"kubernetes.io/hostname": self.name});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name, "labels": labels}});
        // As the real one, it registers only at its start.
        self.insist(Method::POST, NODES, node).await;
        self.insist(Method::PATCH, &format!("{NODES}/{}/status", self.name), json!({"status": self.status()})).await;
        while self.read(SERVING_CERTIFICATE).is_empty() && self.get_serving_certificate().await.is_err() {
            sleep(PAUSE).await;
        }
    }

    fn address(&self) -> String {
        format!("10.99.{}.{}", self.number / 250, self.number % 250 + 1)
    }

    fn status(&self) -> Value {
        json!({
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "addresses": [{"type": "InternalIP", "address": self.address()}, {"type": "Hostname", "address": self.name}],
            "nodeInfo": {
                "bootID": self.read("/proc/sys/kernel/random/boot_id"), "machineID": self.read("/etc/machine-id").trim(),
                "systemUUID": "", "architecture": "amd64", "operatingSystem": "linux", "osImage": "CentOS Stream 9",
                "kernelVersion": "5.14.0", "containerRuntimeVersion": "cri-o://1.34.0",
                "kubeletVersion": "v1.34.0", "kubeProxyVersion": "",
            },
        })
    }

    async fn get_serving_certificate(&self) -> Result<()> {
        let (key, mut request) = (KeyPair::generate()?, CertificateParams::new([self.name.clone(), self.address()])?);
        request.distinguished_name.push(DnType::CommonName, format!("system:node:{}", self.name));
        request.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        let csr = json!({
            "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"generateName": "csr-"},
            "spec": {
                "request": BASE64_STANDARD.encode(request.serialize_request(&key)?.pem()?),
                "signerName": "kubernetes.io/kubelet-serving", "usages": ["digital signature", "server auth"],
            },
        });
        let mut csr = self.insist(Method::POST, CSRS, csr).await;
        let mut pause = PAUSE / 4;
        loop {
            if let Some(certificate) = csr["status"]["certificate"].as_str() {
                let pem = [BASE64_STANDARD.decode(certificate)?, key.serialize_pem().into()].concat();
                return self.store(SERVING_CERTIFICATE, &pem, 0o600);
            }
            sleep(pause).await;
            pause = (2 * pause).min(16 * PAUSE);
            let path = format!("{CSRS}/{}", csr["metadata"]["name"].as_str().context("the CSR is gone")?);
            csr = self.insist(Method::GET, &path, Value::Null).await;
        }
    }

    /// Until the API server gives an answer that trying again would not change.
    async fn insist(&self, method: Method, path: &str, body: Value) -> Value {
        loop {
            let _ = self.is_cut_off.subscribe().wait_for(|is_cut_off| !is_cut_off).await;
            match self.api.call(&self.name, method.clone(), path, body.clone()).await {
                Ok((200..300 | 404 | 409, answer)) => return answer,
                Ok((status @ (429 | 500..), _)) => self.state().journal = format!("{method} {path}: {status}"),
                Err(error) => self.state().journal = format!("{method} {path}: {error}"),
                Ok((status, answer)) => self.state().abuses.extend([format!("{status}: {answer}")]),
            }
            sleep(PAUSE).await;
        }
    }
}
