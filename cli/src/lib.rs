//! The okdctl CLI turns words into requests, and events into output.

mod client;
pub mod commands;
pub mod error;
pub mod inventory;
mod render;
mod targets;
