//! The folder that `openshift-install create ignition-configs` writes.

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use kube::config::Kubeconfig;
use okdctl_proto::{
    config::parse_yaml,
    ignition::{self, Ignition, PROXY_FILE, PULL_SECRET, Pointer},
    names::{ImageRef, Release, UnitName},
    tls::certificate_validity,
    v1::{ConfigSource, Endpoint, Install, InstallerFiles, Role, config_source::Source},
};
use serde_json::{Value, json};

/// It approves every pending CSR, whoever filed it.
const NEVER_STARTED: &str = "approve-csr.service";
const BOOTSTRAP_PULL_SECRET: &str = "/root/.docker/config.json";
const RELEASE_SCRIPT: &str = "/usr/local/bin/release-image-download.sh";
const VERSION_MANIFEST: &str = "/opt/openshift/openshift/openshift-install-manifests.yaml";
const PROXY_SCRIPT: &str = "/etc/profile.d/proxy.sh";

pub struct Installer {
    pub release: Release,
    pub kubernetes: Release,
    pub release_image: ImageRef,
    pub api_url: String,
    /// The certificate that expires first, by its file.
    pub first_expiry: Option<(String, i64)>,
    pub excluded: Vec<UnitName>,
    bootstrap: Ignition,
    master: Pointer,
    worker: Pointer,
}

impl Installer {
    pub fn parse(options: &Install, files: Option<&InstallerFiles>) -> Result<Self> {
        let files = files.context("the installer's files are missing")?;
        let bootstrap = Ignition::parse(files.bootstrap.clone().into()).context("bootstrap.ign")?;
        let (master, worker) =
            (pointer(&files.master).context("master.ign")?, pointer(&files.worker).context("worker.ign")?);
        // The parser's message may quote the key.
        let kubeconfig =
            Kubeconfig::from_yaml(&files.kubeconfig).ok().context("auth/kubeconfig is not a kubeconfig")?;
        let api = kubeconfig
            .clusters
            .iter()
            .find_map(|named| named.cluster.as_ref())
            .context("auth/kubeconfig names no cluster")?;
        let users = || kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
        let reaches_out = users().any(|user| {
            user.exec.is_some()
                || user.auth_provider.is_some()
                || user.token_file.is_some()
                || user.client_key.is_some()
        });
        ensure!(!reaches_out, "auth/kubeconfig names a program or a file; the installer's holds its key itself");

        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let in_script = || {
            bootstrap
                .text(RELEASE_SCRIPT)?
                .lines()
                .find_map(|line| line.strip_prefix("RELEASE_IMAGE="))
                .map(|image| image.trim().trim_matches(['"', '\'']).to_string())
        };
        let release_image: ImageRef = given(&options.release_image)
            .or_else(in_script)
            .context("bootstrap.ign names no release image; give --release-image")?
            .parse()?;
        let in_manifest = || {
            parse_yaml::<Value>(bootstrap.text(VERSION_MANIFEST)?, VERSION_MANIFEST.as_ref()).ok()?["data"]["version"]
                .as_str()?
                .parse()
                .ok()
        };
        let in_tag = || release_image.rsplit_once(':')?.1.parse().ok();
        let release: Release = (given(&options.release).map(|release| release.parse()).transpose()?)
            .or_else(in_tag)
            .or_else(in_manifest)
            .context("bootstrap.ign names no release; give --release, such as 4.18")?;
        let kubernetes =
            given(&options.kubernetes).map(|version| version.parse()).transpose()?.or(release.kubernetes());

        // A site's own bundle may well hold an expired CA, so only the installer's certificates count.
        let own = bootstrap.files.iter().filter(|(path, _)| path.starts_with("/opt/") && path.ends_with(".crt"));
        let client = users().filter_map(|user| BASE64_STANDARD.decode(user.client_certificate_data.as_ref()?).ok());
        let first_expiry = (own.map(|(path, file)| (format!("{path} in bootstrap.ign"), file.content.clone())))
            .chain([
                ("the CA in master.ign".into(), master.ca_pem.clone().into()),
                ("the CA in worker.ign".into(), worker.ca_pem.clone().into()),
            ])
            .chain(client.map(|pem| ("the certificate in auth/kubeconfig".into(), pem)))
            .filter_map(|(name, pem)| Some((name, certificate_validity(&pem)?.1)))
            .min_by_key(|(_, end)| *end);

        let mut excluded =
            options.exclude_services.iter().map(|unit| unit.parse()).collect::<Result<Vec<UnitName>, _>>()?;
        if let Some(unknown) = excluded.iter().find(|name| !bootstrap.units.iter().any(|unit| unit.name == **name)) {
            anyhow::bail!("bootstrap.ign has no unit {unknown} to exclude");
        }
        excluded.push(NEVER_STARTED.parse()?);
        Ok(Self {
            kubernetes: kubernetes.with_context(|| format!("give --kubernetes for release {release}"))?,
            api_url: api.server.clone().context("auth/kubeconfig names no server")?,
            release,
            release_image,
            first_expiry,
            excluded,
            bootstrap,
            master,
            worker,
        })
    }

