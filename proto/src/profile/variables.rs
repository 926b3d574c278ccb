//! `{{ node.… }}` and `{{ cluster.… }}` in a profile's text. Other braces stay as they are.

use std::collections::BTreeMap;

use super::ProfileError;
use crate::names::{InvalidName, Release};

#[derive(Debug, Clone, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn with_cluster(mut self, release: Release, kubernetes: Release) -> Self {
        self.0.insert("cluster.release".into(), release.to_string());
        self.0.insert("cluster.kubernetes".into(), kubernetes.to_string());
        self
    }

    /// A package's version that comes from these is then any version.
    pub fn with_any_cluster(mut self) -> Self {
        self.0.extend(["cluster.release", "cluster.kubernetes"].map(|name| (name.into(), String::new())));
        self
    }

    pub fn with_node(mut self, name: &str, addresses: &[String], labels: &BTreeMap<String, String>) -> Self {
        self.0.insert("node.name".into(), name.into());
        self.0.insert("node.addresses".into(), addresses.join(","));
        self.0.extend(addresses.first().map(|first| ("node.ip".into(), first.clone())));
        self.0.extend(labels.iter().map(|(key, value)| (format!("node.labels.{key}"), value.clone())));
        self
    }

    pub(super) fn fill(&self, text: &str) -> Result<String, ProfileError> {
        let mut pieces = text.split("{{");
        let mut filled = pieces.next().unwrap_or_default().to_string();
        for piece in pieces {
            match piece.split_once("}}").map(|(name, rest)| (name.trim(), rest)) {
                Some((name, rest)) if name.starts_with("node.") || name.starts_with("cluster.") => {
                    let known = || self.0.keys().cloned().collect::<Vec<_>>().join(", ");
                    let value = self.0.get(name).ok_or_else(|| ProfileError::Variable(name.into(), known()))?;
                    // A host chooses its own name, and the text around it may be any file's syntax.
                    if value.starts_with('-')
                        || !value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:,".contains(c))
                    {
                        let rule = "it may hold only letters, digits and '-_.:,', and not start with '-'";
                        return Err(InvalidName::new(value, "value for a profile's variable", rule).into());
                    }
                    filled.extend([value, rest]);
                }
                _ => filled.extend(["{{", piece]),
            }
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_host_says_of_itself_stays_one_word() {
        let fill = |name: &str, address: &str| {
            let variables =
                Variables::default().with_node(name, &["10.0.0.1".into(), address.into()], &BTreeMap::new());
            variables.fill("{{ node.name }} {{ node.addresses }}").map_err(|error| error.to_string())
        };
        assert_eq!(fill("a-1.test", "fd00::1").unwrap(), "a-1.test 10.0.0.1,fd00::1");
        for text in ["a\nb", "a b", "a\"", "a/../b", "$(a)"] {
            assert!(fill(text, "::1").unwrap_err().contains("not a valid value") && fill("a", text).is_err(), "{text}");
        }
        assert!(fill("--flag", "::1").is_err());
    }
}
