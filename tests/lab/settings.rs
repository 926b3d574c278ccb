//! What kind of cluster and hardware a lab imitates. Every process of the lab reads them from its directory.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use okdctl_proto::names::Release;
use serde::{Deserialize, Serialize};

use crate::Lab;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub release: Release,
    /// The pools have kernel arguments, which only CoreOS nodes can apply.
    pub coreos: bool,
    pub model: Model,
}

impl Settings {
    /// The last release that supports package-based nodes.
    pub const PACKAGE_BASED: Self = Self { release: Release(4, 18), coreos: false, model: Model::Instant };
    pub const COREOS: Self = Self { release: Release(4, 21), coreos: true, model: Model::Instant };

    /// The version in the ClusterVersion.
    pub fn format_version(&self) -> String {
        format!("{}.0-okd-scos.10", self.release)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::PACKAGE_BASED
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Model {
    /// No firmware time, small images, and no limit on the download rate
    Instant,
    /// A physical server's firmware time, image sizes and download rate, at a tenth of the scale
    Server,
}

pub struct ModelParameters {
    pub firmware_time: Duration,
    pub os_image_bytes: usize,
    /// The total of the network's DaemonSets.
    pub network_image_bytes: usize,
    /// For each node.
    pub download_bytes_per_second: Option<u64>,
}

impl Model {
    pub fn get_parameters(self) -> ModelParameters {
        match self {
            Self::Instant => ModelParameters {
                firmware_time: Duration::ZERO,
                os_image_bytes: 1_000_000,
                network_image_bytes: 1_000_000,
                download_bytes_per_second: None,
            },
            Self::Server => ModelParameters {
                firmware_time: Duration::from_secs(30),
                os_image_bytes: 89_000_000,
                network_image_bytes: 130_000_000,
                download_bytes_per_second: Some(30_000_000),
            },
        }
    }
}

impl Lab {
    pub fn read_settings(&self) -> Result<Settings> {
        Ok(serde_json::from_slice(&fs::read(self.path("settings.json"))?)?)
    }

    pub(crate) fn write_settings(&self, settings: &Settings) -> Result<()> {
        Ok(fs::write(self.path("settings.json"), serde_json::to_vec(settings)?)?)
    }
}
