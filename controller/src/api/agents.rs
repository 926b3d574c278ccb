//! The services that agents call.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use okdctl_proto::{
    trace,
    v1::{
        AgentMessage, ControllerMessage, EnrollRequest, EnrollResponse, Span, Welcome, agent_link_server::AgentLink,
        agent_message::Body, controller_message, enrollment_server::Enrollment,
    },
};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{access, allowance::Allowance, internal, invalid};
use crate::{
    Controller,
    fleet::{Agent, Refusal, Session},
    lock,
    telemetry::Service,
};

const HELLO_TIME: Duration = Duration::from_secs(15);
const SPAN_BYTES: usize = 16 * 1024;

pub struct Agents(pub Arc<Controller>);

impl Agents {
    fn refuse(&self, refusal: Refusal) -> Status {
        refusal.reason().inspect(|reason| self.0.metrics.count_refusal(reason));
        match refusal {
            Refusal::Malformed(_) => invalid(refusal),
            Refusal::QueueFull => Status::resource_exhausted(refusal.to_string()),
            Refusal::Internal(error) => {
                internal(error);
                Status::internal("the controller failed; its log says why")
            }
            _ => Status::permission_denied(refusal.to_string()),
        }
    }
}

#[tonic::async_trait]
impl Enrollment for Agents {
    async fn enroll(&self, request: Request<EnrollRequest>) -> Result<Response<EnrollResponse>, Status> {
        let (fleet, life) = (Arc::clone(&self.0.fleet), self.0.agent_certificate_life);
        // In a task, so that a caller who hangs up cannot stop it between the store and memory.
        let enrolled =
            tokio::spawn(
                async move { fleet.enrol(request.extensions().get().copied(), request.into_inner(), life).await },
            )
            .await;
        enrolled.map_err(|bug| internal(bug.into()))?.map(Response::new).map_err(|refusal| self.refuse(refusal))
    }
}

#[tonic::async_trait]
impl AgentLink for Agents {
    type AttachStream = BoxStream<'static, Result<ControllerMessage, Status>>;

    async fn attach(&self, request: Request<Streaming<AgentMessage>>) -> Result<Response<Self::AttachStream>, Status> {
        let (agent, certificate) = access::agent(&request)?;
        let epoch = self.0.store.epoch();
        if self.0.newer_epoch.is_known_to(&agent, request.metadata(), epoch) {
            // It learns the epoch that it is to refuse, and is not counted as online.
            self.0.metrics.count_refusal("older_epoch");
            let body = Some(controller_message::Body::Welcome(Welcome { epoch, ..Welcome::default() }));
            return Ok(Response::new(tokio_stream::once(Ok(ControllerMessage { body })).boxed()));
        }
        let mut incoming = request.into_inner();
        let Ok(Ok(Some(AgentMessage { body: Some(Body::Hello(facts)) }))) =
            timeout(HELLO_TIME, incoming.message()).await
        else {
            return Err(invalid("the stream must start with a hello"));
        };
        let (session, outgoing) =
            self.0.fleet.attach(&agent, certificate, facts).await.map_err(|refusal| self.refuse(refusal))?;
        let closed = session.closed.clone().cancelled_owned();
        let listening = tokio::spawn(listen(Arc::clone(&self.0), agent, session, incoming));
        let last_words = stream::once(listening).filter_map(async |ended| ended.ok()?.err().map(Err));
        Ok(Response::new(
            ReceiverStream::new(outgoing).map(|message| Ok(*message)).take_until(closed).chain(last_words).boxed(),
        ))
    }
}

/// The error says what the agent sent that cannot be read.
async fn listen(
    controller: Arc<Controller>,
    agent: Arc<Agent>,
    session: Arc<Session>,
    mut incoming: Streaming<AgentMessage>,
) -> Result<(), Status> {
    let read = async {
        let mut allowance = Allowance::new(Instant::now());
        while let Some(message) = incoming.message().await? {
            let pause = allowance.spend(prost::Message::encoded_len(&message), Instant::now());
            match message.body {
                Some(Body::Span(span)) => relay(&controller, &agent, span),
                Some(body) => controller.fleet.receive(&agent, body),
                None => {}
            }
            if let Some(end) = pause {
                tokio::time::sleep_until(end).await;
            }
        }
        Ok(())
    };
    let ended = session.closed.run_until_cancelled(read).await;
    controller.fleet.detach(&agent, &session);
    ended.unwrap_or(Ok(()))
}

/// Only into the trace of an operation that the agent is part of, and under its own name.
fn relay(controller: &Controller, agent: &Agent, mut span: Span) {
    let trace_id = trace::parse(&span.context).trace_id().to_string();
    if prost::Message::encoded_len(&span) <= SPAN_BYTES && lock(&agent.operations).values().any(|own| *own == trace_id)
    {
        span.attributes.insert("node".into(), agent.record().name());
        controller.spans.export(Service::Agent, span);
    }
}
