//! The agent's key, which never leaves the node, and the certificate and CA that the controller gives it.

use std::time::Duration;

use anyhow::{Context, Result};
use okdctl_proto::{now_ms, sha256_hex, tls, tls::certificate_validity, v1::EnrollResponse};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};

use crate::{
    host::Host,
    state::{read_state, write_state},
};

const KEY: &str = "/var/lib/okdctl/agent.key";
const CERTIFICATE: &str = "/var/lib/okdctl/agent.crt";
const TRUST: &str = "/var/lib/okdctl/trust.json";

pub struct Identity {
    key: KeyPair,
    certificate: String,
    trust: Trust,
}

/// A CA that the controller has rotated to.
#[derive(Default, Serialize, Deserialize)]
struct Trust {
    ca: String,
    /// The SHA-256 of the config's CA, which it stands in for. An operator who changes that one overrules it.
    in_place_of: String,
}

impl Identity {
    pub fn load_or_create(host: &Host) -> Result<Self> {
        let trust = read_state(host, TRUST)?;
        if let Some(pem) = host.read(KEY)? {
            let key = KeyPair::from_pem(&String::from_utf8_lossy(&pem)).with_context(|| format!("{KEY} is damaged"))?;
            return Ok(Self { key, certificate: host.peek(CERTIFICATE), trust });
        }
        let key = tls::new_key()?;
        host.remove(CERTIFICATE)?;
        host.replace(KEY, key.serialize_pem().as_bytes(), 0o600, None)?;
        Ok(Self { key, certificate: String::new(), trust })
    }

    pub fn ca<'a>(&'a self, configured: &'a str) -> &'a str {
        if self.trust.in_place_of == sha256_hex(configured.as_bytes()) { &self.trust.ca } else { configured }
    }

    /// Until the last third of the certificate's life; `None` from then on, and with no certificate.
    pub fn time_to_renewal(&self) -> Option<Duration> {
        let (start, end) = certificate_validity(self.certificate.as_bytes())?;
        u64::try_from(end - (end - start) / 3 - now_ms()).ok().map(Duration::from_millis)
    }

    pub fn request(&self) -> Result<String> {
        Ok(CertificateParams::default().serialize_request(&self.key)?.pem()?)
    }

    /// The CA goes to disk first: the controller takes the new certificate as proof that the agent has it.
    pub fn accept(&mut self, host: &Host, configured_ca: &str, response: EnrollResponse) -> Result<()> {
        if response.ca_pem.trim() != self.ca(configured_ca).trim() {
            let trust = Trust { ca: response.ca_pem, in_place_of: sha256_hex(configured_ca.as_bytes()) };
            write_state(host, TRUST, &trust)?;
            self.trust = trust;
        }
        // On a full disk it still serves from memory, and the next start asks again.
        if let Err(error) = host.replace(CERTIFICATE, response.certificate_pem.as_bytes(), 0o600, None) {
            tracing::warn!("{error:#}");
        }
        self.certificate = response.certificate_pem;
        Ok(())
    }

    pub fn for_tls(&self) -> tonic::transport::Identity {
        tonic::transport::Identity::from_pem(&self.certificate, self.key.serialize_pem())
    }
}
