//! An Ignition config, read as the machine-config-daemon reads it, and refused where the daemon would fail half-way
//! or silently do nothing.

mod images;
mod unsupported;

use std::{collections::BTreeMap, fmt, io::Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use prost::bytes::Bytes;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

pub use self::unsupported::list_ignition_only_sections;
use crate::{
    limits::IGNITION_BYTES,
    names::{HostPath, UnitName},
};

pub const UNIT_DIR: &str = "/etc/systemd/system";
pub const PULL_SECRET: &str = "/var/lib/kubelet/config.json";
pub const ANCHORS: &str = "/etc/pki/ca-trust/source/anchors/";
pub const PROXY_FILE: &str = "/etc/mco/proxy.env";
pub const FIRSTBOOT_UNIT: &str = "machine-config-daemon-firstboot.service";
pub const MCD_PULL_UNIT: &str = "machine-config-daemon-pull.service";

/// The trust bundle, the proxy and the mirrors.
pub fn is_needed_for_a_pull(path: &str) -> bool {
    let prefixes =
        [ANCHORS, PROXY_FILE, "/etc/containers/registries.conf", "/etc/containers/certs.d/", "/etc/docker/certs.d/"];
    prefixes.iter().any(|prefix| path.starts_with(prefix))
}

/// An entry of `storage.files`.
pub fn file_entry(path: &str, content: &[u8], mode: u32) -> Value {
    json!({"path": path, "mode": mode, "overwrite": true, "contents": {"source": format!("data:;base64,{}", BASE64_STANDARD.encode(content))}})
}

/// A config that only says where the real one is.
pub struct Pointer {
    pub url: String,
    pub ca_pem: String,
}

impl Pointer {
    pub fn parse(raw: &[u8]) -> Result<Self> {
        let header = &serde_json::from_slice::<Value>(raw).context("it is not JSON")?["ignition"];
        let url = header["config"]["merge"][0]["source"].as_str().or(header["config"]["append"][0]["source"].as_str());
        let mut ca_pem = String::new();
        for authority in header["security"]["tls"]["certificateAuthorities"].as_array().into_iter().flatten() {
            let room = IGNITION_BYTES.saturating_sub(ca_pem.len());
            ca_pem += &String::from_utf8(Contents::deserialize(authority)?.decode(room)?)?;
            ca_pem.push('\n');
        }
        Ok(Self { url: url.context("it points to no config")?.into(), ca_pem })
    }
}

pub struct Ignition {
    pub raw: Bytes,
    /// Decoded. Of two with one path, the last.
    pub files: BTreeMap<HostPath, File>,
    pub units: Vec<Unit>,
    pub core_ssh_keys: Vec<String>,
}

pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    /// It goes after what the file holds, as the installer's motd does.
    pub is_appendix: bool,
}

#[derive(Deserialize)]
pub struct Unit {
    pub name: UnitName,
    #[serde(alias = "enable")]
    pub enabled: Option<bool>,
    pub mask: Option<bool>,
    pub contents: Option<String>,
    dropins: Option<Vec<DropIn>>,
}

#[derive(Deserialize)]
struct DropIn {
    name: String,
    contents: Option<String>,
}

/// No part of it is a `Value`, which takes many times the room of its text. What is not named here is skipped.
#[derive(Deserialize)]
struct Document {
    ignition: Header,
    #[serde(default)]
    storage: Storage,
    #[serde(default)]
    systemd: Systemd,
    passwd: Option<Passwd>,
}

#[derive(Deserialize)]
struct Passwd {
    users: Option<Vec<User>>,
}

