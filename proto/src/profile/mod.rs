//! A profile says what a host should look like. Users write it in YAML; agents receive it as a `HostState`.

mod schema;
mod variables;

use std::path::{Path, PathBuf};

pub use schema::{Generated, Profile};
pub use variables::Variables;

use crate::{
    config::{FileError, parse_yaml, read_text},
    names::{InvalidName, SimpleName},
};

const BUILT_IN: [(&str, &str); 3] = [
    ("okd", include_str!("../../profiles/okd.yaml")),
    ("coreos", include_str!("../../profiles/coreos.yaml")),
    ("origin", include_str!("../../profiles/origin.yaml")),
];
pub const PROFILE_DIR: &str = "/etc/okdctl/profiles";
/// Where a profile's sysctls go.
pub const SYSCTL_FILE: &str = "/etc/sysctl.d/99-openshift.conf";
const MOST_ANCESTORS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error("there is no profile {0}: it is not built in ({names}), and {1} does not exist", names = BUILT_IN.map(|(name, _)| name).join(", "))]
    Unknown(SimpleName, PathBuf),
    #[error("profile {0} extends itself, or more than {MOST_ANCESTORS} others")]
    Cycle(SimpleName),
    #[error("the profile uses {{{{ {0} }}}}, which has no value here; these have: {1}")]
    Variable(String, String),
    #[error("the profile's `generated` and `cloud_credentials_file` belong under `image`")]
    OutsideImage,
}

/// The built-in profiles, and a folder of `NAME.yaml` files.
#[derive(Debug, Clone)]
pub struct Library(pub PathBuf);

impl Library {
    pub fn named(&self, name: &SimpleName) -> Result<Profile, ProfileError> {
        self.complete(self.read(name)?)
    }

    /// Lays `profile` over all that it extends.
    pub fn complete(&self, mut profile: Profile) -> Result<Profile, ProfileError> {
        for ancestors in 0.. {
            let Some(name) = profile.extends.take() else { break };
            if ancestors == MOST_ANCESTORS {
                return Err(ProfileError::Cycle(name));
            }
            profile = profile.over(self.read(&name)?);
        }
        if profile.generated.is_some() || profile.cloud_credentials_file.is_some() {
            return Err(ProfileError::OutsideImage);
        }
        Ok(profile)
    }

    fn read(&self, name: &SimpleName) -> Result<Profile, ProfileError> {
        let path = self.0.join(format!("{name}.yaml"));
        match BUILT_IN.iter().find(|(built_in, _)| *built_in == &**name) {
            Some((_, text)) => Ok(parse_yaml(text, Path::new(&**name))?),
            None if path.exists() => Ok(parse_yaml(&read_text(&path)?, &path)?),
            None => Err(ProfileError::Unknown(name.clone(), path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{names::Release, v1::HostState};

    fn render(text: &str) -> Result<HostState, ProfileError> {
        let variables = Variables::default().with_cluster(Release(4, 18), Release(1, 31)).with_node(
            "node-3",
            &["10.0.0.3".into()],
            &[("rack".into(), "a".into())].into(),
        );
        Library("/nowhere".into()).complete(parse_yaml(text, Path::new("p.yaml"))?)?.render(&variables)
    }

    #[test]
    fn every_built_in_profile_renders() {
        for (name, _) in BUILT_IN {
            let sysctls = render(&format!("extends: {name}")).unwrap().sysctls;
            assert_eq!(sysctls.contains_key("net.ipv4.ip_forward"), name != "coreos", "{name}");
        }
        let packages = render("extends: okd").unwrap().packages;
        assert_eq!((&*packages[0].name, &*packages[0].version), ("cri-o", "1.31"));
    }

    #[test]
    fn a_profile_adds_to_the_one_that_it_extends() {
        let state = render(
            "extends: okd\npackages: []\nswap: keep\nsysctls: {vm.max_map_count: 262144}\n\
             files: {/etc/a: {mode: 0600, content: '{{node.name}} {{ node.ip }} {{ node.labels.rack }} {{ .Go }}'}}\n\
             units: [{name: firewalld.service, enabled: true}]",
        )
        .unwrap();
        assert!(state.packages.is_empty() && !state.swap_off);
        assert_eq!(state.sysctls.len(), 2);
        assert_eq!(state.files["/etc/a"].content, "node-3 10.0.0.3 a {{ .Go }}");
        assert_eq!(state.files["/etc/a"].mode, Some(0o600));
        assert_eq!(state.units.iter().map(|unit| unit.enabled).collect::<Vec<_>>(), [Some(true)]);
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, expected) in [
            ("swap: off\nsysctl: {}", ["line 2", "sysctl"]),
            ("files:\n  etc/a: {content: x}", ["line 2", "absolute"]),
            ("files:\n  /a:\n    content: x\n    mode: 999", ["line 4", "octal"]),
            ("units:\n  - {name: a.service, enabled: maybe}", ["line 2", "bool"]),
            ("lines: {/a: ['{{ node.nmae }}']}", ["node.nmae", "node.name"]),
            ("cloud_credentials_file: /a", ["cloud_credentials_file", "under `image`"]),
            ("extends: okd4", ["okd4", "coreos"]),
        ] {
            let error = render(text).unwrap_err().to_string();
            assert!(expected.iter().all(|part| error.contains(part)), "{text}: {error}");
        }
    }

    #[test]
    fn a_profile_that_extends_itself_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.yaml"), "extends: a").unwrap();
        let result = Library(folder.path().into()).named(&"a".parse().unwrap());
        std::assert_matches!(result, Err(ProfileError::Cycle(_)));
    }
}
