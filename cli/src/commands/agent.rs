//! `okdctl agent`.

use clap_complete::ArgValueCandidates;
use okdctl_proto::{
    names::{LabelKey, parse_label},
    v1::{LabelRequest, Selection},
};

use super::{completion, operate::Consent};
use crate::{
    client::Connection,
    error::{Error, Exit, Result},
    render::say,
    targets::{Targets, named},
};

#[derive(clap::Subcommand)]
pub enum Agent {
    /// Admit agents that wait without a token. A host picks its own name: compare the ID with its `systemctl status`
    Approve {
        /// An agent's ID, name or address
        #[arg(value_name = "NODE", required = true, add = ArgValueCandidates::new(completion::nodes))]
        nodes: Vec<String>,
    },
    /// Cut agents off for good, and free their names; their Nodes stay
    Revoke {
        #[command(flatten)]
        targets: Targets,
        #[command(flatten)]
        consent: Consent,
    },
    /// Set or remove agents' labels, for -l to select by
    Label {
        /// Nodes, then KEY=VALUE to set a label or KEY- to remove one
        #[arg(value_name = "NODE|KEY=VALUE|KEY-", required = true, add = ArgValueCandidates::new(completion::nodes))]
        words: Vec<String>,
        /// The nodes with these labels, as in kubectl
        #[arg(short = 'l', long)]
        selector: Option<String>,
    },
}

impl Agent {
    pub async fn run(self, connection: &Connection) -> Result {
        let (verb, agents) = match self {
            Self::Approve { nodes } => ("Approved", connection.open().await?.approve_agents(named(&nodes)).await?),
            Self::Revoke { targets, consent } => {
                let selection = targets.choose("workers")?.selection;
                consent.obtain(connection, "revoke for good the agent of", &selection)?;
                ("Revoked", connection.open().await?.revoke_agents(selection).await?)
            }
            Self::Label { words, selector } => {
                ("Labelled", connection.open().await?.label_agents(label_request(words, selector)?).await?)
            }
        };
        agents.into_inner().lines.iter().try_for_each(|agent| say(&format!("{verb} {agent}")))?;
        Ok(Exit::Done)
    }
}

fn label_request(words: Vec<String>, selector: Option<String>) -> Result<LabelRequest> {
    let (mut request, mut nodes) = (LabelRequest::default(), Vec::new());
    for word in words {
        if word.contains('=') {
            let (key, value) = parse_label(&word)?;
            request.set.insert(key.to_string(), value.to_string());
        } else if let Some(key) = word.strip_suffix('-') {
            request.remove.push(key.parse::<LabelKey>()?.to_string());
        } else {
            nodes.push(word);
        }
    }
    if request == LabelRequest::default() {
        return Err(Error::usage("give a label as KEY=VALUE, or KEY- to remove it"));
    }
    Ok(LabelRequest {
        selection: Some(Selection { selector: selector.unwrap_or_default(), ..named(&nodes) }),
        ..request
    })
}
