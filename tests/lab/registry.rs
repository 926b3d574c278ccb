//! Two real registries behind one authority, and the pushing of images to them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::network::REGISTRY_NAME;
use crate::{Lab, Run};

const USER: &str = "lab";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

#[derive(Clone, Copy, PartialEq)]
pub enum Registry {
    /// Needs the pull secret.
    Private = 5000,
    /// For the pause image, which containerd pulls without the kubelet's credentials.
    Public = 5001,
}

impl Registry {
    pub fn host(self) -> String {
        format!("{REGISTRY_NAME}:{}", self as u16)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    archive: PathBuf,
    unpacked_digest: String,
}

impl Layer {
    /// Archives the directory `root` beside itself, and removes it.
    pub fn pack(root: &Path) -> Result<Self> {
        let tar = root.with_extension("tar");
        Command::new("tar").args(["--owner=0", "--group=0", "-cf"]).arg(&tar).arg("-C").arg(root).arg(".").run()?;
        fs::remove_dir_all(root)?;
        let unpacked_digest = digest(&tar)?;
        Command::new("gzip").args(["--fast", "--force"]).arg(&tar).run()?;
        Ok(Self { archive: root.with_extension("tar.gz"), unpacked_digest })
    }
}

fn digest(file: &Path) -> Result<String> {
    let line = Command::new("sha256sum").arg(file).run()?;
    Ok(format!("sha256:{}", line.split(' ').next().unwrap_or_default()))
}

impl Lab {
    pub fn registry_password(&self) -> Result<String> {
        Ok(fs::read_to_string(self.path("registry-password"))?)
    }

    /// The `auth` value of the pull secret.
    pub fn registry_auth(&self) -> Result<String> {
        Ok(BASE64_STANDARD.encode(format!("{USER}:{}", self.registry_password()?)))
    }

    pub fn pull_secret(&self) -> Result<String> {
        Ok(json!({"auths": {Registry::Private.host(): {"auth": self.registry_auth()?}}}).to_string())
    }

    /// The total size of the response bodies in both registries' access logs.
    pub fn count_registry_bytes(&self) -> Result<u64> {
        let logs = self.daemon("registry").log() + &self.daemon("public-registry").log();
        let results = logs.lines().filter_map(|line| line.split_once(" HTTP/")?.1.split(' ').nth(2));
        results.map(|byte_count| byte_count.parse::<u64>().context("the access log has another format")).sum()
    }

    pub(crate) fn start_registries(&self) -> Result<()> {
        let password = format!("{:032x}", rand::random::<u128>());
        fs::write(self.path("registry-password"), &password)?;
        // The lowest cost, since the registry hashes the password on every request.
        fs::write(self.path("htpasswd"), Command::new("htpasswd").args(["-niBC4", USER]).run_with(password)?)?;

        for (registry, name) in [(Registry::Private, "registry"), (Registry::Public, "public-registry")] {
            let tls = json!({"certificate": self.certificate_file("registry"), "key": self.key_file("registry")});
            let mut config = json!({
                "version": "0.1",
                "storage": {"filesystem": {"rootdirectory": self.path(name)}},
                "http": {"addr": format!(":{}", registry as u16), "tls": tls},
            });
            if registry == Registry::Private {
                config["auth"] = json!({"htpasswd": {"realm": "lab", "path": self.path("htpasswd")}});
            }
            let file = self.path(format!("{name}.json"));
            fs::write(&file, config.to_string())?;
            self.daemon(name).start(self.command("docker-registry").arg("serve").arg(file))?;
            self.daemon(name)
                .wait_until(|| self.registry_curl()?.arg(format!("https://{}/v2/", registry.host())).run())?;
        }
        Ok(())
    }

    fn registry_curl(&self) -> Result<Command> {
        let mut curl = self.curl();
        curl.arg("--cacert").arg(self.certificate_file("registry-ca"));
        curl.args(["--user", &format!("{USER}:{}", self.registry_password()?)]);
        Ok(curl)
    }

    /// Pushes an image as `repository:latest`, and returns its reference by digest.
    pub fn push(&self, registry: Registry, repository: &str, layers: &[&Layer], entrypoint: &[&str]) -> Result<String> {
        let url = format!("https://{}/v2/{repository}", registry.host());
        let document = tempfile::NamedTempFile::new()?;
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": {"Entrypoint": entrypoint, "Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": layers.iter().map(|l| &l.unpacked_digest).collect::<Vec<_>>()},
        });
        fs::write(&document, config.to_string())?;
        let config = self.upload(&url, document.path(), "config.v1+json")?;
        let layers = layers.iter().map(|layer| self.upload(&url, &layer.archive, "layer.v1.tar+gzip"));
        let layers = layers.collect::<Result<Vec<_>>>()?;

        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers});
        fs::write(&document, manifest.to_string())?;
        let mut put = self.registry_curl()?;
        put.args(["--header", &format!("Content-Type: {MANIFEST_TYPE}"), &format!("{url}/manifests/latest")]);
        put.arg("--upload-file").arg(document.path()).run()?;
        Ok(format!("{}/{repository}@{}", registry.host(), digest(document.path())?))
    }

    /// Uploads a blob, and returns its descriptor.
    fn upload(&self, repository_url: &str, file: &Path, media_type: &str) -> Result<Value> {
        let headers =
            self.registry_curl()?.args(["-i", "-XPOST", &format!("{repository_url}/blobs/uploads/")]).run()?;
        let location = headers.lines().filter_map(|line| line.split_once(": "));
        let (_, location) =
            { location }.find(|(name, _)| name.eq_ignore_ascii_case("location")).context("no upload URL")?;
        let digest = digest(file)?;
        self.registry_curl()?.arg("--upload-file").arg(file).arg(format!("{location}&digest={digest}")).run()?;
        let media_type = format!("application/vnd.oci.image.{media_type}");
        Ok(json!({"mediaType": media_type, "digest": digest, "size": file.metadata()?.len()}))
    }
}
