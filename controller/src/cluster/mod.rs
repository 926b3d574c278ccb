//! The only door to Kubernetes.

mod approver;
mod csr;
mod daemon_sets;
mod drain;
mod index;
mod mirror;
mod network;
mod nodes;
mod permissions;
mod pools;
mod site;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use backon::{ExponentialBuilder, Retryable};
use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    core::v1::{Namespace, Node},
};
use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::sync::watch;

use self::{approver::Approver, mirror::Mirror};
pub use self::{
    approver::Holdup,
    csr::Csr,
    daemon_sets::DaemonSetView,
    drain::{Forecast, PodView},
    network::NetworkPods,
    nodes::{McdView, NodeView, ROLE_PREFIX, Reach, UNINITIALIZED_TAINT, is_control_plane_role},
    permissions::{JOIN_PERMISSIONS, Permission},
    pools::worker_pools,
    site::{MachineConfig, Site},
};
use crate::{fleet::Fleet, store::Store};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for an API server to restart.
const PATIENCE: Duration = Duration::from_secs(60);

const CONNECT_PAUSE: Duration = Duration::from_millis(500);
/// In the store.
const IDENTITY: &str = "cluster";
const INSTALLED: &str = "kubeconfig";

pub struct Cluster {
    client: Client,
    /// The API server's URL.
    pub url: http::Uri,
    pub nodes: Mirror<Node, NodeView>,
    pub csrs: Mirror<CertificateSigningRequest, Csr>,
    approver: Approver,
}

/// The cluster, or why there is none yet.
pub struct Connection {
    /// There is no reason while the first attempt lasts.
    current: watch::Sender<Result<Arc<Cluster>, Option<String>>>,
    /// `--kubeconfig`.
    given: OnceLock<PathBuf>,
}

impl Default for Connection {
    fn default() -> Self {
        Self { current: watch::Sender::new(Err(None)), given: OnceLock::new() }
    }
}

impl Connection {
    pub fn now(&self) -> Result<Arc<Cluster>, String> {
        self.current.borrow().clone().map_err(|why| why.unwrap_or_else(|| "still connecting".into()))
    }

    pub async fn wait_until_connected(&self) -> Arc<Cluster> {
        let mut current = self.current.subscribe();
        loop {
            if let Ok(cluster) = self.now() {
                return cluster;
            }
            // The sender is in `self`.
            let _ = current.changed().await;
        }
    }

    pub async fn within(&self, limit: Duration) -> Result<Arc<Cluster>> {
        let mut current = self.current.subscribe();
        // A controller that has just started, and is still listing a large cluster, is not at fault.
        let _ = tokio::time::timeout(PATIENCE, current.wait_for(|now| !matches!(now, Err(None)))).await;
        let _ = tokio::time::timeout(limit, current.wait_for(Result::is_ok)).await;
        self.now().map_err(|why| anyhow!("the controller is not connected to a cluster: {why}"))
    }

    /// Whether the controller has been given a cluster other than that of this installer's kubeconfig. A given
    /// kubeconfig counts before its cluster has answered, which it may do in the middle of the install.
    pub async fn serves_another(&self, store: &Store, kubeconfig: &str) -> Result<bool> {
        if let Some(path) = self.given.get().filter(|path| path.exists()) {
            return Ok(tokio::fs::read_to_string(path).await? != kubeconfig);
        }
        let installed: Option<String> = store.own_secret(INSTALLED).await?;
        Ok(store.setting(IDENTITY).await?.is_some() && installed.as_deref() != Some(kubeconfig))
    }

