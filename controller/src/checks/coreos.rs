//! What CoreOS requires of a host, a profile and a pool.

use okdctl_proto::v1::{Facts, HostState, Survey, fault::Kind};

use super::{Checks, Finding, Id, fit, unfit};
use crate::engine::Halting;

/// `None` if nothing is wrong.
pub(super) fn evaluate_os(facts: &Facts, survey: &Survey) -> Option<Finding> {
    let name = &facts.os_name;
    if survey.ostree_live {
        Some(Finding::Forbidden(
            format!("{name} is a live system (/run/ostree-live exists), so its reboot would discard the join"),
            "Install it to disk with `coreos-installer install`, and boot from that disk.".into(),
        ))
    } else if !survey.ostree_booted {
        Some(unfit(format!("{name} is not booted from ostree"), "Boot it from its installed disk."))
    } else if facts.os_id == "fedora" {
        Some(unfit(
            format!("{name} is Fedora CoreOS, from which a rebase to OKD's node image is reported to fail"),
            "Install the CentOS Stream CoreOS boot image that `openshift-install coreos print-stream-json` lists.",
        ))
    } else {
        None
    }
}

pub(super) fn evaluate_packages(state: &HostState) -> Finding {
    let names: Vec<_> = state.packages.iter().map(|package| &*package.name).collect();
    if names.is_empty() {
        return fit("the OS image has the packages");
    }
    Finding::Forbidden(
        format!("the profile has packages, which okdctl cannot install on CoreOS: {}", names.join(", ")),
        "Use a profile that extends coreos and has no packages. Add packages with a MachineConfig's extensions or a layered image.".into(),
    )
}

impl Checks {
    pub fn check_coreos_packages(&mut self, state: &HostState) {
        self.add(Id::Packages, evaluate_packages(state));
    }

    /// `left_to_firstboot` is the agent's answer to `StageOs` in check mode.
    pub fn check_os_update(&mut self, left_to_firstboot: Halting<Vec<String>>) {
        let finding = match left_to_firstboot {
            Ok(items) if items.is_empty() => fit("one reboot applies the OS image and kernel arguments"),
            Ok(items) => Finding::Doubtful(
                format!("the join needs a second reboot, because only firstboot applies {}", items.join(", ")),
                "Allow time for it in --timeout.".into(),
            ),
            Err(error) if error.kind == Kind::Unsupported => {
                Finding::Forbidden(error.failure.cause, error.failure.remedy)
            }
            Err(error) => {
                let output = error.failure.evidence.iter().flat_map(|evidence| evidence.lines.last());
                let cause: Vec<_> = [&error.failure.cause].into_iter().chain(output).map(String::as_str).collect();
                unfit(cause.join(": "), "Check `rpm-ostree status` on the host, and the pool's MachineConfig.")
            }
        };
        self.add(Id::OsUpdate, finding);
    }
}
