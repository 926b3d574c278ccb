//! Waiting for the turn to be the active controller, and stopping when that turn is over.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use okdctl_proto::EPOCH_HEADER;
use okdctl_proto::text::error_chain;
use tokio::time::{sleep, timeout};
use tonic::metadata::MetadataMap;

use crate::{
    fleet::Agent,
    store::{Database, Lock, Store},
};

const POLL: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const CONNECT_TIME: Duration = Duration::from_secs(10);

pub fn parse_lease(text: &str) -> Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    ensure!((1..=3600).contains(&lease.as_secs()), "give a time from 1s to 1h");
    Ok(lease)
}

/// Returns once this process holds the lock. From then on, losing the lock ends the process.
pub async fn become_active(database: &Database, lease: Duration, min_epoch: i64) -> Result<Store> {
    let connect = async || {
        let connected = timeout(CONNECT_TIME, Lock::connect(database, Some(lease))).await;
        connected.ok().with_context(|| format!("cannot open {database}: it does not answer"))?
    };
    // A wrong URL or a newer format should show now, and not on the day when this controller is needed.
    let mut session = Ok(connect().await?);
    database.format().await?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    let mut last_said = String::new();
    let mut say = |news: String| {
        if news != last_said {
            tracing::info!("standing by: {news}");
            last_said = news;
        }
    };
    let lock = loop {
        let wait = async {
            let mut lock = session?;
            while !timeout(lease, lock.try_take()).await.ok().context("the database does not answer")?? {
                say(format!("another controller holds the lock in {database}"));
                sleep(POLL).await;
            }
            anyhow::Ok(lock)
        };
        match wait.await {
            Ok(lock) => break lock,
            Err(error) => say(error_chain(&error)),
        }
        sleep(RECONNECT_PAUSE).await;
        session = connect().await;
    };
    let epoch = Arc::new(OnceLock::new());
    let kept = Arc::clone(&epoch);
    tokio::spawn(async move {
        let Err(error) = lock.keep(lease, &kept).await;
        stop(&error_chain(&error));
    });
    let mut store = Store::take_over(database, min_epoch, Some(lease)).await?;
    // Or a workflow would take the refusal for a failure, and lift the cordon that its successor relies on.
    store.when_deposed = || stop("another controller has raised the epoch");
    epoch.get_or_init(|| store.epoch());
    Ok(store)
}

/// At once: an orderly end would let operations go on while another controller resumes them.
fn stop(why: &str) {
    tracing::error!("stopping, since the lock in the database is lost: {why}");
    std::process::exit(1);
}

/// The last epoch that an agent has put above this controller's.
#[derive(Default)]
pub struct NewerEpoch(AtomicI64);

impl NewerEpoch {
    /// Whether the agent will refuse this controller. Its word moves nothing else, or one agent could stop a site.
    pub fn is_known_to(&self, agent: &Agent, headers: &MetadataMap, own: i64) -> bool {
        let known = headers.get(EPOCH_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let Some(newer) = known.filter(|known: &i64| *known > own) else { return false };
        if self.0.swap(newer, Ordering::Relaxed) != newer {
            tracing::warn!(
                "agent {} has seen epoch {newer}, and refuses this controller's {own}. If no other controller runs, \
                 start this one once with --min-epoch {newer}",
                agent.short_id()
            );
        }
        true
    }
}