#[derive(Deserialize)]
struct User {
    name: Option<String>,
    #[serde(rename = "sshAuthorizedKeys")]
    ssh_keys: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Header {
    version: String,
    config: Option<References>,
}

#[derive(Default, Deserialize)]
struct References {
    merge: Option<Vec<Contents>>,
    append: Option<Vec<Contents>>,
    replace: Option<Contents>,
}

#[derive(Default, Deserialize)]
struct Storage {
    files: Option<Vec<FileEntry>>,
}

#[derive(Default, Deserialize)]
struct Systemd {
    units: Option<Vec<Unit>>,
}

#[derive(Deserialize)]
struct FileEntry {
    path: HostPath,
    mode: Option<u32>,
    #[serde(default)]
    contents: Contents,
    #[serde(default)]
    append: Append,
}

/// A flag in spec 2, and a list in spec 3.
#[derive(Default)]
struct Append {
    is_set: bool,
    fragments: Vec<Contents>,
}

/// By hand, because an untagged enum would first buffer whatever is there.
impl<'de> Deserialize<'de> for Append {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Append {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a flag or a list")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, is_set: bool) -> Result<Self, E> {
        Ok(Self { is_set, ..self })
    }

    fn visit_seq<S: de::SeqAccess<'de>>(self, list: S) -> Result<Self, S::Error> {
        Ok(Self { fragments: Vec::deserialize(de::value::SeqAccessDeserializer::new(list))?, ..self })
    }
}

#[derive(Default, Deserialize)]
struct Contents {
    source: Option<String>,
    compression: Option<String>,
}

impl Ignition {
    pub fn parse(raw: Bytes) -> Result<Self> {
        // serde's message can quote a value, and any value here may be a secret.
        let document: Document = serde_json::from_slice(&raw).map_err(|error| {
            anyhow!(
                "it is not an Ignition config: {:?} error at line {}, column {}",
                error.classify(),
                error.line(),
                error.column()
            )
        })?;
        let version = &document.ignition.version;
        ensure!(version.starts_with("3.") || version.starts_with("2."), "Ignition spec {version:?} is unknown");
        let References { merge, append, replace } = document.ignition.config.unwrap_or_default();
        let mut references = merge.into_iter().chain(append).flatten().chain(replace);
        let is_pointer = references.any(|reference| reference.source.is_some_and(|source| !source.is_empty()));
        ensure!(!is_pointer, "it only points to another Ignition config, which the machine-config-daemon would ignore");

        let (mut files, mut room) = (BTreeMap::new(), IGNITION_BYTES);
        for entry in document.storage.files.unwrap_or_default() {
            let (content, is_appendix) =
                entry.decode(room).with_context(|| format!("the config's file {}", entry.path))?;
            room -= content.len();
            files.insert(entry.path, File { content, is_appendix, mode: entry.mode.unwrap_or(0o644) });
        }
        let units = document.systemd.units.unwrap_or_default();
        ensure!(!files.is_empty() || !units.is_empty(), "the Ignition config has no files and no units");
        let users = document.passwd.and_then(|passwd| passwd.users).unwrap_or_default().into_iter();
        let keys = users.filter(|user| user.name.as_deref() == Some("core")).filter_map(|core| core.ssh_keys).flatten();
        let core_ssh_keys = keys.map(|key| key.trim().into()).collect();
        Ok(Self { raw, files, units, core_ssh_keys })
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        str::from_utf8(&self.files.get(path)?.content).ok()
    }

    /// The config as the machine-config-daemon can take it. An appendix becomes a whole file, with `whole`, and a unit
    /// with no contents loses `enabled` unless `can_enable` holds.
    pub fn for_daemon(
        &self,
        whole: impl Fn(&str, &File) -> Result<Vec<u8>>,
        can_enable: impl Fn(&str) -> bool,
    ) -> Result<Bytes> {
        let is_stuck = |unit: &Unit| unit.enabled.is_some() && !unit.has_contents() && !can_enable(&unit.name);
        if !self.units.iter().any(is_stuck) && !self.files.values().any(|file| file.is_appendix) {
            return Ok(self.raw.clone());
        }
        let mut document: Value = serde_json::from_slice(&self.raw)?;
        let units = document.pointer_mut("/systemd/units").and_then(Value::as_array_mut).into_iter().flatten();
        for (entry, _) in units.filter_map(Value::as_object_mut).zip(&self.units).filter(|(_, unit)| is_stuck(unit)) {
            entry.retain(|key, _| key != "enabled" && key != "enable");
        }
        for entry in document.pointer_mut("/storage/files").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some((path, file)) = self
                .files
                .get_key_value(entry["path"].as_str().unwrap_or_default())
                .filter(|(_, file)| file.is_appendix)
            {
                *entry = file_entry(path, &whole(path, file)?, file.mode);
            }
        }
        Ok(serde_json::to_vec(&document)?.into())
    }
}

