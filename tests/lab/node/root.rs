//! The files that make one node out of the shared root.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::Result;

use super::{Agent, Node, NodeOptions};
use crate::cluster::daemon_sets::{DAEMON_LABEL, DAEMON_MARKER};
use crate::install::container_root;
use crate::network::{API_INTERNAL_NAME, API_NAME, REGISTRY_NAME, SERVICES_IPV4, SERVICES_IPV6};
use crate::registry::Registry;
use crate::tree::Tree;
use crate::{Run, checkout};

/// These would reach for the host's kernel.
const MASKED_IN_CONTAINERS: [&str; 6] = [
    "console-getty.service",
    "swap.target",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-modules-load.service",
];

impl Node {
    pub(super) fn write_root(&self, root: &Tree, options: &NodeOptions) -> Result<()> {
        if options.agent != Agent::Absent {
            self.install_agent(root, options.coreos)?;
        }
        if options.ssh {
            self.install_ssh(root)?;
        }
        let merge = |set: &str| root.merge(&checkout("tests/lab/node/files").join(set));
        merge("common")?;
        root.enable("lab-boot.service", "sysinit.target")?;
        self.write_identity(root)?;

        if options.vm {
            merge("vm")?;
            root.link("/etc/systemd/system/swap.target.wants/swap\\x2din\\x2dunit.swap", SWAP_UNIT)?;
            root.write(SWAP_UNIT, "[Swap]\nWhat=/swap-in-unit\n\n[Install]\nWantedBy=swap.target\n", 0o644)?;
        } else {
            merge("container")?;
            MASKED_IN_CONTAINERS.iter().try_for_each(|unit| root.mask(unit))?;
        }

        let open_vswitch = checkout("tests/lab/node/files/open-vswitch.service");
        let units = if options.coreos { "/usr/lib/node-image" } else { "/usr/lib/systemd/system" };
        root.copy(&open_vswitch, &format!("{units}/openvswitch.service"))?;
        root.copy(&open_vswitch, &format!("{units}/ovsdb-server.service"))?;
        if options.coreos {
            merge("coreos")?;
            self.convert_to_boot_image(root)?;
        }
        if options.coreos || options.runs_daemon {
            root.write(DAEMON_MARKER, "", 0o644)?;
        }
        if options.runs_daemon {
            let drop_in = format!("[Service]\nEnvironment=CUSTOM_KUBELET_LABELS={DAEMON_LABEL}=\n");
            root.write("/etc/systemd/system/kubelet.service.d/90-lab-labels.conf", drop_in, 0o644)?;
        }

        options.edit.map_or(Ok(()), |edit| edit(root))
    }

    /// The kubelet and the runtime come with the OS image, and the CNI config with the network's DaemonSets.
    fn convert_to_boot_image(&self, root: &Tree) -> Result<()> {
        root.remove("/usr/bin/kubelet")?;
        root.remove("/usr/lib/systemd/system/containerd.service")?;
        fs::remove_file(root.path("/etc/lab-cni/bridge.conflist"))?;
        root.copy(&container_root()?.join("usr/bin/podman"), "/usr/libexec/lab/podman")?;
        // By digest, as in the served config of CRI-O.
        let path = "/etc/containerd/config.toml";
        let by_tag = format!("{}/pause:latest", Registry::Public.host());
        root.write(path, fs::read_to_string(root.path(path))?.replace(&by_tag, &self.lab.images()?.pause), 0o644)
    }

    fn write_identity(&self, root: &Tree) -> Result<()> {
        root.write("/etc/hostname", format!("{}\n", self.name), 0o644)?;
        root.write("/etc/machine-id", format!("{:032x}\n", rand::random::<u128>()), 0o444)?;
        let services = format!("{SERVICES_IPV4} {API_NAME} {API_INTERNAL_NAME} {REGISTRY_NAME}");
        let hosts = format!("127.0.0.1 localhost\n::1 localhost\n{services}\n{} {}\n", self.ipv4(), self.name);
        root.write("/etc/hosts", hosts, 0o644)?;
        let (device, ipv4, ipv6) = (if self.hardware.vm { "eth0" } else { "host0" }, self.ipv4(), self.ipv6());
        let network = format!(
            "link set {device} up\n\
             address add {ipv4}/16 dev {device}\n\
             address add {ipv6}/64 dev {device} nodad\n\
             route add default via {SERVICES_IPV4}\n\
             route add ::/0 via {SERVICES_IPV6}\n"
        );
        root.write("/etc/lab-network", network, 0o644)
    }

    /// Lays the golden image under `root`, and gives the agent its config, as first boot would.
    fn install_agent(&self, root: &Tree, coreos: bool) -> Result<()> {
        let image = self.lab.golden_image(coreos);
        if self.hardware.vm {
            Command::new("cp").args(["--archive", "--no-target-directory"]).args([&image, &root.0]).run()?;
        } else {
            symlink(image, self.path("image"))?;
        }
        root.write("/etc/okdctl/agent.yaml", fs::read(self.lab.agent_config())?, 0o600)
    }
}

const SWAP_UNIT: &str = "/usr/lib/systemd/system/swap\\x2din\\x2dunit.swap";
