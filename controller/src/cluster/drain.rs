//! A node's pods: which a drain must move, what would stop it, and the eviction itself.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
    core::{Selector, SelectorExt},
    runtime::watcher::{self, Event, watcher},
};
use okdctl_proto::v1::Drain;
use serde_json::json;

use super::{Cluster, call, site::MCO_NAMESPACE, unless};

#[derive(Debug, Default)]
pub struct PodView {
    namespace: String,
    name: String,
    pub uid: String,
    labels: BTreeMap<String, String>,
    /// Its controller's kind and name.
    owner: Option<(String, String)>,
    is_mirror: bool,
    phase: String,
    is_ready: bool,
    has_empty_dir: bool,
    /// When it is due to be gone.
    pub deleted_ms: Option<i64>,
}

/// What stands in a drain's way, by name.
#[derive(Debug, Default, PartialEq)]
pub struct Forecast {
    pub moving: usize,
    pub unmanaged: Vec<String>,
    pub losing_data: Vec<String>,
    /// Pods whose budget allows nothing even when all its pods are healthy.
    pub blocked: Vec<String>,
    /// Pods whose budget allows nothing just now.
    pub delayed: Vec<String>,
}

impl PodView {
    fn new(pod: Pod) -> Self {
        let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let status = pod.status.clone().unwrap_or_default();
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            labels: pod.labels().clone(),
            owner: owner.map(|owner| (owner.kind.clone(), owner.name.clone())),
            is_mirror: pod.annotations().contains_key("kubernetes.io/config.mirror"),
            phase: status.phase.unwrap_or_default(),
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            has_empty_dir: pod
                .spec
                .iter()
                .flat_map(|spec| spec.volumes.iter().flatten())
                .any(|volume| volume.empty_dir.is_some()),
            deleted_ms: pod.metadata.deletion_timestamp.map(|time| time.0.as_millisecond()),
        }
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// A DaemonSet would put its pod back, and a mirror pod is only the API's picture of a static one.
    pub fn stays(&self) -> bool {
        self.is_mirror || self.owner.as_ref().is_some_and(|(kind, _)| kind == "DaemonSet")
    }

    pub fn is_mcd(&self) -> bool {
        self.namespace == MCO_NAMESPACE && self.owner.as_ref().is_some_and(|(_, name)| name == "machine-config-daemon")
    }
}

impl Forecast {
    fn new(pods: &[PodView], budgets: &[PodDisruptionBudget], options: &Drain) -> Self {
        let moving = || pods.iter().filter(|pod| !pod.stays());
        let mut forecast = Self { moving: moving().count(), ..Self::default() };
        for pod in moving().filter(|pod| !matches!(&*pod.phase, "Succeeded" | "Failed") && pod.deleted_ms.is_none()) {
            forecast.unmanaged.extend((pod.owner.is_none() && !options.force).then(|| pod.full_name()));
            forecast.losing_data.extend((pod.has_empty_dir && !options.delete_emptydir_data).then(|| pod.full_name()));
            let covering: Vec<_> =
                budgets.iter().filter(|budget| pod.phase != "Pending" && covers(budget, pod)).collect();
            let names = covering.iter().map(|budget| budget.name_any()).collect::<Vec<_>>().join(" and ");
            let named = format!("{} (budget {names})", pod.full_name());
            match covering[..] {
                [] => {}
                [budget] => {
                    let status = budget.status.clone().unwrap_or_default();
                    let lets_unhealthy_go = status.current_healthy >= status.desired_healthy
                        || budget.spec.as_ref().and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref())
                            == Some("AlwaysAllow");
                    if status.disruptions_allowed == 0 && (pod.is_ready || !lets_unhealthy_go) {
                        let is_lasting = status.expected_pods > 0 && status.desired_healthy >= status.expected_pods;
                        if is_lasting { &mut forecast.blocked } else { &mut forecast.delayed }.push(named);
                    }
                }
                // The API evicts no pod that has two.
                _ => forecast.blocked.push(named),
            }
        }
        forecast
    }
}

fn covers(budget: &PodDisruptionBudget, pod: &PodView) -> bool {
    let selector = budget.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
    budget.namespace().as_ref() == Some(&pod.namespace)
        && selector.is_some_and(|selector| selector.matches(&pod.labels))
}

impl Cluster {
    pub async fn pods_on(&self, node: &str, selector: &str) -> Result<Vec<PodView>> {
        let (api, params) = (
            Api::<Pod>::all(self.client.clone()),
            ListParams::default().fields(&format!("spec.nodeName={node}")).labels(selector),
        );
        Ok(call(&format!("list the pods on {node}"), || api.list(&params))
            .await?
            .into_iter()
            .map(PodView::new)
            .collect())
    }

