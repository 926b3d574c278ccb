//! Watches an operation to its end. The CLI only watches: leaving changes nothing.

use std::time::Duration;

use okdctl_proto::v1::{Started, State, WatchRequest};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tonic::Code;

use crate::{
    client::{Client, Connection},
    error::{Error, Exit, Result},
    render::{Format, note, progress::Progress, say},
};

const FRAME: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const RECONNECT_PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Display {
    /// Print each event as data, for programs
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// `plain` prints lines even on a terminal
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = ["auto", "plain"])]
    progress: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Watching {
    /// With --wait=false, print the operation's ID and return
    #[arg(long, value_name = "BOOL", default_value = "true", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, hide_possible_values = true)]
    wait: bool,
    #[command(flatten)]
    display: Display,
}

impl Watching {
    pub async fn after_start(&self, connection: &Connection, client: &mut Client, started: &Started) -> Result {
        let id = &started.operation;
        if started.attached {
            note(&format!("This is already under way, as operation {id}."))?;
        }
        if self.wait {
            return self.display.follow(connection, client, id).await;
        }
        match self.display.output {
            Some(format) => format.print_item(&serde_json::json!({"operation": id}))?,
            None => say(id)?,
        }
        // Whoever does not wait is still told that no node could even start.
        let board = read_so_far(client, id).await?;
        if board.nodes.iter().all(|node| node.run.state() == State::Refused) {
            let causes = board
                .nodes
                .iter()
                .take(5)
                .filter_map(|node| Some(format!("{}: {}", node.run.node, node.run.failure.as_ref()?.cause)));
            return Err(Error::refused(causes.collect::<Vec<_>>().join("; ")));
        }
        Ok(Exit::Done)
    }
}

pub async fn read_so_far(client: &mut Client, id: &str) -> Result<crate::render::Board> {
    let mut events = client.watch(WatchRequest { operation: id.into(), follow: false }).await?.into_inner();
    let mut board = crate::render::Board::default();
    while let Some(event) = events.message().await? {
        event.body.map(|body| board.take(&body));
    }
    Ok(board)
}

impl Display {
    pub async fn follow(&self, connection: &Connection, client: &mut Client, id: &str) -> Result {
        let mut progress = Progress::new(self.output, self.progress == "plain");
        let followed = tokio::select! {
            followed = follow_through_restarts(connection, client, id, &mut progress) => followed,
            _ = tokio::signal::ctrl_c() => Ok(()),
        };
        let board = progress.finish()?;
        followed?;
        Ok(match board.operation.state() {
            State::Done | State::Unchanged => Exit::Done,
            State::Refused => Exit::Refused,
            State::Failed | State::Cancelled | State::Skipped => Exit::Failed,
            State::Pending | State::Running => {
                note(&format!(
                    "Detached; the operation goes on. Return with `okdctl operation watch {id}`, or stop it with `okdctl operation cancel {id}`."
                ))?;
                Exit::Interrupted
            }
        })
    }
}

async fn follow_through_restarts(
    connection: &Connection,
    client: &mut Client,
    id: &str,
    progress: &mut Progress,
) -> Result<()> {
    while !read_events(client, id, progress).await? {
        progress.remark("Lost the controller. The operation goes on when it is back; reconnecting.")?;
        let give_up = Instant::now() + RECONNECT_PATIENCE;
        *client = loop {
            sleep(RECONNECT_PAUSE).await;
            match connection.open().await {
                Ok(client) => break client,
                Err(error) if Instant::now() > give_up => {
                    return Err(Error::failed(format!("{}; return with `okdctl operation watch {id}`", error.message)));
                }
                Err(_) => {}
            }
        };
    }
    Ok(())
}

/// Returns whether the operation is over; if not, the connection broke.
async fn read_events(client: &mut Client, id: &str, progress: &mut Progress) -> Result<bool> {
    let mut events = match client.watch(WatchRequest { operation: id.into(), follow: true }).await {
        Ok(response) => response.into_inner(),
        Err(status)
            if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
                && !progress.board.nodes.is_empty() =>
        {
            return Ok(false);
        }
        Err(status) => return Err(status.into()),
    };
    let mut frames = interval(FRAME);
    frames.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while !progress.board.is_over() {
        tokio::select! {
            event = events.message() => match event {
                Ok(Some(event)) => event.body.iter().try_for_each(|body| progress.show(body))?,
                Ok(None) | Err(_) => return Ok(false),
            },
            _ = frames.tick() => progress.redraw()?,
        }
    }
    Ok(true)
}
