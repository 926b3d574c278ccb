//! The config files that one program writes and another reads.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{self, Read, Write},
    net::Ipv6Addr,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tonic::codegen::http::uri::Authority;

use crate::{limits::INPUT_FILE_BYTES, names::InvalidName};

pub const DEFAULT_PORT: u16 = 7443;
pub const CONTROLLER_STATE_DIR: &str = "/var/lib/okdctl-controller";
/// In the controller's state directory.
pub const ADMIN_CONFIG: &str = "admin.yaml";
pub const AGENT_CONFIG: &str = "/etc/okdctl/agent.yaml";

/// A controller's `HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(String);

impl Address {
    pub fn with_default_port(text: &str, port: u16) -> Result<Self, InvalidName> {
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok(Self(format!("[{ip}]:{port}")));
        }
        match text.parse::<Authority>() {
            Ok(authority) if authority.host() == text => Ok(Self(format!("{text}:{port}"))),
            Ok(authority) if authority.port().is_some() && !authority.host().is_empty() && !text.contains('@') => {
                Ok(Self(text.into()))
            }
            _ => Err(InvalidName::new(text, "address", "write it as HOST or HOST:PORT")),
        }
    }

    pub fn host(&self) -> &str {
        self.0.rsplit_once(':').map_or(&*self.0, |(host, _)| host).trim_matches(['[', ']'])
    }
}

impl FromStr for Address {
    type Err = InvalidName;
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        Self::with_default_port(text, DEFAULT_PORT)
    }
}

impl TryFrom<String> for Address {
    type Error = InvalidName;
    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentConfig {
    pub controllers: Vec<Address>,
    pub ca: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConfig {
    pub current_context: String,
    pub contexts: BTreeMap<String, ClientContext>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientContext {
    pub controllers: Vec<Address>,
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0} is larger than the limit of {1} MiB")]
    TooLarge(PathBuf, usize),
    #[error("{0}: {1}")]
    Parse(PathBuf, String),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
}

/// A file that a user gave, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    read_text_up_to(path, INPUT_FILE_BYTES)
}

pub fn read_text_up_to(path: &Path, limit: usize) -> Result<String, FileError> {
    let text = File::open(path)
        .and_then(|file| io::read_to_string(file.take(limit as u64 + 1)))
        .map_err(|error| FileError::Read(path.into(), error))?;
    if text.len() > limit {
        return Err(FileError::TooLarge(path.into(), limit >> 20));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The error gives the line, but does not quote the file, which may hold a key.
pub fn parse_yaml<T: DeserializeOwned>(text: &str, origin: &Path) -> Result<T, FileError> {
    serde_saphyr::from_str(text).map_err(|error| {
        let why = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        FileError::Parse(origin.into(), if text.trim().is_empty() { "it is empty".into() } else { why })
    })
}

pub fn read_yaml<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    parse_yaml(&read_text(path)?, path)
}

/// Replaces the file in one step, readable by its owner alone.
pub fn write_private_yaml(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    let write = || {
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        let folder = std::path::absolute(path)?.with_file_name("");
        std::fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(serde_saphyr::to_string(value).map_err(io::Error::other)?.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    };
    write().map_err(|error| FileError::Write(path.into(), error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_get_the_default_port() {
        for (text, full, host) in [
            ("a.b", "a.b:7443", "a.b"),
            ("a:1", "a:1", "a"),
            ("fd00::1", "[fd00::1]:7443", "fd00::1"),
            ("[::1]:2", "[::1]:2", "::1"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((&*address.to_string(), address.host()), (full, host));
        }
        for text in ["", "https://a", "a:b", "u@a:1", "a b", ":1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_empty_config_is_called_so() {
        let error = parse_yaml::<AgentConfig>("\n", "a.yaml".as_ref()).err().unwrap();
        assert_eq!(error.to_string(), "a.yaml: it is empty");
    }

    #[test]
    fn a_config_saved_on_windows_reads_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let (clean, saved) = (folder.path().join("a"), folder.path().join("b"));
        std::fs::write(&clean, "controllers: [a]\nca: |\n  one\n  two\n").unwrap();
        std::fs::write(&saved, "\u{feff}# note\r\ncontrollers: ['a:7443']  \r\nca: |\r\n  one\r\n  two\r\n").unwrap();
        assert!(read_yaml::<AgentConfig>(&clean).unwrap() == read_yaml(&saved).unwrap());
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_text(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero is larger than the limit of 4 MiB");
    }

    #[test]
    fn a_malformed_config_names_its_line_and_quotes_no_secret() {
        let error =
            parse_yaml::<AgentConfig>("token: CANARY\ncontroler: []\n", Path::new("f.yaml")).err().unwrap().to_string();
        assert!(error.starts_with("f.yaml: ") && error.contains("line 2") && error.contains("controler"), "{error}");
        assert!(!error.contains("CANARY"));
        let empty = parse_yaml::<AgentConfig>("controllers: []\nca:\n", Path::new("f.yaml")).err().unwrap().to_string();
        assert!(empty.contains("null is not allowed here at line 2"), "{empty}");
    }
}
