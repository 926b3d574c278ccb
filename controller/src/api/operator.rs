//! The service that the CLI calls. `access` has already checked the caller's role.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use okdctl_proto::v1::{self, command::Action, operator_server::Operator, outcome::Answer};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{access, administration, internal, node_list, quota::Quota, unknown_operation};
use crate::{
    Controller, engine, explain,
    fleet::{Agent, Reply, User, UserRecord, short_id},
    store::Audit,
    telemetry::Service,
};

const LONGEST_FOLLOW: Duration = Duration::from_secs(7 * 24 * 3600);
const BUNDLES_AT_ONCE: usize = 4;
/// For each agent. Any viewer may ask, and an agent with too many questions unread is cut off.
const DIAGNOSES_AT_ONCE: usize = 16;

type Answered<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub struct Operators(pub Arc<Controller>, pub Quota);

impl Operators {
    fn agents(&self, selection: v1::Selection) -> Result<Vec<Arc<Agent>>, Status> {
        administration::all_of(&self.0, &self.0.fleet.roster(), selection)
    }

    fn agent(&self, name: String) -> Result<Arc<Agent>, Status> {
        let selection =
            v1::Selection { targets: vec![v1::Target { name, ..Default::default() }], ..Default::default() };
        self.agents(selection)?.pop().ok_or_else(|| Status::not_found("no node matches"))
    }

    /// In a task, so that a caller who hangs up cannot stop a change between the store and memory.
    async fn change<R, T, F>(
        &self,
        request: Request<R>,
        work: impl FnOnce(Arc<Controller>, Arc<User>, R) -> F,
    ) -> Answered<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let who = access::user(&request)?;
        let ended = tokio::spawn(work(Arc::clone(&self.0), who, request.into_inner())).await;
        ended.map_err(|bug| internal(bug.into()))?.map(Response::new)
    }
}

#[tonic::async_trait]
impl Operator for Operators {
    type ListNodesStream = Stream<v1::NodeList>;
    type WatchStream = Stream<v1::Event>;
    type LogsStream = Stream<v1::Lines>;
    type SupportStream = Stream<v1::SupportFile>;

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Answered<Self::ListNodesStream> {
        node_list::stream(Arc::clone(&self.0), request.into_inner()).map(Response::new)
    }

