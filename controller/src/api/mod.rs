//! The gRPC services, and the gate in front of them.

mod access;
mod administration;
mod agents;
mod allowance;
mod listener;
mod node_list;
mod operator;
mod quota;

use std::fmt::Display;

pub use listener::serve;
use tonic::Status;

pub fn invalid(why: impl Display) -> Status {
    Status::invalid_argument(why.to_string())
}

pub fn internal(error: anyhow::Error) -> Status {
    tracing::error!("{error:#}");
    Status::internal(format!("the controller failed: {error:#}"))
}

pub fn unknown_operation(id: &str) -> Status {
    Status::not_found(format!("there is no operation {id}; `okdctl get operations` lists them"))
}
