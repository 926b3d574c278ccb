//! The lab's certificate authorities. They are separate, so that trusting the wrong one fails.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::Lab;
use crate::network::{API_INTERNAL_NAME, API_NAME, REGISTRY_NAME, SERVICES_IPV4, SERVICES_IPV6};

pub const FAR_YEAR: i32 = 4096;

impl Lab {
    /// The authorities are `kube-ca`, `root-ca` (of the MCS) and `registry-ca`.
    pub fn certificate_file(&self, name: &str) -> PathBuf {
        self.path(format!("pki/{name}.crt"))
    }

    pub fn key_file(&self, name: &str) -> PathBuf {
        self.path(format!("pki/{name}.key"))
    }

    pub fn certificate(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.certificate_file(name))?)
    }

    pub(crate) fn create_certificates(&self) -> Result<()> {
        let kube = self.create_authority("kube-ca")?;
        let api_names = [API_NAME, API_INTERNAL_NAME, SERVICES_IPV4, SERVICES_IPV6, "172.30.0.1"];
        self.issue("api", &kube, server("api", &api_names)?)?;
        let mut admin = subject("admin", &[])?;
        admin.distinguished_name.push(DnType::OrganizationName, "system:masters");
        admin.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.issue("admin", &kube, admin)?;

        self.rotate_mcs_authority(FAR_YEAR)?;
        self.issue("registry", &self.create_authority("registry-ca")?, server("registry", &[REGISTRY_NAME])?)
    }

    /// Gives the MCS a certificate of a new `root-ca`, which ends as that year begins. The cluster is not told.
    pub fn rotate_mcs_authority(&self, end_year: i32) -> Result<()> {
        // As on bare metal: the internal name and the API's addresses, but not the public name.
        let mut params = server("mcs", &[API_INTERNAL_NAME, SERVICES_IPV4, SERVICES_IPV6])?;
        params.not_after = rcgen::date_time_ymd(end_year, 1, 1);
        self.issue("mcs", &self.create_authority("root-ca")?, params)
    }

    fn create_authority(&self, name: &str) -> Result<Issuer<'static, KeyPair>> {
        let mut params = subject(name, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        self.save(name, &params.self_signed(&key)?, &key)?;
        Ok(Issuer::new(params, key))
    }

    fn issue(&self, name: &str, issuer: &Issuer<KeyPair>, params: CertificateParams) -> Result<()> {
        let key = KeyPair::generate()?;
        self.save(name, &params.signed_by(&key, issuer)?, &key)
    }

    fn save(&self, name: &str, certificate: &rcgen::Certificate, key: &KeyPair) -> Result<()> {
        fs::write(self.certificate_file(name), certificate.pem())?;
        Ok(fs::write(self.key_file(name), key.serialize_pem())?)
    }
}

fn subject(common_name: &str, names: &[&str]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn server(common_name: &str, names: &[&str]) -> Result<CertificateParams> {
    let mut params = subject(common_name, names)?;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}
