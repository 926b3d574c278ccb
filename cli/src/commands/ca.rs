//! `okdctl ca`.

use okdctl_proto::{
    rfc3339,
    v1::{AuthorityStatus, Empty, RetireRequest},
};
use serde_json::json;

use super::user::renew;
use crate::{
    client::Connection,
    error::{Exit, Result},
    render::{
        Format, age, say,
        table::{Table, header},
    },
};

#[derive(clap::Subcommand)]
pub enum Authority {
    /// Show the CA, and who still knows only the previous one
    Status {
        /// As data, for programs
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Format>,
    },
    /// Switch to a new CA. Agents follow by themselves, and the previous one stays trusted until it is retired
    Rotate,
    /// Stop trusting the previous CA
    Retire {
        /// Even if that locks out agents, users and images that know only the previous CA
        #[arg(long)]
        force: bool,
    },
}

impl Authority {
    pub async fn run(self, connection: &Connection) -> Result {
        let mut client = connection.open().await?;
        match self {
            Self::Status { output } => show(&client.get_authority(Empty {}).await?.into_inner(), output)?,
            Self::Rotate => {
                let status = client.rotate_authority(Empty {}).await?.into_inner();
                say(&format!(
                    "The CA is now {}. Other users run `okdctl user renew`; `okdctl ca status` lists who has yet to follow.",
                    status.id
                ))?;
                renew(connection).await?;
            }
            Self::Retire { force } => {
                let status = client.retire_authority(RetireRequest { force }).await?.into_inner();
                say(&format!("The previous CA is retired: only {} is trusted now.", status.id))?;
            }
        }
        Ok(Exit::Done)
    }
}

fn show(status: &AuthorityStatus, output: Option<Format>) -> std::io::Result<()> {
    let previous = Some(&status.previous_id).filter(|id| !id.is_empty());
    if let Some(format) = output {
        let stragglers = status.stragglers.iter().map(
            |one| json!({"kind": one.kind, "name": one.name, "id": one.id, "last_seen": one.last_seen_ms.map(rfc3339)}),
        );
        return format.print(&json!({"id": status.id, "expires": rfc3339(status.expires_ms), "previous": previous, "stragglers": stragglers.collect::<Vec<_>>()}));
    }
    say(&format!("The CA is {}, until {}.", status.id, rfc3339(status.expires_ms)))?;
    match previous {
        None => Ok(()),
        Some(previous) if status.stragglers.is_empty() => {
            say(&format!("All have left {previous}. Once no image holds it, run `okdctl ca retire`."))
        }
        Some(previous) => {
            say(&format!("These know only {previous}:"))?;
            let rows = status.stragglers.iter().map(|one| {
                vec![one.kind.clone(), one.name.clone(), one.last_seen_ms.map(age).unwrap_or_default(), one.id.clone()]
            });
            Table::default().print([header(&["KIND", "NAME", "LAST-SEEN", "ID"])].into_iter().chain(rows))
        }
    }
}
