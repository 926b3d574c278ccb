//! Kubernetes, etcd, Jaeger and the registry.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{cached, debian, on_path};
use crate::Run;

pub const CLUSTER_PROGRAMS: [&str; 7] = [
    "docker-registry",
    "etcd",
    "jaeger-all-in-one",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
];

const CONDA_PACKAGES: [&str; 5] =
    ["etcd", "jaeger-all-in-one", "kubernetes-client=1.34", "kubernetes-node=1.34", "kubernetes-server=1.34"];
const KUBERNETES: &str = "v1.34.3";
const ETCD: &str = "v3.5.21";
const JAEGER: &str = "1.62.0";

/// The directory that holds [`CLUSTER_PROGRAMS`] and the kubelet.
pub fn cluster_programs() -> Result<PathBuf> {
    let prefix = cached("programs", (CONDA_PACKAGES, KUBERNETES, ETCD, JAEGER), |dir| {
        match ["micromamba", "mamba", "conda"].into_iter().find(|installer| on_path(installer)) {
            Some(installer) => from_conda_forge(installer, dir)?,
            None => from_makers(dir)?,
        }
        // Installing this package would start a registry on the host.
        fs::create_dir(dir.join("registry"))?;
        debian::unpack("docker-registry", &dir.join("registry"))?;
        Ok(symlink(dir.join("registry/usr/bin/docker-registry"), dir.join("bin/docker-registry"))?)
    })?;
    Ok(prefix.join("bin"))
}

fn from_conda_forge(installer: &str, prefix: &Path) -> Result<()> {
    // The installer wants to make the prefix itself.
    fs::remove_dir(prefix)?;
    let mut create = Command::new(installer);
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    create.arg(prefix).args(CONDA_PACKAGES).run().map(drop)
}

/// Downloads each program from its makers, and checks it against the checksum that they publish.
fn from_makers(prefix: &Path) -> Result<()> {
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let (bin, downloads) = (prefix.join("bin"), tempfile::tempdir_in(prefix)?);
    fs::create_dir(&bin)?;
    let in_downloads = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(&downloads);
        command
    };
    let curl = |options: &[&str]| in_downloads("curl").args(["-fsSL", "--retry", "3"]).args(options).run();
    let verify = |sums: String| in_downloads("sha256sum").args(["--check", "--ignore-missing"]).run_with(sums + "\n");
    let install = |file: &str| -> Result<()> {
        let target = bin.join(Path::new(file).file_name().context("a program has a name")?);
        fs::rename(downloads.path().join(file), &target)?;
        Ok(fs::set_permissions(target, fs::Permissions::from_mode(0o755))?)
    };

    for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubelet"] {
        let url = format!("https://dl.k8s.io/release/{KUBERNETES}/bin/linux/{arch}/{program}");
        curl(&["-O", &url])?;
        verify(format!("{}  {program}", curl(&[&format!("{url}.sha256")])?))?;
        install(program)?;
    }

    let (release, name) =
        (format!("https://github.com/etcd-io/etcd/releases/download/{ETCD}"), format!("etcd-{ETCD}-linux-{arch}"));
    curl(&["-O", &format!("{release}/{name}.tar.gz")])?;
    verify(curl(&[&format!("{release}/SHA256SUMS")])?)?;
    in_downloads("tar").args(["-xf", &format!("{name}.tar.gz")]).run()?;
    install(&format!("{name}/etcd"))?;

    // Jaeger's checksums are of the files in the archive.
    let name = format!("jaeger-{JAEGER}-linux-{arch}");
    let url = format!("https://github.com/jaegertracing/jaeger/releases/download/v{JAEGER}/{name}");
    curl(&["-O", &format!("{url}.tar.gz")])?;
    in_downloads("tar").args(["-xf", &format!("{name}.tar.gz")]).run()?;
    verify(curl(&[&format!("{url}.sha256sum.txt")])?)?;
    install(&format!("{name}/jaeger-all-in-one"))
}
