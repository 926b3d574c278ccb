//! Certificate signing requests: reading them, and getting a kubelet's client certificate.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    ByteString,
    api::certificates::v1::{
        CertificateSigningRequest, CertificateSigningRequestCondition, CertificateSigningRequestSpec,
    },
};
use kube::api::{ObjectMeta, PostParams};
use okdctl_proto::names::NodeName;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

use super::{
    Cluster, call,
    index::{Key, Keyed},
    unless,
};
use crate::fleet::short_name;

pub(super) const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub(super) const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
pub(super) const NODE_PREFIX: &str = "system:node:";
pub(super) const NODES_GROUP: &str = "system:nodes";

#[derive(Debug, PartialEq)]
pub struct Csr {
    pub name: String,
    pub requester: String,
    /// The node that its subject names.
    pub node: Option<String>,
    pub is_serving: bool,
    pub(super) state: CsrState,
}

#[derive(Debug, PartialEq)]
pub(super) enum CsrState {
    Pending(Box<CertificateSigningRequest>),
    Approved,
    Issued(String),
    Denied(String),
}

/// The parts of a PKCS #10 request whose signature holds.
#[derive(Debug, Default)]
pub(super) struct Request {
    /// The node, if the subject is exactly `O=system:nodes, CN=system:node:NAME`.
    pub node: Option<String>,
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// A URI, an e-mail address, or a CA's rights.
    pub asks_for_more: bool,
}

impl Request {
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(pem).ok().context("it is not PEM")?;
        let (_, request) = X509CertificationRequest::from_der(&pem.contents).ok().context("it is malformed")?;
        request.verify_signature().ok().context("its signature does not hold")?;
        let subject = &request.certification_request_info.subject;
        let is_in_group = subject.iter_organization().any(|group| group.as_str() == Ok(NODES_GROUP));
        let node = subject.iter_common_name().next().and_then(|name| name.as_str().ok()?.strip_prefix(NODE_PREFIX));
        let node = node.filter(|_| is_in_group && subject.iter_attributes().count() == 2);
        // A second attribute could hide names from this parser that the signer's would find.
        let asks_for_more = request.certification_request_info.attributes().len() > 1;
        let mut parsed = Self { node: node.map(String::from), asks_for_more, ..Self::default() };
        for extension in request.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(names) => {
                    names.general_names.iter().for_each(|name| parsed.add(name))
                }
                ParsedExtension::KeyUsage(_) | ParsedExtension::ExtendedKeyUsage(_) => {}
                _ => parsed.asks_for_more = true,
            }
        }
        Ok(parsed)
    }

    fn add(&mut self, name: &GeneralName<'_>) {
        let address = |bytes: &[u8]| {
            <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        };
        match name {
            GeneralName::DNSName(name) => self.names.push(name.to_lowercase()),
            GeneralName::IPAddress(bytes) if let Ok(address) = address(bytes) => {
                self.addresses.push(address.to_canonical())
            }
            _ => self.asks_for_more = true,
        }
    }

    fn check_client(&self, node: &str) -> Result<()> {
        ensure!(
            self.node.as_deref() == Some(node),
            "its subject is not exactly O={NODES_GROUP}, CN={NODE_PREFIX}{node}"
        );
        ensure!(
            self.names.is_empty() && self.addresses.is_empty() && !self.asks_for_more,
            "it asks for names or extensions"
        );
        Ok(())
    }
}

impl Csr {
    pub(super) fn new(mut object: CertificateSigningRequest) -> Self {
        object.metadata.managed_fields = None;
        let status = object.status.clone().unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let refusal = conditions.iter().find(|condition| condition.type_ != "Approved");
        Self {
            name: object.metadata.name.clone().unwrap_or_default(),
            requester: object.spec.username.clone().unwrap_or_default(),
            node: Request::parse(&object.spec.request.0).ok().and_then(|request| request.node),
            is_serving: object.spec.signer_name == SERVING_SIGNER,
            state: match (status.certificate, refusal) {
                (Some(certificate), _) => CsrState::Issued(String::from_utf8_lossy(&certificate.0).into()),
                (None, Some(why)) => {
                    CsrState::Denied(format!("{}: {}", why.type_, why.message.as_deref().unwrap_or_default()))
                }
                (None, None) if conditions.is_empty() => CsrState::Pending(Box::new(object)),
                (None, None) => CsrState::Approved,
            },
        }
    }
}

impl Keyed for Csr {
    fn keys(&self) -> Vec<Key> {
        let node = self.node.as_deref();
        match self.state {
            CsrState::Pending(_) => {
                node.map(pending_for).into_iter().chain(self.is_serving.then_some(Key::PendingServing)).collect()
            }
            CsrState::Issued(_) if self.is_serving => node.map(|node| Key::Served(node.into())).into_iter().collect(),
            _ => Vec::new(),
        }
    }
}

