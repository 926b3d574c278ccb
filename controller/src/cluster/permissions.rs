//! Asks the API server what the controller may do, before a host is touched.

use std::fmt;

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, api::PostParams};

use super::{
    Cluster, call,
    csr::{CLIENT_SIGNER, SERVING_SIGNER},
};

/// A verb, an API group, a resource with any subresource, and an object's name.
#[derive(Clone, Copy)]
pub struct Permission(pub &'static str, pub &'static str, pub &'static str, pub &'static str);

const CERTIFICATES: &str = "certificates.k8s.io";

/// What a join needs late. What it reads first shows its own lack.
pub const JOIN_PERMISSIONS: &[Permission] = &[
    Permission("create", CERTIFICATES, "certificatesigningrequests", ""),
    Permission("watch", CERTIFICATES, "certificatesigningrequests", ""),
    Permission("update", CERTIFICATES, "certificatesigningrequests/approval", ""),
    Permission("approve", CERTIFICATES, "signers", CLIENT_SIGNER),
    Permission("approve", CERTIFICATES, "signers", SERVING_SIGNER),
    Permission("watch", "", "nodes", ""),
    Permission::PATCH_NODES,
];

impl Permission {
    pub const PATCH_NODES: Self = Self("patch", "", "nodes", "");
    pub const EVICT_PODS: Self = Self("create", "", "pods/eviction", "");
    pub const DELETE_PODS: Self = Self("delete", "", "pods", "");
    pub const LIST_DAEMON_SETS: Self = Self("list", "apps", "daemonsets", "");
    pub const DELETE_NODES: Self = Self("delete", "", "nodes", "");
}

impl fmt::Display for Permission {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(format!("{} {} {}", self.0, self.2, self.3).trim_end())
    }
}

impl Cluster {
    pub async fn lacking(&self, needed: &[Permission]) -> Result<Vec<String>> {
        let answers = try_join_all(needed.iter().map(|permission| self.may(*permission))).await?;
        Ok(needed.iter().zip(answers).filter(|(_, may)| !may).map(|(permission, _)| permission.to_string()).collect())
    }

    async fn may(&self, Permission(verb, group, resource, name): Permission) -> Result<bool> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let [verb, group, resource, subresource, name] =
            [verb, group, resource, subresource, name].map(|text| Some(text.into()));
        let resource_attributes =
            Some(ResourceAttributes { verb, group, resource, subresource, name, ..Default::default() });
        let review = SelfSubjectAccessReview {
            spec: SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() },
            ..Default::default()
        };
        let (api, params) = (Api::all(self.client.clone()), PostParams::default());
        let answer = call("ask for the controller's permissions", || api.create(&params, &review)).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
