//! Whether the cluster is ready for the node, and the node can reach it.

use okdctl_proto::v1::ConfigSummary;

use super::{Checks, Finding, Id, fit, unfit};
use crate::{
    cluster::{Site, is_control_plane_role, worker_pools},
    engine::Halting,
    fleet::Placement,
};

/// The cluster's signer dates a certificate five minutes back. Logs and leases suffer much sooner.
const MOST_CLOCK_OFFSET_MS: u64 = 30_000;

impl Checks {
    pub fn permissions(&mut self, lacking: &[String]) {
        let finding = match lacking {
            [] => fit("the controller may do all that this takes"),
            _ => unfit(
                format!("the controller may not {}", lacking.join(", ")),
                "Grant it the permissions in docs/deploy.md.",
            ),
        };
        self.add(Id::Permissions, finding);
    }

    pub fn check_topology(&mut self, site: &Site) {
        let finding = if site.is_hosted {
            Finding::Forbidden(
                "this is a HyperShift cluster (controlPlaneTopology External), which has no machine-config-server"
                    .into(),
                "Add nodes through its NodePool on the management cluster.".into(),
            )
        } else {
            fit("the cluster runs its own control plane")
        };
        self.add(Id::Topology, finding);
    }

    /// `sections` are those of the MachineConfig `config_name` that only Ignition applies.
    pub fn check_ignition_sections(&mut self, config_name: &str, sections: &[&str]) {
        let finding = match sections {
            [] => fit("the machine-config-daemon can apply the whole config"),
            _ => Finding::Forbidden(
                format!(
                    "MachineConfig {config_name} has {}, which only Ignition applies, at a machine's first boot",
                    sections.join(", ")
                ),
                "Choose a pool without them with --pool, or install this machine with the pool's Ignition config."
                    .into(),
            ),
        };
        self.add(Id::Ignition, finding);
    }

    /// `current` is the pool of a host that is a node already.
    pub fn pool(&mut self, site: &Site, placement: &Placement, in_url: Option<&str>, current: Option<&str>) {
        let pool = &*placement.pool;
        let mut custom = site.pools.iter().filter(|(name, _)| *name != "worker" && *name != pool);
        let second = custom.find(|(_, other)| other.selects(&placement.labels)).filter(|_| pool != "worker");
        let finding = if [Some(pool), in_url, current].into_iter().flatten().any(is_control_plane_role) {
            Finding::Forbidden(
                "the control plane's pool is not for workers".into(),
                "Choose worker or a custom pool.".into(),
            )
        } else if let Some(other) = in_url.filter(|other| *other != pool) {
            unfit(
                format!("the MCS URL is for pool {other}, and the node is to be in {pool}"),
                "Give the URL without /config/POOL.",
            )
        } else if let Some(other) = current.filter(|other| *other != pool && *other != "worker") {
            unfit(
                format!("the node is in pool {other} already"),
                "Take that pool's label off the Node first: two custom pools are an error.",
            )
        } else if let Some((other, _)) = second {
            unfit(
                format!("its labels put the node in pool {other} as well as {pool}"),
                "Leave that label out: two custom pools are an error.",
            )
        } else if let Some(found) = site.pools.get(pool) {
            fit(format!("{pool} serves {}", found.config))
        } else {
            unfit(
                format!("there is no MachineConfigPool {pool}"),
                format!("Create it, or choose one of: {}.", worker_pools(&site.pools)),
            )
        };
        self.add(Id::Pool, finding);
    }

    pub fn clock(&mut self, offset_ms: i64) {
        let amount =
            humantime::format_duration(std::time::Duration::from_secs((offset_ms.unsigned_abs() + 500) / 1000));
        let found = format!(
            "the host's clock is {amount} {} the controller's",
            if offset_ms < 0 { "behind" } else { "ahead of" }
        );
        let finding = match offset_ms.unsigned_abs() {
            0..1000 => fit("within a second of the controller's"),
            1000..=MOST_CLOCK_OFFSET_MS => fit(found),
            _ => unfit(found, "Set the clock, and keep it set: `chronyc makestep`."),
        };
        self.add(Id::Clock, finding);
    }

    /// `config` is absent when there is no pool to ask for.
    pub fn endpoints(&mut self, site: &Site, api: Halting<String>, config: Option<Halting<ConfigSummary>>) {
        let judge = |result: Halting<String>| match result {
            Ok(found) => fit(found),
            Err(halt) if halt.failure.remedy.is_empty() => {
                unfit(halt.failure.cause, "Check that this address leads to the cluster's own server.")
            }
            Err(halt) => unfit(halt.failure.cause, halt.failure.remedy),
        };
        self.add(Id::Api, judge(api.map(|route| format!("{} answers ({route})", site.api().url))));
        if config.is_some() && !site.has_mcs_ca() {
            self.add(Id::Mcs, unfit(
                "the controller finds no CA for the machine-config-server in the ConfigMaps machine-config-server-ca and root-ca",
                "Let it read the workers' user data: see the component `user-data` in docs/deploy.md.",
            ));
        } else if let Some(config) = config {
            self.add(
                Id::Mcs,
                judge(
                    config.map(|config| {
                        format!("served {} KB over verified TLS ({})", config.bytes / 1000, config.route)
                    }),
                ),
            );
        }
    }
}