fn pending_for(node: &str) -> Key {
    Key::PendingFor(short_name(node).to_lowercase())
}

impl Cluster {
    /// Changes whenever a serving certificate is issued for the node.
    pub fn serving_certificates(&self, node: &str) -> tokio::sync::watch::Receiver<()> {
        self.csrs.changes_of(Key::Served(node.into()))
    }

    /// Under this name, or one that differs only in its domain or its case.
    pub fn pending_csrs_near(&self, node: &str) -> Vec<Arc<Csr>> {
        self.csrs.find(&pending_for(node))
    }

    /// Checks, submits and approves one request from the node's agent, and returns the certificate.
    /// No client request that anyone else filed is ever approved: the bootstrap token is open to all who reach the MCS.
    pub async fn issue_client_certificate(&self, node: &NodeName, request_pem: &str) -> Result<String> {
        Request::parse(request_pem.as_bytes())
            .and_then(|request| request.check_client(node))
            .context("the agent's CSR is refused")?;
        let object = CertificateSigningRequest {
            metadata: ObjectMeta { generate_name: Some("okdctl-".into()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(request_pem.into()),
                signer_name: CLIENT_SIGNER.into(),
                usages: Some(vec!["digital signature".into(), "client auth".into()]),
                ..Default::default()
            },
            status: None,
        };
        let params = PostParams::default();
        let created = call("submit the kubelet's CSR", || self.csrs.api.create(&params, &object)).await?;
        self.approve(&created, "okdctl made this request for a node that an operator joins").await?;
        let name = created.metadata.name.unwrap_or_default();
        let decided = self.csrs.wait(&name, |csr| match &csr?.state {
            CsrState::Issued(certificate) => Some(Ok(certificate.clone())),
            CsrState::Denied(why) => Some(Err(why.clone())),
            CsrState::Pending(_) | CsrState::Approved => None,
        });
        match decided.await {
            Ok(certificate) => Ok(certificate),
            Err(why) => bail!("the CSR {name} was not signed: {why}"),
        }
    }

    /// Only this very object, whose spec cannot change. That another has decided on it first is no error.
    pub(super) async fn approve(&self, checked: &CertificateSigningRequest, message: &str) -> Result<()> {
        let name = checked.metadata.name.as_deref().unwrap_or_default();
        let approve = async || {
            let mut object = checked.clone();
            loop {
                object.status.get_or_insert_default().conditions = Some(vec![CertificateSigningRequestCondition {
                    type_: "Approved".into(),
                    status: "True".into(),
                    reason: Some("OkdctlApprove".into()),
                    message: Some(message.into()),
                    ..Default::default()
                }]);
                let replaced =
                    self.csrs.api.replace_subresource("approval", name, &PostParams::default(), &object).await;
                if unless(&[409], replaced)?.is_some() {
                    return Ok(());
                }
                match Csr::new(self.csrs.api.get(name).await?).state {
                    CsrState::Pending(newer) if newer.metadata.uid == checked.metadata.uid => object = *newer,
                    _ => return Ok(()),
                }
            }
        };
        call(&format!("approve the CSR {name}"), approve).await
    }
}

#[cfg(test)]
pub(super) mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    pub fn request(subject: &[(DnType, &str)], names: &[&str]) -> CertificateParams {
        let mut params = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
        params.distinguished_name = DistinguishedName::new();
        subject.iter().for_each(|(kind, value)| params.distinguished_name.push(kind.clone(), *value));
        params
    }

    pub fn pem(params: &CertificateParams) -> Vec<u8> {
        params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap().into()
    }

    #[test]
    fn an_agent_gets_a_credential_for_its_own_name_and_group_alone() {
        use DnType::{CommonName as CN, OrganizationName as O, OrganizationalUnitName as OU};
        let is_taken = |subject: &[(DnType, &str)], names: &[&str]| {
            Request::parse(&pem(&request(subject, names))).unwrap().check_client("node-3").is_ok()
        };
        assert!(is_taken(&[(O, "system:nodes"), (CN, "system:node:node-3")], &[]));
        assert!(!is_taken(&[(O, "system:nodes"), (CN, "system:node:node-30")], &[]));
        assert!(!is_taken(&[(O, "system:masters"), (CN, "system:node:node-3")], &[]));
        assert!(!is_taken(&[(O, "system:nodes"), (OU, "x"), (CN, "system:node:node-3")], &[]));
        assert!(!is_taken(&[(CN, "system:node:node-3")], &[]));
        assert!(!is_taken(&[(O, "system:nodes"), (CN, "system:node:node-3")], &["kubernetes"]));
        assert!(Request::parse(b"-----BEGIN X-----\nAAAA\n-----END X-----\n").is_err());
    }
}
