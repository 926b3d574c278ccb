//! Text that has been checked once, and can then go into a command line, a path or a config file.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {what}: {rule}")]
pub struct InvalidName {
    text: String,
    what: &'static str,
    rule: &'static str,
}

impl InvalidName {
    pub(crate) fn new(text: &str, what: &'static str, rule: &'static str) -> Self {
        Self { text: text.chars().take(300).collect(), what, rule }
    }
}

macro_rules! validated {
    ($(#[$doc:meta])* $name:ident, $what:literal, $rule:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl FromStr for $name {
            type Err = InvalidName;
            fn from_str(text: &str) -> Result<Self, InvalidName> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(text) { Ok(Self(text.into())) } else { Err(InvalidName::new(text, $what, $rule)) }
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;
            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(out)
            }
        }
    };
}

validated!(
    NodeName,
    "node name",
    "use lower-case letters, digits, '-' and '.', at most 253, with a letter or digit at each end",
    is_subdomain
);
validated!(
    /// The name of a pool, a profile or a user.
    SimpleName,
    "name",
    "use lower-case letters, digits, '-' and '.', at most 63, with a letter or digit at each end",
    |text| text.len() <= 63 && is_subdomain(text)
);
validated!(
    LabelKey,
    "label key",
    "use up to 63 letters, digits, '-', '_' and '.', after an optional DNS prefix and '/'",
    |text| match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_label_word(name),
        None => is_label_word(text),
    }
);
validated!(
    LabelValue,
    "label value",
    "use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
    |text| text.is_empty() || is_label_word(text)
);
validated!(UnitName, "unit name", "give the name with its suffix, such as kubelet.service", |text| is_word(
    text, ":-_.@\\", 255
) && text
    .rsplit_once('.')
    .is_some_and(|(_, kind)| UNIT_KINDS.contains(&kind)));
validated!(
    /// An absolute path on a node.
    HostPath,
    "path",
    "it must be absolute, with no '.', '..', empty part or control character",
    |text| {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
        text.len() < 4096 && text.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain))
    }
);
validated!(SysctlKey, "sysctl", "write it as net.ipv4.ip_forward", |text| {
    is_word(text, "-_.", 255) && text.contains('.') && text.split('.').all(|part| !part.is_empty())
});
validated!(
    /// A package, a program, a version, an SELinux boolean or a tuned profile.
    Word,
    "word",
    "use letters, digits, '-', '_', '+' and '.', starting with a letter or digit",
    |text| is_word(text, "-_+.", 255)
);
validated!(EnvKey, "variable name", "use letters, digits and '_', not starting with a digit", |text| {
    text.starts_with(|first: char| !first.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
});
validated!(Line, "value", "it must be one line, with no control character", |text| {
    !text.contains(|c: char| c.is_control() && c != '\t')
});
validated!(
    /// Never a flag, and never one of podman's other transports, such as `oci:/path`.
    ImageRef,
    "image reference",
    "write it as registry.example.com/name:tag or …/name@sha256:…",
    |text| {
        let has_registry = |registry: &str| match registry.rsplit_once(':') {
            Some((host, port)) => !host.contains(':') && port.parse::<u16>().is_ok(),
            None => true,
        };
        is_word(text, "-_./:@", 1024) && text.split_once('/').is_some_and(|(registry, _)| has_registry(registry))
    }
);

const UNIT_KINDS: [&str; 11] =
    ["service", "socket", "target", "timer", "path", "mount", "automount", "swap", "slice", "scope", "device"];

fn is_word(text: &str, punctuation: &str, longest: usize) -> bool {
    text.len() <= longest
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_label_word(text: &str) -> bool {
    is_word(text, "-_.", 63) && text.ends_with(|last: char| last.is_ascii_alphanumeric())
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253
        && !text.contains(|c: char| c.is_ascii_uppercase())
        && text.split('.').all(|part| is_word(part, "-", 253) && !part.ends_with('-'))
}

/// `KEY=VALUE`, as typed after `--label`.
pub fn parse_label(text: &str) -> Result<(LabelKey, LabelValue), InvalidName> {
    let (key, value) = text.split_once('=').ok_or_else(|| InvalidName::new(text, "label", "write it as KEY=VALUE"))?;
    Ok((key.parse()?, value.parse()?))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: LabelKey,
    pub value: LabelValue,
    pub effect: String,
}

impl FromStr for Taint {
    type Err = InvalidName;
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let rule = "write it as KEY[=VALUE]:EFFECT, with NoSchedule, PreferNoSchedule or NoExecute";
        let (pair, effect) = text
            .rsplit_once(':')
            .filter(|(_, effect)| matches!(*effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute"))
            .ok_or_else(|| InvalidName::new(text, "taint", rule))?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(Self { key: key.parse()?, value: value.parse()?, effect: effect.into() })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(out, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

/// The major and minor version of OKD or Kubernetes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(pub u32, pub u32);

impl Release {
    /// The Kubernetes of an OKD 4 release.
    pub fn kubernetes(self) -> Option<Self> {
        (self.0 == 4 && self.1 >= 3).then(|| Self(1, self.1.saturating_add(13)))
    }
}

impl FromStr for Release {
    type Err = InvalidName;
    /// Reads `4.18`, `4.18.0-okd-scos.1` and `v1.31.6+abc`.
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let mut numbers = text.trim_start_matches('v').split(['.', '-', '+']).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(InvalidName::new(text, "version", "it must start as 4.18 does")),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge<T: FromStr>(good: &[&str], bad: &[&str]) {
        for text in good {
            assert!(text.parse::<T>().is_ok(), "{text:?} was refused");
        }
        for text in bad.iter().chain(&["a\nb", "a\x1b[2J", "a\0"]) {
            assert!(text.parse::<T>().is_err(), "{text:?} was accepted");
        }
    }

    #[test]
    fn text_cannot_become_a_flag_a_line_or_another_path() {
        judge::<NodeName>(&["node-3", "a.b.c"], &["", "Node", "-a", "a-", "a..b", "a_b", "a/b", &"a".repeat(254)]);
        judge::<UnitName>(
            &["crio.service", "a@b.service", "dev-x\\x2dy.swap"],
            &["crio", "--now.service", "*.service"],
        );
        judge::<HostPath>(&["/etc/a b", "/a:5000/.x"], &["", "/", "etc", "/etc/../root", "/etc//x", "/etc/"]);
        judge::<SysctlKey>(&["net.ipv4.ip_forward"], &["net", "net..a", "net/../a.b", "-w.a", "a.b=1"]);
        judge::<ImageRef>(
            &["quay.io/a/b@sha256:0f", "10.0.0.1:5000/a:v1"],
            &["--help", "busybox", "oci:/tmp/x", "a/b c"],
        );
        judge::<LabelKey>(&["a", "node-role.kubernetes.io/infra"], &["", "a/b/c", "A.com/x", "a="]);
        judge::<EnvKey>(&["_A1"], &["", "1A", "A=B"]);
        judge::<Word>(&["cri-o", "libstdc++"], &["", "-y", "a b", "/tmp/x.rpm"]);
        judge::<Taint>(&["a=b:NoSchedule", "a:NoExecute"], &["a=b", "a:Never", ":NoSchedule"]);
    }

    #[test]
    fn releases_compare_as_numbers() {
        assert_eq!("4.18.0-okd-scos.1".parse(), Ok(Release(4, 18)));
        assert_eq!("v1.31+abc".parse(), Ok(Release(1, 31)));
        assert!(Release(4, 9) < Release(4, 18));
        assert!("4".parse::<Release>().is_err());
    }
}
