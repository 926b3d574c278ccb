//! The checks that only an install has.

use okdctl_proto::{now_ms, rfc3339};

use super::{Checks, Finding, Id, fit, unfit};
use crate::{engine::Halting, fleet::AgentRecord};

/// About what an install takes.
const LEAST_LIFE_MS: i64 = 3_600_000;

impl Checks {
    pub fn certificates(&mut self, first_expiry: Option<&(String, i64)>) {
        let remedy =
            "Run `openshift-install create ignition-configs` again, in a new folder: its certificates last a day.";
        self.add(
            Id::Certificates,
            match first_expiry {
                Some((name, end)) if *end <= now_ms() => unfit(format!("{name} expired at {}", rfc3339(*end)), remedy),
                Some((name, end)) if *end - now_ms() < LEAST_LIFE_MS => {
                    Finding::Doubtful(format!("{name} expires at {}", rfc3339(*end)), remedy.into())
                }
                Some((_, end)) => fit(format!("the installer's certificates are valid until {}", rfc3339(*end))),
                None => unfit("the installer's files hold no certificate that can be read", remedy),
            },
        );
    }

    pub fn roles(&mut self, bootstraps: usize, masters: usize) {
        let found = format!("bootstrap hosts: {bootstraps}, masters: {masters}");
        let remedy = "Name one bootstrap host, and an odd number of masters, which etcd needs for its quorum.";
        self.add(
            Id::Roles,
            if bootstraps == 1 && masters % 2 == 1 { fit(found) } else { Finding::Forbidden(found, remedy.into()) },
        );
    }

    pub fn controller_is_free(&mut self, serves_another: bool, other_install: Option<String>) {
        let remedy = "One controller serves one cluster: start another, on a state directory of its own.";
        self.add(
            Id::Controller,
            match other_install {
                Some(id) => Finding::Forbidden(format!("the install {id} is under way"), remedy.into()),
                None if serves_another => {
                    Finding::Forbidden("this controller serves another cluster".into(), remedy.into())
                }
                None => fit("this controller serves no other cluster"),
            },
        );
    }

    pub fn outside_any_cluster(&mut self, agent: &AgentRecord) {
        let remedy = "To go on with an install, use `okdctl operation retry`. Otherwise rebuild the host.";
        self.add(
            Id::Member,
            match (&agent.claim, agent.facts.kubelet_client_expires_ms) {
                (Some(claim), _) => unfit(format!("it is bound as the node {}", claim.name), remedy),
                (None, Some(_)) => Finding::Forbidden("its kubelet holds a cluster's credential".into(), remedy.into()),
                (None, None) => fit("it belongs to no cluster"),
            },
        );
    }

    pub fn storage(&mut self, device: &str, trial: Halting<bool>) {
        self.add(
            Id::Storage,
            match trial {
                Ok(_) => fit(format!("{device} may be used")),
                Err(halt) => Finding::Forbidden(halt.failure.cause, "Name a blank device, or none.".into()),
            },
        );
    }
}
