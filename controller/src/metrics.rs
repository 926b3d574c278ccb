//! Health and Prometheus metrics, over plain HTTP. They hold counts and times, and no name.

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use okdctl_proto::v1::State;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{
    Controller,
    fleet::{AgentRecord, Standing},
    lock,
};

const MOST_CONNECTIONS: usize = 32;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    operations: Family<Labels<2>, Counter>,
    steps: Family<Labels<2>, Histogram>,
    refusals: Family<Labels<1>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let steps = Family::<_, _>::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 3.0, 12)));
        Self { operations: Family::default(), steps, refusals: Family::default() }
    }
}

impl Metrics {
    pub fn count_operation(&self, kind: &'static str, state: State) {
        self.operations.get_or_create(&[("kind", kind), ("state", state.word())]).inc();
    }

    pub fn time_step(&self, kind: &'static str, step: &'static str, ms: i64) {
        self.steps.get_or_create(&[("kind", kind), ("step", step)]).observe(ms as f64 / 1000.0);
    }

    pub fn count_refusal(&self, reason: &'static str) {
        self.refusals.get_or_create(&[("reason", reason)]).inc();
    }
}

/// A standby has no `controller`.
pub async fn serve(controller: Option<&Arc<Controller>>, listener: TcpListener) {
    let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = Arc::clone(&room).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let controller = controller.cloned();
        tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, !>(answer(controller.as_deref(), request.uri().path())))
            });
            let _ = tokio::time::timeout(
                CONNECTION_TIME,
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service),
            )
            .await;
            drop(place);
        });
    }
}

fn answer(controller: Option<&Controller>, path: &str) -> Response<String> {
    let (status, kind, body) = match path {
        "/metrics" => {
            let text = controller.map_or_else(|| finish(Registry::with_prefix("okdctl"), false), render);
            (StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", text)
        }
        "/healthz" => (StatusCode::OK, "text/plain", "ok\n".into()),
        "/readyz" if controller.is_none() => (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "standby\n".into()),
        "/readyz" if controller.is_some_and(|active| active.cluster.now().is_ok()) => {
            (StatusCode::OK, "text/plain", "ok\n".into())
        }
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "no cluster yet\n".into()),
        _ => (StatusCode::NOT_FOUND, "text/plain", "there are /healthz, /readyz and /metrics\n".into()),
    };
    Response::builder().status(status).header(CONTENT_TYPE, kind).body(body).unwrap_or_default()
}

fn render(controller: &Controller) -> String {
    let (fleet, metrics) = (&controller.fleet, &controller.metrics);
    let (agents, expiries) = (Family::<Labels<1>, Gauge>::default(), Family::<Labels<1>, Gauge>::default());
    let all = fleet.agents();
    let (records, revoked): (Vec<_>, Vec<_>) =
        all.iter().map(|agent| agent.record()).partition(|record| record.standing == Standing::Approved);
    let online = all.iter().filter(|agent| agent.is_online()).count();
    let counts = [
        ("online", online),
        ("offline", records.len().saturating_sub(online)),
        ("revoked", revoked.len()),
        ("pending", fleet.pending().len()),
        ("quarantined", all.iter().map(|agent| lock(&agent.clones).len()).sum()),
    ];
    for (state, count) in counts {
        agents.get_or_create(&[("state", state)]).set(count.try_into().unwrap_or(i64::MAX));
    }
    let soonest = |end: fn(&AgentRecord) -> Option<i64>| records.iter().filter_map(|record| end(record)).min();
    let ends = [
        ("ca", Some(fleet.authority().expires_ms())),
        ("user", fleet.users().iter().filter(|user| user.is_valid()).map(|user| user.expires_ms).min()),
        ("agent", soonest(|agent| Some(agent.certificate_expires_ms).filter(|end| *end > 0))),
        ("kubelet_client", soonest(|agent| agent.claim.as_ref().and(agent.facts.kubelet_client_expires_ms))),
        ("kubelet_serving", soonest(|agent| agent.claim.as_ref().and(agent.facts.kubelet_serving_expires_ms))),
    ];
    for (kind, end) in ends {
        end.map(|end| expiries.get_or_create(&[("kind", kind)]).set(end / 1000));
    }
    let active = Gauge::<i64>::default();
    active.set(controller.engine.active_count().try_into().unwrap_or(i64::MAX));

    let mut registry = Registry::with_prefix("okdctl");
    registry.register("operations", "Operations that have ended", metrics.operations.clone());
    registry.register("operations_active", "Operations under way", active);
    registry.register("step_duration_seconds", "How long steps that did something took", metrics.steps.clone());
    registry.register(
        "enrolments_refused",
        "Enrolments and connections of agents that were refused",
        metrics.refusals.clone(),
    );
    registry.register("agents", "Agents", agents);
    registry.register(
        "certificate_expiry_timestamp_seconds",
        "When the first certificate of each kind expires",
        expiries,
    );
    finish(registry, true)
}

fn finish(mut registry: Registry, is_active: bool) -> String {
    registry.register(
        "controller_active",
        "1 on the active controller, 0 on a standby",
        ConstGauge::new(i64::from(is_active)),
    );
    let mut text = String::new();
    // Writing to a string does not fail.
    let _ = encode(&mut text, &registry);
    text
}