impl Unit {
    pub fn has_contents(&self) -> bool {
        self.contents.as_ref().is_some_and(|text| !text.is_empty())
    }

    /// The unit's file and drop-ins. One with no text is not written, though its path may be emptied.
    pub fn files(&self) -> Result<Vec<(HostPath, &str)>> {
        let dropins =
            self.dropins.iter().flatten().map(|dropin| (format!("{}.d/{}", self.name, dropin.name), &dropin.contents));
        std::iter::once((self.name.to_string(), &self.contents))
            .chain(dropins)
            .map(|(name, text)| Ok((format!("{UNIT_DIR}/{name}").parse()?, text.as_deref().unwrap_or_default())))
            .collect()
    }
}

impl FileEntry {
    /// With whether it is an appendix.
    fn decode(&self, room: usize) -> Result<(Vec<u8>, bool)> {
        let (mut content, Append { is_set, fragments }) = (self.contents.decode(room)?, &self.append);
        for fragment in fragments {
            content.extend(fragment.decode(room - content.len())?);
        }
        Ok((content, *is_set || (self.contents.source.is_none() && !fragments.is_empty())))
    }
}

impl Contents {
    fn decode(&self, room: usize) -> Result<Vec<u8>> {
        let Some(source) = self.source.as_deref().filter(|source| !source.is_empty()) else {
            return Ok(Vec::new());
        };
        let url = data_url::DataUrl::process(source)
            .map_err(|_| anyhow!("the machine-config-daemon reads only data: URLs"))?;
        let (mut content, _) = url.decode_to_vec().map_err(|_| anyhow!("its base64 is malformed"))?;
        match self.compression.as_deref() {
            None | Some("") => {}
            Some("gzip") => {
                let packed = std::mem::take(&mut content);
                flate2::read::MultiGzDecoder::new(&*packed).take(room as u64 + 1).read_to_end(&mut content)?;
            }
            Some(other) => bail!("compression {other:?} is unknown"),
        }
        ensure!(content.len() <= room, "the config's files are larger than the limit of {} MiB", IGNITION_BYTES >> 20);
        Ok(content)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn with_files(files: Value) -> Result<Ignition> {
        Ignition::parse(json!({"ignition": {"version": "3.4.0"}, "storage": {"files": files}}).to_string().into())
    }

    fn gzip(content: &[u8]) -> Value {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(content).unwrap();
        json!({"compression": "gzip", "source": format!("data:;base64,{}", BASE64_STANDARD.encode(encoder.finish().unwrap()))})
    }

    #[test]
    fn every_encoding_is_read_and_the_last_copy_wins() {
        let config = with_files(json!([
            {"path": "/a", "contents": {"source": "data:,first"}},
            {"path": "/a", "mode": 384, "contents": {"compression": "", "source": "data:text/plain;charset=utf-8;base64,bGFzdA=="}},
            {"path": "/b", "contents": {"source": "data:,a%20b+c%0A"}},
            {"path": "/c", "contents": gzip(b"packed")},
            {"path": "/d"},
        ]))
        .unwrap();
        assert_eq!(["/a", "/b", "/c", "/d"].map(|path| config.text(path).unwrap()), ["last", "a b+c\n", "packed", ""]);
        assert_eq!((config.files["/a"].mode, config.files["/b"].mode), (0o600, 0o644));
    }

    #[test]
    fn an_appendix_reaches_the_daemon_as_a_whole_file() {
        let config =
            with_files(json!([{"path": "/etc/motd", "append": [{"source": "data:,new"}]}, {"path": "/b"}])).unwrap();
        let whole = config.for_daemon(|_, file| Ok([b"old ", &file.content[..]].concat()), |_| true).unwrap();
        assert!(!String::from_utf8_lossy(&whole).contains("append"));
        assert_eq!(Ignition::parse(whole).unwrap().text("/etc/motd"), Some("old new"));
    }

    #[test]
    fn each_specs_way_to_append_is_read_and_null_is_nothing() {
        let file = |path, append| json!({"path": path, "contents": {"source": "data:,a"}, "append": append});
        let files = [file("/2", json!(true)), file("/3", json!([{"source": "data:,b"}])), file("/null", Value::Null)];
        let users = json!([{"name": "other", "sshAuthorizedKeys": ["no"]}, {"name": "core", "sshAuthorizedKeys": ["key\n"]}, {"name": "core", "sshAuthorizedKeys": null}]);
        let header = json!({"version": "3.4.0", "config": {"merge": null, "replace": {"source": null}}});
        let document = json!({"ignition": header, "passwd": {"users": users}, "storage": {"files": files}});
        let config = Ignition::parse(document.to_string().into()).unwrap();
        let read: Vec<_> = config.files.values().map(|file| (&file.content[..], file.is_appendix)).collect();
        assert_eq!(read, [(&b"a"[..], true), (b"ab", false), (b"a", false)]);
        assert_eq!(config.core_ssh_keys, ["key"]);
    }

    #[test]
    fn nothing_decompresses_past_the_limit() {
        let megabyte = gzip(&vec![0; 1 << 20]);
        let file = |n| json!({"path": format!("/{n}"), "contents": megabyte});
        let last_byte = json!({"path": "/last", "contents": {"source": "data:,x"}});
        // Gzip members follow each other, so this would be 1 GiB.
        let member = megabyte["source"].as_str().unwrap().strip_prefix("data:;base64,").unwrap();
        let members = BASE64_STANDARD.encode(BASE64_STANDARD.decode(member).unwrap().repeat(1024));
        let bomb = json!({"compression": "gzip", "source": format!("data:;base64,{members}")});
        let pointer = json!({"ignition": {"security": {"tls": {"certificateAuthorities": vec![&megabyte; 65]}}}});

        with_files((0..64).map(file).collect()).unwrap();
        for error in [
            with_files((0..64).map(file).chain([last_byte]).collect()).err(),
            with_files(json!([{"path": "/a", "contents": bomb}])).err(),
            with_files(json!([{"path": "/a", "append": vec![&megabyte; 65]}])).err(),
            Pointer::parse(pointer.to_string().as_bytes()).err(),
        ] {
            assert!(format!("{error:?}").contains("limit of 64 MiB"), "{error:?}");
        }
    }

    #[test]
    fn what_the_daemon_would_mishandle_is_refused() {
        let pointer = r#"{"ignition":{"version":"3.2.0","config":{"merge":[{"source":"https://a"}]}}}"#;
        for (result, cause) in [
            (Ignition::parse("<html>".into()), "not an Ignition config"),
            (Ignition::parse(r#"{"ignition":"CANARY"}"#.into()), "not an Ignition config"),
            (Ignition::parse(pointer.into()), "only points"),
            (with_files(json!([])), "no files"),
            (with_files(json!([{"path": "/a/../b"}])), "not an Ignition config"),
            (with_files(json!([{"path": "/a", "contents": {"source": "https://CANARY"}}])), "only data:"),
        ] {
            let message = format!("{:#}", result.err().unwrap());
            assert!(message.contains(cause) && !message.contains("CANARY"), "{message}");
        }
    }
}