    /// Ends when a watch has seen the last of these pods go. It only saves time, so after a fault it never ends.
    pub async fn departure(&self, node: &str, uids: &HashSet<String>) {
        let on_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
        let mut events = watcher(Api::<Pod>::all(self.client.clone()), on_node).boxed();
        let mut present = HashSet::new();
        while let Some(Ok(event)) = events.next().await {
            let may_be_over = matches!(event, Event::InitDone | Event::Delete(_));
            match event {
                Event::InitApply(pod) => present.extend(pod.uid().filter(|uid| uids.contains(uid))),
                Event::Delete(pod) => drop(present.remove(&pod.uid().unwrap_or_default())),
                _ => {}
            }
            if may_be_over && present.is_empty() {
                return;
            }
        }
        std::future::pending().await
    }

    pub async fn forecast(&self, pods: &[PodView], options: &Drain) -> Result<Forecast> {
        let guarded = pods.iter().filter(|pod| !pod.stays() && !options.disable_eviction);
        let list = async |namespace: &str| {
            let (api, all) =
                (Api::<PodDisruptionBudget>::namespaced(self.client.clone(), namespace), ListParams::default());
            anyhow::Ok(call("list the disruption budgets", || api.list(&all)).await?.items)
        };
        let namespaces: BTreeSet<_> = guarded.map(|pod| &*pod.namespace).collect();
        let lists: Vec<_> = namespaces.into_iter().map(list).collect();
        Ok(Forecast::new(pods, &futures::future::try_join_all(lists).await?.concat(), options))
    }

    /// Returns why not, if a budget refuses for now.
    pub async fn evict(&self, pod: &PodView, options: &Drain) -> Result<Option<String>> {
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        // A StatefulSet's next pod has the same name.
        let preconditions = Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        let delete = DeleteParams {
            grace_period_seconds: options.grace_period_seconds,
            preconditions,
            ..DeleteParams::default()
        };
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": delete});
        let evict = async || {
            let answer = match options.disable_eviction {
                true => api.delete(&pod.name, &delete).await.map(drop),
                false => api
                    .create_subresource::<_, serde_json::Value>(
                        "eviction",
                        &pod.name,
                        &PostParams::default(),
                        &eviction,
                    )
                    .await
                    .map(drop),
            };
            match unless(&[404, 409], answer) {
                Err(kube::Error::Api(status)) if matches!(status.code, 429 | 500) => {
                    let cause = status.details.and_then(|details| details.causes.into_iter().next());
                    Ok(Some(cause.map_or(status.message, |cause| cause.message)))
                }
                // Its namespace is being deleted, and takes it along.
                Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains("being terminated") => {
                    Ok(None)
                }
                other => other.map(|_| None),
            }
        };
        call(&format!("evict the pod {}", pod.full_name()), evict).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_block_a_drain_is_named() {
        let pod = |name: &str, owner: Option<&str>| PodView {
            namespace: "n".into(),
            name: name.into(),
            labels: [("app".into(), name.into())].into(),
            owner: owner.map(|kind| (kind.into(), "x".into())),
            phase: "Running".into(),
            is_ready: true,
            ..PodView::default()
        };
        let budget = |app: &str, allowed: i32, desired: i32, expected: i32| {
            let status = json!({"disruptionsAllowed": allowed, "desiredHealthy": desired, "currentHealthy": desired + allowed, "expectedPods": expected});
            let spec = json!({"selector": {"matchLabels": {"app": app}}});
            serde_json::from_value(json!({"metadata": {"name": app, "namespace": "n"}, "spec": spec, "status": status}))
                .unwrap()
        };
        let managed = |name| pod(name, Some("ReplicaSet"));
        let pods = [
            pod("bare", None),
            PodView { phase: "Succeeded".into(), has_empty_dir: true, ..pod("finished", None) },
            PodView { is_mirror: true, ..pod("static", None) },
            PodView { has_empty_dir: true, ..pod("daemon", Some("DaemonSet")) },
            PodView { has_empty_dir: true, ..managed("cache") },
            PodView { is_ready: false, ..managed("sick") },
            managed("only"),
            managed("healing"),
            managed("spare"),
        ];
        let budgets =
            [budget("only", 0, 1, 1), budget("healing", 0, 1, 2), budget("spare", 1, 1, 2), budget("sick", 0, 1, 2)];
        let (blocked, delayed) =
            (vec!["n/only (budget only)".to_string()], vec!["n/healing (budget healing)".to_string()]);
        let expected = Forecast {
            moving: 7,
            unmanaged: vec!["n/bare".into()],
            losing_data: vec!["n/cache".into()],
            blocked,
            delayed,
        };
        assert_eq!(Forecast::new(&pods, &budgets, &Drain::default()), expected);
        let allowing = Drain { force: true, delete_emptydir_data: true, ..Drain::default() };
        assert_eq!(
            Forecast::new(&pods, &budgets, &allowing),
            Forecast { unmanaged: vec![], losing_data: vec![], ..expected }
        );
    }
}
