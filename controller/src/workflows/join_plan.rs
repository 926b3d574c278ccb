//! A join's first step: looks at the host and the cluster, runs every check, and decides what kind of join this is.

use std::{collections::BTreeMap, time::Duration};

use okdctl_proto::{
    ignition::list_ignition_only_sections,
    names::NodeName,
    profile::Profile,
    v1::{
        ConfigSource, Endpoint, Facts, HostState, Join, Probe, Survey, SurveyHost, command::Action,
        config_source::Source, outcome::Answer,
    },
};
use serde::{Deserialize, Serialize};

use super::{os_update, profile};
use crate::{
    checks::{self, Checks},
    cluster::{JOIN_PERMISSIONS, NodeView, Permission, Site, is_control_plane_role},
    engine::{Halt, Halting, Run, Step},
    fleet::{Membership, Placement},
};

/// How long a passing fault is ridden out before anything has changed: by a join, and by a mere look.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);
const LOOK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub name: NodeName,
    pub situation: Situation,
    /// Absent when this agent had never claimed the name.
    pub earlier: Option<Membership>,
    pub placement: Placement,
    /// A name that only DHCP or a person set would not outlast the reboot.
    pub hostname_to_pin: Option<String>,
    mcs_url: Option<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Situation {
    New,
    /// Its kubelet has registered already.
    Member,
    Replace {
        node_uid: Option<String>,
        agent: Option<String>,
    },
}

impl Plan {
    pub async fn config_source(&self, run: &Run, patience: Duration) -> Halting<ConfigSource> {
        Ok(source(run.operation.site().await?, &self.placement.pool, self.mcs_url.as_deref(), patience))
    }
}

fn source(site: &Site, pool: &str, url: Option<&str>, patience: Duration) -> ConfigSource {
    ConfigSource { source: Some(Source::Server(patient(site.mcs(pool, url), patience))) }
}

fn patient(endpoint: Endpoint, patience: Duration) -> Endpoint {
    Endpoint { patience_ms: patience.as_secs() * 1000, ..endpoint }
}

pub async fn make(step: Step<'_>, options: &Join) -> Halting<Plan> {
    let (run, operation) = (step.run, &step.run.operation);
    let mut needed = JOIN_PERMISSIONS.to_vec();
    needed.extend(options.replace.then_some(Permission::DELETE_NODES));
    needed.extend(options.stage.then_some(Permission::LIST_DAEMON_SETS));
    let (lacking, site, (facts, clock_offset_ms)) =
        tokio::try_join!(operation.lacking(&needed), operation.site(), step.timed_facts())?;
    let (agent, profile) = (run.agent.record(), profile::of_run(run)?);
    let name = facts.node_name();
    let claim = agent.claim.as_ref().filter(|claim| *claim.name == name);
    let node = match name.parse::<NodeName>() {
        Ok(name) => operation.cluster().await?.nodes.fetch(&name).await?,
        Err(_) => None,
    };

    let mut checks = Checks::new(&operation.spec, &profile);
    checks.permissions(&lacking);
    checks.check_topology(site);
    checks.name(&name, &agent);
    let owners = checks::Owners {
        agent: &run.agent,
        facts: &facts,
        node: node.as_deref(),
        holder: operation.controller.fleet.holder_of(&name).filter(|holder| holder.id != run.agent.id),
        namesakes: operation.roster.named(&name),
    };
    let situation = match checks.name_is_free(&owners, options.replace) {
        checks::Ownership::Ours => Situation::Member,
        checks::Ownership::ToReplace => Situation::Replace {
            node_uid: node.as_ref().map(|node| node.uid.clone()),
            agent: owners.holder.as_ref().map(|old| old.id.clone()),
        },
        checks::Ownership::Free | checks::Ownership::Taken => Situation::New,
    };
    let mcs_url = [&options.mcs_url, &run.target.mcs_url].into_iter().find(|url| !url.is_empty()).cloned();
    let mcs_url = mcs_url.or(run.target.mcs_port.map(u16::try_from).transpose()?.map(|port| site.origin(port)));
    let parsed_url = mcs_url.as_deref().map(str::parse::<http::Uri>).transpose()?;
    // The server goes by the path's last segment.
    let pool_in_url = parsed_url
        .as_ref()
        .and_then(|url| url.path().strip_prefix("/config/")?.rsplit('/').find(|part| !part.is_empty()));
    let asked_pool = [&*options.pool, &run.target.pool].into_iter().chain(pool_in_url).find(|pool| !pool.is_empty());
    let inherited = match (&situation, &node) {
        (Situation::Replace { .. }, Some(old)) => inheritance(site, old),
        (Situation::Replace { .. }, None)
            if let Some(old) = owners.holder.and_then(|old| old.record().claim.clone()) =>
        {
            old.placement
        }
        (Situation::Member, Some(node)) => {
            Placement { pool: site.pool_of(&node.labels).into(), ..Placement::default() }
        }
        _ => Placement { pool: "worker".into(), ..Placement::default() },
    };
    // What an unfinished join or a staging was asked for still stands.
    let unfinished = claim.filter(|claim| situation != Situation::Member || claim.membership == Membership::Joining);
    let placement = place(site, unfinished.map_or(inherited, |claim| claim.placement.clone()), asked_pool, options)?;

    let mut hostname_to_pin = None;
    // A hosted cluster has no pools, and is refused already.
    if !site.is_hosted && (situation != Situation::Member || asked_pool.is_some()) {
        let current = node.as_ref().filter(|_| situation == Situation::Member).map(|node| site.pool_of(&node.labels));
        checks.pool(site, &placement, pool_in_url, current);
    }
    if !site.is_hosted && situation != Situation::Member {
        let state = profile::render(run, &profile, &placement.labels).await?;
        let patience = if operation.spec.changes_nothing() { LOOK_PATIENCE } else { JOIN_PATIENCE };
        let pool = site.pools.get(&placement.pool).filter(|_| !is_control_plane_role(&placement.pool));
        let config_source = source(site, &placement.pool, mcs_url.as_deref(), patience);
        let fetch = Action::FetchConfig(config_source.clone());
        let (survey, api, config, rendered) = tokio::join!(
            survey(&step, &profile, &facts, &state),
            step.ask(Action::Probe(Probe { endpoint: Some(patient(site.api(), patience)) }), Answer::text),
            futures::future::OptionFuture::from(pool.map(|_| step.ask(fetch, Answer::config))),
            futures::future::OptionFuture::from(pool.map(|pool| operation.machine_config(&pool.config))),
        );
        let (survey, rendered) = (survey?, rendered.transpose()?);
        let keeps_swap = !state.swap_off || matches!(&config, Some(Ok(config)) if config.uses_swap);
        checks.machine_id(&run.agent, &facts, &operation.roster, Some(&*operation.cluster().await?));
        checks.clock(clock_offset_ms);
        checks.host(&checks::Host {
            facts: &facts,
            survey: &survey,
            site,
            profile: &profile,
            state: &state,
            rendered: rendered.as_deref(),
            keeps_swap,
            is_ours: agent.claim.is_some(),
            is_staged: matches!(agent.membership(), Some(Membership::Staged { .. })),
        });
        if let Some((pool, rendered)) = pool.zip(rendered) {
            checks
                .check_ignition_sections(&pool.config, &list_ignition_only_sections(&rendered.ignition, facts.coreos)?);
        }
        if facts.coreos && matches!(config, Some(Ok(_))) {
            checks.check_os_update(os_update::preview_update(&step, config_source).await);
        }
        checks.endpoints(site, api, config);
        hostname_to_pin = survey.static_hostname.is_empty().then(|| facts.hostname.clone());
    }
    checks.conclude(&step)?;
    let name = name.parse().map_err(|invalid| Halt::refusal(format!("{invalid}")))?;
    Ok(Plan {
        name,
        situation,
        earlier: claim.map(|claim| claim.membership.clone()),
        placement,
        hostname_to_pin,
        mcs_url,
    })
}

