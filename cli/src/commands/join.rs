//! `okdctl join` and `okdctl check`.

use std::{path::PathBuf, time::Duration};

use okdctl_proto::{
    names::{LabelKey, LabelValue, SimpleName, Taint, parse_label},
    v1::{self, Spec, spec::Work},
};

use super::operate::{Common, Consent, DryRun};
use crate::{
    client::Connection,
    error::{Error, Result},
    render::note,
    targets::Targets,
};

const AGENT_POLL: Duration = Duration::from_millis(250);
const GROUP: &str = "new_workers";
/// Checks are light, and change nothing.
const CHECKS_AT_ONCE: u32 = 200;

#[derive(clap::Args)]
#[command(next_help_heading = "Join")]
struct Source {
    /// The MachineConfigPool [default: worker]
    #[arg(long, value_name = "NAME")]
    pool: Option<SimpleName>,
    /// The machine-config-server, in place of the one that the cluster names
    #[arg(long, value_name = "URL")]
    mcs_url: Option<String>,
    /// For a rebuilt host: revoke its old agent and recreate its Node, unless that Node is Ready
    #[arg(long)]
    replace: bool,
}

impl Source {
    fn options(self) -> v1::Join {
        let pool = self.pool.as_deref().unwrap_or_default().into();
        v1::Join { pool, mcs_url: self.mcs_url.unwrap_or_default(), replace: self.replace, ..v1::Join::default() }
    }
}

#[derive(clap::Args)]
pub struct Join {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    source: Source,
    /// Set this label as soon as the Node appears
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label, value_delimiter = ',', help_heading = "Join")]
    label: Vec<(LabelKey, LabelValue)>,
    /// Set this taint as soon as the Node appears
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',', help_heading = "Join")]
    taint: Vec<Taint>,
    /// Prepare the host and download every image, and leave its credential and its reboot to a later join
    #[arg(long, conflicts_with = "replace", help_heading = "Join")]
    stage: bool,
    /// Pull with this auth file, in place of the cluster's pull secret
    #[arg(long, value_name = "FILE", help_heading = "Join")]
    pull_secret: Option<PathBuf>,
    /// Wait for the agents of newly created machines to connect: for 10m, or this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "10m")]
    #[arg(value_parser = humantime::parse_duration, help_heading = "Join")]
    wait_for_agent: Option<Duration>,
    /// How many nodes join at once
    #[arg(long, value_name = "N", default_value_t = v1::Join::AT_ONCE, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Operation")]
    parallel: u32,
    /// Start no further node once this many have failed; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = v1::Join::MOST_FAILURES, help_heading = "Operation")]
    max_failures: u32,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    common: Common,
}

impl Join {
    pub async fn run(self, connection: &Connection) -> Result {
        let (chosen, dry_run) = (self.targets.choose(GROUP)?, self.dry_run.is_set());
        if self.source.replace && !dry_run {
            self.consent.obtain(connection, "revoke the old agent and delete the old Node of", &chosen.selection)?;
        }
        if let Some(patience) = self.wait_for_agent {
            // Otherwise `--wait-for-agent 5m` would wait for a node called 5m.
            let mut words = std::env::args_os().skip_while(|word| word != "--wait-for-agent").skip(1);
            let next = words.next().unwrap_or_default().to_string_lossy().into_owned();
            if humantime::parse_duration(&next).is_ok() {
                return Err(Error::usage(format!("write the time as --wait-for-agent={next}")));
            }
            wait_for_agents(connection, &chosen.selection, patience).await?;
        }
        let options = v1::Join {
            labels: self.label.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            taints: self.taint.iter().map(Taint::to_string).collect(),
            stage: self.stage,
            ..self.source.options()
        };
        let spec = Spec {
            work: Some(Work::Join(options)),
            dry_run,
            parallel: self.parallel,
            max_failures: self.max_failures,
            ..Spec::default()
        };
        let request = self.common.request(spec, chosen.selection, self.pull_secret.or(chosen.pull_secret).as_ref())?;
        self.common.start(connection, request).await
    }
}

/// Past its patience it returns all the same, and the join then names each node that is missing.
async fn wait_for_agents(connection: &Connection, selection: &v1::Selection, patience: Duration) -> Result<()> {
    let (mut client, give_up, mut has_told) =
        (connection.open().await?, tokio::time::Instant::now().checked_add(patience), false);
    while patience.is_zero() || give_up.is_none_or(|end| tokio::time::Instant::now() < end) {
        let nodes =
            match client.list_nodes(v1::ListNodesRequest { selection: Some(selection.clone()), watch: false }).await {
                Ok(lists) => lists.into_inner().message().await?.unwrap_or_default().nodes,
                Err(status) if status.code() == tonic::Code::NotFound => Vec::new(),
                Err(status) => return Err(status.into()),
            };
        let is_ready = |node: &v1::NodeInfo| {
            node.agent == "online" && node.facts.as_ref().is_some_and(|facts| !facts.cloud_init_running)
        };
        if !nodes.is_empty()
            && nodes.iter().filter(|node| !matches!(&*node.agent, "quarantined" | "revoked")).all(is_ready)
        {
            break;
        }
        if !std::mem::replace(&mut has_told, true) {
            note("Waiting for the agents to connect.")?;
        }
        tokio::time::sleep(AGENT_POLL).await;
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    common: Common,
}

impl Check {
    pub async fn run(self, connection: &Connection) -> Result {
        let spec = Spec { work: Some(Work::Check(self.source.options())), parallel: CHECKS_AT_ONCE, ..Spec::default() };
        let request = self.common.request(spec, self.targets.choose(GROUP)?.selection, None)?;
        self.common.start(connection, request).await
    }
}
