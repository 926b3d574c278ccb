//! `okdctl get`.

use std::{collections::HashMap, time::Duration};

use clap_complete::ArgValueCandidates;
use okdctl_proto::v1::{Empty, ListNodesRequest, ListOperationsRequest, Selection};
use serde::{Serialize, Serializer};

use super::completion;
use crate::{
    client::Connection,
    error::{Error, Exit, Result},
    render::{
        Format, Line, Out, note,
        rows::Row,
        table::{Table, header},
        warn,
    },
    targets::named,
};

const OPERATION_POLL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Get {
    /// Agents and Nodes, side by side
    #[command(visible_aliases = ["node", "no", "agents"])]
    Nodes {
        /// Only these [default: all]
        #[arg(value_name = "NODE", add = ArgValueCandidates::new(completion::nodes))]
        names: Vec<String>,
        /// Only those with these labels, as in kubectl
        #[arg(short = 'l', long)]
        selector: Option<String>,
        /// Then print each change
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// The newest operations
    #[command(visible_aliases = ["operation", "ops"])]
    Operations {
        /// How many
        #[arg(long, value_name = "N", default_value = "50")]
        limit: u32,
        /// Then print each change
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// Enrolment tokens, without their secrets
    #[command(visible_alias = "token")]
    Tokens(Listing),
    /// Who may use the controller
    #[command(visible_alias = "user")]
    Users(Listing),
    /// Who asked for which change
    Audit {
        /// How many of the newest entries
        #[arg(long, value_name = "N", default_value = "50")]
        limit: u32,
        #[command(flatten)]
        listing: Listing,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Shape {
    Table,
    Wide,
    Name,
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct Listing {
    /// `wide` adds columns; `name` gives one name a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Shape,
    /// Leave out the table's first line
    #[arg(long)]
    no_headers: bool,
}

/// Makes one row's data at a time, since that takes many times the room of its text.
struct Items<'a, R>(&'a [R]);

impl<R: Row> Serialize for Items<'_, R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(R::data))
    }
}

struct Printer {
    listing: Listing,
    is_stream: bool,
    table: Option<Table>,
}

impl Listing {
    fn printer(self, is_stream: bool) -> Printer {
        Printer { listing: self, is_stream, table: None }
    }
}

impl Printer {
    fn print<R: Row>(&mut self, rows: &[R]) -> Result<()> {
        let shape = self.listing.output;
        let format = if shape == Shape::Json { Format::Json } else { Format::Yaml };
        Ok(match shape {
            Shape::Json | Shape::Yaml if self.is_stream => format.print_items(rows.iter().map(R::data)),
            Shape::Json | Shape::Yaml => format.print(&HashMap::from([("items", Items(rows))])),
            Shape::Name => Out::Stdout.print(
                &rows.iter().filter_map(|row| Some(Line::new().plain(row.cells().first()?))).collect::<Vec<_>>(),
            ),
            _ if rows.is_empty() && !self.is_stream => note(&format!("No {} found.", R::PLURAL)),
            Shape::Table | Shape::Wide => {
                let first = (self.table.is_none() && !self.listing.no_headers).then(|| header(R::COLUMNS));
                let width = if shape == Shape::Wide { R::COLUMNS.len() } else { R::NARROW };
                let all = first.into_iter().chain(rows.iter().map(R::cells));
                self.table.get_or_insert_default().print(all.map(|cells| cells.into_iter().take(width).collect()))
            }
        }?)
    }
}

impl Get {
    pub async fn run(self, connection: &Connection) -> Result {
        let mut client = connection.open().await?;
        match self {
            Self::Nodes { names, selector, watch, listing } => {
                let selection = Some(Selection { selector: selector.unwrap_or_default(), ..named(&names) });
                let mut lists = client.list_nodes(ListNodesRequest { selection, watch }).await?.into_inner();
                let mut printer = listing.printer(watch);
                while let Some(list) = lists.message().await? {
                    if !list.warning.is_empty() {
                        warn(&list.warning)?;
                    }
                    printer.print(&list.nodes)?;
                }
                if watch {
                    return Err(Error::failed("the controller ended the watch"));
                }
            }
            Self::Tokens(listing) => {
                listing.printer(false).print(&client.list_tokens(Empty {}).await?.into_inner().tokens)?
            }
            Self::Users(listing) => {
                listing.printer(false).print(&client.list_users(Empty {}).await?.into_inner().users)?
            }
            Self::Audit { limit, listing } => {
                let mut entries = client.list_audit(ListOperationsRequest { limit }).await?.into_inner().entries;
                entries.reverse();
                listing.printer(false).print(&entries)?;
            }
            Self::Operations { limit, watch, listing } => {
                let (mut printer, mut shown) = (listing.printer(watch), HashMap::new());
                loop {
                    let mut operations =
                        client.list_operations(ListOperationsRequest { limit }).await?.into_inner().operations;
                    operations.retain(|operation| {
                        shown.insert(operation.id.clone(), operation.state) != Some(operation.state)
                    });
                    operations.reverse();
                    printer.print(&operations)?;
                    if !watch {
                        break;
                    }
                    tokio::time::sleep(OPERATION_POLL).await;
                }
            }
        }
        Ok(Exit::Done)
    }
}
