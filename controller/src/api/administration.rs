//! The calls that decide who gets in: tokens, agents, users and the CA.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use okdctl_proto::{
    names::{LabelKey, LabelValue, SimpleName},
    text::some_of,
    token,
    v1::{self, Empty, Lines},
};
use rcgen::PublicKeyData;
use tonic::Status;

use super::{internal, invalid};
use crate::{
    Controller,
    cluster::{is_control_plane_role, worker_pools},
    engine,
    fleet::{Agent, AgentRecord, Preference, Role, Roster, Standing, User, key_id, signed_key},
};

const POOLS_PATIENCE: Duration = Duration::from_secs(5);
const STRAGGLERS_SHOWN: usize = 3;

type Context = Arc<Controller>;
type Who = Arc<User>;

/// Every target must be an agent of the roster.
pub fn all_of(controller: &Controller, roster: &Roster, selection: v1::Selection) -> Result<Vec<Arc<Agent>>, Status> {
    if selection.targets.is_empty() && selection.selector.trim().is_empty() {
        return Err(invalid("name at least one node"));
    }
    let unknown = |failure: Box<v1::Failure>| Status::not_found(format!("{}. {}", failure.cause, failure.remedy));
    let selected = engine::select(controller, roster, selection, Preference::Online)?;
    let agents: Vec<_> = selected.into_iter().map(|(_, agent)| agent.map_err(unknown)).collect::<Result<_, _>>()?;
    if agents.is_empty() { Err(Status::not_found("no node matches")) } else { Ok(agents) }
}

fn described(agents: &[Arc<Agent>]) -> Lines {
    Lines { lines: agents.iter().map(|agent| agent.describe()).collect() }
}

fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Status> {
    labels.iter().try_for_each(|(key, value)| {
        key.parse::<LabelKey>().and(value.parse::<LabelValue>()).map(drop).map_err(invalid)
    })
}

/// A mistyped pool would show only when the hosts of an image boot. An image may be built before its cluster, though.
async fn check_pool(controller: &Controller, pool: &SimpleName) -> Result<(), Status> {
    if is_control_plane_role(pool) {
        return Err(invalid("the control plane's pool is not for workers"));
    }
    let Ok(cluster) = controller.cluster.now() else { return Ok(()) };
    match tokio::time::timeout(POOLS_PATIENCE, cluster.pools()).await {
        Ok(Ok(pools)) if !pools.contains_key(&**pool) => Err(Status::not_found(format!(
            "there is no MachineConfigPool {pool}. Create it, or choose one of: {}.",
            worker_pools(&pools)
        ))),
        _ => Ok(()),
    }
}

pub async fn create_token(controller: Context, who: Who, spec: v1::TokenSpec) -> Result<v1::NewToken, Status> {
    let grant = spec.grant.clone().unwrap_or_default();
    check_labels(&grant.labels)?;
    if grant.name_pattern.len() > 253
        || !grant.name_pattern.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.' | '*' | '?'))
    {
        return Err(invalid(
            "a name pattern has lower-case letters, digits, '-' and '.', with * for any run and ? for any one",
        ));
    }
    if grant.ephemeral_ms == Some(0) {
        return Err(invalid(
            "--ephemeral 0 would forget a host at its first reboot; leave the option out to keep hosts",
        ));
    }
    if !grant.auto_join.is_empty() {
        check_pool(&controller, &grant.auto_join.parse().map_err(invalid)?).await?;
    }
    let (token, info) = controller.fleet.create_token(&who.record.name, spec).await.map_err(internal)?;
    let controllers = controller.advertised.iter().map(ToString::to_string).collect();
    Ok(v1::NewToken {
        token,
        info: Some(info),
        controllers,
        ca_pem: controller.fleet.authority().certificate_pem().into(),
    })
}

pub async fn revoke_token(controller: Context, who: Who, v1::Name { name }: v1::Name) -> Result<Empty, Status> {
    let id = token::id_of(&name).unwrap_or(&name);
    if !controller.fleet.revoke_token(&who.record.name, id).await.map_err(internal)? {
        return Err(Status::not_found(format!("there is no token {id}; `okdctl get tokens` lists them")));
    }
    // A thief may have enrolled keys, and kept them offline until now.
    let mut agents = controller.fleet.agents();
    agents.retain(|agent| agent.record().token.as_deref() == Some(id));
    let stop_joining = |record: &mut AgentRecord| record.grant.auto_join.clear();
    controller.fleet.update_all(&agents, None, stop_joining).await.map_err(internal)?;
    Ok(Empty {})
}

