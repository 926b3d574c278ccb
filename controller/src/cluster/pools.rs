//! MachineConfigPools: what each serves, and which Nodes it takes.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    api::{DynamicObject, ListParams},
    core::{Selector, SelectorExt},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Cluster, call, is_control_plane_role,
    site::{MCO_GROUP, text},
    unless,
};

pub struct Pool {
    /// The rendered MachineConfig that the server hands to new nodes.
    pub config: String,
    /// Labels that put a Node in this pool.
    pub labels: BTreeMap<String, String>,
    /// Absent when it selects nothing. To the MCO, so does an empty one.
    selector: Option<Selector>,
}

impl Pool {
    fn new(object: &Value) -> Self {
        let (spec, status) = (&object["spec"], &object["status"]);
        let newest = if status["updatedMachineCount"].as_u64() > Some(0) { [spec, status] } else { [status, spec] };
        let config = newest.iter().map(|part| text(&part["configuration"]["name"])).find(|name| !name.is_empty());
        let written = LabelSelector::deserialize(&spec["nodeSelector"]).unwrap_or_default();
        let required =
            written.match_expressions.iter().flatten().filter(|term| matches!(&*term.operator, "In" | "Exists"));
        let first_values =
            required.map(|term| (term.key.clone(), term.values.iter().flatten().next().cloned().unwrap_or_default()));
        Self {
            config: config.unwrap_or_default(),
            labels: written.match_labels.clone().into_iter().flatten().chain(first_values).collect(),
            selector: Selector::try_from(written).ok().filter(|selector| !selector.selects_all()),
        }
    }

    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

/// The names that a worker can choose from, as a list.
pub fn worker_pools(pools: &BTreeMap<String, Pool>) -> String {
    pools.keys().filter(|name| !is_control_plane_role(name)).cloned().collect::<Vec<_>>().join(", ")
}

impl Cluster {
    pub async fn pools(&self) -> Result<BTreeMap<String, Pool>> {
        let (api, all) = (self.dynamic(MCO_GROUP, "MachineConfigPool"), ListParams::default());
        let listed = call("list the MachineConfigPools", async || unless(&[404], api.list(&all).await)).await?;
        let pool = |object: DynamicObject| (object.metadata.name.unwrap_or_default(), Pool::new(&object.data));
        Ok(listed.into_iter().flatten().map(pool).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_selects_as_kubernetes_does() {
        let pool = |selector| Pool::new(&json!({"spec": {"nodeSelector": selector}}));
        let gpus = pool(json!({"matchExpressions": [
            {"key": "gpu", "operator": "In", "values": ["a", "b"]},
            {"key": "rack", "operator": "Exists"},
            {"key": "spare", "operator": "DoesNotExist"},
        ]}));
        let labels =
            |all: &[(&str, &str)]| all.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        assert!(gpus.selects(&gpus.labels) && gpus.selects(&labels(&[("gpu", "b"), ("rack", "7")])));
        assert!(!gpus.selects(&labels(&[("gpu", "b"), ("rack", "7"), ("spare", "")])));
        assert!(!pool(json!({})).selects(&gpus.labels) && !pool(json!(null)).selects(&gpus.labels));
    }
}
