//! An agent that says whatever a test makes it say.

use okdctl_proto::v1::{agent_link_client::AgentLinkClient, agent_message::Body, command::Action, outcome::Answer, *};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::support::*;

pub struct Puppet {
    sender: mpsc::Sender<AgentMessage>,
    pub incoming: Streaming<ControllerMessage>,
}

impl Puppet {
    pub async fn attach(controller: &Controller, facts: Facts) -> Self {
        let party = controller.agent(facts.clone()).await;
        let (sender, outgoing) = mpsc::channel(1);
        sender.send(AgentMessage { body: Some(Body::Hello(facts)) }).await.unwrap();
        let attached = AgentLinkClient::new(controller.channel(&party)).attach(ReceiverStream::new(outgoing)).await;
        Self { sender, incoming: attached.unwrap().into_inner() }
    }

    pub async fn say(&self, body: Body) {
        self.sender.send(AgentMessage { body: Some(body) }).await.unwrap();
    }

    pub async fn output(&self, command: &Command, lines: Vec<String>) {
        self.say(Body::Output(Output { command: command.id.clone(), lines, notable: false })).await;
    }

    pub async fn end(&self, command: &Command, answer: Option<Answer>) {
        self.say(Body::Outcome(Outcome { command: command.id.clone(), answer, ..Outcome::default() })).await;
    }

    /// Returns when the controller has read all that was said before: it takes a new name, and waits to see that.
    pub async fn be_heard_as(&self, controller: &Controller, name: &str) {
        self.say(Body::Hello(facts(name))).await;
        controller.wait_for_node(&format!("{name}:online")).await;
    }

    pub async fn next_command(&mut self) -> Command {
        loop {
            let message = eventually(self.incoming.message()).await.unwrap().unwrap();
            if let Some(controller_message::Body::Command(command)) = message.body {
                return command;
            }
        }
    }

    /// Answers all that a support bundle asks. Every unit has this name, and every journal these batches of lines.
    pub async fn serve_bundle(mut self, facts: Facts, unit: &str, journal: Vec<Vec<String>>) {
        loop {
            let command = self.next_command().await;
            let answer = match &command.action {
                Some(Action::ReportFacts(_)) => Some(Answer::Facts(facts.clone())),
                Some(Action::InspectUnits(_)) => {
                    let status = UnitStatus { name: unit.into(), ..UnitStatus::default() };
                    Some(Answer::Units(UnitStatuses { units: vec![status; 2] }))
                }
                _ => {
                    for batch in &journal {
                        self.output(&command, batch.clone()).await;
                    }
                    None
                }
            };
            self.end(&command, answer).await;
        }
    }
}

pub fn logs_of(node: &str) -> LogsRequest {
    LogsRequest { node: node.into(), journal: None }
}

pub async fn read_all<T>(mut stream: Streaming<T>) -> Vec<T> {
    let mut all = Vec::new();
    while let Some(message) = eventually(stream.message()).await.unwrap() {
        all.push(message);
    }
    all
}
