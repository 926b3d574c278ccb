//! The kubelet's client credential. Its key is made here, and reaches the disk only with its certificate.

use anyhow::{Context, Result};
use okdctl_proto::{
    names::{NodeName, UnitName},
    sha256_hex, tls,
    v1::{Change, InstallCredential, RequestCredential, fault::Kind},
};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};

use super::{apply_config::hold_drop_in, units};
use crate::{fault::KnownFault, job::Job};

pub const PKI_DIR: &str = "/var/lib/kubelet/pki";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
/// The kubelet writes it again from the bootstrap kubeconfig.
pub const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";

pub async fn request(job: &Job, request: &RequestCredential) -> Result<String> {
    let node: NodeName = request.node_name.parse()?;
    let key = job.scratch.kubelet_key.get_or_try_init(async || tls::new_key()).await?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    Ok(params.serialize_request(key)?.pem()?)
}

pub async fn install(job: &Job, request: &InstallCredential) -> Result<()> {
    let service: UnitName = request.node_service.parse()?;
    if !job.plan(Change::new("file", CLIENT_CERTIFICATE, "install the kubelet's credential")) {
        return Ok(());
    }
    let certificate = &request.certificate_pem;
    if certificate.is_empty() || !job.host.peek(CLIENT_CERTIFICATE).starts_with(certificate) {
        let key = key_for(job, certificate)?;
        if request.fresh {
            [KUBECONFIG, SERVING_CERTIFICATE].iter().try_for_each(|stale| job.host.remove(stale))?;
        }
        let file = format!("{PKI_DIR}/kubelet-client-{:.12}.pem", sha256_hex(certificate.as_bytes()));
        job.host.make_directory(PKI_DIR, 0o755)?;
        job.host.replace(&file, format!("{certificate}{}", key.serialize_pem()).as_bytes(), 0o600, None)?;
        job.host.replace_link(CLIENT_CERTIFICATE, file.as_ref())?;
    }
    let hold = hold_drop_in(&service);
    job.host.remove(&hold)?;
    job.host.sync(hold.with_file_name(""))?;
    if request.restart && !(request.fresh && is_inactive(job, &service).await?) {
        job.report(Change::new("unit", &service, "restart"));
        units::order(job, "restart", &service, 1).await?;
    }
    Ok(())
}

/// On a first boot the kubelet waits for firstboot, and may not be installed yet. A restart would block or fail.
async fn is_inactive(job: &Job, service: &UnitName) -> Result<bool> {
    Ok(job.host.unit_statuses(std::slice::from_ref(service)).await?.iter().all(|unit| unit.state == "inactive"))
}

fn key_for<'a>(job: &'a Job, certificate: &str) -> Result<&'a KeyPair> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).context("the certificate is not PEM")?;
    let certified = pem.parse_x509()?.public_key().raw.to_vec();
    let key = job.scratch.kubelet_key.get().filter(|key| key.subject_public_key_info() == certified);
    Ok(key.ok_or_else(|| KnownFault::lasting(Kind::KeyLost, "the agent no longer has the key for this certificate"))?)
}
