//! The admin, at the controller's real API.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use okdctl_proto::config::{ADMIN_CONFIG, AgentConfig, ClientConfig, read_yaml};
use okdctl_proto::v1::operator_client::OperatorClient;
use okdctl_proto::v1::{event::Body, *};
use tokio::time::sleep;
use tonic::transport::{Channel, Identity};

use crate::observer::{mark_activity, note, now};
use crate::world::World;

pub type Client = OperatorClient<Channel>;

/// How an operation ended.
pub struct Ending {
    pub state: State,
    /// Each node's run, and how long after its start it was seen to end.
    pub runs: Vec<(NodeRun, Duration)>,
}

impl World {
    /// Starts the controller, and has every agent enrol.
    pub fn enrol(&mut self, exports_traces: bool) -> Result<Client> {
        self.enrol_with(TokenSpec::default(), exports_traces)
    }

    pub fn enrol_with(&mut self, token: TokenSpec, exports_traces: bool) -> Result<Client> {
        self.start_controller(exports_traces)?;
        let path = self.state_dir().join(ADMIN_CONFIG);
        while !path.exists() {
            self.round()?;
        }
        let admin = read_yaml::<ClientConfig>(&path)?.contexts.pop_first().context("no context")?.1;
        let (address, identity) =
            (self.controller_address.to_string().parse()?, Identity::from_pem(admin.certificate, admin.key));
        let endpoint = okdctl_proto::tls::endpoint(&address, &admin.ca, Some(identity))?;
        let (client, token) = self.run("a token", async move {
            let mut client = OperatorClient::new(endpoint.connect_lazy());
            let token = client.create_token(token).await?.into_inner();
            Ok((client, token))
        })?;
        for (node, address) in self.nodes.iter().zip(&self.cable_addresses) {
            let config = AgentConfig {
                controllers: vec![address.to_string().parse()?],
                ca: token.ca_pem.clone(),
                token: Some(token.token.clone()),
            };
            std::fs::write(&node.config, serde_json::to_string(&config)?)?;
        }
        self.wait_for_agents(&client)?;
        Ok(client)
    }

    /// Returns the nodes once every agent is online.
    pub fn wait_for_agents(&mut self, client: &Client) -> Result<Vec<NodeInfo>> {
        let (mut client, count) = (client.clone(), self.nodes.len());
        self.run("every agent to be online", async move {
            loop {
                mark_activity();
                if let Ok(lists) = client.list_nodes(ListNodesRequest::default()).await
                    && let Ok(Some(NodeList { nodes, .. })) = lists.into_inner().message().await
                    && nodes.iter().filter(|node| node.agent == "online").count() == count
                {
                    return Ok(nodes);
                }
                sleep(Duration::from_secs(1)).await;
            }
        })
    }
}

/// As the CLI does: it dials again for as long as it takes.
pub async fn follow(mut client: Client, operation: String) -> Result<Ending> {
    let (mut started, mut runs) = (BTreeMap::new(), BTreeMap::new());
    loop {
        match client.watch(WatchRequest { operation: operation.clone(), follow: true }).await {
            Err(status) if status.code() == tonic::Code::NotFound => bail!("the accepted operation was forgotten"),
            Err(_) => {}
            Ok(events) => {
                let mut events = events.into_inner();
                while let Ok(Some(event)) = events.message().await {
                    match event.body {
                        Some(Body::Node(run)) => {
                            let start = *started.entry(run.node.clone()).or_insert_with(now);
                            if run.state().is_over() {
                                note(format!("{} is {}", run.node, run.state().word()));
                                runs.entry(run.node.clone()).or_insert((run, now() - start));
                            }
                        }
                        Some(Body::Operation(end)) if end.state().is_over() => {
                            return Ok(Ending { state: end.state(), runs: runs.into_values().collect() });
                        }
                        _ => {}
                    }
                }
            }
        }
        sleep(Duration::from_secs(2)).await;
    }
}
