//! `okdctl operation`.

use std::path::PathBuf;

use clap_complete::ArgValueCandidates;
use okdctl_proto::v1::{Name, RetryRequest, SecretInputs, event::Body};

use super::{
    completion,
    follow::{Display, Watching, read_so_far},
    operate::read_secrets,
};
use crate::{
    client::Connection,
    error::{Exit, Result},
    render::{Format, events, say, waterfall},
};

#[derive(clap::Args)]
pub struct Id {
    /// As `okdctl get operations` lists it
    #[arg(add = ArgValueCandidates::new(completion::operations))]
    id: String,
}

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Show an operation from its start, follow it to its end, and exit as it does
    Watch {
        #[command(flatten)]
        id: Id,
        #[command(flatten)]
        display: Display,
    },
    /// Stop each node at its next safe point
    Cancel(Id),
    /// Go on from the step that failed, for each node that did not succeed
    Retry {
        #[command(flatten)]
        id: Id,
        /// The auth file that the operation was started with, if any: the controller does not keep it
        #[arg(long, value_name = "FILE")]
        pull_secret: Option<PathBuf>,
        /// The profile's file that the operation was started with, if any: the controller does not keep it
        #[arg(short, long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// For an install, the installer's folder: the controller does not keep it
        #[arg(long, value_name = "DIR")]
        dir: Option<PathBuf>,
        #[command(flatten)]
        watching: Watching,
    },
    /// Draw an operation's steps on a time axis
    Trace {
        #[command(flatten)]
        id: Id,
        /// The steps and their times as data
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Format>,
    },
}

impl Operation {
    pub async fn run(self, connection: &Connection) -> Result {
        let mut client = connection.open().await?;
        match self {
            Self::Watch { id: Id { id }, display } => return display.follow(connection, &mut client, &id).await,
            Self::Retry { id: Id { id }, pull_secret, file, dir, watching } => {
                let installer = dir.as_deref().map(super::install::read_folder).transpose()?;
                let secrets = Some(SecretInputs { installer, ..read_secrets(pull_secret.as_ref(), file.as_ref())? });
                let started = client.retry(RetryRequest { operation: id, secrets }).await?.into_inner();
                return watching.after_start(connection, &mut client, &started).await;
            }
            Self::Cancel(Id { id }) => {
                client.cancel(Name { name: id.clone() }).await?;
                say(&format!("{id} stops at the next safe point; `okdctl operation watch {id}` shows where."))?;
            }
            Self::Trace { id: Id { id }, output: None } => waterfall::print(&read_so_far(&mut client, &id).await?)?,
            Self::Trace { id: Id { id }, output: Some(format) } => {
                let board = read_so_far(&mut client, &id).await?;
                let steps = board.nodes.iter().flat_map(|node| &node.steps);
                let steps: Vec<_> =
                    steps.map(|step| events::describe(&board.operation, &Body::Step(step.record.clone()))).collect();
                format.print(
                    &serde_json::json!({"operation": events::describe_operation(&board.operation), "steps": steps}),
                )?;
            }
        }
        Ok(Exit::Done)
    }
}
