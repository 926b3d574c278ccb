//! The text formats of a host's files. Nothing here does I/O.

pub mod assignments;
pub mod diff;
pub mod fstab;
pub mod machine_config;
