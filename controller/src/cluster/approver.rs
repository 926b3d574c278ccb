//! Approves the serving CSRs of managed nodes, for as long as they are managed.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use okdctl_proto::text::printable;
use tokio::time::Instant;

use super::{
    Cluster, Csr, NodeView,
    csr::{CsrState, NODE_PREFIX, NODES_GROUP, Request},
    index::Key,
    nodes::normal,
};
use crate::{
    fleet::Fleet,
    lock,
    store::{Audit, Store},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const RESERVED_LIFE: Duration = Duration::from_secs(300);
const AT_ONCE: usize = 16;

#[derive(Default)]
pub(super) struct Approver {
    /// By the CSR's name.
    holdups: Mutex<HashMap<String, Holdup>>,
}

/// Why a CSR is still pending.
#[derive(Clone, PartialEq)]
pub enum Holdup {
    /// Waiting does not mend it.
    Refused(String),
    Delayed(String),
}

impl Holdup {
    pub fn why(&self) -> &str {
        let (Self::Refused(why) | Self::Delayed(why)) = self;
        why
    }
}

/// What no kubelet may be certified for.
#[derive(Default)]
pub(super) struct Reserved {
    pub names: Vec<String>,
    pub networks: Vec<IpNet>,
}

impl Cluster {
    pub fn holdup(&self, csr: &Csr, fleet: &Fleet) -> Holdup {
        match lock(&self.approver.holdups).get(&csr.name) {
            Some(holdup) => holdup.clone(),
            None if !csr.is_serving => Holdup::Refused("okdctl approves no client CSR but its own".into()),
            None if is_managed(csr, fleet) => Holdup::Delayed("okdctl has yet to decide on it".into()),
            None => Holdup::Refused("it is not for a node that okdctl manages".into()),
        }
    }

    pub(super) async fn approve_serving_requests(&self, store: &Store, fleet: &Fleet) {
        let (mut csrs, mut nodes, mut agents) = (self.csrs.changes(), self.nodes.changes(), fleet.changes());
        let mut reserved: Option<(Reserved, Instant)> = None;
        // The watch shows an approval only a moment later.
        let mut approved: HashSet<String> = HashSet::new();
        loop {
            let mut pending = self.csrs.find(&Key::PendingServing);
            let names: HashSet<_> = pending.iter().map(|csr| csr.name.clone()).collect();
            approved.retain(|name| names.contains(name));
            lock(&self.approver.holdups).retain(|name, _| names.contains(name));
            pending.retain(|csr| is_managed(csr, fleet) && !approved.contains(&csr.name));

            if !pending.is_empty() && reserved.as_ref().is_none_or(|(_, read)| read.elapsed() > RESERVED_LIFE) {
                match self.reserved().await {
                    Ok(fresh) => reserved = Some((fresh, Instant::now())),
                    Err(error) => pending.drain(..).for_each(|csr| self.note(&csr, delayed(&error))),
                }
            }
            if let Some((reserved, _)) = &reserved {
                let decisions: Vec<_> = pending.into_iter().map(|csr| self.decide(csr, reserved, store)).collect();
                let decided: Vec<_> = futures::stream::iter(decisions).buffer_unordered(AT_ONCE).collect().await;
                approved.extend(decided.into_iter().flatten());
            }
            // A Node's addresses, or a claim, can make a refused request right.
            let is_waiting = names.len() > approved.len();
            tokio::select! {
                _ = csrs.recv() => {}
                _ = nodes.recv(), if is_waiting => {}
                _ = agents.recv(), if is_waiting => {}
                () = tokio::time::sleep(RETRY_INTERVAL), if is_waiting => {}
            }
            (csrs, nodes, agents) = (csrs.resubscribe(), nodes.resubscribe(), agents.resubscribe());
        }
    }

    /// Returns the CSR's name if it is approved.
    async fn decide(&self, csr: Arc<Csr>, reserved: &Reserved, store: &Store) -> Option<String> {
        let (CsrState::Pending(object), Some(name)) = (&csr.state, &csr.node) else { return None };
        let approve = async {
            let node = self.nodes.get(name).ok_or_else(|| Holdup::Delayed("its Node does not exist".into()))?;
            let namesakes = node.addresses.iter().flat_map(|address| self.nodes.find(&Key::Called(address.clone())));
            let neighbours: Vec<_> = namesakes.filter(|other| other.name != node.name).collect();
            check(&object.spec, &node, &neighbours, reserved).map_err(|why| Holdup::Refused(format!("{why:#}")))?;
            lock(&self.approver.holdups).remove(&csr.name);
            let record = async {
                self.approve(object, "okdctl manages this node, and the names are its own").await?;
                let subject = &format!("{} for {name}", csr.name);
                store.audit(Audit { who: "controller", action: "approve serving CSR", subject }).await
            };
            record.await.map_err(|error| delayed(&error))
        };
        approve.await.map_err(|holdup| self.note(&csr, holdup)).ok().map(|()| csr.name.clone())
    }

    fn note(&self, csr: &Csr, holdup: Holdup) {
        if lock(&self.approver.holdups).insert(csr.name.clone(), holdup.clone()).as_ref() != Some(&holdup) {
            tracing::warn!("left the CSR {} pending: {}", csr.name, printable(holdup.why()));
        }
    }
}

fn delayed(error: &anyhow::Error) -> Holdup {
    Holdup::Delayed(format!("{error:#}"))
}

fn is_managed(csr: &Csr, fleet: &Fleet) -> bool {
    csr.node.as_ref().is_some_and(|node| fleet.holder_of(node).is_some())
}

fn is_called(node: &NodeView, name: &str) -> bool {
    node.name == name || node.addresses.iter().any(|address| address == name)
}

fn check(
    spec: &CertificateSigningRequestSpec,
    node: &NodeView,
    neighbours: &[Arc<NodeView>],
    reserved: &Reserved,
) -> Result<()> {
    let requester = spec.username.as_deref().unwrap_or_default();
    ensure!(requester.strip_prefix(NODE_PREFIX) == Some(&node.name), "it was filed by {requester}, not by the node");
    ensure!(spec.groups.iter().flatten().any(|group| group == NODES_GROUP), "its requester is not in {NODES_GROUP}");
    let mut usages: Vec<_> = spec.usages.iter().flatten().filter(|usage| *usage != "key encipherment").collect();
    usages.sort();
    ensure!(usages == ["digital signature", "server auth"], "its usages are not a kubelet's");

    let request = Request::parse(&spec.request.0)?;
    ensure!(request.node.as_ref() == Some(&node.name), "its subject is not the node's");
    ensure!(!request.asks_for_more, "it asks for more than DNS names and IP addresses");
    if let Some(address) =
        request.addresses.iter().find(|ip| ip.is_loopback() || reserved.networks.iter().any(|net| net.contains(*ip)))
    {
        bail!("{address} is an address of the API, of a service or of loopback");
    }
    for name in request.names.iter().map(|name| normal(name)).chain(request.addresses.iter().map(IpAddr::to_string)) {
        ensure!(node.addresses.contains(&name), "{name} is not among the Node's addresses");
        ensure!(
            !is_service_name(&name) && !reserved.names.contains(&name),
            "{name} is a name of the API or of a service"
        );
        if let Some(other) = neighbours.iter().find(|other| is_called(other, &name)) {
            bail!("{name} belongs to the Node {}", other.name);
        }
    }
    Ok(())
}

fn is_service_name(name: &str) -> bool {
    matches!(name, "localhost" | "kubernetes" | "kubernetes.default" | "openshift" | "openshift.default")
        || name.contains('*')
        || [".svc", ".cluster.local"].iter().any(|suffix| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use rcgen::{DnType, SanType};

    use super::{super::csr::tests::*, *};

    #[test]
    fn only_a_nodes_own_names_are_certified() {
        let claimed = [
            "node-3",
            "10.0.0.3",
            "FD00::3",
            "node-30",
            "10.0.0.30",
            "172.30.0.1",
            "api.c.test",
            "a.b.svc",
            "127.0.0.1",
            "*.c.test",
        ];
        let node = NodeView { name: "node-3".into(), addresses: claimed.map(normal).into(), ..NodeView::default() };
        let other =
            [Arc::new(NodeView { name: "node-30".into(), addresses: vec!["10.0.0.30".into()], ..NodeView::default() })];
        let reserved = Reserved { names: vec!["api.c.test".into()], networks: vec!["172.30.0.0/16".parse().unwrap()] };
        let subject = [(DnType::OrganizationName, "system:nodes"), (DnType::CommonName, "system:node:node-3")];
        let spec = |names: &[&str]| CertificateSigningRequestSpec {
            request: ByteString(pem(&request(&subject, names))),
            username: Some("system:node:node-3".into()),
            groups: Some(vec![NODES_GROUP.into()]),
            usages: Some(vec!["server auth".into(), "digital signature".into()]),
            ..Default::default()
        };
        check(&spec(&["node-3", "10.0.0.3", "fd00::3"]), &node, &other, &reserved).unwrap();

        let mut with_uri = request(&subject, &["node-3"]);
        with_uri.subject_alt_names.push(SanType::URI("spiffe://a".try_into().unwrap()));
        let genuine = || spec(&["node-3"]);
        for (spec, why) in [
            (spec(&["node-3", "example.com"]), "not among"),
            (spec(&["node-30"]), "belongs to"),
            (spec(&["10.0.0.30"]), "belongs to"),
            (spec(&["172.30.0.1"]), "address of the API"),
            (spec(&["::ffff:172.30.0.1"]), "address of the API"),
            (spec(&["127.0.0.1"]), "loopback"),
            (spec(&["API.c.test"]), "name of the API"),
            (spec(&["a.b.svc"]), "name of the API"),
            (spec(&["*.c.test"]), "name of the API"),
            (CertificateSigningRequestSpec { username: Some("system:node:node-30".into()), ..genuine() }, "filed by"),
            (CertificateSigningRequestSpec { groups: None, ..genuine() }, "not in"),
            (CertificateSigningRequestSpec { usages: Some(vec!["client auth".into()]), ..genuine() }, "usages"),
            (CertificateSigningRequestSpec { request: ByteString(pem(&with_uri)), ..genuine() }, "more than"),
        ] {
            let error = check(&spec, &node, &other, &reserved).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
