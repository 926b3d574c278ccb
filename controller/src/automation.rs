//! The operations that the controller starts by itself: joining what an auto-join token admits, and forgetting
//! ephemeral agents that are long gone.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use okdctl_proto::v1::{Join, Remove, Selection, Spec, StartRequest, State, Target, spec::Work};
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::{
    Controller, engine,
    fleet::{Agent, AgentRecord, Standing},
};

const TIMEOUT_MS: u64 = 30 * 60 * 1000;
/// After too many failures in a row, a token's agents wait this long, so that a bad image spoils few hosts.
const PAUSE: Duration = Duration::from_secs(15 * 60);
const FIRST_RETRY: Duration = Duration::from_secs(15);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Chore {
    Join,
    Forget,
}

/// A refusal changed nothing, and its cause may pass: the name's last owner is forgotten, or the MCS comes back.
struct Retry {
    /// A host that is renamed is tried at once, the first few times.
    name: String,
    due: Instant,
    delay: Duration,
}

/// What is known of the agents that one token admitted. One token's hosts cannot hold up another's.
#[derive(Default)]
struct Group {
    at_work: HashSet<String>,
    failures_in_a_row: u32,
    paused_until: Option<Instant>,
}

#[derive(Default)]
struct Schedule {
    groups: HashMap<Option<String>, Group>,
    retries: HashMap<String, Retry>,
}

impl Schedule {
    /// Whether the chore may start now. If so, it counts as started.
    fn admit(&mut self, agent: &AgentRecord, chore: Chore, now: Instant) -> bool {
        let (group, name) = (self.groups.entry(agent.token.clone()).or_default(), agent.name());
        let retry =
            self.retries.entry(agent.id.clone()).or_insert(Retry { name: name.clone(), due: now, delay: FIRST_RETRY });
        let is_paused = chore == Chore::Join && group.paused_until.is_some_and(|end| now < end);
        let is_due = retry.due <= now || (retry.name != name && retry.delay <= 4 * FIRST_RETRY);
        let is_admitted = is_due
            && !is_paused
            && group.at_work.len() < Join::AT_ONCE as usize
            && group.at_work.insert(agent.id.clone());
        if is_admitted {
            retry.name = name;
        }
        is_admitted
    }

    fn settle(&mut self, agent: &AgentRecord, chore: Chore, state: State, now: Instant) {
        let group = self.groups.entry(agent.token.clone()).or_default();
        group.at_work.remove(&agent.id);
        match self.retries.get_mut(&agent.id) {
            Some(retry) if !state.is_success() => {
                (retry.due, retry.delay) = (now + retry.delay, (retry.delay * 2).min(PAUSE))
            }
            _ => drop(self.retries.remove(&agent.id)),
        }
        match (chore, state) {
            (Chore::Join, State::Done) => group.failures_in_a_row = 0,
            (Chore::Join, State::Failed) => group.failures_in_a_row += 1,
            _ => return,
        }
        if group.failures_in_a_row >= Join::MOST_FAILURES {
            let pause = humantime::format_duration(PAUSE);
            tracing::warn!("automatic joins keep failing, so the other hosts of {}'s token wait {pause}", agent.name());
            group.paused_until = Some(now + PAUSE);
        }
    }
}

pub async fn run(controller: &Arc<Controller>) {
    let (mut schedule, mut running) = (Schedule::default(), FuturesUnordered::new());
    let mut looks = interval(LOOK_INTERVAL);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        looks.tick().await;
        for agent in controller.fleet.agents() {
            let record = agent.record();
            if let Some(chore) = chore_for(controller, &agent, &record)
                && schedule.admit(&record, chore, Instant::now())
            {
                running.push(async move { (record, chore, perform(controller, &agent, chore).await) });
            }
        }
        while let Some(Some((record, chore, state))) = running.next().now_or_never() {
            schedule.settle(&record, chore, state, Instant::now());
        }
    }
}

