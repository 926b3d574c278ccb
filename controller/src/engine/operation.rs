//! An operation under way, and what its nodes' runs share.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use okdctl_proto::{
    names::{Release, SimpleName},
    profile::Profile,
    sha256_hex,
    v1::{SecretInputs, Span, Spec, spec::Work},
};
use tokio_util::sync::CancellationToken;

use super::{Halt, Halting, log::Log, peers::Peers, shared::Shared};
use crate::{
    Controller,
    cluster::{Cluster, DaemonSetView, MachineConfig, Permission, Site},
    fleet::Roster,
    installer::Installer,
    lock,
    store::OperationRecord,
    telemetry::Service,
};

/// For a controller that has just started, and resumes before its API server answers.
const CLUSTER_PATIENCE: Duration = Duration::from_secs(120);

pub struct Operation {
    pub controller: Arc<Controller>,
    pub id: String,
    pub spec: Spec,
    pub secrets: SecretInputs,
    pub requested_by: String,
    pub roster: Roster,
    pub(super) attempt: u32,
    pub(super) trace_id: String,
    pub(super) record: tokio::sync::Mutex<OperationRecord>,
    pub(super) log: Log,
    pub(super) peers: Peers,
    pub(super) cancelled: CancellationToken,
    pub(super) failures: AtomicU32,
    /// By name, or `None` for the one that the request gives. A file that is edited meanwhile reaches no node unchecked.
    pub profiles: Mutex<HashMap<Option<SimpleName>, Arc<Profile>>>,
    site: Shared<Site>,
    releases: Shared<Option<(Release, Release)>>,
    installer: OnceLock<Halting<Installer>>,
    lacking: Shared<Vec<String>>,
    daemon_sets: Shared<Vec<DaemonSetView>>,
    machine_configs: Mutex<HashMap<String, Arc<Shared<Arc<MachineConfig>>>>>,
}

impl Operation {
    pub(super) fn new(
        controller: &Arc<Controller>,
        record: OperationRecord,
        secrets: SecretInputs,
        roster: Roster,
        (log, peers): (Log, Peers),
    ) -> Self {
        let cancelled = CancellationToken::new();
        if record.is_cancelled {
            cancelled.cancel();
        }
        Self {
            controller: Arc::clone(controller),
            id: record.info.id.clone(),
            spec: record.spec.clone(),
            requested_by: record.info.requested_by.clone(),
            attempt: record.attempt,
            trace_id: record.info.trace_id.clone(),
            record: record.into(),
            failures: AtomicU32::new(0),
            site: Shared::default(),
            releases: Shared::default(),
            installer: OnceLock::new(),
            peers,
            lacking: Shared::default(),
            daemon_sets: Shared::default(),
            machine_configs: Mutex::default(),
            profiles: Mutex::default(),
            secrets,
            roster,
            log,
            cancelled,
        }
    }

    pub(super) fn has_failed_enough(&self) -> bool {
        self.spec.max_failures > 0 && self.failures.load(Ordering::Relaxed) >= self.spec.max_failures
    }

    pub async fn cluster(&self) -> Halting<Arc<Cluster>> {
        let connected = self.controller.cluster.within(CLUSTER_PATIENCE).await;
        connected.map_err(|error| {
            Halt::from(error).remedy("Check the controller's kubeconfig, and that the API server is up.")
        })
    }

    /// Read once, however many nodes ask.
    pub async fn site(&self) -> Halting<&Site> {
        let read = async || {
            if let Some(Work::Install(_)) = self.spec.work {
                return self
                    .installer()
                    .map(|files| Site::to_install(files.release, files.kubernetes, files.release_image.clone()));
            }
            let site = Box::pin(self.cluster().await?.site()).await;
            site.map_err(|error| {
                Halt::from(error)
                    .remedy("Check the API server, and that the controller has the permissions in docs/deploy.md.")
            })
        };
        self.site.get(read).await
    }

    /// For a workflow that needs no more of the site, or that also serves a 3.x cluster, which has none.
    pub async fn releases(&self) -> Halting<Option<(Release, Release)>> {
        self.releases.get(async || Ok(self.cluster().await?.releases().await?)).await.copied()
    }

    pub fn installer(&self) -> Halting<&Installer> {
        let parse = || match &self.spec.work {
            Some(Work::Install(options)) => Ok(Installer::parse(options, self.secrets.installer.as_ref())?),
            _ => Err(Halt::failure("this operation is no install")),
        };
        self.installer.get_or_init(parse).as_ref().map_err(Halt::clone)
    }

    /// Asked once: all of an operation's runs need the same.
    pub async fn lacking(&self, needed: &[Permission]) -> Halting<Vec<String>> {
        self.lacking.get(async || Ok(self.cluster().await?.lacking(needed).await?)).await.cloned()
    }

    pub async fn list_daemon_sets(&self) -> Halting<&Vec<DaemonSetView>> {
        self.daemon_sets.get(async || Ok(self.cluster().await?.list_daemon_sets().await?)).await
    }

    pub async fn machine_config(&self, name: &str) -> Halting<Arc<MachineConfig>> {
        let cell = Arc::clone(lock(&self.machine_configs).entry(name.into()).or_default());
        cell.get(async || Ok(Arc::new(self.cluster().await?.machine_config(name).await?))).await.cloned()
    }

    /// The spans of the operation (with no `node`) and of each run have IDs that a restarted controller arrives at
    /// again, so that what was exported before the restart still finds its parent.
    pub(super) fn span_id(&self, node: &str) -> String {
        format!("{:.16}", sha256_hex(format!("{}/{}/{node}", self.id, self.attempt).as_bytes()))
    }

    pub(super) fn traceparent(&self, node: &str) -> String {
        format!("00-{}-{}-01", self.trace_id, self.span_id(node))
    }

    pub(super) fn export_span(&self, node: &str, parent_id: String, started_ms: i64, error: Option<String>) {
        let span = Span {
            context: self.traceparent(node),
            name: format!("{} {node}", self.spec.kind()).trim_end().into(),
            start_us: started_ms.saturating_mul(1000),
            end_us: jiff::Timestamp::now().as_microsecond(),
            attributes: [("okdctl.operation".into(), self.id.clone())].into(),
            parent_id,
            error,
        };
        self.controller.spans.export(Service::Controller, span);
    }
}
