//! `image lint`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use okdctl_proto::{
    config::{AGENT_CONFIG, AgentConfig, parse_yaml},
    now_ms, rfc3339,
    tls::certificate_validity,
    token,
};
use serde::Serialize;

use super::{
    Recipe, open,
    prepare::{AGENT_UNIT, LOCAL_AGENT, enabling_links},
    say, seal,
};
use crate::{
    actions::{leave::SECRETS, packages, swap},
    facts,
    host::{Host, systemd::UNIT_DIR},
    job::{Job, lock},
};

#[derive(clap::Args)]
pub struct Options {
    /// The image's files
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    #[command(flatten)]
    recipe: Recipe,
    /// First boot brings the agent's config, so the image need not have one
    #[arg(long)]
    late_config: bool,
    /// The faults as data, for programs
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
}

#[derive(Serialize)]
struct Fault {
    rule: &'static str,
    found: String,
    remedy: &'static str,
}

pub async fn perform(options: &Options) -> Result<()> {
    let faults = inspect(&open(&options.root)?, options).await?;
    match options.output {
        Some(_) => say(&serde_json::json!({"faults": faults}).to_string())?,
        None if faults.is_empty() => say("Fit to clone.")?,
        None => {
            faults.iter().try_for_each(|fault| say(&format!("{}: {}. {}", fault.rule, fault.found, fault.remedy)))?
        }
    }
    ensure!(faults.is_empty(), "the image is not fit to clone");
    Ok(())
}

async fn inspect(host: &Host, options: &Options) -> Result<Vec<Fault>> {
    let (profile, state) = options.recipe.read(host)?;
    let mut faults = Vec::new();
    let mut rule = |rule, found: Vec<String>, remedy| {
        faults.extend((!found.is_empty()).then(|| Fault { rule, found: found.join(", "), remedy }))
    };
    let names = |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect();
    let when = |holds: bool, found: &str| holds.then(|| found.to_string()).into_iter().collect();
    let prepare = "Run `okdctl-agent image prepare`.";

    let identities = seal::identities(host)?;
    rule("identity", names(&identities), "Run `okdctl-agent image seal`.");
    let has_content =
        |path: &PathBuf| !host.peek(path).is_empty() || host.list(path).is_ok_and(|inside| !inside.is_empty());
    let secrets: Vec<_> =
        SECRETS.iter().map(PathBuf::from).filter(|path| has_content(path) && !identities.contains(path)).collect();
    rule("cluster-secrets", names(&secrets), "Build the image from a host that was never in a cluster.");
    rule("kubelet-enabled", names(&enabling_links(host, profile.node_service())?), prepare);
    rule(
        "packages",
        packages::missing(host, &state.packages).await?.iter().map(|package| format!("{package} is missing")).collect(),
        prepare,
    );
    if state.swap_off {
        let job = Job::new(host.clone(), true, tokio::sync::mpsc::channel(1).0);
        swap::turn_off_at_boot(&job)?;
        let sources = lock(&job.changes)
            .take()
            .into_iter()
            .map(|change| change.target)
            .filter(|target| !target.ends_with("swap.target"))
            .collect();
        rule("swap", sources, prepare);
        rule("swap", swap::foreign_sources(host)?, "Disable swap there.");
    }

    let is_installed = host.has_program("okdctl-agent") && host.has_unit_file(AGENT_UNIT);
    rule(
        "agent",
        when(!is_installed || enabling_links(host, AGENT_UNIT)?.is_empty(), "the agent is not installed and enabled"),
        prepare,
    );
    let outlasts_rebase = host.exists(LOCAL_AGENT) && host.exists(Path::new(UNIT_DIR).join(AGENT_UNIT));
    rule(
        "agent-location",
        when(
            is_installed && facts::is_coreos(host) && !outlasts_rebase,
            "the agent is under /usr, which CoreOS's rebase replaces",
        ),
        prepare,
    );

    let give_config = "Give `image prepare` a --config from `okdctl token create -o agent-config`.";
    match host.exists(AGENT_CONFIG).then(|| parse_yaml::<AgentConfig>(&host.peek(AGENT_CONFIG), AGENT_CONFIG.as_ref()))
    {
        None => rule(
            "ca",
            when(!options.late_config, &format!("there is no {AGENT_CONFIG}, and no --late-config")),
            give_config,
        ),
        Some(Err(error)) => rule("ca", vec![error.to_string()], give_config),
        Some(Ok(config)) => {
            let is_valid = certificate_validity(config.ca.as_bytes()).is_some_and(|(_, end)| end > now_ms());
            rule(
                "ca",
                when(
                    !is_valid || config.controllers.is_empty(),
                    "the config has no valid CA certificate, or no controller",
                ),
                give_config,
            );
            let expired = config.token.as_deref().and_then(token::expiry_ms).filter(|end| *end <= now_ms());
            rule(
                "token",
                expired.map(|end| format!("the token expired at {}", rfc3339(end))).into_iter().collect(),
                give_config,
            );
        }
    }
    Ok(faults)
}
