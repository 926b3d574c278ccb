//! Who gets in: the real controller program, with no cluster, and clients that speak its protocol directly.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod audit;
mod enrolment;
mod limits;
mod lying_agents;
mod puppet;
mod roles;
mod rotation;
mod slow_peers;
mod support;
