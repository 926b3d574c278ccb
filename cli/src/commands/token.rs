//! `okdctl token`.

use std::{str::FromStr, time::Duration};

use okdctl_proto::{
    config::{AGENT_CONFIG, AgentConfig},
    names::{LabelKey, LabelValue, SimpleName, parse_label},
    rfc3339, token,
    v1::{Grant, Name, TokenSpec},
};

use serde_json::json;

use super::millis;
use crate::{
    client::Connection,
    error::{Exit, Result},
    render::{Format, make_output_private, say},
};

#[derive(clap::Subcommand)]
pub enum Token {
    /// Make a token, and print it once
    Create(Create),
    /// End a token; the agents that it has admitted stay
    Revoke {
        /// As `okdctl get tokens` lists it
        id: String,
    },
}

#[derive(clap::Args)]
pub struct Create {
    /// How long it works, such as 2h or 30d, or `unlimited`
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    ttl: Limit<humantime::Duration>,
    /// How many agents it admits, or `unlimited`
    #[arg(long, value_name = "N", default_value = "1")]
    uses: Limit<std::num::NonZeroU32>,
    /// Give its agents this label, for -l to select by
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label, value_delimiter = ',')]
    label: Vec<(LabelKey, LabelValue)>,
    /// Admit only hosts whose name matches, such as 'worker-*'
    #[arg(long, value_name = "PATTERN")]
    name_pattern: Option<String>,
    /// Check and join its agents to this pool, with no further command
    #[arg(long, value_name = "POOL")]
    auto_join: Option<SimpleName>,
    /// Forget its agents, with their Nodes, once they have been offline for 30m, or this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "30m", value_parser = humantime::parse_duration)]
    ephemeral: Option<Duration>,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "token")]
    output: Shape,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shape {
    /// The token alone
    Token,
    /// The content of /etc/okdctl/agent.yaml
    AgentConfig,
    /// User data that writes that file
    CloudInit,
    /// A Butane config that writes that file
    Butane,
    Json,
    Yaml,
}

/// No limit has to be asked for by name.
#[derive(Clone)]
struct Limit<T>(Option<T>);

trait Bound: FromStr {
    const ADVICE: &str;
}

impl Bound for humantime::Duration {
    const ADVICE: &str = "give a time such as 2h or 30d, or `unlimited`";
}

impl Bound for std::num::NonZeroU32 {
    const ADVICE: &str = "give a number from 1, or `unlimited`";
}

impl<T: Bound> FromStr for Limit<T> {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "unlimited" => Ok(Self(None)),
            _ => text.parse().map(Some).map(Self).map_err(|_| T::ADVICE),
        }
    }
}

impl Token {
    pub async fn run(self, connection: &Connection) -> Result {
        match self {
            Self::Create(create) => create.run(connection).await?,
            Self::Revoke { id } => {
                let id = token::id_of(&id).unwrap_or(&id);
                connection.open().await?.revoke_token(Name { name: id.into() }).await?;
                say(&format!("Revoked token {id}."))?;
            }
        }
        Ok(Exit::Done)
    }
}

impl Create {
    async fn run(self, connection: &Connection) -> Result<()> {
        let grant = Grant {
            labels: self.label.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            name_pattern: self.name_pattern.unwrap_or_default().to_lowercase(),
            auto_join: self.auto_join.as_deref().unwrap_or_default().into(),
            ephemeral_ms: self.ephemeral.map(millis),
        };
        let spec = TokenSpec {
            ttl_ms: self.ttl.0.map(Duration::from).map(millis),
            uses: self.uses.0.map(u32::from),
            grant: Some(grant),
        };
        let new = connection.open().await?.create_token(spec).await?.into_inner();
        let info = new.info.unwrap_or_default();
        let data = json!({"id": info.id, "token": new.token, "expires": info.expires_ms.map(rfc3339), "controllers": new.controllers, "ca": new.ca_pem});
        let controllers = new.controllers.iter().map(|address| address.parse()).collect::<Result<_, _>>()?;
        let config = AgentConfig { controllers, ca: new.ca_pem, token: Some(new.token.clone()) };
        let text = serde_saphyr::to_string(&config).map_err(std::io::Error::other)?;
        make_output_private()?;
        Ok(match self.output {
            Shape::Token => say(&new.token),
            Shape::AgentConfig => Format::Yaml.print(&config),
            Shape::CloudInit => say("#cloud-config").and_then(|()| {
                Format::Yaml
                    .print(&json!({"write_files": [{"path": AGENT_CONFIG, "permissions": "0600", "content": text}]}))
            }),
            Shape::Butane => {
                let file =
                    json!({"path": AGENT_CONFIG, "mode": 0o600, "overwrite": true, "contents": {"inline": text}});
                Format::Yaml.print(&json!({"variant": "fcos", "version": "1.4.0", "storage": {"files": [file]}}))
            }
            Shape::Json => Format::Json.print(&data),
            Shape::Yaml => Format::Yaml.print(&data),
        }?)
    }
}
