//! The one stream to the controller: dial, enrol, serve, and dial again.

mod dial;
mod epoch;
mod identity;
mod news;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use okdctl_proto::{
    EPOCH_HEADER,
    config::{Address, AgentConfig, read_yaml},
    limits::MESSAGE_BYTES,
    tls,
    v1::{
        AgentMessage, ControllerMessage, EnrollRequest, Facts, agent_link_client::AgentLinkClient, agent_message,
        controller_message::Body, enrollment_client::EnrollmentClient,
    },
};
use sd_notify::NotifyState;
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Status, Streaming, transport::Channel};

use self::{dial::first_to_answer, epoch::Epoch, identity::Identity};
use crate::{executor::Executor, facts};

/// For enrolment and the greeting together.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(45);
/// A stream that lasted this long was no failure, so the back-off starts over.
const STEADY: Duration = Duration::from_secs(5);

/// A clock that runs far ahead finds every certificate old.
const LEAST_TIME_BETWEEN_RENEWALS: Duration = Duration::from_secs(3600);
const CONFIG_POLL: Duration = Duration::from_millis(500);

struct Link {
    executor: Arc<Executor>,
    outbox: mpsc::Receiver<AgentMessage>,
    identity: Identity,
    epoch: Epoch,
    /// The controller took the connection but not the certificate, whatever this host's clock says of it.
    was_turned_away: bool,
    status: String,
}

struct Session {
    sender: mpsc::Sender<AgentMessage>,
    receiver: Streaming<ControllerMessage>,
    /// As the controller knows them.
    facts: Facts,
}

/// Returns only when the agent's own state cannot be read.
pub async fn run(config: &Path, executor: Arc<Executor>, outbox: mpsc::Receiver<AgentMessage>) -> Result<()> {
    let (epoch, identity) = (Epoch::load(executor.host())?, Identity::load_or_create(executor.host())?);
    let mut link = Link { executor, outbox, identity, epoch, was_turned_away: false, status: String::new() };
    notify_systemd(NotifyState::Ready);
    let backoff = ExponentialBuilder::new().with_max_delay(Duration::from_secs(5)).with_jitter().without_max_times();
    // The first delays are short because, at boot, the network is usually only moments behind.
    let mut delays = backoff.with_min_delay(Duration::from_millis(15)).with_factor(1.3).build();
    loop {
        while !config.exists() {
            link.set_status(format!("waiting for {}", config.display()));
            tokio::time::sleep(CONFIG_POLL).await;
        }
        // Read each time, so that an operator can mend it.
        match link.attach_to_any(config).await {
            Ok(session) => {
                let attached = Instant::now();
                let Err(error) = link.serve(session).await;
                link.executor.abandon_streams();
                link.set_status(format!("lost the controller: {error:#}"));
                if attached.elapsed() > STEADY {
                    // The whole fleet may have lost it at this moment, and must not swamp it as it comes back.
                    delays = backoff.with_min_delay(Duration::from_millis(250)).build();
                }
            }
            Err(error) => link.set_status(format!("not connected: {error:#}")),
        }
        tokio::time::sleep(delays.next().unwrap_or(STEADY)).await;
    }
}

impl Link {
    async fn attach_to_any(&mut self, config: &Path) -> Result<Session> {
        let config: AgentConfig = read_yaml(config)?;
        let (mut untried, mut failures) = (Vec::from_iter(&config.controllers), Vec::new());
        while !untried.is_empty() {
            let must_enrol = self.was_turned_away || self.identity.time_to_renewal().is_none();
            let dial = |index: usize| self.dial(&config, untried[index], !must_enrol);
            let (address, channel) = match first_to_answer(untried.len(), dial).await {
                Ok(answer) => answer,
                Err(unreached) => {
                    failures.extend(unreached);
                    break;
                }
            };
            // If it refuses this agent or is refused by it, the others get their turn.
            untried.retain(|other| *other != address);
            match tokio::time::timeout(ATTACH_TIMEOUT, self.attach(&config, address, channel, must_enrol)).await {
                Ok(Ok(session)) => {
                    self.set_status(format!("connected to {address}"));
                    return Ok(session);
                }
                Ok(Err(error)) => failures.push(format!("{address}: {}", error.root_cause())),
                Err(_) => failures.push(format!("{address}: no answer")),
            }
        }
        bail!(if failures.is_empty() { "the config lists no controller".into() } else { failures.join("; ") })
    }

