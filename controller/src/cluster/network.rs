//! The cluster network's pods on one node: the usual reason why a new Node stays NotReady.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use super::{Cluster, call};

const NAMESPACES: [&str; 3] = ["openshift-ovn-kubernetes", "openshift-sdn", "openshift-multus"];

#[derive(Debug, Default)]
pub struct NetworkPods {
    /// Each pod's name and state.
    pub pods: Vec<String>,
    /// Why a DaemonSet could not create its pods.
    pub failed_creations: Vec<String>,
}

impl Cluster {
    pub async fn network_pods(&self, node: &str) -> Result<NetworkPods> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let failed = ListParams::default().fields("involvedObject.kind=DaemonSet,reason=FailedCreate");
        let mut found = NetworkPods::default();
        for namespace in NAMESPACES {
            let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
            let pods = call("list the network's pods", || pods.list(&on_node)).await?;
            found.pods.extend(pods.iter().map(|pod| format!("{namespace}/{}: {}", pod.name_any(), state(pod))));
            if pods.items.is_empty() {
                let events = Api::<Event>::namespaced(self.client.clone(), namespace);
                let events = call("list the network's events", || events.list(&failed)).await?;
                let newest = events.into_iter().max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0));
                found.failed_creations.extend(newest.map(|event| {
                    let set = event.involved_object.name.unwrap_or_default();
                    format!("DaemonSet {namespace}/{set}: {}", event.message.unwrap_or_default())
                }));
            }
        }
        Ok(found)
    }
}

fn state(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let containers = status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
    let waiting = containers.filter_map(|container| container.state?.waiting).next();
    match waiting {
        Some(why) => format!("{} {}", why.reason.unwrap_or_default(), why.message.unwrap_or_default()).trim().into(),
        None => status.phase.unwrap_or_default(),
    }
}