    /// Connects, and keeps the watches going. It ends only when the cluster is not this controller's.
    pub async fn maintain(&self, kubeconfig: Option<PathBuf>, store: &Store, fleet: &Fleet) -> Result<()> {
        let given = kubeconfig.map(|path| self.given.get_or_init(|| path).as_path());
        let (cluster, identity) = loop {
            match Cluster::connect(given, store).await {
                Ok(connected) => break connected,
                Err(error) => {
                    let why = okdctl_proto::text::error_chain(&error);
                    if self.current.send_replace(Err(Some(why.clone()))).err().flatten().as_ref() != Some(&why) {
                        tracing::warn!("no cluster yet: {why}");
                    }
                    tokio::time::sleep(CONNECT_PAUSE).await;
                }
            }
        };
        let ours = store.setting_or(IDENTITY, &identity).await?;
        if ours != identity {
            bail!(
                "this controller's state belongs to cluster {ours}, and {} is cluster {identity}: use another --state-dir",
                cluster.url
            );
        }
        let say_why_not = |why: Option<&str>| {
            self.current
                .send_if_modified(|current| current.as_mut().map_err(|said| *said = why.map(String::from)).is_err())
        };
        say_why_not(None);
        let publish = async {
            cluster.nodes.synced().await;
            tracing::info!("serving the cluster at {}", cluster.url);
            self.current.send_modify(|current| *current = Ok(Arc::clone(&cluster)));
            cluster.approve_serving_requests(store, fleet).await;
        };
        tokio::join!(
            cluster.nodes.follow(|why| {
                say_why_not(Some(why));
            }),
            cluster.csrs.follow(|_| {}),
            publish
        );
        Ok(())
    }
}

/// The controller connects with it as soon as that cluster answers, and at every later start.
pub async fn adopt_kubeconfig(store: &Store, kubeconfig: &str) -> Result<()> {
    store.save_own_secret(INSTALLED, &kubeconfig).await
}

impl Cluster {
    /// With the cluster's identity.
    async fn connect(given: Option<&std::path::Path>, store: &Store) -> Result<(Arc<Self>, String)> {
        let installed: Option<String> = store.own_secret(INSTALLED).await?;
        let kubeconfig = match (given.filter(|path| installed.is_none() || path.exists()), installed) {
            (Some(path), _) => Some(Kubeconfig::read_from(path)?),
            (None, installed) => installed.as_deref().map(Kubeconfig::from_yaml).transpose()?,
        };
        let mut config = match kubeconfig {
            Some(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?,
            None => Config::infer().await.context("found no kubeconfig; give --kubeconfig, or run `okdctl install`")?,
        };
        if config.accept_invalid_certs {
            bail!("the kubeconfig sets insecure-skip-tls-verify; give it the cluster's CA instead");
        }
        // `call` does it, and a refused eviction must not be retried unseen.
        config.default_retry = false;
        let url = config.cluster_url.clone();
        let client = Client::try_from(config)?;
        let identity = identify(&client, &url).await?;
        let nodes = Mirror::new(&client, "Nodes", NodeView::new);
        let csrs = Mirror::new(&client, "CSRs", Csr::new);
        Ok((Arc::new(Self { client, url, nodes, csrs, approver: Approver::default() }), identity))
    }

    /// Asks once. While the API server is in trouble, what the watches show is old, and kubelets are not to blame.
    pub async fn check_health(&self) -> Result<()> {
        identify(&self.client, &self.url).await.map(drop)
    }
}

/// A cluster is known by the UID of `kube-system`.
async fn identify(client: &Client, url: &http::Uri) -> Result<String> {
    let system = attempt(Api::<Namespace>::all(client.clone()).get("kube-system")).await;
    Ok(system.map_err(|error| describe(&format!("reach {url}"), &error))?.metadata.uid.unwrap_or_default())
}

/// One request, repeated while its fault is a passing one.
async fn call<T, F: Future<Output = kube::Result<T>>>(what: &str, request: impl Fn() -> F) -> Result<T> {
    let delays =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(Duration::from_secs(3));
    let give_up = tokio::time::Instant::now() + PATIENCE;
    let is_passing = |error: &kube::Error| match error {
        kube::Error::Api(status) => status.code == 429 || status.code >= 500 || status.reason == "Conflict",
        kube::Error::HyperError(_) | kube::Error::Service(_) => true,
        _ => false,
    };
    (|| attempt(request()))
        .retry(delays.with_jitter().without_max_times())
        .when(|error| is_passing(error) && tokio::time::Instant::now() < give_up)
        .await
        .map_err(|error| describe(what, &error))
}

async fn attempt<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

fn describe(what: &str, error: &kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            anyhow!("cannot {what}: the API server answered {}: {}", status.code, status.message)
        }
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |cause| cause.source());
            anyhow!("cannot {what}: no answer from the API server: {}", causes.last().unwrap_or(other))
        }
    }
}

/// `None` in place of an answer with one of these status codes.
fn unless<T>(codes: &[u16], result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if codes.contains(&status.code) => Ok(None),
        other => other.map(Some),
    }
}
