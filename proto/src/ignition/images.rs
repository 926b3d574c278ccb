//! The images that a node pulls because its config names them.

use std::collections::BTreeSet;

use super::Ignition;
use crate::names::ImageRef;

/// Static pods, and CRI-O's pause image.
const DIRECTORIES: [&str; 2] = ["/etc/kubernetes/manifests/", "/etc/crio/crio.conf.d/"];

impl Ignition {
    /// A release names its images by digest, which distinguishes them from the other words of a script or a manifest.
    pub fn list_images(&self) -> BTreeSet<ImageRef> {
        let units = self.units.iter().filter(|unit| unit.enabled != Some(false) && unit.mask != Some(true));
        let paths = self.files.keys().filter(|path| DIRECTORIES.iter().any(|directory| path.starts_with(directory)));
        let texts = units.filter_map(|unit| unit.contents.as_deref()).chain(paths.filter_map(|path| self.text(path)));
        texts
            .flat_map(str::lines)
            .filter(|line| !line.trim_start().starts_with('#'))
            .flat_map(|line| line.split(|character: char| character.is_whitespace() || "\"'=,;".contains(character)))
            .filter(|word| word.contains("@sha256:"))
            .filter_map(|word| word.trim_prefix("docker://").parse().ok())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::file_entry, *};

    #[test]
    fn enabled_units_static_pods_and_the_pause_image_are_listed() {
        let files = [
            (
                "/etc/crio/crio.conf.d/00-default",
                "# r.test/comment@sha256:1\npause_image = \"r.test/pause@sha256:1\"\n",
            ),
            ("/etc/kubernetes/manifests/coredns.yaml", "containers:\n- image: r.test:5000/coredns@sha256:2\n"),
            ("/etc/mcs-machine-config-content.json", r#"{"osImageURL": "r.test/os@sha256:3"}"#),
        ];
        let units = json!([
            {"name": "pull.service", "enabled": true, "contents": "ExecStart=sh -c \"podman pull 'r.test/mcd@sha256:4'; true\""},
            {"name": "node-ip.service", "enabled": false, "contents": "ExecStart=podman run r.test/disabled@sha256:5"},
        ]);
        let files = files.map(|(path, text)| file_entry(path, text.as_bytes(), 0o644));
        let config =
            json!({"ignition": {"version": "3.4.0"}, "storage": {"files": files}, "systemd": {"units": units}});
        let images = Ignition::parse(config.to_string().into()).unwrap().list_images();
        assert_eq!(
            images.iter().map(|image| &**image).collect::<Vec<_>>(),
            ["r.test/mcd@sha256:4", "r.test/pause@sha256:1", "r.test:5000/coredns@sha256:2"]
        );
    }
}
