//! The golden image: a layer over the nodes' root, made as a user makes one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::UID_BASE;
use crate::process::in_parallel;
use crate::tree::Tree;
use crate::{Lab, Run, checkout, install};

/// Takes the overlay's options, its mount point, the RPM, and the options that choose a profile. The packages that the
/// RPM needs are there, but as Debian's.
const BUILD: &str = r#"
    layers=$1 root=$2 package=$3; shift 3
    mount -t overlay overlay -o "$layers" "$root"
    rpm --root "$root" --dbpath /usr/lib/sysimage/rpm --install --nodeps "$package"
    "$root/usr/bin/okdctl-agent" image prepare --root "$root" "$@"
    "$root/usr/bin/okdctl-agent" image seal --root "$root"
    "$root/usr/bin/okdctl-agent" image lint --root "$root" --late-config "$@"
"#;

impl Lab {
    /// The layer that gives a node its agent.
    pub(super) fn golden_image(&self, coreos: bool) -> PathBuf {
        self.path(if coreos { "golden/coreos" } else { "golden/plain" })
    }

    /// Packages the lab's copy of a program, uncompressed for speed.
    pub fn build_rpm(&self, program: &str, folder: &Path) -> Result<PathBuf> {
        fs::create_dir_all(folder)?;
        let mut build = Command::new(checkout("deploy/rpm/build"));
        build.arg(self.path("bin").join(program)).arg(folder).args(["--define", "_binary_payload w0.ufdio"]).run()?;
        Ok(fs::read_dir(folder)?.next().context("rpmbuild made no package")??.path())
    }

    pub(crate) fn build_golden_images(&self) -> Result<()> {
        let package = self.build_rpm("okdctl-agent", &self.path("golden/rpm"))?;
        in_parallel(&[false, true], |&coreos| {
            let layer = Tree(self.golden_image(coreos));
            let (work, root) = (layer.0.with_extension("work"), layer.0.with_extension("root"));
            [&layer.0, &work, &root].into_iter().try_for_each(fs::create_dir)?;
            let lower = install::container_root()?;
            let layers =
                format!("lowerdir={},upperdir={},workdir={}", lower.display(), layer.0.display(), work.display());
            let mut build = Command::new("unshare");
            build.args(["--mount", "sh", "-ec", BUILD, "sh", &layers]).args([&root, &package]);
            if coreos {
                layer.merge(&checkout("tests/lab/node/files/coreos"))?;
            } else {
                build.arg("--file").arg(checkout("tests/lab/profiles/lab.yaml"));
            }
            build.run()?;
            layer.shift_owners(UID_BASE)
        })?;
        Ok(fs::remove_file(package)?)
    }
}
