//! Finds the user's config, and connects to its controller.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use clap_complete::ArgValueCandidates;
use futures::{FutureExt, future::select_ok};
use okdctl_proto::{
    config::{ADMIN_CONFIG, Address, CONTROLLER_STATE_DIR, ClientConfig, ClientContext, read_yaml},
    limits::MESSAGE_BYTES,
    now_ms, rfc3339,
    text::some_of,
    tls,
    v1::operator_client::OperatorClient,
};
use tokio::time::{Instant, sleep};
use tonic::transport::{Channel, Endpoint, Identity};

use crate::{
    commands::completion,
    error::{Error, Result},
};

pub type Client = OperatorClient<Channel>;

/// A standby opens its port once it has taken over, by default within 4 s of the active controller's last word.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(6);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// Your okdctl config [default: ~/.okdctl/config, or a local controller's admin.yaml]
    #[arg(long, global = true, env = "OKDCTL_CONFIG", value_name = "FILE", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// A context of that config, in place of the current one
    #[arg(long, global = true, env = "OKDCTL_CONTEXT", value_name = "NAME", hide_env_values = true, add = ArgValueCandidates::new(completion::contexts))]
    pub context: Option<String>,
}

impl Connection {
    /// The file that `config` commands write.
    pub fn own_path(&self) -> PathBuf {
        self.config.clone().unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".okdctl/config"))
    }

    pub fn path(&self) -> PathBuf {
        let local_admin = Path::new(CONTROLLER_STATE_DIR).join(ADMIN_CONFIG);
        if self.config.is_none() && !self.own_path().exists() && local_admin.exists() {
            local_admin
        } else {
            self.own_path()
        }
    }

    pub fn read(&self) -> Result<ClientConfig> {
        let path = self.path();
        if !path.exists() {
            let advice =
                format!("run `okdctl config merge FILE` with the {ADMIN_CONFIG} from the controller's state directory");
            return Err(Error::usage(format!("there is no config at {}: {advice}", path.display())));
        }
        Ok(read_yaml(&path)?)
    }

    /// With its name.
    pub fn chosen(&self) -> Result<(String, ClientContext)> {
        let config = self.read()?;
        let name = self.context.as_ref().unwrap_or(&config.current_context);
        Ok((name.clone(), context_of(&config, name)?.clone()))
    }

    pub async fn open(&self) -> Result<Client> {
        let (name, context) = self.chosen()?;
        match tls::certificate_validity(context.certificate.as_bytes()) {
            None => return Err(Error::usage(format!("context {name} holds no certificate"))),
            Some((_, end)) if end < now_ms() => {
                return Err(Error::refused(format!("the certificate of context {name} expired at {}", rfc3339(end))));
            }
            Some(_) if context.controllers.is_empty() => {
                return Err(Error::usage(format!("context {name} lists no controller")));
            }
            Some(_) => {}
        }
        let patience = if context.controllers.len() > 1 { TAKEOVER_PATIENCE } else { Duration::ZERO };
        let dial = async |address: &Address| {
            let endpoint =
                tls::endpoint(address, &context.ca, Some(Identity::from_pem(&context.certificate, &context.key)))?;
            connect(&endpoint, patience).await
        };
        let attempts = context.controllers.iter().map(|address| dial(address).boxed_local());
        let (channel, _) = select_ok(attempts).await.map_err(|error| {
            let addresses: Vec<_> = context.controllers.iter().map(Address::to_string).collect();
            Error::refused(format!("cannot reach the controller at {}: {}", addresses.join(" or "), error.root_cause()))
        })?;
        Ok(OperatorClient::new(channel).max_decoding_message_size(MESSAGE_BYTES))
    }
}

/// Only a closed port is dialled again: time does not mend a wrong name or certificate.
async fn connect(endpoint: &Endpoint, patience: Duration) -> anyhow::Result<Channel> {
    let give_up = Instant::now() + patience;
    let is_closed = |error: &anyhow::Error| {
        error
            .root_cause()
            .downcast_ref()
            .is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::ConnectionRefused)
    };
    loop {
        match endpoint.connect().await.map_err(anyhow::Error::from) {
            Err(error) if is_closed(&error) && Instant::now() < give_up => sleep(REDIAL_PAUSE).await,
            result => return result,
        }
    }
}

pub fn context_of<'a>(config: &'a ClientConfig, name: &str) -> Result<&'a ClientContext> {
    config.contexts.get(name).ok_or_else(|| {
        let known: Vec<_> = config.contexts.keys().collect();
        let known =
            if known.is_empty() { "none; add one with `okdctl config merge FILE`".into() } else { some_of(&known, 20) };
        Error::usage(format!("there is no context {name:?}; the config has: {known}"))
    })
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_closed_port_is_dialled_until_it_opens_or_patience_ends() {
        let standby = TcpSocket::new_v4().unwrap();
        standby.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{}", standby.local_addr().unwrap())).unwrap();
        assert!(connect(&endpoint, REDIAL_PAUSE).await.is_err());

        let take_over = async {
            sleep(3 * REDIAL_PAUSE).await;
            standby.listen(1).unwrap()
        };
        let (connected, _listener) = tokio::join!(connect(&endpoint, Duration::from_secs(60)), take_over);
        connected.unwrap();
    }
}
