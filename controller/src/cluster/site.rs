//! What OKD's own objects say about the cluster. Read afresh for each operation, so that no CA or image is stale.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{ConfigMap, Secret},
    },
    apimachinery::pkg::version::Info,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use okdctl_proto::{
    ignition::Pointer,
    names::{ImageRef, Release},
    v1::{Endpoint, Proxy},
};
use serde_json::Value;

use super::{Cluster, DaemonSetView, NodeView, approver::Reserved, call, pools::Pool, unless};

pub(super) const MCO_NAMESPACE: &str = "openshift-machine-config-operator";
const CONFIG_GROUP: &str = "config.openshift.io";
pub(super) const MCO_GROUP: &str = "machineconfiguration.openshift.io";
const MCS_PORT: u16 = 22623;

pub struct Site {
    pub release: Release,
    pub release_image: ImageRef,
    pub kubernetes: Release,
    /// Absent when the release has images for every architecture.
    pub architecture: Option<String>,
    /// Absent when only the release image can tell.
    pub mcd_image: Option<ImageRef>,
    mcd_daemon_set: Option<DaemonSetView>,
    /// HyperShift: the control plane runs in another cluster.
    pub is_hosted: bool,
    pub pools: BTreeMap<String, Pool>,
    internal_api: http::Uri,
    /// On premises, `api-int` may resolve only on joined nodes, so nodes dial this.
    api_address: Option<IpAddr>,
    api_ca: String,
    mcs_ca: String,
    pub proxy: Proxy,
}

pub struct MachineConfig {
    pub fips: bool,
    /// Absent when no kernel argument decides it.
    pub cgroup_v2: Option<bool>,
    /// It holds the pull secret, so it is never stored or shown.
    pub ignition: Vec<u8>,
    /// Every file, unit and drop-in that it writes.
    pub paths: BTreeSet<String>,
    /// The units that it enables or disables.
    pub enabled: BTreeMap<String, bool>,
}

impl Site {
    /// For a cluster that does not exist yet.
    pub fn to_install(release: Release, kubernetes: Release, release_image: ImageRef) -> Self {
        Self {
            release,
            kubernetes,
            release_image,
            architecture: None,
            mcd_image: None,
            mcd_daemon_set: None,
            is_hosted: false,
            pools: BTreeMap::new(),
            internal_api: http::Uri::default(),
            api_address: None,
            api_ca: String::new(),
            mcs_ca: String::new(),
            proxy: Proxy::default(),
        }
    }

    pub fn api(&self) -> Endpoint {
        self.endpoint(format!("{}/readyz", self.origin(self.internal_api.port_u16().unwrap_or(443))), &self.api_ca)
    }

    /// `url` is a server, or the whole URL of a config, in place of the cluster's own.
    pub fn mcs(&self, pool: &str, url: Option<&str>) -> Endpoint {
        let server = url.map_or_else(|| self.origin(MCS_PORT), |url| url.trim_end_matches('/').into());
        self.endpoint(
            if server.contains("/config/") { server } else { format!("{server}/config/{pool}") },
            &self.mcs_ca,
        )
    }

    pub fn has_mcs_ca(&self) -> bool {
        !self.mcs_ca.is_empty()
    }

    /// Where nodes reach the control plane, at one of its ports.
    pub fn origin(&self, port: u16) -> String {
        match self.api_address {
            Some(address) => format!("https://{}", std::net::SocketAddr::new(address, port)),
            None => format!("https://{}:{port}", self.internal_api.host().unwrap_or_default()),
        }
    }

    fn endpoint(&self, url: String, ca: &str) -> Endpoint {
        let server_name = self.internal_api.host().unwrap_or_default().trim_matches(['[', ']']).into();
        Endpoint { url, ca_pem: ca.into(), server_name, proxy: Some(self.proxy.clone()), ..Endpoint::default() }
    }

    /// Whether the machine-config-daemon's DaemonSet selects `node`.
    pub fn schedules_mcd_on(&self, node: &NodeView) -> bool {
        self.mcd_daemon_set.as_ref().is_some_and(|daemon_set| daemon_set.selects_node(node))
    }

