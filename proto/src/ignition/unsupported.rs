//! The sections of a config that only Ignition applies, at a machine's first boot. The machine-config-daemon skips
//! them without an error.

use anyhow::{Result, anyhow};
use serde::{Deserialize, de::IgnoredAny};

type List = Option<Vec<IgnoredAny>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    storage: Option<Storage>,
    kernel_arguments: Option<KernelArguments>,
    passwd: Option<Passwd>,
}

#[derive(Default, Deserialize)]
struct Storage {
    luks: List,
    disks: List,
    raid: List,
    filesystems: List,
    links: List,
    directories: List,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KernelArguments {
    should_exist: List,
    should_not_exist: List,
}

#[derive(Default, Deserialize)]
struct Passwd {
    users: Option<Vec<User>>,
    groups: List,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct User {
    name: Option<String>,
    password_hash: Option<String>,
}

/// `passwd` counts on CoreOS alone, because a package-based host manages its own users.
pub fn list_ignition_only_sections(raw: &[u8], is_coreos: bool) -> Result<Vec<&'static str>> {
    // serde's message can quote a value, and any value may be a secret.
    let document: Document = serde_json::from_slice(raw)
        .map_err(|error| anyhow!("invalid Ignition config at line {}, column {}", error.line(), error.column()))?;
    let (storage, arguments) = (document.storage.unwrap_or_default(), document.kernel_arguments.unwrap_or_default());
    let passwd = document.passwd.filter(|_| is_coreos).unwrap_or_default();
    let users = passwd.users.unwrap_or_default();
    let has_entries = |list: List| list.is_some_and(|entries| !entries.is_empty());
    let sections = [
        ("storage.luks", has_entries(storage.luks)),
        ("storage.disks", has_entries(storage.disks)),
        ("storage.raid", has_entries(storage.raid)),
        ("storage.filesystems", has_entries(storage.filesystems)),
        ("storage.links", has_entries(storage.links)),
        ("storage.directories", has_entries(storage.directories)),
        ("kernelArguments", has_entries(arguments.should_exist) || has_entries(arguments.should_not_exist)),
        ("passwd.groups", has_entries(passwd.groups)),
        ("passwd.users other than core", users.iter().any(|user| user.name.as_deref() != Some("core"))),
        ("passwd.users.passwordHash", users.iter().flat_map(|user| &user.password_hash).any(|hash| !hash.is_empty())),
    ];
    Ok(sections.into_iter().filter_map(|(name, is_present)| is_present.then_some(name)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn list_sections(config: &Value, is_coreos: bool) -> Vec<&'static str> {
        super::list_ignition_only_sections(config.to_string().as_bytes(), is_coreos).unwrap()
    }

    #[test]
    fn a_section_counts_only_when_it_has_entries() {
        for section in ["luks", "disks", "raid", "filesystems", "links", "directories"] {
            assert_eq!(list_sections(&json!({"storage": {section: [{}]}}), false), [format!("storage.{section}")]);
            for empty in [json!([]), Value::Null] {
                assert_eq!(list_sections(&json!({"storage": {section: empty, "files": [{}]}}), true), [""; 0]);
            }
        }
        assert_eq!(
            list_sections(&json!({"kernelArguments": {"shouldNotExist": ["quiet"]}}), false),
            ["kernelArguments"]
        );
    }

    #[test]
    fn users_count_on_coreos_alone() {
        let keys = json!({"passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["key"]}]}});
        let password = json!({"passwd": {"users": [{"name": "core", "passwordHash": "$6$x"}, {"name": "alice"}]}});
        assert_eq!(list_sections(&keys, true), [""; 0]);
        assert_eq!(list_sections(&password, false), [""; 0]);
        assert_eq!(list_sections(&password, true), ["passwd.users other than core", "passwd.users.passwordHash"]);
    }
}
