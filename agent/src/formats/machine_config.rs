//! The encapsulated MachineConfig: the OS settings of a pool, which the served Ignition config carries as a file.

use anyhow::{Context, Result};
use okdctl_proto::ignition::Ignition;
use serde::Deserialize;
use serde_json::{Value, json};

/// CoreOS's firstboot units run only while this exists, and once-from deletes it.
pub const ENCAPSULATED_CONFIG: &str = "/etc/ignition-machine-config-encapsulated.json";

pub struct EncapsulatedConfig {
    document: Value,
    pub os_image: String,
    /// One argument in each entry.
    pub kernel_arguments: Vec<String>,
    pub extensions: Vec<String>,
    /// `None` for the default kernel.
    pub kernel_type: Option<String>,
    /// The image with the packages of the extensions and the kernel type, if the pool has either.
    pub extensions_image: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "osImageURL")]
    os_image_url: String,
    kernel_arguments: Option<Vec<String>>,
    extensions: Option<Vec<String>>,
    kernel_type: Option<String>,
    #[serde(rename = "baseOSExtensionsContainerImage")]
    extensions_image: Option<String>,
}

impl EncapsulatedConfig {
    pub fn extract(config: &Ignition) -> Result<Self> {
        let text =
            config.text(ENCAPSULATED_CONFIG).with_context(|| format!("the config has no {ENCAPSULATED_CONFIG}"))?;
        Self::parse(text).with_context(|| format!("the config's {ENCAPSULATED_CONFIG} is not a MachineConfig"))
    }

    fn parse(text: &str) -> Result<Self> {
        let document: Value = serde_json::from_str(text)?;
        let spec = Spec::deserialize(document.get("spec").filter(|spec| spec.is_object()).context("it has no spec")?)?;
        let extensions = spec.extensions.unwrap_or_default();
        let kernel_type = spec.kernel_type.filter(|kernel_type| !matches!(&**kernel_type, "" | "default"));
        let needs_packages = !extensions.is_empty() || kernel_type.is_some();
        Ok(Self {
            document,
            extensions_image: spec.extensions_image.filter(|image| needs_packages && !image.is_empty()),
            os_image: spec.os_image_url,
            kernel_arguments: spec
                .kernel_arguments
                .iter()
                .flatten()
                .flat_map(|entry| split_kernel_arguments(entry))
                .collect(),
            extensions,
            kernel_type,
        })
    }

    /// Firstboot compares each argument of the host with whole entries. An entry that held two would never match, and
    /// would be appended a second time, with another reboot.
    pub fn serialize_for_firstboot(&self) -> Result<Vec<u8>> {
        let mut document = self.document.clone();
        document["spec"]["kernelArguments"] = json!(self.kernel_arguments);
        Ok(serde_json::to_vec(&document)?)
    }

    /// Once-from appends every argument that it is given. Firstboot applies extensions and a kernel type regardless.
    pub fn serialize_for_once_from(&self, appended_arguments: &[String]) -> Result<Vec<u8>> {
        let mut document = self.document.clone();
        // The server omits these for a MachineConfig that it got from a watch. Firstboot does not need them.
        document["apiVersion"] = json!("machineconfiguration.openshift.io/v1");
        document["kind"] = json!("MachineConfig");
        let spec = &mut document["spec"];
        spec["kernelArguments"] = json!(appended_arguments);
        spec["extensions"] = json!([]);
        spec["kernelType"] = json!("default");
        Ok(serde_json::to_vec(&document)?)
    }

    /// The arguments of a deployment that this config sets, in the deployment's order.
    fn select_own_arguments(&self, arguments: &[String]) -> Vec<String> {
        arguments.iter().filter(|argument| self.kernel_arguments.contains(argument)).cloned().collect()
    }

    /// An argument may repeat, as `hugepages` does after each `hugepagesz`.
    pub fn list_missing_arguments(&self, arguments: &[String]) -> Vec<String> {
        match self.kernel_arguments.strip_prefix(&self.select_own_arguments(arguments)[..]) {
            Some(remaining) => remaining.to_vec(),
            None => self.kernel_arguments.iter().filter(|argument| !arguments.contains(argument)).cloned().collect(),
        }
    }

    /// Firstboot's comparison, in which order and repetition count.
    pub fn matches_arguments(&self, arguments: &[String]) -> bool {
        self.select_own_arguments(arguments) == self.kernel_arguments
    }
}

/// Splits at white space outside double quotes, as the kernel does, and keeps the quotes.
pub fn split_kernel_arguments(text: &str) -> Vec<String> {
    let mut is_quoted = false;
    let is_separator = move |character: char| {
        is_quoted ^= character == '"';
        character.is_ascii_whitespace() && !is_quoted
    };
    text.split(is_separator).filter(|argument| !argument.is_empty()).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_config(kernel_arguments: &[&str]) -> EncapsulatedConfig {
        let spec = json!({"osImageURL": "r.test/os", "kernelArguments": kernel_arguments, "extensions": ["usbguard"]});
        EncapsulatedConfig::parse(&json!({"kind": "MachineConfig", "spec": spec}).to_string()).unwrap()
    }

    #[test]
    fn no_argument_is_appended_twice_and_a_wrong_order_is_detected() {
        for (requested, booted, expected_missing, expected_match) in [
            ("a b c", "rw", "a b c", true),
            ("a b c", "rw a b c quiet", "", true),
            ("a b c", "a rw", "b c", true),
            ("size=1G n=4 size=2M n=4", "size=1G n=4", "size=2M n=4", true),
            ("a b c", "rw b", "a c", false),
            ("a", "a a", "", false),
        ] {
            let (config, booted) = (parse_config(&[requested]), split_kernel_arguments(booted));
            let missing = config.list_missing_arguments(&booted);
            assert_eq!(missing.join(" "), expected_missing, "{requested}");
            assert_eq!(config.matches_arguments(&[booted, missing].concat()), expected_match, "{requested}");
        }
    }

    #[test]
    fn each_reader_gets_its_own_copy() {
        let config = parse_config(&["a=\"x y\"  b", "c"]);
        let get_spec = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap()["spec"].take();
        assert_eq!(
            get_spec(config.serialize_for_firstboot().unwrap()),
            json!({"osImageURL": "r.test/os", "kernelArguments": ["a=\"x y\"", "b", "c"], "extensions": ["usbguard"]})
        );
        assert_eq!(
            get_spec(config.serialize_for_once_from(&["c".into()]).unwrap()),
            json!({"osImageURL": "r.test/os", "kernelArguments": ["c"], "extensions": [], "kernelType": "default"})
        );
    }

    #[test]
    fn the_extensions_image_is_needed_only_for_packages() {
        for (kernel_type, expected) in [("default", None), ("realtime", Some("r.test/extensions"))] {
            let spec = json!({"osImageURL": "", "kernelType": kernel_type, "baseOSExtensionsContainerImage": "r.test/extensions"});
            let config = EncapsulatedConfig::parse(&json!({"spec": spec}).to_string()).unwrap();
            assert_eq!(config.extensions_image.as_deref(), expected);
        }
    }

    #[test]
    fn a_document_without_a_spec_is_an_error() {
        for text in ["[]", "7", r#"{"spec": ["r.test/os", null, null, null]}"#, r#"{"spec": {}}"#] {
            assert!(EncapsulatedConfig::parse(text).is_err(), "{text}");
        }
    }
}