    /// The one custom pool that selects these labels, or else `worker`.
    pub fn pool_of(&self, labels: &BTreeMap<String, String>) -> &str {
        self.pools
            .iter()
            .find(|(name, pool)| *name != "worker" && pool.selects(labels))
            .map_or("worker", |(name, _)| name)
    }
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The addresses under `key` of whichever platform this is. Older releases give one, without the plural's `s`.
fn platform_addresses(infrastructure: &Value, key: &str) -> Vec<IpAddr> {
    let platforms = infrastructure["status"]["platformStatus"].as_object().into_iter().flat_map(|all| all.values());
    let given = platforms.flat_map(|platform| items(&platform[format!("{key}s")]).chain([&platform[key]]));
    given.filter_map(|address| address.as_str()?.parse().ok()).collect()
}

fn releases_in(version: &Value, server: &Info) -> Result<(Release, Release)> {
    let release = text(&version["status"]["desired"]["version"]).parse();
    let release = release.context("this is no OKD cluster: ClusterVersion `version` names no release")?;
    Ok((release, server.git_version.parse()?))
}

impl Cluster {
    pub async fn site(&self) -> Result<Site> {
        let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), MCO_NAMESPACE);
        let (infrastructure, (version, server), proxy, pools, daemon_set, api_ca, mcs_ca) = tokio::try_join!(
            self.object(CONFIG_GROUP, "Infrastructure", "cluster"),
            self.versions(),
            self.object(CONFIG_GROUP, "Proxy", "cluster"),
            self.pools(),
            call("read the machine-config-daemon's DaemonSet", || daemon_sets.get_opt("machine-config-daemon")),
            self.config_map_entry("kube-system", "kube-root-ca.crt", "ca.crt"),
            self.mcs_ca(),
        )?;
        let (release, kubernetes) = releases_in(&version, &server)?;
        let desired = &version["status"]["desired"];
        let mcd_daemon_set = daemon_set.map(DaemonSetView::new);
        let mcd_image = mcd_daemon_set.as_ref().and_then(|daemon_set| daemon_set.images.get("machine-config-daemon"));
        let [http, https, no_proxy] = ["httpProxy", "httpsProxy", "noProxy"].map(|key| text(&proxy["status"][key]));
        Ok(Site {
            release,
            release_image: text(&desired["image"]).parse().context("ClusterVersion `version`")?,
            kubernetes,
            architecture: server
                .platform
                .rsplit('/')
                .next()
                .filter(|_| desired["architecture"] != "Multi")
                .map(String::from),
            mcd_image: mcd_image.map(|image| image.parse()).transpose()?,
            mcd_daemon_set,
            is_hosted: infrastructure["status"]["controlPlaneTopology"] == "External",
            pools,
            internal_api: (text(&infrastructure["status"]["apiServerInternalURI"]).parse())
                .context("Infrastructure `cluster` has no apiServerInternalURI")?,
            api_address: platform_addresses(&infrastructure, "apiServerInternalIP").first().copied(),
            api_ca: api_ca.unwrap_or_default(),
            mcs_ca,
            proxy: Proxy { http, https, no_proxy },
        })
    }

    /// OKD's and Kubernetes'. `None` for a 3.x cluster, which has none of the objects that `site` reads.
    pub async fn releases(&self) -> Result<Option<(Release, Release)>> {
        let (version, server) = self.versions().await?;
        (!version.is_null()).then(|| releases_in(&version, &server)).transpose()
    }

    /// The ClusterVersion, and what the API server says of itself.
    async fn versions(&self) -> Result<(Value, Info)> {
        tokio::try_join!(
            self.object(CONFIG_GROUP, "ClusterVersion", "version"),
            call("read the API server's version", || self.client.apiserver_version()),
        )
    }

    pub async fn machine_config(&self, name: &str) -> Result<MachineConfig> {
        let object = self.object(MCO_GROUP, "MachineConfig", name).await?;
        let spec = object.get("spec").with_context(|| format!("the MachineConfig {name} does not exist"))?;
        let arguments = items(&spec["kernelArguments"]).filter_map(Value::as_str).flat_map(str::split_whitespace);
        let hierarchy =
            arguments.filter_map(|argument| argument.strip_prefix("systemd.unified_cgroup_hierarchy=")).last();
        let (config, mut enabled) = (&spec["config"], BTreeMap::new());
        let mut paths: BTreeSet<_> = items(&config["storage"]["files"]).map(|file| text(&file["path"])).collect();
        for unit in items(&config["systemd"]["units"]) {
            let path = format!("/etc/systemd/system/{}", text(&unit["name"]));
            paths.extend(items(&unit["dropins"]).map(|dropin| format!("{path}.d/{}", text(&dropin["name"]))));
            paths.extend((unit["contents"].is_string() || unit["mask"] == true).then_some(path));
            enabled.extend(unit["enabled"].as_bool().map(|on| (text(&unit["name"]), on)));
        }
        let cgroup_v2 = hierarchy.map(|value| value != "0");
        Ok(MachineConfig {
            fips: spec["fips"] == true,
            cgroup_v2,
            ignition: serde_json::to_vec(config)?,
            paths,
            enabled,
        })
    }

    /// Whether a URL names this cluster's API, by any of its names.
    pub async fn is_at(&self, url: &str) -> Result<bool> {
        let host = url
            .parse::<http::Uri>()
            .ok()
            .and_then(|url| url.host().map(|host| host.trim_matches(['[', ']']).to_lowercase()));
        Ok(self.reserved().await?.names.iter().any(|name| Some(name) == host.as_ref()))
    }

    pub(super) async fn reserved(&self) -> Result<Reserved> {
        let services = self.dynamic("networking.k8s.io", "ServiceCIDR");
        let (infrastructure, network, range) = tokio::try_join!(
            self.object(CONFIG_GROUP, "Infrastructure", "cluster"),
            self.object(CONFIG_GROUP, "Network", "cluster"),
            call("read the service network", async || unless(&[403, 404], services.get("kubernetes").await)),
        )?;
        let urls = ["apiServerURL", "apiServerInternalURI"]
            .map(|key| text(&infrastructure["status"][key]).parse::<http::Uri>());
        let hosts = urls.iter().flatten().chain([&self.url]).filter_map(http::Uri::host);
        let range = range.map(|range| range.data).unwrap_or_default();
        let ranges = items(&network["spec"]["serviceNetwork"]).chain(items(&range["spec"]["cidrs"]));
        let addresses =
            ["apiServerInternalIP", "ingressIP"].into_iter().flat_map(|key| platform_addresses(&infrastructure, key));
        Ok(Reserved {
            names: hosts.map(|host| host.trim_matches(['[', ']']).to_lowercase()).collect(),
            networks: ranges
                .filter_map(|range| range.as_str()?.parse().ok())
                .chain(addresses.map(Into::into))
                .collect(),
        })
    }

    /// From the first source that has it: a rotation leaves the later ones stale.
    async fn mcs_ca(&self) -> Result<String> {
        let (rotated, first) = tokio::try_join!(
            self.config_map_entry(MCO_NAMESPACE, "machine-config-server-ca", "ca-bundle.crt"),
            self.config_map_entry("kube-system", "root-ca", "ca.crt"),
        )?;
        if let Some(ca) = rotated.or(first) {
            return Ok(ca);
        }
        let secrets = Api::<Secret>::namespaced(self.client.clone(), "openshift-machine-api");
        for name in ["worker-user-data-managed", "worker-user-data"] {
            let secret =
                call("read the workers' user data", async || unless(&[403, 404], secrets.get(name).await)).await?;
            if let Some(pointer) = secret.and_then(|secret| secret.data?.remove("userData")) {
                return Ok(Pointer::parse(&pointer.0).with_context(|| format!("the Secret {name}"))?.ca_pem);
            }
        }
        Ok(String::new())
    }

    async fn config_map_entry(&self, namespace: &str, name: &str, key: &str) -> Result<Option<String>> {
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), namespace);
        let map = call(&format!("read the ConfigMap {namespace}/{name}"), || api.get_opt(name)).await?;
        Ok(map.and_then(|map| map.data?.remove(key)))
    }

    /// Null when it does not exist.
    async fn object(&self, group: &str, kind: &str, name: &str) -> Result<Value> {
        let api = self.dynamic(group, kind);
        let object = call(&format!("read the {kind} {name}"), async || unless(&[404], api.get(name).await)).await?;
        Ok(object.map(|object| object.data).unwrap_or_default())
    }

    pub(super) fn dynamic(&self, group: &str, kind: &str) -> Api<DynamicObject> {
        Api::all_with(self.client.clone(), &ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)))
    }
}
