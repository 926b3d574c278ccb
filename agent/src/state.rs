//! The format of the agent's state files.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::host::Host;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

/// A file from a newer agent is refused, and so left as it is.
pub fn read_state<T: DeserializeOwned + Default>(host: &Host, path: &str) -> Result<T> {
    let Some(bytes) = host.read(path)? else { return Ok(T::default()) };
    let damaged = || format!("{path} is damaged");
    let Versioned { format, state } =
        serde_json::from_slice::<Versioned<serde_json::Value>>(&bytes).with_context(damaged)?;
    ensure!(format <= FORMAT, "{path} has format {format}, and this agent reads up to {FORMAT}: update the agent");
    serde_json::from_value(state).with_context(damaged)
}

pub fn write_state(host: &Host, path: &str, state: &impl Serialize) -> Result<()> {
    host.replace(path, &serde_json::to_vec(&Versioned { format: FORMAT, state })?, 0o600, None)
}
