//! Who may call what. Every call passes here, and a method that is not listed is open to admins alone.

use std::{sync::Arc, time::Duration};

use okdctl_proto::now_ms;

use rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status};

use crate::fleet::{Agent, Fleet, Presented, Role, User, key_id};

const VIEWER_METHODS: [&str; 6] = ["ListNodes", "ListOperations", "Watch", "Explain", "GetAuthority", "RenewUser"];

#[derive(Clone)]
pub enum Caller {
    /// No certificate, or one whose key is unknown or revoked.
    Stranger,
    Agent(Arc<Agent>, Presented),
    User(Arc<User>),
}

impl Caller {
    /// TLS has verified the certificate. The role is the one on record for its key.
    pub fn identify(fleet: &Fleet, certificate: Option<&CertificateDer<'_>>) -> Self {
        let parsed = certificate.and_then(|der| x509_parser::parse_x509_certificate(der).ok());
        let Some((_, certificate)) = parsed else { return Self::Stranger };
        let id = key_id(certificate.public_key().raw);
        let issuer = certificate.issuer().iter_common_name().next().and_then(|name| name.as_str().ok());
        let presented = Presented {
            authority: issuer.unwrap_or_default().into(),
            expires_ms: certificate.validity().not_after.timestamp() * 1000,
        };
        let caller =
            fleet.agent(&id).map(|agent| Self::Agent(agent, presented)).or_else(|| fleet.user(&id).map(Self::User));
        caller.filter(|caller| !caller.is_revoked()).unwrap_or(Self::Stranger)
    }

    pub fn revocation(&self) -> Option<&CancellationToken> {
        match self {
            Self::Stranger => None,
            Self::Agent(agent, _) => Some(&agent.revoked),
            Self::User(user) => Some(&user.revoked),
        }
    }

    /// A user's rights end on an open connection too. An agent's certificate is renewed for the asking.
    pub fn time_left(&self) -> Duration {
        match self {
            Self::User(user) => {
                Duration::from_millis((user.record.expires_ms - now_ms()).try_into().unwrap_or_default())
            }
            Self::Stranger | Self::Agent(..) => Duration::MAX,
        }
    }

    fn is_revoked(&self) -> bool {
        self.revocation().is_some_and(CancellationToken::is_cancelled) || self.time_left().is_zero()
    }

    pub fn authorise(&self, path: &str) -> Result<(), Status> {
        let operator_method = path.strip_prefix("/okdctl.v1.Operator/");
        match (self, operator_method) {
            _ if path == "/okdctl.v1.Enrollment/Enroll" => Ok(()),
            _ if matches!(self, Self::Stranger) || self.is_revoked() => Err(Status::unauthenticated(
                "this call needs a certificate that the controller knows and has not revoked: an admin can give a new token or user",
            )),
            (Self::Agent(..), _) if path == "/okdctl.v1.AgentLink/Attach" => Ok(()),
            (Self::User(user), Some(method)) if user.record.role == Role::Admin || VIEWER_METHODS.contains(&method) => {
                Ok(())
            }
            (Self::User(user), _) => {
                Err(Status::permission_denied(format!("the role {} may not make this call", user.record.role.word())))
            }
            _ => Err(Status::permission_denied("an agent may not make this call")),
        }
    }
}

pub fn user<T>(request: &Request<T>) -> Result<Arc<User>, Status> {
    match request.extensions().get() {
        Some(Caller::User(user)) => Ok(Arc::clone(user)),
        _ => Err(Status::permission_denied("only a user may make this call")),
    }
}

pub fn agent<T>(request: &Request<T>) -> Result<(Arc<Agent>, Presented), Status> {
    match request.extensions().get() {
        Some(Caller::Agent(agent, certificate)) => Ok((Arc::clone(agent), certificate.clone())),
        _ => Err(Status::permission_denied("only an agent may make this call")),
    }
}
