//! Errors whose kind the controller acts on, and how any error goes on the wire.

use okdctl_proto::{
    text::redact,
    v1::{Fault, fault::Kind},
};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct KnownFault {
    pub kind: Kind,
    pub message: String,
    pub output: Vec<String>,
    /// The same attempt may succeed later.
    pub is_passing: bool,
}

impl KnownFault {
    pub fn lasting(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), output: Vec::new(), is_passing: false }
    }

    pub fn passing(kind: Kind, message: impl Into<String>) -> Self {
        Self { is_passing: true, ..Self::lasting(kind, message) }
    }
}

pub fn to_wire(error: &anyhow::Error) -> Fault {
    let known = error.downcast_ref::<KnownFault>();
    Fault {
        kind: known.map_or(Kind::Other, |fault| fault.kind).into(),
        message: redact(&format!("{error:#}")),
        is_passing: known.is_some_and(|fault| fault.is_passing),
        output: known.map(|fault| fault.output.clone()).unwrap_or_default(),
    }
}