pub async fn survey(step: &Step<'_>, profile: &Profile, facts: &Facts, state: &HostState) -> Halting<Survey> {
    let request = SurveyHost {
        programs: checks::programs(profile, facts),
        tools: vec!["podman".into()],
        sysctls: state.sysctls.clone(),
        // CoreOS has no dnf to ask.
        packages: if facts.coreos { Vec::new() } else { state.packages.clone() },
    };
    step.ask(Action::Survey(request), Answer::survey).await
}

/// What people gave the old Node. The kubelet and the cluster's controllers set the rest again.
fn inheritance(site: &Site, old: &NodeView) -> Placement {
    const LABELS_SET_ANEW: [&str; 5] = [
        "kubernetes.io/",
        "beta.kubernetes.io/",
        "failure-domain.",
        "node.kubernetes.io/instance-type",
        "node.openshift.io/os_id",
    ];
    const TAINTS_SET_ANEW: [&str; 2] = ["node.kubernetes.io/", "node.cloudprovider."];
    let is_kept = |key: &str, set_anew: &[&str]| !set_anew.iter().any(|prefix| key.starts_with(prefix));
    let labels: BTreeMap<_, _> =
        old.labels.clone().into_iter().filter(|(key, _)| is_kept(key, &LABELS_SET_ANEW)).collect();
    Placement {
        pool: site.pool_of(&old.labels).into(),
        labels,
        taints: old.taints.iter().filter(|taint| is_kept(&taint.key, &TAINTS_SET_ANEW)).cloned().collect(),
    }
}

fn place(site: &Site, mut placement: Placement, asked_pool: Option<&str>, options: &Join) -> Halting<Placement> {
    let labels_of = |pool: &str| {
        site.pools.get(pool).filter(|_| pool != "worker").map(|pool| pool.labels.clone()).unwrap_or_default()
    };
    if let Some(pool) = asked_pool {
        let left = labels_of(&std::mem::replace(&mut placement.pool, pool.into()));
        placement.labels.retain(|key, _| !left.contains_key(key));
        placement.labels.extend(labels_of(pool));
    }
    placement.labels.extend(options.labels.clone());
    for taint in &options.taints {
        let taint: okdctl_proto::names::Taint = taint.parse()?;
        placement.taints.retain(|old| (&old.key, &old.effect) != (&taint.key, &taint.effect));
        placement.taints.push(taint);
    }
    Ok(placement)
}
