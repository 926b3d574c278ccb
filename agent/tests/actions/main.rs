//! The agent's actions, through its executor, on a temporary root. One program, so that it is linked once.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod executor;
mod hooks;
mod hostile_text;
mod kernel;
mod limits;
mod storage;
#[path = "../support/mod.rs"]
mod support;
mod swap;
mod undo;
mod units;