    async fn list_operations(&self, request: Request<v1::ListOperationsRequest>) -> Answered<v1::OperationList> {
        let records = self.0.store.recent_operations(request.into_inner().limit).await.map_err(internal)?;
        Ok(Response::new(v1::OperationList { operations: records.into_iter().map(|record| record.info).collect() }))
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Answered<Self::WatchStream> {
        let v1::WatchRequest { operation, follow } = request.into_inner();
        let events = engine::watch(&self.0, &operation, follow).await.map_err(internal)?;
        Ok(Response::new(events.ok_or_else(|| unknown_operation(&operation))?.map(Ok).boxed()))
    }

    async fn explain(&self, request: Request<v1::Name>) -> Answered<v1::Diagnosis> {
        let agent = self.agent(request.into_inner().name)?;
        let share = self.1.take(format!("explain {}", agent.id), DIAGNOSES_AT_ONCE).ok_or_else(|| {
            Status::resource_exhausted(format!("the node is at its limit of {DIAGNOSES_AT_ONCE} diagnoses at once"))
        })?;
        let controller = Arc::clone(&self.0);
        // In a task, so that a caller who hangs up cannot ask again before the agent has answered.
        let diagnosis = tokio::spawn(async move {
            let _share = share;
            explain::diagnose(&controller, &agent).await
        });
        diagnosis.await.map(Response::new).map_err(|bug| internal(bug.into()))
    }

    async fn start(&self, request: Request<v1::StartRequest>) -> Answered<v1::Started> {
        self.change(request, |controller, who, request| async move {
            engine::start(&controller, &who.record.name, request).await
        })
        .await
    }

    async fn cancel(&self, request: Request<v1::Name>) -> Answered<v1::Empty> {
        self.change(request, |controller, who, id| async move {
            engine::cancel(&controller, &who.record.name, &id.name).await.map(|()| v1::Empty {})
        })
        .await
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answered<v1::Started> {
        self.change(request, |controller, who, request| async move {
            engine::retry(&controller, &who.record.name, request).await
        })
        .await
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Answered<Self::LogsStream> {
        let v1::LogsRequest { node, journal } = request.into_inner();
        let agent = self.agent(node)?;
        if !agent.is_online() {
            return Err(Status::failed_precondition(agent.offline_failure().cause));
        }
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut call =
                agent.call(Agent::question(Action::ReadJournal(journal.unwrap_or_default()), LONGEST_FOLLOW));
            loop {
                let reply = tokio::select! {
                    reply = call.next() => reply,
                    () = sender.closed() => return,
                };
                let message = match reply {
                    Reply::Output(output) => Ok(v1::Lines { lines: output.lines }),
                    Reply::Outcome(outcome) => match outcome.answer {
                        Some(Answer::Fault(fault)) => Err(Status::aborted(fault.message)),
                        _ => return,
                    },
                };
                if message.is_err() | sender.send(message).await.is_err() {
                    return;
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver).boxed()))
    }

    async fn support(&self, request: Request<v1::Selection>) -> Answered<Self::SupportStream> {
        let who = access::user(&request)?;
        let agents = self.agents(request.into_inner())?;
        let subject = agents.iter().map(|agent| agent.record().name()).collect::<Vec<_>>().join(", ");
        self.0
            .store
            .audit(Audit { who: &who.record.name, action: "collect support bundle", subject: &subject })
            .await
            .map_err(internal)?;
        let controller = Arc::clone(&self.0);
        let bundles = stream::iter(agents).map(move |agent| {
            let controller = Arc::clone(&controller);
            async move { explain::bundle(&controller, &agent).await.map_err(internal) }
        });
        Ok(Response::new(
            bundles.buffered(BUNDLES_AT_ONCE).map_ok(|files| stream::iter(files).map(Ok)).try_flatten().boxed(),
        ))
    }

    async fn create_token(&self, request: Request<v1::TokenSpec>) -> Answered<v1::NewToken> {
        self.change(request, administration::create_token).await
    }

    async fn revoke_token(&self, request: Request<v1::Name>) -> Answered<v1::Empty> {
        self.change(request, administration::revoke_token).await
    }

    async fn approve_agents(&self, request: Request<v1::Selection>) -> Answered<v1::Lines> {
        self.change(request, administration::approve_agents).await
    }

    async fn revoke_agents(&self, request: Request<v1::Selection>) -> Answered<v1::Lines> {
        self.change(request, administration::revoke_agents).await
    }

    async fn label_agents(&self, request: Request<v1::LabelRequest>) -> Answered<v1::Lines> {
        self.change(request, administration::label_agents).await
    }

    async fn create_user(&self, request: Request<v1::UserSpec>) -> Answered<v1::UserCredential> {
        self.change(request, administration::create_user).await
    }

    async fn renew_user(&self, request: Request<v1::RenewRequest>) -> Answered<v1::UserCredential> {
        self.change(request, administration::renew_user).await
    }

    async fn revoke_user(&self, request: Request<v1::Name>) -> Answered<v1::Empty> {
        self.change(request, administration::revoke_user).await
    }

    async fn rotate_authority(&self, request: Request<v1::Empty>) -> Answered<v1::AuthorityStatus> {
        self.change(request, administration::rotate_authority).await
    }

    async fn retire_authority(&self, request: Request<v1::RetireRequest>) -> Answered<v1::AuthorityStatus> {
        self.change(request, administration::retire_authority).await
    }

    async fn get_authority(&self, _: Request<v1::Empty>) -> Answered<v1::AuthorityStatus> {
        Ok(Response::new(self.0.fleet.authority_status()))
    }

    async fn list_tokens(&self, _: Request<v1::Empty>) -> Answered<v1::TokenList> {
        let mut tokens: Vec<_> =
            self.0.store.tokens().await.map_err(internal)?.into_iter().map(|token| token.info).collect();
        tokens.sort_by_key(|token| token.created_ms);
        Ok(Response::new(v1::TokenList { tokens }))
    }

    async fn list_users(&self, _: Request<v1::Empty>) -> Answered<v1::UserList> {
        let info = |user: UserRecord| v1::UserInfo {
            id: short_id(&user.id).into(),
            name: user.name,
            role: user.role.word().into(),
            expires_ms: user.expires_ms,
            is_revoked: user.is_revoked,
        };
        let mut users: Vec<_> = self.0.fleet.users().into_iter().map(info).collect();
        users.sort_by(|one, other| (&one.name, one.expires_ms).cmp(&(&other.name, other.expires_ms)));
        Ok(Response::new(v1::UserList { users }))
    }

    async fn list_audit(&self, request: Request<v1::ListOperationsRequest>) -> Answered<v1::AuditList> {
        Ok(Response::new(v1::AuditList {
            entries: self.0.store.audit_entries(request.into_inner().limit).await.map_err(internal)?,
        }))
    }

    async fn report_spans(&self, request: Request<v1::Spans>) -> Answered<v1::Empty> {
        request.into_inner().spans.into_iter().for_each(|span| self.0.spans.export(Service::Cli, span));
        Ok(Response::new(v1::Empty {}))
    }
}
