//! The highest epoch that a controller has shown. One with a lower epoch has been replaced, and may not know it.

use anyhow::{Result, ensure};
use okdctl_proto::sha256_hex;
use serde::{Deserialize, Serialize};

use crate::{
    host::Host,
    state::{read_state, write_state},
};

const PATH: &str = "/var/lib/okdctl/epoch.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Epoch {
    highest: i64,
    /// The SHA-256 of the config's CA. The controllers of another CA count for themselves.
    under: String,
    #[serde(skip)]
    is_unsaved: bool,
}

impl Epoch {
    pub fn load(host: &Host) -> Result<Self> {
        read_state(host, PATH)
    }

    pub fn highest(&self, configured_ca: &str) -> i64 {
        if self.under == sha256_hex(configured_ca.as_bytes()) { self.highest } else { 0 }
    }

    pub fn admit(&mut self, host: &Host, configured_ca: &str, epoch: i64) -> Result<()> {
        let highest = self.highest(configured_ca);
        ensure!(epoch >= highest, "its epoch {epoch} is older than {highest}, so another controller has taken over");
        if epoch > highest || self.is_unsaved {
            (self.highest, self.under) = (epoch, sha256_hex(configured_ca.as_bytes()));
            // On a full disk it holds from memory, and the next connection tries again.
            self.is_unsaved = write_state(host, PATH, self).inspect_err(|error| tracing::warn!("{error:#}")).is_err();
        }
        Ok(())
    }
}
