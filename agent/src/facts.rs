//! What the agent can tell about its host without running a program.

use okdctl_proto::{tls::certificate_validity, v1::Facts};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::{
    actions::{
        credential::{CLIENT_CERTIFICATE, PKI_DIR, SERVING_CERTIFICATE},
        mcd, swap,
    },
    formats::{assignments::value_of, machine_config::ENCAPSULATED_CONFIG},
    host::{Host, ostree::STAGED_DEPLOYMENT},
};

pub(crate) const HOSTNAME: &str = "/proc/sys/kernel/hostname";

pub fn boot_id(host: &Host) -> String {
    host.peek("/proc/sys/kernel/random/boot_id").trim().into()
}

pub fn gather(host: &Host) -> Facts {
    let os_release = os_release(host);
    let os = |key| value_of(&os_release, key).unwrap_or_default();
    let expiry = |path| certificate_validity(host.peek(path).as_bytes()).map(|(_, end)| end);
    Facts {
        hostname: host.peek(HOSTNAME).trim().into(),
        kubelet_node_name: kubelet_node_name(host).unwrap_or_default(),
        boot_id: boot_id(host),
        machine_id: host.peek("/etc/machine-id").trim().into(),
        system_uuid: host.peek("/sys/class/dmi/id/product_uuid").trim().into(),
        os_id: os("ID"),
        os_like: os("ID_LIKE"),
        os_name: os("PRETTY_NAME"),
        coreos: is_coreos(host),
        architecture: match &*System::cpu_arch() {
            "x86_64" => "amd64".into(),
            "aarch64" => "arm64".into(),
            other => other.into(),
        },
        addresses: okdctl_proto::own_addresses(),
        cpus: std::thread::available_parallelism().map_or(0, |count| count.get().try_into().unwrap_or(u32::MAX)),
        memory_bytes: memory().map_or(0, |system| system.total_memory()),
        agent_version: okdctl_proto::VERSION.into(),
        clock_ms: okdctl_proto::now_ms(),
        kubelet_client_expires_ms: expiry(CLIENT_CERTIFICATE),
        kubelet_serving_expires_ms: expiry(SERVING_CERTIFICATE),
        firstboot_pending: host.exists(ENCAPSULATED_CONFIG) || host.exists(STAGED_DEPLOYMENT),
        cloud_init_running: is_cloud_init_running(host),
        bootkube_done: host.exists("/opt/openshift/.bootkube.done"),
        disk_is_full: host.free_bytes(PKI_DIR).is_ok_and(|free| free < 1 << 20),
        mcd_accepted: host.exists(mcd::CURRENT_CONFIG),
        active_swap: swap::active(host).into_iter().map(|area| area.device).collect(),
    }
}

fn os_release(host: &Host) -> String {
    host.peek(if host.exists("/etc/os-release") { "/etc/os-release" } else { "/usr/lib/os-release" })
}

/// By the machine-config-daemon's rule.
pub fn is_coreos(host: &Host) -> bool {
    let os_release = os_release(host);
    value_of(&os_release, "VARIANT_ID").as_deref() == Some("coreos")
        || matches!(value_of(&os_release, "ID").as_deref(), Some("rhcos" | "scos"))
}

pub fn memory() -> Option<System> {
    System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram())).ok()
}

/// Clouds' configs write it at boot, to an environment file or to a drop-in.
fn kubelet_node_name(host: &Host) -> Option<String> {
    const KEY: &str = "KUBELET_NODE_NAME";
    let from_files =
        ["/etc/kubernetes/node.env", "/etc/kubernetes/kubelet-env"].map(|path| value_of(&host.peek(path), KEY));
    let drop_ins = host.list("/etc/systemd/system/kubelet.service.d").unwrap_or_default();
    let from_drop_ins = drop_ins.iter().rev().map(|path| {
        let text = host.peek(path);
        let settings = text.lines().filter_map(|line| line.trim().strip_prefix("Environment="));
        value_of(&settings.collect::<Vec<_>>().join("\n").replace(['"', ' '], "\n"), KEY)
    });
    from_files.into_iter().chain(from_drop_ins).flatten().find(|name| !name.is_empty())
}

pub(crate) fn is_cloud_init_running(host: &Host) -> bool {
    host.exists("/run/cloud-init/status.json") && !host.exists("/run/cloud-init/result.json")
}
