//! Whether the host can be a node now, and will still be one after its reboot.

use okdctl_proto::{
    names::Release,
    profile::Profile,
    v1::{Facts, HostState, Survey},
};

use super::{Checks, Finding, Id, coreos, fit, unfit};
use crate::cluster::{MachineConfig, Site};

const GIB: u64 = 1 << 30;
const LEAST_CPUS: u32 = 2;
/// A machine sold as 2 GiB, less what its kernel keeps.
const LEAST_MEMORY: u64 = 1700 << 20;
const ADVISED_MEMORY: u64 = 7 * GIB;
const LEAST_FREE_DISK: u64 = 10 * GIB;
/// OKD lets workers stay this many minor versions behind, between two long-term releases.
const MOST_SKEW: u32 = 2;

pub struct Host<'a> {
    pub facts: &'a Facts,
    pub survey: &'a Survey,
    pub site: &'a Site,
    pub profile: &'a Profile,
    /// The profile, rendered for this host.
    pub state: &'a HostState,
    /// Absent when the pool does not exist.
    pub rendered: Option<&'a MachineConfig>,
    pub keeps_swap: bool,
    /// An earlier join of ours has worked on it, so the traces of a cluster are that join's.
    pub is_ours: bool,
    /// That join stopped before the credential, so its kubelet is held back.
    pub is_staged: bool,
}

fn runtime(profile: &Profile) -> &str {
    profile.runtime_service().trim_end_matches(".service")
}

/// Those whose version is judged. Only CRI-O's follows that of Kubernetes, but any runtime has to be there.
pub fn programs(profile: &Profile, facts: &Facts) -> Vec<String> {
    if facts.coreos { Vec::new() } else { vec!["kubelet".into(), runtime(profile).into()] }
}

fn gib(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}

fn none_or(found: &[String], fine: &str, prefix: &str, remedy: &str) -> Finding {
    if found.is_empty() { fit(fine) } else { unfit(format!("{prefix}{}", found.join(", ")), remedy) }
}

impl Checks {
    pub fn host(&mut self, host: &Host<'_>) {
        let Host { facts, survey, .. } = host;
        self.add(Id::Os, host.os());
        self.add(Id::Architecture, host.architecture());
        self.add(Id::Packages, host.packages());
        self.add(Id::Kubelet, host.program("kubelet", &["kubelet", "hyperkube"]));
        self.add(Id::Runtime, host.program(runtime(host.profile), &["cri-o", runtime(host.profile)]));
        self.add(Id::Podman, host.podman());
        if let Some(rendered) = host.rendered {
            self.add(Id::Fips, host.fips(rendered));
            self.add(Id::Cgroups, host.cgroups(rendered));
        }
        let cpus = format!("{} CPUs", facts.cpus);
        self.add(
            Id::Cpu,
            if facts.cpus < LEAST_CPUS { unfit(cpus, format!("Give it at least {LEAST_CPUS}.")) } else { fit(cpus) },
        );
        self.add(Id::Memory, host.memory());
        let free = format!("{} free for images", gib(survey.free_disk_bytes));
        let more = format!("Make {} free under /var/lib/containers.", gib(LEAST_FREE_DISK));
        self.add(Id::Disk, if survey.free_disk_bytes < LEAST_FREE_DISK { unfit(free, more) } else { fit(free) });
        self.add(Id::SwapMemory, host.swap_memory());

        let port = match (survey.kubelet_port_busy, host.is_ours && !host.is_staged) {
            (true, false) => unfit(
                "port 10250 is in use",
                "`ss -ltnp sport = :10250` shows by what. Stop it, unless it is the kubelet of a working node.",
            ),
            (true, true) => fit("port 10250 is held by the kubelet of an earlier attempt"),
            (false, _) => fit("port 10250 is free"),
        };
        self.add(Id::KubeletPort, port);
        let leftovers = if host.is_ours { &[][..] } else { &survey.leftovers };
        self.add(
            Id::Leftovers,
            none_or(
                leftovers,
                "no trace of another cluster",
                "it has a cluster's files: ",
                "If the host still serves that cluster, they are in use: leave them. If not, rebuild it, or delete them.",
            ),
        );
        self.add(Id::HostnameHolds, host.hostname_holds());
        let swap = if host.keeps_swap { &[][..] } else { &survey.foreign_swap };
        self.add(
            Id::SwapReturns,
            none_or(
                swap,
                "nothing unwanted turns swap on at boot",
                "swap would be turned on again by ",
                "Disable it there.",
            ),
        );
        let remedy = "Remove that setting: it is read after 99-openshift.conf.";
        self.add(
            Id::SysctlOverride,
            none_or(&survey.sysctl_overrides, "no later file overrides the profile's sysctls", "", remedy),
        );
        if facts.coreos {
            self.add(Id::AgentSurvives, host.agent_survives());
        }
    }
}

