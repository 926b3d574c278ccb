//! A parsed YAML or JSON file that can still tell which line a key is on.

use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeSeed, IgnoredAny};
use serde_json::{Value, json};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::error::{Cause, InventoryError};
use super::{MAX_HOSTS, Vars, files};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Json,
    Yaml,
}

impl Syntax {
    pub fn of(file: &Path, text: &str) -> Self {
        let opens_like_json =
            text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        match files::extension(file) {
            "yml" | "yaml" => Self::Yaml,
            "json" if !text.trim().is_empty() => Self::Json,
            _ if opens_like_json => Self::Json,
            _ => Self::Yaml,
        }
    }
}

pub(super) struct Document<'a> {
    /// Both parsers limit its depth, so it is safe to recurse over.
    pub root: Value,
    pub syntax: Syntax,
    file: &'a Path,
    text: &'a str,
}

impl<'a> Document<'a> {
    pub fn parse(file: &'a Path, text: &'a str, syntax: Syntax) -> Result<Self, InventoryError> {
        let malformed = |message: String, line| {
            // Both parsers end with the position, which our errors put first.
            let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
            Cause::Syntax(cause.to_owned()).at(file, line)
        };
        let root = match syntax {
            Syntax::Json => serde_json::from_str(text)
                .map_err(|error| malformed(format!("invalid JSON: {error}"), Some(error.line())))?,
            Syntax::Yaml => serde_saphyr::from_str_with_options(text, yaml_options()).map_err(|error| {
                let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                malformed(format!("invalid YAML: {message}"), yaml_line(&error))
            })?,
        };
        Ok(Self { root, syntax, file, text })
    }

    /// Blames the key that `keys` leads to from the root.
    pub fn error(&self, keys: &[&str], cause: Cause) -> InventoryError {
        let search = FailAtKey(keys);
        let line = match self.syntax {
            _ if keys.is_empty() => Some(1),
            Syntax::Json => {
                search.deserialize(&mut serde_json::Deserializer::from_str(self.text)).err().map(|e| e.line())
            }
            Syntax::Yaml => serde_saphyr::with_deserializer_from_str_with_options(self.text, yaml_options(), |yaml| {
                search.deserialize(yaml)
            })
            .err()
            .and_then(|error| yaml_line(&error)),
        };
        cause.at(self.file, line)
    }

    /// The entries of `value`, which is at `keys` and must be a mapping or empty.
    pub fn entries<'v>(
        &self,
        keys: &[&str],
        value: &'v Value,
        expected: &'static str,
    ) -> Result<impl Iterator<Item = (&'v String, &'v Value)> + use<'v>, InventoryError> {
        if value.is_object() || value.is_null() {
            Ok(value.as_object().into_iter().flatten())
        } else {
            Err(self.error(keys, Cause::Expected(expected)))
        }
    }

    pub fn vars(&self, keys: &[&str], value: &Value) -> Result<Vars, InventoryError> {
        let entries = self.entries(keys, value, "variables as `NAME: VALUE`")?;
        Ok(entries.map(|(name, value)| (name.clone(), normalize(value))).collect())
    }
}

/// The text of a string, also of one that Ansible has marked as not to be templated.
pub(super) fn as_text(value: &Value) -> Option<&str> {
    value.get("__ansible_unsafe").unwrap_or(value).as_str()
}

fn normalize(value: &Value) -> Value {
    match (as_text(value), value) {
        // Wrapped as `ansible-inventory` does it, so that ciphertext cannot be taken for a setting.
        (Some(text), _) if text.starts_with("$ANSIBLE_VAULT;") => json!({ "__ansible_vault": text }),
        (Some(text), _) => text.into(),
        (None, Value::Array(items)) => items.iter().map(normalize).collect(),
        (None, Value::Object(entries)) if !entries.contains_key("__ansible_vault") => {
            entries.iter().map(|(key, value)| (key.clone(), normalize(value))).collect()
        }
        (None, _) => value.clone(),
    }
}

fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        // Ansible reads YAML 1.1, and lets a repeated key win.
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // A snippet could show a password.
        with_snippet: false,
        emit_comments: false,
        // The defaults are too tight for a fleet whose hosts all merge one anchor.
        budget: serde_saphyr::budget! {
            max_events: 80 * MAX_HOSTS,
            max_nodes: 40 * MAX_HOSTS,
            max_aliases: 4 * MAX_HOSTS,
            max_merge_keys: 4 * MAX_HOSTS,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn yaml_line(error: &serde_saphyr::Error) -> Option<usize> {
    error.location()?.line().try_into().ok()
}

/// Follows keys through a document and fails at the last, which makes the parser report its line.
/// Parsing again on error spares every good file the cost of recording positions.
struct FailAtKey<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for FailAtKey<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> de::Visitor<'de> for FailAtKey<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a mapping")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match self.0 {
                // Unlike a custom error, this kind is given the key's position by both parsers.
                [last] if *last == key => return Err(de::Error::unknown_field(&key, &[])),
                [next, rest @ ..] if *next == key => map.next_value_seed(FailAtKey(rest))?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
