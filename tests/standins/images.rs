//! The images in the lab's registries.

use std::fs;
use std::hash::Hash;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::registry::{Layer, Registry};
use crate::tree::Tree;
use crate::{Lab, Run, install};

/// References by digest. All but `pause` need the pull secret.
#[derive(Serialize, Deserialize)]
pub struct Images {
    pub mcd: String,
    pub release: String,
    /// busybox, with `sh -c` for its entrypoint.
    pub shell: String,
    /// What a CoreOS node rebases to. It is downloaded and unpacked, but its content is not used.
    pub node_os: String,
    pub pause: String,
    /// For the network's DaemonSets. They have busybox too.
    pub ovn: String,
    pub multus: String,
}

impl Lab {
    pub fn images(&self) -> Result<Images> {
        Ok(serde_json::from_slice(&fs::read(self.path("images.json"))?)?)
    }

    pub(crate) fn publish_images(&self, real_mcd: Option<&Path>) -> Result<()> {
        let node_root = Tree(install::container_root()?);
        let tools = self.layer("tools", |root| {
            root.copy(&node_root.path("/usr/bin/catatonit"), "/bin/catatonit")?;
            root.copy(&node_root.path("/bin/busybox"), "/bin/busybox")?;
            ["sh", "cat", "mount", "sleep"].iter().try_for_each(|name| root.link(&format!("/bin/{name}"), "busybox"))
        })?;
        let pause = self.push(Registry::Public, "pause", &[&tools], &["/bin/catatonit", "-P"])?;
        let shell = self.push(Registry::Private, "shell", &[&tools], &["/bin/sh", "-c"])?;
        let model = self.read_settings()?.model.get_parameters();
        let push_filler = |name: &str, byte_count: usize| {
            self.push(Registry::Private, &format!("okd/{name}"), &[&tools, &create_filler(name, byte_count)?], &[])
        };
        let node_os = push_filler("node-os", model.os_image_bytes)?;
        let ovn = push_filler("ovn-kubernetes", model.network_image_bytes / 2)?;
        let multus = push_filler("multus-cni", model.network_image_bytes / 2)?;
        let mcd = self.publish_mcd(real_mcd, &tools)?;

        let operator = "/usr/bin/cluster-version-operator";
        let payload = self.layer("release", |root| {
            root.write(operator, include_str!("cluster-version-operator"), 0o755)?;
            root.write("/release-manifests/pod", format!("{pause}\n"), 0o644)?;
            root.write("/release-manifests/machine-config-operator", format!("{mcd}\n"), 0o644)
        })?;
        let release = self.push(Registry::Private, "okd/release", &[&tools, &payload], &[operator])?;
        let images = Images { mcd, release, shell, node_os, pause, ovn, multus };
        Ok(fs::write(self.path("images.json"), serde_json::to_vec(&images)?)?)
    }

    fn publish_mcd(&self, real: Option<&Path>, tools: &Layer) -> Result<String> {
        let (stand_in, path) = (self.path("bin/standin-mcd"), "/usr/bin/machine-config-daemon");
        let program = real.unwrap_or(&stand_in);
        let mut layers = vec![self.layer("mcd", |root| {
            root.copy(program, path)?;
            Command::new("strip").arg(root.path(path)).run()?;
            // ldd fails on a static program, which needs nothing.
            let libraries = Command::new("ldd").arg(program).outcome()?.stdout;
            for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
                root.copy(Path::new(library), library)?;
            }
            root.write("/usr/bin/nmstatectl", include_str!("nmstatectl"), 0o755)?;
            fs::create_dir(root.path("/tmp"))?;
            // A pod's token is mounted through this link.
            root.link("/var/run", "../run")?;
            root.write("/etc/okd-release", self.read_settings()?.release.to_string(), 0o644)?;
            root.write("/etc/os-release", "ID=\"centos\"\nVERSION_ID=\"9\"\n", 0o644)
        })?];
        if real.is_none() {
            layers.push(ballast()?);
        }
        // As in the real image, the default entrypoint is not the daemon.
        let layers: Vec<_> = [tools].into_iter().chain(&layers).collect();
        self.push(Registry::Private, "okd/machine-config-operator", &layers, &["/usr/bin/machine-config-operator"])
    }

    fn layer(&self, name: &str, fill: impl FnOnce(&Tree) -> Result<()>) -> Result<Layer> {
        let root = Tree(self.path("layers").join(name));
        fill(&root)?;
        Layer::pack(&root.0)
    }
}

/// Some 80 MB of Go program, so that pulling the stand-in costs what pulling the daemon does.
fn ballast() -> Result<Layer> {
    let program = install::cluster_programs()?.join("kube-controller-manager");
    create_cached_layer("ballast", &program, |root| root.copy(&program, "/usr/share/ballast"))
}

/// Random bytes, so that the compressed layer has the same size.
fn create_filler(name: &str, byte_count: usize) -> Result<Layer> {
    create_cached_layer(name, byte_count, |root| {
        let mut content = vec![0; byte_count];
        rand::fill(&mut content[..]);
        root.write(&format!("/usr/share/{name}"), content, 0o644)
    })
}

fn create_cached_layer(name: &str, cache_key: impl Hash, fill: impl FnOnce(&Tree) -> Result<()>) -> Result<Layer> {
    let directory = install::cached(name, cache_key, |directory| {
        let root = Tree(directory.join("layer"));
        fill(&root)?;
        Ok(fs::write(directory.join("layer.json"), serde_json::to_vec(&Layer::pack(&root.0)?)?)?)
    })?;
    Ok(serde_json::from_slice(&fs::read(directory.join("layer.json"))?)?)
}