pub async fn approve_agents(controller: Context, who: Who, selection: v1::Selection) -> Result<Lines, Status> {
    let waiting = all_of(&controller, &Roster::of(controller.fleet.pending()), selection);
    let waiting = waiting.map_err(|status| {
        Status::new(status.code(), format!("among those that wait for approval, {}", status.message()))
    })?;
    for agent in &waiting {
        controller.fleet.approve(&who.record.name, agent).await.map_err(internal)?;
    }
    Ok(described(&waiting))
}

pub async fn revoke_agents(controller: Context, who: Who, selection: v1::Selection) -> Result<Lines, Status> {
    let roster = controller.fleet.roster();
    // Elsewhere the one that is online is meant. Here it is as likely to be the other.
    if let Some(failure) = selection.targets.iter().find_map(|target| roster.resolve(target, Preference::Neither).err())
    {
        return Err(Status::not_found(format!("{}. {}", failure.cause, failure.remedy)));
    }
    let agents = all_of(&controller, &roster, selection)?;
    let lines = described(&agents);
    let revoke = |record: &mut AgentRecord| record.standing = Standing::Revoked;
    controller.fleet.update_all(&agents, Some((&who.record.name, "revoke")), revoke).await.map_err(internal)?;
    Ok(lines)
}

pub async fn label_agents(controller: Context, who: Who, request: v1::LabelRequest) -> Result<Lines, Status> {
    check_labels(&request.set)?;
    let agents = all_of(&controller, &controller.fleet.roster(), request.selection.unwrap_or_default())?;
    let relabel = move |record: &mut AgentRecord| {
        record.labels.retain(|key, _| !request.remove.contains(key));
        record.labels.extend(request.set.clone());
    };
    controller.fleet.update_all(&agents, Some((&who.record.name, "label")), relabel).await.map_err(internal)?;
    Ok(described(&agents))
}

pub async fn create_user(controller: Context, who: Who, spec: v1::UserSpec) -> Result<v1::UserCredential, Status> {
    let name: SimpleName = spec.name.parse().map_err(invalid)?;
    let role = [Role::Viewer, Role::Admin]
        .into_iter()
        .find(|role| role.word() == spec.role)
        .ok_or_else(|| invalid("the role is viewer or admin"))?;
    if &*name == "controller" {
        return Err(invalid("the audit record calls the controller itself so"));
    }
    let key = signed_key(&spec.csr_pem).ok_or_else(|| invalid("the certificate request is malformed"))?;
    controller
        .fleet
        .certify_user(&who.record.name, (&name, role, Duration::from_millis(spec.ttl_ms)), &key)
        .await
        .map_err(internal)
}

pub async fn renew_user(
    controller: Context,
    who: Who,
    request: v1::RenewRequest,
) -> Result<v1::UserCredential, Status> {
    let own_key = signed_key(&request.csr_pem).filter(|key| key_id(&key.subject_public_key_info()) == who.record.id);
    let key = own_key.ok_or_else(|| Status::permission_denied("a user renews only the key that is calling"))?;
    controller
        .fleet
        .certify_user(&who.record.name, (&who.record.name, who.record.role, Duration::ZERO), &key)
        .await
        .map_err(internal)
}

pub async fn revoke_user(controller: Context, who: Who, v1::Name { name }: v1::Name) -> Result<Empty, Status> {
    if who.record.is_called(&name) {
        return Err(Status::failed_precondition(
            "that would revoke the key that you are using; let another admin do it, or name another key's ID",
        ));
    }
    match controller.fleet.revoke_user(&who.record.name, &name).await.map_err(internal)? {
        0 => Err(Status::not_found(format!("there is no user {name}; `okdctl get users` lists them"))),
        _ => Ok(Empty {}),
    }
}

pub async fn rotate_authority(controller: Context, who: Who, _: Empty) -> Result<v1::AuthorityStatus, Status> {
    match controller.fleet.rotate_authority(&who.record.name).await.map_err(internal)? {
        true => Ok(controller.fleet.authority_status()),
        false => Err(Status::failed_precondition("the last rotation is unfinished: end it with `okdctl ca retire`")),
    }
}

pub async fn retire_authority(
    controller: Context,
    who: Who,
    request: v1::RetireRequest,
) -> Result<v1::AuthorityStatus, Status> {
    let status = controller.fleet.authority_status();
    if status.previous_id.is_empty() {
        return Err(Status::failed_precondition("there is no previous CA"));
    }
    if !status.stragglers.is_empty() && !request.force {
        let names: Vec<_> = status.stragglers.iter().map(|one| format!("{} {}", one.kind, one.name)).collect();
        return Err(Status::failed_precondition(format!(
            "this would lock out {}: `okdctl ca status` lists them, and --force goes on",
            some_of(&names, STRAGGLERS_SHOWN)
        )));
    }
    controller.fleet.retire_authority(&who.record.name).await.map_err(internal)?;
    Ok(controller.fleet.authority_status())
}