    async fn dial<'a>(
        &self,
        config: &AgentConfig,
        address: &'a Address,
        with_certificate: bool,
    ) -> Result<(&'a Address, Channel), String> {
        let connected = self.connect(config, address, with_certificate).await;
        connected.map(|channel| (address, channel)).map_err(|error| match error.root_cause().to_string() {
            why if why.contains("UnknownIssuer") => format!("{address}: {why}; this host needs a config with its CA"),
            why => format!("{address}: {why}"),
        })
    }

    async fn connect(&self, config: &AgentConfig, address: &Address, with_certificate: bool) -> Result<Channel> {
        let identity = with_certificate.then(|| self.identity.for_tls());
        Ok(tls::endpoint(address, self.identity.ca(&config.ca), identity)?.connect().await?)
    }

    async fn attach(
        &mut self,
        config: &AgentConfig,
        address: &Address,
        mut channel: Channel,
        must_enrol: bool,
    ) -> Result<Session> {
        let host = self.executor.host();
        if must_enrol {
            let request = EnrollRequest {
                csr_pem: self.identity.request()?,
                token: config.token.clone().unwrap_or_default(),
                facts: Some(facts::gather(host)),
            };
            let response = EnrollmentClient::new(channel).enroll(request).await.map_err(plain)?;
            self.identity.accept(host, &config.ca, response.into_inner())?;
            self.was_turned_away = false;
            channel = self.connect(config, address, true).await?;
        }
        let (sender, outgoing) = mpsc::channel(1);
        let facts = facts::gather(host);
        let mut outgoing = Request::new(tokio_stream::once(hello(&facts)).chain(ReceiverStream::new(outgoing)));
        outgoing.metadata_mut().insert(EPOCH_HEADER, self.epoch.highest(&config.ca).into());
        let attached = AgentLinkClient::new(channel).max_decoding_message_size(MESSAGE_BYTES).attach(outgoing).await;
        self.was_turned_away = attached.is_err();
        let mut receiver = attached.map_err(plain)?.into_inner();
        let Body::Welcome(welcome) = next_message(&mut receiver).await? else {
            bail!("the controller sent no welcome")
        };
        self.epoch.admit(host, &config.ca, welcome.epoch)?;
        self.executor.keep_operations(|operation| welcome.operations.iter().any(|active| active == operation));
        Ok(Session { sender, receiver, facts })
    }

    async fn serve(&mut self, Session { sender, mut receiver, mut facts }: Session) -> Result<!> {
        let renewal = self.identity.time_to_renewal().unwrap_or_default().max(LEAST_TIME_BETWEEN_RENEWALS);
        let Self { executor, outbox, .. } = self;
        let receive = async {
            loop {
                match next_message(&mut receiver).await? {
                    Body::Command(command) => executor.accept(command),
                    Body::Abandon(command) => executor.abandon(&command),
                    Body::More(command) => executor.grant_more(&command),
                    Body::Welcome(_) => {}
                }
            }
        };
        let send = async {
            // Room first, so that a message is not taken from the outbox for a stream that is gone.
            while let Ok(room) = sender.reserve().await
                && let Some(message) = outbox.recv().await
            {
                room.send(message);
            }
            // The receiving side learns why.
            std::future::pending().await
        };
        // cloud-init and DHCP name a host after its agent has started.
        let report_renames = async {
            loop {
                news::wait(executor.host(), &facts).await;
                facts = facts::gather(executor.host());
                executor.report(hello(&facts)).await;
            }
        };
        tokio::select! {
            () = tokio::time::sleep(renewal) => bail!("it is time to renew the certificate"),
            ended = report_renames => ended,
            ended = receive => ended,
            ended = send => ended,
        }
    }

    fn set_status(&mut self, status: String) {
        if status != self.status {
            tracing::info!("{status}");
            notify_systemd(NotifyState::Status(&status.replace('\n', " ")));
            self.status = status;
        }
    }
}

fn hello(facts: &Facts) -> AgentMessage {
    AgentMessage { body: Some(agent_message::Body::Hello(facts.clone())) }
}

/// Passes over messages of a kind that only newer agents know.
async fn next_message(receiver: &mut Streaming<ControllerMessage>) -> Result<Body> {
    loop {
        if let Some(body) = receiver.message().await.map_err(plain)?.context("it closed the stream")?.body {
            return Ok(body);
        }
    }
}

fn plain(status: Status) -> anyhow::Error {
    anyhow!("{}", tls::describe(&status))
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
