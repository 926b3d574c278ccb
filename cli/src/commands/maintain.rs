//! `okdctl upgrade`, `configure`, `reboot`, `recover` and `remove`.

use std::{num::NonZeroU32, str::FromStr, time::Duration};

use okdctl_proto::v1::{self, Empty, Spec, spec::Work};

use super::{
    millis,
    operate::{Common, Consent, DryRun},
};
use crate::{client::Connection, error::Result, targets::Targets};

const GROUP: &str = "workers";

/// What all five have.
#[derive(clap::Args)]
pub struct Base {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    common: Common,
}

impl Base {
    /// `question` is asked first, for work that cannot be undone.
    async fn start(
        &self,
        connection: &Connection,
        work: Work,
        limits: Limits,
        question: Option<(&Consent, &str)>,
    ) -> Result {
        let (chosen, dry_run) = (self.targets.choose(GROUP)?, self.dry_run.is_set());
        if let Some((consent, action)) = question.filter(|_| !dry_run) {
            consent.obtain(connection, action, &chosen.selection)?;
        }
        // No other of the five pulls an image.
        let pull_secret = chosen.pull_secret.filter(|_| matches!(work, Work::Upgrade(_)));
        let (parallel, parallel_percent) = match limits.at_once {
            Amount::Nodes(count) => (count.get(), None),
            Amount::Percent(share) => (0, Some(share)),
        };
        let spec = Spec {
            work: Some(work),
            dry_run,
            parallel,
            parallel_percent,
            max_failures: limits.max_failures,
            ..Spec::default()
        };
        self.common.start(connection, self.common.request(spec, chosen.selection, pull_secret.as_ref())?).await
    }
}

struct Limits {
    at_once: Amount,
    max_failures: u32,
}

#[derive(Clone, Copy)]
pub enum Amount {
    Nodes(NonZeroU32),
    Percent(u32),
}

impl FromStr for Amount {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| (1..=100).contains(share)).map(Self::Percent),
            None => text.parse().ok().map(Self::Nodes),
        };
        amount.ok_or("give a number from 1, or a share from 1% to 100%")
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Drain")]
pub struct Roll {
    /// How many of the cluster's nodes may be down at once, for any reason; N% is a share of the chosen nodes
    #[arg(long, value_name = "N|N%", default_value = "1")]
    max_unavailable: Amount,
    /// Take no further node down once this many have failed; 0 for no limit
    #[arg(long, value_name = "N", default_value = "1")]
    max_failures: u32,
    /// Evict pods that no controller will bring back
    #[arg(long)]
    force: bool,
    /// Evict pods that have emptyDir volumes, whose data is lost
    #[arg(long)]
    delete_emptydir_data: bool,
    /// Seconds that each pod has to end; negative for the pod's own
    #[arg(long, value_name = "SECONDS", default_value = "-1", allow_negative_numbers = true)]
    grace_period: i32,
    /// Drain only the pods with these labels
    #[arg(long, value_name = "SELECTOR")]
    pod_selector: Option<String>,
    /// Delete pods in place of evicting them, against their disruption budgets
    #[arg(long)]
    disable_eviction: bool,
    /// Stop waiting for a pod that should have been gone this many seconds ago; 0 to keep waiting
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    skip_wait_for_delete_timeout: u32,
    /// How long a drain may take before the cordon is lifted again; 0 for no limit but --timeout
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    /// Accepted as in kubectl, with no effect: DaemonSets' pods and mirror pods always stay
    #[arg(long = "ignore-daemonsets")]
    _ignore_daemonsets: bool,
}

impl Roll {
    fn drain(&self) -> v1::Drain {
        v1::Drain {
            force: self.force,
            delete_emptydir_data: self.delete_emptydir_data,
            grace_period_seconds: self.grace_period.try_into().ok(),
            pod_selector: self.pod_selector.clone().unwrap_or_default(),
            disable_eviction: self.disable_eviction,
            skip_wait_for_delete_seconds: Some(self.skip_wait_for_delete_timeout).filter(|seconds| *seconds > 0),
            timeout_ms: millis(self.drain_timeout),
        }
    }

    fn limits(&self) -> Limits {
        Limits { at_once: self.max_unavailable, max_failures: self.max_failures }
    }
}

#[derive(clap::Args)]
pub struct Rolling {
    #[command(flatten)]
    base: Base,
    #[command(flatten)]
    roll: Roll,
    #[command(flatten)]
    consent: Unneeded,
}

#[derive(clap::Subcommand)]
pub enum Maintain {
    /// Bring package-based nodes to the cluster's release and config, a few at a time
    Upgrade(Rolling),
    /// Apply a profile, and roll it back if the node's service does not come up
    #[command(group = clap::ArgGroup::new("source").args(["profile", "file"]).required(true))]
    Configure {
        #[command(flatten)]
        base: Base,
        /// How many nodes at once
        #[arg(long, value_name = "N|N%", default_value = "1", help_heading = "Operation")]
        parallel: Amount,
        /// Start no further node once this many have failed; 0 for no limit
        #[arg(long, value_name = "N", default_value = "1", help_heading = "Operation")]
        max_failures: u32,
        #[command(flatten)]
        consent: Unneeded,
    },
    /// Drain and reboot nodes, a few at a time
    Reboot(Rolling),
    /// Bring back nodes whose kubelet certificates have expired, with no reboot
    Recover {
        #[command(flatten)]
        base: Base,
        /// How many nodes at once; control-plane nodes go first
        #[arg(long, value_name = "N|N%", default_value = "25", help_heading = "Operation")]
        parallel: Amount,
        #[command(flatten)]
        consent: Unneeded,
    },
    /// Take workers out of the cluster, and put their hosts back as they were
    Remove {
        #[command(flatten)]
        base: Base,
        /// Also revoke the agent's key; works for a machine that is gone
        #[arg(long, help_heading = "Operation")]
        forget: bool,
        #[command(flatten)]
        roll: Roll,
        #[command(flatten)]
        consent: Consent,
    },
}

/// So that a script can pass --yes to every command that changes a node.
#[derive(clap::Args)]
pub struct Unneeded {
    #[arg(short, long = "yes", hide = true)]
    _yes: bool,
}

impl Maintain {
    pub async fn run(self, connection: &Connection) -> Result {
        let (base, work, limits, question) = match &self {
            Self::Upgrade(Rolling { base, roll, .. }) => (base, Work::Upgrade(roll.drain()), roll.limits(), None),
            Self::Reboot(Rolling { base, roll, .. }) => (base, Work::Reboot(roll.drain()), roll.limits(), None),
            Self::Configure { base, parallel, max_failures, .. } => {
                (base, Work::Configure(Empty {}), Limits { at_once: *parallel, max_failures: *max_failures }, None)
            }
            Self::Recover { base, parallel, .. } => {
                (base, Work::Recover(Empty {}), Limits { at_once: *parallel, max_failures: 0 }, None)
            }
            Self::Remove { base, forget, roll, consent } => {
                let work = Work::Remove(v1::Remove { drain: Some(roll.drain()), forget: *forget });
                (
                    base,
                    work,
                    roll.limits(),
                    Some((consent, if *forget { "remove, and revoke the agent of," } else { "drain and remove" })),
                )
            }
        };
        base.start(connection, work, limits, question).await
    }
}
