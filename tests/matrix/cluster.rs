//! What the stand-in cluster does with a request, and what its controllers do unasked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::*;
use futures::future::BoxFuture;
use http::Method;
use okdctl_lab::standins::machine::{Api, CSRS, Machine, NODES};
use okdctl_lab::standins::worker_config::ignition_file;
use rcgen::{CertificateParams, CertificateSigningRequestParams, CertifiedIssuer, KeyPair};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::objects::{Answer, Objects, refusal};
use crate::observer::{mark_activity, now};

pub const API_NAME: &str = "api-int.simulation.test";
/// In the pull secret, to find copies of it by.
pub const SECRET: &str = "c2ltdWxhdGVkc2VjcmV0";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
const MCO: &str = "/apis/machineconfiguration.openshift.io/v1";
/// How long a Node goes on reading Ready after its kubelet has gone.
const NODE_GRACE: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Up,
    Down,
    Refusing(u16),
    /// It makes each change, and then answers 500.
    Forgetful,
}

pub struct Cluster {
    pub objects: watch::Sender<Objects>,
    pub health: watch::Sender<Health>,
    pub authority: CertifiedIssuer<'static, KeyPair>,
    /// When each node's kubelet was last heard from.
    heartbeats: std::sync::Mutex<BTreeMap<String, Duration>>,
}

pub fn ignition(version: &str) -> Value {
    let kubelet = "[Service]\nExecStart=kubelet\n[Install]\nWantedBy=multi-user.target\n";
    let files = [
        ignition_file("/etc/kubernetes/kubelet.conf", &format!("version: {version}\n"), 0o644),
        ignition_file("/etc/pki/ca-trust/source/anchors/site.crt", "the site's CA\n", 0o600),
        ignition_file("/usr/local/bin/script.sh", version, 0o755),
        ignition_file(
            "/var/lib/kubelet/config.json",
            &json!({"auths": {"r.test": {"auth": SECRET}}}).to_string(),
            0o600,
        ),
    ];
    let units = [json!({"name": "kubelet.service", "enabled": true, "contents": kubelet})];
    json!({"ignition": {"version": "3.4.0"}, "storage": {"files": files}, "systemd": {"units": units}})
}

