//! DaemonSets: which nodes they select, and which images their pods need.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Toleration},
};
use kube::{Api, api::ListParams};
use okdctl_proto::names::Taint;

use super::{Cluster, NodeView, call};

/// The DaemonSet controller adds tolerations for the taints of node conditions.
const CONDITION_TAINT_PREFIX: &str = "node.kubernetes.io/";

pub struct DaemonSetView {
    /// By container name, init containers included. An image that the kubelet never pulls is omitted.
    pub images: BTreeMap<String, String>,
    node_selector: BTreeMap<String, String>,
    /// A node must match one of them. `None` matches every node.
    affinity_terms: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
}

impl DaemonSetView {
    pub(super) fn new(daemon_set: DaemonSet) -> Self {
        let pod = daemon_set.spec.and_then(|spec| spec.template.spec).unwrap_or_default();
        let containers = pod.init_containers.into_iter().flatten().chain(pod.containers);
        let pulled = containers.filter(|container| container.image_pull_policy.as_deref() != Some("Never"));
        let affinity = pod
            .affinity
            .and_then(|affinity| affinity.node_affinity?.required_during_scheduling_ignored_during_execution);
        Self {
            images: pulled.filter_map(|container| Some((container.name, container.image?))).collect(),
            node_selector: pod.node_selector.unwrap_or_default(),
            affinity_terms: affinity.map(|selector| selector.node_selector_terms),
            tolerations: pod.tolerations.unwrap_or_default(),
        }
    }

    /// Whether the DaemonSet controller creates a pod for `node`.
    pub fn selects_node(&self, node: &NodeView) -> bool {
        let is_tolerated = |taint: &Taint| {
            taint.effect == "PreferNoSchedule"
                || taint.key.starts_with(CONDITION_TAINT_PREFIX)
                || self.tolerations.iter().any(|toleration| tolerates_taint(toleration, taint))
        };
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.affinity_terms.as_ref().is_none_or(|terms| terms.iter().any(|term| matches_term(term, node)))
            && node.taints.iter().all(is_tolerated)
    }
}

fn tolerates_taint(toleration: &Toleration, taint: &Taint) -> bool {
    let [key, value, effect] =
        [&toleration.key, &toleration.value, &toleration.effect].map(|field| field.as_deref().unwrap_or_default());
    (key.is_empty() || key == &*taint.key)
        && (effect.is_empty() || effect == taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || value == &*taint.value)
}

/// An empty term matches no node. The only field that a term can name is `metadata.name`.
fn matches_term(term: &NodeSelectorTerm, node: &NodeView) -> bool {
    let labels =
        term.match_expressions.iter().flatten().map(|requirement| (requirement, node.labels.get(&requirement.key)));
    let fields = term.match_fields.iter().flatten().map(|requirement| (requirement, Some(&node.name)));
    let mut requirements = labels.chain(fields).peekable();
    requirements.peek().is_some() && requirements.all(|(requirement, actual)| matches_requirement(requirement, actual))
}

fn matches_requirement(requirement: &NodeSelectorRequirement, actual: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match &*requirement.operator {
        "In" => actual.is_some_and(|actual| values.contains(actual)),
        "NotIn" => actual.is_none_or(|actual| !values.contains(actual)),
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => numbers().is_some_and(|(actual, bound)| actual > bound),
        "Lt" => numbers().is_some_and(|(actual, bound)| actual < bound),
        _ => false,
    }
}

impl Cluster {
    pub async fn list_daemon_sets(&self) -> Result<Vec<DaemonSetView>> {
        let (api, params) = (Api::<DaemonSet>::all(self.client.clone()), ListParams::default());
        Ok(call("list the DaemonSets", || api.list(&params)).await?.into_iter().map(DaemonSetView::new).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn is_selected(mut pod: Value, taint: Option<&str>) -> bool {
        pod["containers"] = json!([]);
        let daemon_set = json!({"spec": {"selector": {}, "template": {"spec": pod}}});
        let node = NodeView {
            name: "node-1".into(),
            labels: [("rack".into(), "7".into())].into(),
            taints: taint.iter().map(|taint| taint.parse().unwrap()).collect(),
            ..NodeView::default()
        };
        DaemonSetView::new(serde_json::from_value(daemon_set).unwrap()).selects_node(&node)
    }

    #[test]
    fn selectors_and_affinity_match_as_in_kubernetes() {
        let with_terms = |terms: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
        let term =
            |key, operator, value| json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        for (pod, expected) in [
            (json!({}), true),
            (json!({"nodeSelector": {"rack": "7"}}), true),
            (json!({"nodeSelector": {"rack": "7", "gpu": ""}}), false),
            (with_terms(json!([term("rack", "In", "8"), term("gpu", "NotIn", "a")])), true),
            (with_terms(json!([term("rack", "DoesNotExist", ""), term("gpu", "Exists", ""), {}])), false),
            (with_terms(json!([term("rack", "Gt", "6")])), true),
            (with_terms(json!([term("rack", "Lt", "7")])), false),
            (
                with_terms(
                    json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]}]),
                ),
                true,
            ),
        ] {
            assert_eq!(is_selected(pod.clone(), None), expected, "{pod}");
        }
    }

    #[test]
    fn a_taint_needs_a_matching_toleration() {
        for (toleration, taint, expected) in [
            (json!({"operator": "Exists"}), "gpu=a:NoExecute", true),
            (json!({"key": "gpu", "value": "a"}), "gpu=a:NoSchedule", true),
            (json!({"key": "gpu", "value": "b"}), "gpu=a:NoSchedule", false),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), "gpu=a:NoSchedule", false),
            (json!({"key": "other"}), "gpu=a:PreferNoSchedule", true),
            (json!({"key": "other"}), "node.kubernetes.io/unschedulable:NoSchedule", true),
        ] {
            assert_eq!(
                is_selected(json!({"tolerations": [toleration]}), Some(taint)),
                expected,
                "{toleration} {taint}"
            );
        }
    }
}
