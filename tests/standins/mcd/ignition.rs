//! The part of an Ignition config that the daemon acts on. It ignores directories, links, users and merges.

use std::collections::HashSet;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::Release;

const SPECS: [&str; 8] = ["2.0.0", "2.1.0", "2.2.0", "3.0.0", "3.1.0", "3.2.0", "3.3.0", "3.4.0"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    ignition: Value,
    pub storage: Storage,
    pub systemd: Systemd,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    pub files: Vec<File>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Systemd {
    pub units: Vec<Unit>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct File {
    pub path: String,
    pub mode: Option<u32>,
    contents: Contents,
    append: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Contents {
    source: Option<String>,
    compression: Option<String>,
}

/// A unit, or one of its drop-ins.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Unit {
    pub name: String,
    pub contents: Option<String>,
    pub enabled: Option<bool>,
    pub mask: Option<bool>,
    pub dropins: Vec<Unit>,
}

pub fn parse(text: &[u8], release: Release) -> Result<Config> {
    let config: Config = serde_json::from_slice(text)?;
    let version = config.ignition["version"].as_str().unwrap_or_default();
    ensure!(
        SPECS.contains(&version) || (version == "3.5.0" && release >= (4, 19)),
        "unsupported config version {version:?}"
    );
    let mut seen = HashSet::new();
    let (files, units) = (&config.storage.files, &config.systemd.units);
    for key in files.iter().map(|file| &file.path).chain(units.iter().map(|unit| &unit.name)) {
        ensure!(seen.insert(key) || version.starts_with('2'), "duplicate entry defined: {key}");
    }
    for file in files {
        ensure!(file.path.starts_with('/'), "path not absolute: {}", file.path);
        ensure!(file.mode <= Some(0o7777), "illegal file mode: {}", file.path);
    }
    Ok(config)
}

impl Unit {
    pub fn get_contents(&self) -> Option<&str> {
        self.contents.as_deref().filter(|contents| !contents.is_empty())
    }
}

impl File {
    pub fn decode(&self) -> Result<Vec<u8>> {
        let appends = self.append == true || self.append.as_array().is_some_and(|parts| !parts.is_empty());
        ensure!(!appends, "found an append section when writing files. Append is not supported");
        let Some(source) = &self.contents.source else { return Ok(Vec::new()) };
        let (bytes, _) = data_url::DataUrl::process(source).ok().context("missing data prefix")?.decode_to_vec()?;
        match self.contents.compression.as_deref() {
            None | Some("") => Ok(bytes),
            Some("gzip") => {
                let mut plain = Vec::new();
                flate2::read::GzDecoder::new(bytes.as_slice()).read_to_end(&mut plain)?;
                Ok(plain)
            }
            Some(other) => bail!("unsupported compression type {other:?}"),
        }
    }
}

#[test]
fn rejects_what_the_real_daemon_rejects() {
    let accepts = |version: &str, files: &str| {
        let text = format!(r#"{{"ignition": {{"version": "{version}"}}, "storage": {{"files": [{files}]}}}}"#);
        parse(text.as_bytes(), (4, 18))
            .is_ok_and(|config| config.storage.files.iter().all(|file| file.decode().is_ok()))
    };
    let twice = r#"{"path": "/a"}, {"path": "/a"}"#;
    assert!(accepts("3.4.0", r#"{"path": "/a", "contents": {"source": "data:,a"}}"#));
    assert!(accepts("2.2.0", twice));
    assert!(!accepts("3.4.0", twice));
    assert!(!accepts("3.5.0", ""));
    assert!(!accepts("3.4.0", r#"{"path": "a"}"#));
    assert!(!accepts("3.4.0", r#"{"path": "/a", "append": [{"source": "data:,a"}]}"#));
    assert!(!accepts("3.4.0", r#"{"path": "/a", "contents": {"source": "https://lab.test/a"}}"#));
}
