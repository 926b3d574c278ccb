//! A MachineConfig, and the update from one to another.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Release, apply, ignition, os};

pub const CURRENT_CONFIG: &str = "/etc/machine-config-daemon/currentconfig";
const KUBECONFIG: &str = "/etc/kubernetes/kubeconfig";
const IGNITION_ONLY_SECTIONS: [&str; 5] = ["disks", "filesystems", "raid", "directories", "links"];

#[derive(Serialize, Deserialize)]
pub struct MachineConfig {
    #[serde(default, rename = "apiVersion")]
    api_version: String,
    #[serde(default)]
    kind: String,
    pub metadata: Metadata,
    pub spec: Spec,
}

#[derive(Serialize, Deserialize)]
pub struct Metadata {
    pub name: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    config: Value,
    #[serde(rename = "osImageURL")]
    pub os_image_url: String,
    /// An entry may hold several arguments.
    pub kernel_arguments: Vec<String>,
    pub extensions: Vec<String>,
    kernel_type: String,
}

impl Spec {
    pub fn get_kernel_type(&self) -> &str {
        if self.kernel_type.is_empty() { "default" } else { &self.kernel_type }
    }

    pub fn split_kernel_arguments(&self) -> Vec<&str> {
        self.kernel_arguments.iter().flat_map(|entry| os::split_arguments(entry)).collect()
    }
}

impl MachineConfig {
    pub fn parse(text: &[u8]) -> Result<Self> {
        serde_json::from_slice(text).context("failed to parse MachineConfig")
    }

    /// Once-from decodes by the type's name, and firstboot does not.
    pub fn parse_typed(text: &[u8]) -> Result<Self> {
        let config = Self::parse(text)?;
        ensure!(config.kind == "MachineConfig", "Object 'Kind' is missing");
        ensure!(config.api_version == "machineconfiguration.openshift.io/v1", "Object 'apiVersion' is missing");
        Ok(config)
    }

    pub fn create_empty() -> Self {
        let spec = Spec { config: json!({"ignition": {"version": "3.4.0"}}), ..Spec::default() };
        Self {
            api_version: String::new(),
            kind: String::new(),
            metadata: Metadata { name: "mco-empty-mc".into() },
            spec,
        }
    }

    pub fn parse_ignition(&self, release: Release) -> Result<ignition::Config> {
        ignition::parse(&serde_json::to_vec(&self.spec.config)?, release)
    }

    pub fn store_as_current(&self) -> Result<()> {
        apply::replace(Path::new(CURRENT_CONFIG), &serde_json::to_vec(self)?, 0o644)
    }

    pub fn check_reconcilable(&self, old: &Self) -> Result<()> {
        IGNITION_ONLY_SECTIONS.iter().try_for_each(|section| {
            let is_equal = old.spec.config["storage"][section] == self.spec.config["storage"][section];
            ensure!(is_equal, "ignition {section} section contains changes");
            Ok(())
        })
    }

    /// It does not reboot.
    pub fn apply_over(&self, old: &Self, release: Release) -> Result<()> {
        self.check_reconcilable(old)?;
        eprintln!("I Starting update from {} to {}", old.metadata.name, self.metadata.name);
        let config = self.parse_ignition(release)?;
        apply::write_config(&config, release)?;
        apply::remove_dropped_paths(&old.parse_ignition(release)?, &config)?;
        fs::set_permissions(KUBECONFIG, fs::Permissions::from_mode(0o600)).context(KUBECONFIG)?;
        if os::is_coreos()? {
            os::stage_changes(&old.spec, &self.spec)?;
        }
        self.store_as_current()
    }
}
