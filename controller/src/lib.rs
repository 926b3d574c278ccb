//! The okdctl controller decides, orders and remembers. It never touches a host.

mod api;
mod automation;
pub mod backup;
mod checks;
mod cluster;
mod engine;
mod explain;
mod fleet;
mod installer;
mod location;
mod metrics;
pub mod serve;
mod standby;
mod store;
pub mod telemetry;
mod workflows;

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use okdctl_proto::{config::Address, names::SimpleName, profile::Library};
use rand::seq::IndexedRandom;

pub use self::store::Store;

/// What every request and every operation shares.
struct Controller {
    store: store::Store,
    fleet: std::sync::Arc<fleet::Fleet>,
    cluster: cluster::Connection,
    engine: engine::Engine,
    profiles: Library,
    /// For hosts that are not CoreOS.
    default_profile: SimpleName,
    advertised: Vec<Address>,
    trace_url: Option<String>,
    agent_certificate_life: std::time::Duration,
    spans: telemetry::Exporter,
    metrics: metrics::Metrics,
    newer_epoch: standby::NewerEpoch,
}

impl Controller {
    /// The agent's labels, over those of its Node.
    fn labels_of(&self, agent: &fleet::Agent) -> BTreeMap<String, String> {
        let record = agent.record();
        let node = self
            .cluster
            .now()
            .ok()
            .zip(record.claim.as_ref())
            .and_then(|(cluster, claim)| cluster.nodes.get(&claim.name));
        let mut labels = node.map(|node| node.labels.clone()).unwrap_or_default();
        labels.extend(record.labels.clone());
        labels
    }
}

/// No holder of these locks can panic half-way through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Five bits a character, from a secure generator, with no two that look alike.
fn random_id(length: usize) -> String {
    const ALPHABET: &[u8; 32] = b"23456789abcdefghijkmnpqrstuvwxyz";
    (0..length).filter_map(|_| ALPHABET.choose(&mut rand::rng())).map(|byte| char::from(*byte)).collect()
}
