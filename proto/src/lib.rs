//! The contract between okdctl's programs: messages, validated names, shared file formats, TLS and trace context.

mod addresses;
pub mod config;
pub mod ignition;
pub mod limits;
mod messages;
pub mod names;
pub mod profile;
pub mod selector;
pub mod text;
pub mod tls;
pub mod token;
pub mod trace;

#[allow(clippy::large_enum_variant, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("okdctl.v1");
}

pub use addresses::own_addresses;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// With `Attach`, the highest epoch that the agent has seen.
pub const EPOCH_HEADER: &str = "okdctl-epoch";

/// The wall clock, as every message gives it.
pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// A message's time in RFC 3339, to the second.
pub fn rfc3339(ms: i64) -> String {
    jiff::Timestamp::from_second(ms / 1000).map_or_else(|_| format!("{ms} ms after 1970"), |time| time.to_string())
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
