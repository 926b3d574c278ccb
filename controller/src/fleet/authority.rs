//! The controller's CA.

use std::time::Duration;

use anyhow::Result;
use okdctl_proto::{
    config::Address,
    sha256_hex,
    tls::{self, CONTROLLER_NAME, certificate_validity},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKey, PublicKeyData,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::{random_id, store::Store};

pub const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_LIFE: Duration = DAY.saturating_mul(20 * 365);
const SERVER_LIFE: Duration = DAY.saturating_mul(365);
/// So that a controller whose clock is set back a little still takes what it has just issued.
const BACKDATING: Duration = Duration::from_secs(300);
const SECRET: &str = "ca";

pub struct Authority {
    stored: Stored,
    issuer: Issuer<'static, KeyPair>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    /// Its common name.
    id: String,
    certificate: String,
    key: String,
    previous: Option<Previous>,
}

/// Its key is gone.
#[derive(Clone, Serialize, Deserialize)]
struct Previous {
    id: String,
    certificate: String,
    /// The new CA, signed by this one: whoever trusts only this one can still verify the controller.
    bridge: String,
}

/// Who holds a key is known by this, whatever a certificate's subject says.
pub fn key_id(subject_public_key_info: &[u8]) -> String {
    sha256_hex(subject_public_key_info)
}

/// The key of a certificate request whose signature holds.
pub fn signed_key(csr_pem: &str) -> Option<PublicKey> {
    CertificateSigningRequestParams::from_pem(csr_pem).ok().map(|request| request.public_key)
}

impl Authority {
    pub(super) async fn load_or_create(store: &Store) -> Result<Self> {
        match store.own_secret(SECRET).await? {
            Some(stored) => Self::open(stored),
            None => Self::create(None)?.save(store).await,
        }
    }

    pub(super) fn create(previous: Option<&Self>) -> Result<Self> {
        let (id, key) = (format!("okdctl-ca-{}", random_id(8)), tls::new_key()?);
        let mut params = params(&id, CA_LIFE);
        params.not_before = OffsetDateTime::UNIX_EPOCH;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let bridged = |old: &Self| {
            let bridge = params.signed_by(&key, &old.issuer)?.pem();
            anyhow::Ok(Previous { id: old.stored.id.clone(), certificate: old.stored.certificate.clone(), bridge })
        };
        let previous = previous.map(bridged).transpose()?;
        Self::open(Stored { id, certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem(), previous })
    }

    pub(super) fn without_previous(&self) -> Result<Self> {
        Self::open(Stored { previous: None, ..self.stored.clone() })
    }

    fn open(stored: Stored) -> Result<Self> {
        Ok(Self { issuer: Issuer::from_ca_cert_pem(&stored.certificate, KeyPair::from_pem(&stored.key)?)?, stored })
    }

    pub(super) async fn save(self, store: &Store) -> Result<Self> {
        store.save_own_secret(SECRET, &self.stored).await?;
        Ok(self)
    }

    pub fn id(&self) -> &str {
        &self.stored.id
    }

    pub fn previous_id(&self) -> Option<&str> {
        self.stored.previous.as_ref().map(|previous| &*previous.id)
    }

    pub fn certificate_pem(&self) -> &str {
        &self.stored.certificate
    }

    pub fn expires_ms(&self) -> i64 {
        certificate_validity(self.certificate_pem().as_bytes()).map_or(0, |(_, end)| end)
    }

    /// Those whose clients are let in.
    pub fn trusted_pem(&self) -> String {
        self.stored.previous.iter().map(|previous| &*previous.certificate).chain([self.certificate_pem()]).collect()
    }

    /// Returns the chain. It is valid from 1970, so that an agent whose clock is wrong still connects, and `check` can
    /// say how wrong.
    pub fn issue_server(&self, addresses: &[Address]) -> Result<(String, KeyPair)> {
        let names: Vec<_> = addresses.iter().map(Address::host).chain([CONTROLLER_NAME]).map(String::from).collect();
        let mut params = params(CONTROLLER_NAME, SERVER_LIFE);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.not_before = OffsetDateTime::UNIX_EPOCH;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = tls::new_key()?;
        let bridge = self.stored.previous.as_ref().map_or("", |previous| &previous.bridge);
        Ok((params.signed_by(&key, &self.issuer)?.pem() + bridge, key))
    }

    pub(super) fn issue_client(
        &self,
        key: &impl PublicKeyData,
        name: &str,
        role: &str,
        life: Duration,
    ) -> Result<String> {
        let mut params = params(name, life);
        params.distinguished_name.push(DnType::OrganizationalUnitName, role);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn params(name: &str, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.not_before = OffsetDateTime::now_utc() - BACKDATING;
    params.not_after = OffsetDateTime::now_utc() + life.min(CA_LIFE);
    params
}
