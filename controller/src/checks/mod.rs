//! Preflight checks. They judge what was gathered, and do no I/O.

mod cluster;
mod coreos;
mod host;
mod identity;
mod install;
mod member;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};
use okdctl_proto::{
    profile::Profile,
    v1::{CheckResult, Spec, check_result::Verdict},
};

pub use self::{
    host::{Host, programs},
    identity::{Owners, Ownership},
};
use crate::engine::{Halt, Halting, Step};

macro_rules! check_ids {
    ($($variant:ident = $id:literal),* $(,)?) => {
        /// The names are a promise to scripts. `docs/checks.md` describes each.
        #[derive(Clone, Copy, PartialEq)]
        enum Id { $($variant),* }
        const IDS: &[&str] = &[$($id),*];
        impl Id {
            fn name(self) -> &'static str {
                match self { $(Self::$variant => $id),* }
            }
        }
    };
}

check_ids! {
    Permissions = "permissions",
    Topology = "topology",
    Pool = "pool",
    Ignition = "ignition",
    Name = "name",
    NameTaken = "name-taken",
    Machine = "machine-id",
    Clock = "clock",
    Os = "os",
    Architecture = "architecture",
    Packages = "packages",
    Kubelet = "kubelet",
    Runtime = "runtime",
    Podman = "podman",
    Fips = "fips",
    Cgroups = "cgroups",
    Cpu = "cpu",
    Memory = "memory",
    Disk = "disk",
    SwapMemory = "swap-memory",
    KubeletPort = "kubelet-port",
    Leftovers = "leftovers",
    HostnameHolds = "hostname-holds",
    SwapReturns = "swap-returns",
    SysctlOverride = "sysctl-override",
    AgentSurvives = "agent-survives",
    OsUpdate = "os-update",
    Api = "api",
    Mcs = "mcs",
    Certificates = "certificates",
    Roles = "roles",
    Controller = "controller",
    Storage = "storage",
    Member = "member",
    ControlPlane = "control-plane",
    Gone = "gone",
    McoIdle = "mco-idle",
    McoManaged = "mco-managed",
    DrainBudget = "drain-budget",
    DrainData = "drain-data",
    DrainUnmanaged = "drain-unmanaged",
}

pub fn validate_ids<'a>(mut ids: impl Iterator<Item = &'a str>) -> Result<()> {
    match ids.find(|id| !id.eq_ignore_ascii_case("all") && !IDS.iter().any(|known| known.eq_ignore_ascii_case(id))) {
        Some(unknown) => bail!("there is no check {unknown:?}; give `all`, or any of {}", IDS.join(", ")),
        None => Ok(()),
    }
}

enum Finding {
    Fit(String),
    /// Worth knowing, and no reason to stop.
    Doubtful(String, String),
    Unfit(String, String),
    /// To go on would take another machine's identity, lose data or harm the cluster, so no waiver applies.
    Forbidden(String, String),
}

fn fit(found: impl Into<String>) -> Finding {
    Finding::Fit(found.into())
}

fn unfit(found: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::Unfit(found.into(), remedy.into())
}

pub struct Checks {
    ignored: Vec<String>,
    results: Vec<CheckResult>,
}

impl Checks {
    pub fn new(spec: &Spec, profile: &Profile) -> Self {
        let ignored = spec.ignore_checks.iter().map(String::as_str).chain(profile.ignore_checks.iter().map(|id| &**id));
        Self { ignored: ignored.map(str::to_lowercase).collect(), results: Vec::new() }
    }

    fn add(&mut self, id: Id, finding: Finding) {
        let is_waived = self.ignored.iter().any(|ignored| ignored == "all" || ignored == id.name());
        let (verdict, found, remedy) = match finding {
            Finding::Fit(found) => (Verdict::Passed, found, String::new()),
            Finding::Doubtful(found, remedy) | Finding::Unfit(found, remedy) if is_waived => {
                (Verdict::Waived, found, remedy)
            }
            Finding::Doubtful(found, remedy) => (Verdict::Warning, found, remedy),
            Finding::Forbidden(found, remedy) if is_waived => {
                (Verdict::Failed, found, format!("{remedy} This cannot be waived."))
            }
            Finding::Unfit(found, remedy) | Finding::Forbidden(found, remedy) => (Verdict::Failed, found, remedy),
        };
        self.results.push(CheckResult { id: id.name().into(), verdict: verdict.into(), found, remedy });
    }

    /// Records every result, and refuses with all the failures together.
    pub fn conclude(self, step: &Step<'_>) -> Halting {
        let with = |verdict| self.results.iter().filter(move |result| result.verdict() == verdict);
        let counts = [Verdict::Passed, Verdict::Warning, Verdict::Waived, Verdict::Failed]
            .map(|verdict| (with(verdict).count(), verdict.word()));
        step.summarise(
            counts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, word)| format!("{count} {word}"))
                .collect::<Vec<_>>()
                .join(", "),
        );
        step.record_checks(self.results.clone());
        let failed: Vec<_> = with(Verdict::Failed).map(|result| &*result.id).collect();
        if failed.is_empty() {
            return Ok(());
        }
        let refusal = Halt::refusal(format!(
            "{} failed: {}",
            if failed.len() == 1 { "a check" } else { "checks" },
            failed.join(", ")
        ))
        .remedy("Mend each one. A check that you know to be wrong can be waived with --ignore-preflight-errors.");
        Err(with(Verdict::Failed)
            .fold(refusal, |halt, result| halt.evidence(&result.id, vec![result.found.clone(), result.remedy.clone()])))
    }
}
