//! The deployments of a CoreOS host, through `rpm-ostree`.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Host, Program};
use crate::formats::machine_config::split_kernel_arguments;

/// It exists until a clean shutdown has finalized the staged deployment.
pub const STAGED_DEPLOYMENT: &str = "/run/ostree/staged-deployment";

pub struct Deployment {
    /// With its transport, as in `ostree-unverified-registry:IMAGE`; or an ostree refspec or checksum.
    pub origin: String,
    /// Without `ostree=`, which is the path of the deployment itself.
    pub kernel_arguments: Vec<String>,
}

pub struct Deployments {
    pub booted: Deployment,
    /// The one for the next boot, if that is not the booted one.
    pub pending: Option<Deployment>,
}

#[derive(Deserialize)]
struct Status {
    deployments: Vec<StatusEntry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct StatusEntry {
    booted: bool,
    container_image_reference: Option<String>,
    origin: Option<String>,
    checksum: String,
}

impl Deployment {
    pub fn has_image(&self, image: &str) -> bool {
        self.origin.strip_suffix(image).is_some_and(|transport| transport.trim_suffix("//").ends_with(':'))
    }
}

impl Host {
    pub async fn get_deployments(&self) -> Result<Deployments> {
        let output = self.run(Program::new("rpm-ostree", ["status", "--json"])).await?;
        let status: Status = serde_json::from_str(&output).context("cannot parse `rpm-ostree status --json`")?;
        // They are listed in boot order.
        let mut entries = status.deployments.iter().enumerate();
        let booted =
            entries.clone().find(|(_, entry)| entry.booted).context("rpm-ostree lists no booted deployment")?;
        let pending = match entries.next().filter(|(_, entry)| !entry.booted) {
            Some(first) => Some(self.read_deployment(first).await?),
            None => None,
        };
        Ok(Deployments { booted: self.read_deployment(booted).await?, pending })
    }

    async fn read_deployment(&self, (index, entry): (usize, &StatusEntry)) -> Result<Deployment> {
        let arguments = self.run(Program::new("rpm-ostree", ["kargs", &format!("--deploy-index={index}")])).await?;
        let origin = entry.container_image_reference.as_ref().or(entry.origin.as_ref()).unwrap_or(&entry.checksum);
        let mut kernel_arguments = split_kernel_arguments(&arguments);
        kernel_arguments.retain(|argument| !argument.starts_with("ostree="));
        Ok(Deployment { origin: origin.clone(), kernel_arguments })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_image_matches_under_any_transport() {
        for (origin, expected) in [
            ("ostree-unverified-registry:r.test/os@sha256:1", true),
            ("ostree-image-signed:docker://r.test/os@sha256:1", true),
            ("ostree-unverified-image:containers-storage:r.test/os@sha256:1", true),
            ("ostree-unverified-registry:mirror.test/r.test/os@sha256:1", false),
            ("ostree-unverified-registry:other.test/os@sha256:1", false),
        ] {
            let deployment = super::Deployment { origin: origin.into(), kernel_arguments: Vec::new() };
            assert_eq!(deployment.has_image("r.test/os@sha256:1"), expected, "{origin}");
        }
    }
}