fn chore_for(controller: &Controller, agent: &Agent, record: &AgentRecord) -> Option<Chore> {
    // cloud-init may yet rename it, and must not be cut short by the reboot.
    let is_ready = agent.is_online() && !record.facts.cloud_init_running;
    let wants_to_join = !record.grant.auto_join.is_empty() && record.claim.is_none() && !record.was_removed && is_ready;
    let is_long_gone = record
        .grant
        .ephemeral_ms
        .zip(agent.time_away())
        .is_some_and(|(limit, away)| away > Duration::from_millis(limit));
    if !(wants_to_join || is_long_gone)
        || record.standing != Standing::Approved
        || controller.engine.operation_on(&agent.id).is_some()
    {
        return None;
    }
    let cluster = controller.cluster.now().ok()?;
    let still_works =
        record.claim.as_ref().and_then(|claim| cluster.nodes.get(&claim.name)).is_some_and(|node| !node.is_silent);
    if wants_to_join { Some(Chore::Join) } else { (!still_works).then_some(Chore::Forget) }
}

async fn perform(controller: &Arc<Controller>, agent: &Arc<Agent>, chore: Chore) -> State {
    let work = match chore {
        Chore::Join => {
            Work::Join(Join { pool: agent.record().grant.auto_join.clone(), is_automatic: true, ..Join::default() })
        }
        Chore::Forget => Work::Remove(Remove { forget: true, drain: None }),
    };
    let request = StartRequest {
        selection: Some(Selection {
            targets: vec![Target { name: agent.id.clone(), ..Target::default() }],
            ..Selection::default()
        }),
        spec: Some(Spec { work: Some(work), timeout_ms: TIMEOUT_MS, ..Spec::default() }),
        ..StartRequest::default()
    };
    let controller = Arc::clone(controller);
    let agent = Arc::clone(agent);
    // In a task: it holds locks that others wait for.
    let ended = tokio::spawn(async move {
        // No Node is its own unless a join bound it, whatever it says of itself.
        let state = if chore == Chore::Forget && agent.record().claim.is_none() {
            controller.fleet.update(&agent, None, |record| record.standing = Standing::Revoked).await?;
            State::Done
        } else {
            engine::ending(&controller, &engine::start(&controller, "controller", request).await?.operation).await?
        };
        if chore == Chore::Forget && state.is_success() {
            controller.fleet.forget(&agent, "controller").await?;
        }
        anyhow::Ok(state)
    });
    let ended = ended.await.unwrap_or_else(|bug| Err(bug.into()));
    ended
        .inspect_err(|error| tracing::warn!("an automatic operation did not start: {error:#}"))
        .unwrap_or(State::Refused)
}

#[cfg(test)]
mod tests {
    use okdctl_proto::v1::Facts;

    use super::*;

    fn agent(id: usize, token: &str, hostname: &str) -> AgentRecord {
        let facts = Facts { hostname: hostname.into(), ..Facts::default() };
        AgentRecord { id: id.to_string(), token: Some(token.into()), facts, ..AgentRecord::default() }
    }

    #[test]
    fn a_token_joins_25_at_once_and_pauses_after_three_failures() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        assert_eq!((0..30).filter(|id| schedule.admit(&agent(*id, "a", "h"), Chore::Join, now)).count(), 25);
        assert!(schedule.admit(&agent(99, "b", "h"), Chore::Join, now));
        (0..3).for_each(|id| schedule.settle(&agent(id, "a", "h"), Chore::Join, State::Failed, now));
        assert!(!schedule.admit(&agent(25, "a", "h"), Chore::Join, now + PAUSE / 2));
        assert!(schedule.admit(&agent(25, "a", "h"), Chore::Join, now + PAUSE));
    }

    #[test]
    fn a_refused_host_waits_and_cannot_rename_its_way_past_that_for_ever() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let mut is_tried = |name: &str, now| {
            let is_admitted = schedule.admit(&agent(0, "a", name), Chore::Join, now);
            if is_admitted {
                schedule.settle(&agent(0, "a", name), Chore::Join, State::Refused, now);
            }
            is_admitted
        };
        assert_eq!(["a", "a", "b", "c", "d"].map(|name| is_tried(name, now)), [true, false, true, true, false]);
        assert!(is_tried("d", now + PAUSE));
    }
}