    /// With the excluded units disabled, so that no reboot can start them.
    pub fn bootstrap_config(&self) -> Result<ConfigSource> {
        let mut document: Value = serde_json::from_slice(&self.bootstrap.raw)?;
        let units = document.pointer_mut("/systemd/units").and_then(Value::as_array_mut).into_iter().flatten();
        for (entry, unit) in units.filter_map(Value::as_object_mut).zip(&self.bootstrap.units) {
            if self.excluded.contains(&unit.name) {
                entry.remove("enable");
                entry.insert("enabled".into(), false.into());
            }
        }
        Ok(ConfigSource { source: Some(Source::Inline(serde_json::to_vec(&document)?)) })
    }

    pub fn bootstrap_units(&self) -> Vec<String> {
        let is_meant = |unit: &&ignition::Unit| {
            unit.enabled.unwrap_or(unit.has_contents()) && unit.mask != Some(true) && !unit.name.contains("@.")
        };
        self.bootstrap
            .units
            .iter()
            .filter(is_meant)
            .filter(|unit| !self.excluded.contains(&unit.name))
            .map(|unit| unit.name.to_string())
            .collect()
    }

    /// The server that a role's pointer config names, verified by that config's CA.
    pub fn served_config(&self, role: Role, patience_ms: u64) -> ConfigSource {
        let Pointer { url, ca_pem } = if role == Role::Master { &self.master } else { &self.worker };
        ConfigSource {
            source: Some(Source::Server(Endpoint {
                url: url.clone(),
                ca_pem: ca_pem.clone(),
                patience_ms,
                ..Endpoint::default()
            })),
        }
    }

    /// Only what a pull needs, so that hosts can pull before any server is up, and without the cluster's keys.
    pub fn pull_config(&self) -> ConfigSource {
        let text = |path| self.bootstrap.text(path).unwrap_or_default();
        let own = self.bootstrap.files.iter().filter(|(path, _)| ignition::is_needed_for_a_pull(path));
        let mut files: Vec<_> = own.map(|(path, file)| ignition::file_entry(path, &file.content, file.mode)).collect();
        files.push(ignition::file_entry(PROXY_FILE, text(PROXY_SCRIPT).replace("export ", "").as_bytes(), 0o600));
        files.push(ignition::file_entry(PULL_SECRET, text(BOOTSTRAP_PULL_SECRET).as_bytes(), 0o600));
        ConfigSource {
            source: Some(Source::Inline(
                json!({"ignition": {"version": "3.2.0"}, "storage": {"files": files}}).to_string().into(),
            )),
        }
    }
}

fn pointer(text: &str) -> Result<Pointer> {
    let pointer = Pointer::parse(text.as_bytes())?;
    ensure!(
        pointer.url.starts_with("https://") && !pointer.ca_pem.is_empty(),
        "it must name an https server, and hold its CA"
    );
    Ok(pointer)
}