impl Host<'_> {
    fn os(&self) -> Finding {
        let (facts, allowed) = (self.facts, self.profile.operating_systems());
        let is_allowed = |id: &str| allowed.iter().any(|allowed| **allowed == *id);
        if facts.coreos
            && let Some(finding) = coreos::evaluate_os(facts, self.survey)
        {
            finding
        } else if allowed.is_empty() || is_allowed(&facts.os_id) || facts.os_like.split(' ').any(is_allowed) {
            fit(&facts.os_name)
        } else {
            let allowed: Vec<_> = allowed.iter().map(|id| &**id).collect();
            unfit(
                format!("{} is none of: {}", facts.os_name, allowed.join(", ")),
                "Use such a host, or a profile made for this one.",
            )
        }
    }

    fn architecture(&self) -> Finding {
        let own = &self.facts.architecture;
        match self.site.architecture.as_ref().filter(|only| *only != own) {
            Some(only) => unfit(
                format!("the host is {own}, and the release is for {only} alone"),
                "Migrate the cluster to the multi-architecture release.",
            ),
            None => fit(own),
        }
    }

    fn packages(&self) -> Finding {
        if self.facts.coreos {
            return coreos::evaluate_packages(self.state);
        }
        let fine = match &self.survey.installable_packages[..] {
            [] => "the profile's packages are installed".into(),
            some => format!("to be installed: {}", some.join(", ")),
        };
        none_or(
            &self.survey.unavailable_packages,
            &fine,
            "neither installed nor in a repository: ",
            "Add them to the image, or enable a repository that has them.",
        )
    }

    fn will_install(&self, packages: &[&str]) -> Option<Finding> {
        let coming =
            self.survey.installable_packages.iter().find(|spec| packages.iter().any(|package| spec.contains(package)));
        coming.map(|spec| fit(format!("comes with {spec}")))
    }

    fn program(&self, name: &str, packages: &[&str]) -> Finding {
        if self.facts.coreos {
            return fit("comes with the rebase");
        }
        if let Some(coming) = self.will_install(packages) {
            return coming;
        }
        let cluster = self.site.kubernetes;
        let remedy = format!("Install {name} for Kubernetes {cluster}, or name its package in the profile.");
        let Some(line) = self.survey.programs.get(name) else {
            return unfit(format!("{name} is not installed"), remedy);
        };
        let Some(own) = line.split_whitespace().find_map(|word| word.parse::<Release>().ok()) else {
            return unfit(format!("`{name} --version` names no version: {line:?}"), remedy);
        };
        let found = format!("{name} {own}, with Kubernetes {cluster}");
        match cluster.1.checked_sub(own.1).filter(|_| own.0 == cluster.0) {
            _ if !matches!(name, "kubelet" | "crio") => fit(format!("{name} {own}")),
            Some(0) => fit(found),
            Some(1..=MOST_SKEW) => Finding::Doubtful(found, remedy),
            _ => unfit(found, remedy),
        }
    }

    fn podman(&self) -> Finding {
        let present = || {
            none_or(
                &self.survey.missing_tools,
                "installed",
                "not installed: ",
                "Install it: it runs the machine-config-daemon.",
            )
        };
        self.will_install(&["podman"]).unwrap_or_else(present)
    }

    fn fips(&self, rendered: &MachineConfig) -> Finding {
        let word = |on| if on { "on" } else { "off" };
        let (own, wanted) = (word(self.survey.fips), word(rendered.fips));
        if own == wanted {
            return fit(format!("FIPS mode is {own}, as in the cluster"));
        }
        unfit(
            format!("FIPS mode is {own}, and {wanted} in the cluster"),
            format!("Build the host with FIPS mode {wanted}."),
        )
    }

    fn cgroups(&self, rendered: &MachineConfig) -> Finding {
        let word = |v2| if v2 { "v2" } else { "v1" };
        let own = word(self.survey.cgroup_v2);
        match rendered.cgroup_v2.filter(|v2| *v2 != self.survey.cgroup_v2) {
            Some(v2) if self.facts.coreos => fit(format!("cgroup {} comes with the rebase", word(v2))),
            Some(v2) => unfit(
                format!("the host has cgroup {own}, and the pool {}", word(v2)),
                format!("Boot it with systemd.unified_cgroup_hierarchy={}.", u8::from(v2)),
            ),
            None => fit(format!("cgroup {own}")),
        }
    }

    fn memory(&self) -> Finding {
        let (found, remedy) = (format!("{} of memory", gib(self.facts.memory_bytes)), "OKD asks for 8 GB on a worker.");
        match self.facts.memory_bytes {
            ..LEAST_MEMORY => unfit(found, remedy),
            LEAST_MEMORY..ADVISED_MEMORY => Finding::Doubtful(found, remedy.into()),
            _ => fit(found),
        }
    }

    fn swap_memory(&self) -> Finding {
        let (used, available) = (self.survey.swap_used_bytes, self.survey.available_memory_bytes);
        let found = format!("{} in swap, and {} of memory available", gib(used), gib(available));
        if self.keeps_swap {
            fit("swap stays on")
        } else if used > available / 10 * 9 {
            unfit(found, "Stop some programs first: turning swap off would run the host out of memory.")
        } else {
            fit(found)
        }
    }

    fn hostname_holds(&self) -> Finding {
        let (live, stored) = (&self.facts.hostname, &self.survey.static_hostname);
        if stored.is_empty() {
            fit(format!("{live} is not static yet, and will be written to /etc/hostname"))
        } else if stored.eq_ignore_ascii_case(live) {
            fit("the hostname is static")
        } else {
            unfit(
                format!("the host is {live} now, and /etc/hostname makes it {stored} at boot"),
                "Settle on one: `hostnamectl set-hostname NAME`.",
            )
        }
    }

    fn agent_survives(&self) -> Finding {
        let path = &self.survey.agent_path;
        if path.starts_with("/usr/") && !path.starts_with("/usr/local/") {
            return unfit(
                format!("the rebase replaces /usr, and the agent is {path}"),
                "Install it in /usr/local/bin, with its unit in /etc.",
            );
        }
        fit(format!("{path} outlasts the rebase"))
    }
}
