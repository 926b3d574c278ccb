//! A simulated host: a folder for its files, and tasks for its programs. The real agent runs on it, and no process
//! is ever started.

mod daemon;
mod kubelet;
mod programs;
mod systemd;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use okdctl_agent::executor::Executor;
use okdctl_agent::host::Host;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::kubelet::{Api, CSRS, NODES};
use crate::tree::Tree;

pub const FSTAB: &str = "/dev/vda1 / xfs defaults 0 0\n/dev/vda2 none swap defaults 0 0\n";
const SWAPS_HEADER: &str = "Filename Type Size Used Priority\n";
const PACKAGES: [(&str, &str); 7] = [
    ("NetworkManager-ovs", "1.52.0"),
    ("conmon", "2.1.12"),
    ("cri-o", "1.34.0"),
    ("cri-tools", "1.34.0"),
    ("openshift-kubelet", "4.18.0"),
    ("openvswitch", "3.5.0"),
    ("podman", "5.4.0"),
];

pub struct Machine {
    pub name: String,
    pub root: Tree,
    /// Tells it from the others, in its address and its machine-id.
    number: u16,
    api: Arc<dyn Api>,
    /// Where its programs run. Units outlive the agent.
    units: Handle,
    pub reboot_is_ordered: watch::Sender<bool>,
    pub podman_hangs: watch::Sender<bool>,
    pub is_cut_off: watch::Sender<bool>,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Absent while it is off.
    power: Option<CancellationToken>,
    /// Each running unit, with what stops it.
    running: BTreeMap<String, CancellationToken>,
    /// Each package's version.
    pub installed: BTreeMap<String, String>,
    pub on_offer: BTreeMap<String, String>,
    /// The boots that it was told to leave.
    pub reboots_ordered: usize,
    /// A config or a package has been applied in this boot.
    pub needs_reboot: bool,
    /// The kubelet's last error.
    journal: String,
    /// What no host should be put through.
    pub abuses: BTreeSet<String>,
}

impl Machine {
    /// As from an image, and switched off. It lacks one package, and has swap.
    pub fn new(name: &str, number: u16, folder: PathBuf, api: Arc<dyn Api>, units: Handle) -> Result<Arc<Self>> {
        let root = Tree(folder);
        root.write("/etc/hostname", format!("{name}\n"), 0o644)?;
        root.write("/etc/machine-id", format!("{:032x}\n", u32::from(number) + 1), 0o444)?;
        root.write("/etc/os-release", "ID=centos\nPRETTY_NAME=\"CentOS Stream 9\"\n", 0o644)?;
        root.write("/etc/fstab", FSTAB, 0o644)?;
        root.write("/usr/lib/systemd/system/crio.service", "[Install]\nWantedBy=multi-user.target\n", 0o644)?;
        for program in ["crio", "dnf", "kubelet", "podman", "rpm"] {
            root.write(&format!("/usr/bin/{program}"), "", 0o755)?;
        }
        ["/var/cache", "/etc/systemd/system"].iter().try_for_each(|folder| fs::create_dir_all(root.path(folder)))?;
        let on_offer = BTreeMap::from(PACKAGES.map(|(name, version)| (name.to_string(), version.to_string())));
        let installed = on_offer.clone().into_iter().filter(|(name, _)| name != "conmon").collect();
        Ok(Arc::new(Self {
            name: name.into(),
            reboot_is_ordered: watch::Sender::new(false),
            podman_hangs: watch::Sender::new(false),
            is_cut_off: watch::Sender::new(false),
            state: Mutex::new(State { installed, on_offer, ..State::default() }),
            root,
            number,
            api,
            units,
        }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Empty for a missing file.
    pub fn read(&self, path: &str) -> String {
        let found = Host::image(self.root.0.clone()).locate(path).ok().and_then(|place| fs::read_to_string(place).ok());
        found.unwrap_or_default()
    }

    pub fn is_on(&self) -> bool {
        self.state().power.is_some()
    }

    pub fn kubelet_runs(&self) -> bool {
        self.state().running.contains_key(kubelet::UNIT)
    }

    pub fn boot(self: &Arc<Self>) -> Result<()> {
        let root = &self.root;
        let has_swap = self.read("/etc/fstab").lines().any(|line| line.starts_with("/dev/vda2"));
        let swap = if has_swap { "/dev/vda2 partition 1048576 0 -2\n" } else { "" };
        let forwards = self.read("/etc/sysctl.d/99-openshift.conf").contains("net.ipv4.ip_forward");
        root.write("/proc/swaps", format!("{SWAPS_HEADER}{swap}"), 0o444)?;
        root.write("/proc/sys/net/ipv4/ip_forward", u8::from(forwards).to_string(), 0o644)?;
        root.write("/proc/sys/kernel/hostname", &self.name, 0o644)?;
        root.write("/proc/sys/kernel/random/boot_id", format!("{:032x}", rand::random::<u128>()), 0o444)?;
        self.state().power = Some(CancellationToken::new());
        self.state().needs_reboot = false;
        self.start_enabled_units();
        Ok(())
    }

    /// The caller ends the agent.
    pub fn switch_off(&self) -> Result<()> {
        self.state().power.take().inspect(|power| power.cancel());
        self.state().running.clear();
        self.reboot_is_ordered.send_replace(false);
        let run = self.root.path("/run");
        Ok(if run.exists() { fs::remove_dir_all(run) } else { Ok(()) }?)
    }

    /// What `okdctl-agent run` does, without its log.
    pub async fn run_agent(self: Arc<Self>, config: &Path) -> Result<()> {
        let (executor, outbox) = Executor::start(Host::new(self.root.0.clone(), Arc::new(programs::Programs(self))))?;
        okdctl_agent::link::run(config, executor, outbox).await
    }

    /// As careful programs write: whole, and on disk.
    fn store(&self, path: &str, content: &[u8], mode: u32) -> Result<()> {
        let host = Host::image(self.root.0.clone());
        host.make_parent(path.as_ref())?;
        host.replace(path, content, mode, None)
    }
}
