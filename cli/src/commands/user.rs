//! `okdctl user`.

use std::time::Duration;

use okdctl_proto::{
    config::{ClientConfig, ClientContext, write_private_yaml},
    names::SimpleName,
    tls,
    v1::{Name, RenewRequest, UserSpec},
};
use rcgen::{CertificateParams, KeyPair};

use super::millis;
use crate::{
    client::Connection,
    error::{Error, Exit, Result},
    render::{Format, make_output_private, say},
};

#[derive(clap::Subcommand)]
pub enum User {
    /// Print a config for a new user, with a key that is made here and known to nobody else
    Create {
        /// As it will stand in the audit record
        name: SimpleName,
        /// A viewer lists, watches and explains; an admin does everything
        #[arg(long, default_value = "viewer", value_parser = ["viewer", "admin"])]
        role: String,
        /// How long it works
        #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = humantime::parse_duration)]
        ttl: Duration,
    },
    /// Cut a user off at once
    Revoke {
        /// A name, or one key's ID, as `okdctl get users` lists them
        name: String,
    },
    /// Update your own context after a rotation of the CA
    Renew,
}

fn request_for(key: &KeyPair) -> Result<String> {
    CertificateParams::default().serialize_request(key).and_then(|request| request.pem()).map_err(Error::failed)
}

impl User {
    pub async fn run(self, connection: &Connection) -> Result {
        match self {
            Self::Create { name, role, ttl } => {
                let (key, controllers) = (tls::new_key().map_err(Error::failed)?, connection.chosen()?.1.controllers);
                let spec = UserSpec { name: name.to_string(), role, ttl_ms: millis(ttl), csr_pem: request_for(&key)? };
                let new = connection.open().await?.create_user(spec).await?.into_inner();
                let name = format!("{name}@{}", controllers.first().map_or("okdctl", |first| first.host()));
                let context = ClientContext {
                    controllers,
                    ca: new.ca_pem,
                    certificate: new.certificate_pem,
                    key: key.serialize_pem(),
                };
                make_output_private()?;
                Format::Yaml
                    .print(&ClientConfig { current_context: name.clone(), contexts: [(name, context)].into() })?;
            }
            Self::Revoke { name } => {
                connection.open().await?.revoke_user(Name { name: name.clone() }).await?;
                say(&format!("Revoked {name}."))?;
            }
            Self::Renew => renew(connection).await?,
        }
        Ok(Exit::Done)
    }
}

pub async fn renew(connection: &Connection) -> Result<()> {
    let (mut config, (name, context)) = (connection.read()?, connection.chosen()?);
    let csr_pem = request_for(&KeyPair::from_pem(&context.key).map_err(Error::usage)?)?;
    let new = connection.open().await?.renew_user(RenewRequest { csr_pem }).await?.into_inner();
    config.contexts.insert(name.clone(), ClientContext { ca: new.ca_pem, certificate: new.certificate_pem, ..context });
    write_private_yaml(&connection.path(), &config)?;
    Ok(say(&format!("Context {name} is under the controller's present CA."))?)
}