impl Cluster {
    pub fn new(api: std::net::SocketAddr) -> Result<Arc<Self>> {
        let mut params = CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let (mut objects, image) = (Objects::default(), format!("r.test/okd@sha256:{}", "7".repeat(64)));
        let mut add = |collection: &str, name: &str, mut object: Value| {
            object["metadata"] = json!({"name": name});
            objects.create(collection, object);
        };
        add("/api/v1/namespaces", "kube-system", json!({}));
        for name in ["kube-root-ca.crt", "root-ca"] {
            add("/api/v1/namespaces/kube-system/configmaps", name, json!({"data": {"ca.crt": authority.pem()}}));
        }
        let infrastructure = json!({
            "apiServerInternalURI": format!("https://{API_NAME}:{}", api.port()),
            "platformStatus": {"baremetal": {"apiServerInternalIPs": [api.ip()]}},
        });
        add("/apis/config.openshift.io/v1/infrastructures", "cluster", json!({"status": infrastructure}));
        let release = json!({"desired": {"version": "4.18.0", "image": image}});
        add("/apis/config.openshift.io/v1/clusterversions", "version", json!({"status": release}));
        // It selects no node: the simulation has no in-cluster daemon.
        let pod = json!({"spec": {"nodeSelector": {"simulation.test/daemon": ""}, "containers": [{"name": "machine-config-daemon", "image": image}]}});
        let daemon_sets = "/apis/apps/v1/namespaces/openshift-machine-config-operator/daemonsets";
        add(daemon_sets, "machine-config-daemon", json!({"spec": {"selector": {}, "template": pod}}));
        add(&format!("{MCO}/machineconfigpools"), "worker", json!({"status": {"configuration": {"name": "first"}}}));
        for name in ["first", "second"] {
            add(&format!("{MCO}/machineconfigs"), name, json!({"spec": {"config": ignition(name)}}));
        }
        Ok(Arc::new(Self {
            objects: watch::Sender::new(objects),
            health: Default::default(),
            authority,
            heartbeats: Default::default(),
        }))
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Objects) -> T) -> T {
        let mut result = None;
        self.objects.send_if_modified(|objects| {
            let before = objects.history.len();
            result = Some(change(objects));
            objects.history.len() > before
        });
        result.unwrap()
    }

    pub fn node(&self, name: &str) -> Option<Value> {
        self.objects.borrow().all.get(&format!("{NODES}/{name}")).cloned()
    }

    pub fn answer(&self, user: &str, method: &Method, (path, query): (&str, &str), body: Value) -> Answer {
        mark_activity();
        let health = *self.health.borrow();
        match health {
            Health::Up => self.change(|objects| self.handle(objects, user, method, (path, query), body)),
            Health::Forgetful if method == Method::GET => {
                self.change(|objects| self.handle(objects, user, method, (path, query), body))
            }
            Health::Forgetful => {
                self.change(|objects| self.handle(objects, user, method, (path, query), body));
                refusal(500, "InternalError")
            }
            Health::Refusing(429) => refusal(429, "TooManyRequests"),
            Health::Refusing(_) | Health::Down => refusal(500, "InternalError"),
        }
    }

    fn handle(
        &self,
        objects: &mut Objects,
        user: &str,
        method: &Method,
        (path, query): (&str, &str),
        mut body: Value,
    ) -> Answer {
        let (parent, last) = path.rsplit_once('/').unwrap();
        match (method.as_str(), last) {
            ("GET", "readyz") => (200, "ok".into()),
            ("GET", "version") if parent.is_empty() => (200, json!({"gitVersion": "v1.34.0"})),
            ("GET", "healthz") => {
                let node = parent.trim_end_matches("/proxy").rsplit('/').next().unwrap();
                let is_heard = self.heartbeats.lock().unwrap().get(node) == Some(&now());
                if is_heard { (200, "ok".into()) } else { refusal(503, "error trying to reach service") }
            }
            ("GET", "pods") => objects
                .list(PODS, |pod| query.contains(&format!("nodeName%3D{}", pod["spec"]["nodeName"].as_str().unwrap()))),
            (
                "GET",
                "nodes" | "certificatesigningrequests" | "machineconfigpools" | "poddisruptionbudgets" | "daemonsets",
            ) => objects.list(path, |_| true),
            ("GET", _) => objects.get(path),
            ("POST", "selfsubjectaccessreviews") => (201, json!({"spec": {}, "status": {"allowed": true}})),
            ("POST", "eviction") => {
                objects.patch(parent, &json!({"metadata": {"deletionTimestamp": jiff::Timestamp::now().to_string()}}))
            }
            ("POST", _) => {
                if path == CSRS {
                    (body["spec"]["username"], body["spec"]["groups"]) = (user.into(), json!(["system:nodes"]));
                }
                objects.create(path, body)
            }
            ("PUT", "approval") => match objects.patch(parent, &body) {
                (200, approved) => {
                    objects.patch(parent, &json!({"status": {"certificate": self.sign(&approved["spec"]["request"])}}));
                    (200, approved)
                }
                refused => refused,
            },
            ("PATCH", "status") => objects.patch(parent, &body),
            ("PATCH", _) => objects.patch(path, &body),
            ("DELETE", _) => objects.delete(path, &body),
            _ => panic!("the stand-in does not know {method} {path}"),
        }
    }

    fn sign(&self, request: &Value) -> String {
        let pem = String::from_utf8(BASE64_STANDARD.decode(request.as_str().unwrap()).unwrap()).unwrap();
        let mut request = CertificateSigningRequestParams::from_pem(&pem).unwrap();
        let year = i32::from(jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).year());
        request.params.not_after = rcgen::date_time_ymd(year + 2, 1, 1);
        BASE64_STANDARD.encode(request.signed_by(&self.authority).unwrap().pem())
    }

    /// The node controller, and the kubelet's part in ending a pod.
    pub fn reconcile(&self, machine: &Machine) {
        let name = &machine.name;
        let is_heard = machine.kubelet_runs() && !*machine.is_cut_off.borrow();
        let mut heartbeats = self.heartbeats.lock().unwrap();
        let last = heartbeats.entry(name.clone()).or_default();
        if is_heard {
            *last = now();
        }
        let (node, pod) = (format!("{NODES}/{name}"), format!("{PODS}/on-{name}"));
        self.change(|objects| {
            let ready = objects.all.get(&node).map(|node| &node["status"]["conditions"][0]["status"]);
            let status = match ready.and_then(Value::as_str) {
                Some("True") if now() - *last > NODE_GRACE => Some("Unknown"),
                Some("Unknown") if is_heard => Some("True"),
                _ => None,
            };
            if let Some(status) = status {
                objects.patch(&node, &json!({"status": {"conditions": [{"type": "Ready", "status": status}]}}));
            }
            let is_ending = objects.all.get(&pod).is_some_and(|pod| pod["metadata"]["deletionTimestamp"].is_string());
            if is_ending && (is_heard || !objects.all.contains_key(&node)) {
                objects.delete(&pod, &Value::Null);
            }
        });
    }
}

impl Api for Cluster {
    fn call<'a>(&'a self, node: &'a str, method: Method, path: &'a str, body: Value) -> BoxFuture<'a, Result<Answer>> {
        Box::pin(async move {
            ensure!(*self.health.borrow() != Health::Down, "connection refused");
            Ok(self.answer(&format!("system:node:{node}"), &method, (path, ""), body))
        })
    }
}
