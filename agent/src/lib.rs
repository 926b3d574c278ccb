//! The okdctl agent makes one host match a command, and reports. It knows no workflow.

mod actions;
mod changes;
pub mod executor;
pub mod facts;
mod fault;
mod formats;
pub mod host;
pub mod image;
mod job;
mod journal;
pub mod link;
mod state;
mod undo;
