//! QEMU, and the disk that every VM node starts from.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rand::Rng;

use super::debian::{self, NODE_PACKAGES};
use super::{cached, cluster_programs};
use crate::Run;
use crate::tree::Tree;

const VM_PACKAGES: &str =
    "linux-image-cloud-amd64,udev,kmod,mount,openssh-server,selinux-policy-default,policycoreutils,selinux-utils";

/// Runs in the new root. Debian's policy lacks two of the booleans that OKD sets, and is not made for containers, so
/// it stays permissive.
const PREPARE: &str = "
    mount -t proc proc /proc
    mkswap /swap-in-fstab
    mkswap /swap-in-unit
    for name in container_manage_cgroup container_use_cephfs; do echo \"(boolean $name false)\"; done >/tmp/okd.cil
    semodule --noreload --install /tmp/okd.cil
    sed -i 's/^SELINUX=.*/SELINUX=permissive/' /etc/selinux/config
    rm -f /.autorelabel
    setfiles -F -e /proc /etc/selinux/default/contexts/files/file_contexts /
";

/// A directory with QEMU's package unpacked in it. Installing it can remove other packages from the host.
pub fn qemu() -> Result<PathBuf> {
    cached("qemu", debian::suite(), |dir| debian::unpack("qemu-system-x86", dir))
}

/// A directory with `disk`, `vmlinuz` and `initrd.img`.
pub fn vm_image() -> Result<PathBuf> {
    ensure!(cfg!(target_arch = "x86_64"), "VM nodes need an x86-64 host");
    cached("vm", (debian::suite(), NODE_PACKAGES, VM_PACKAGES, PREPARE, cluster_programs()?), |dir| {
        let root = Tree(dir.join("root"));
        debian::bootstrap(&format!("{NODE_PACKAGES},{VM_PACKAGES}"), &root)?;
        // Not zeros: mke2fs would make holes of them, and swapon refuses holes.
        let mut noise = vec![0; 16 << 20];
        rand::rng().fill_bytes(&mut noise);
        root.write("/swap-in-fstab", &noise, 0o600)?;
        root.write("/swap-in-unit", &noise, 0o600)?;
        Command::new("unshare").args(["--mount", "chroot"]).arg(&root.0).args(["sh", "-ec", PREPARE]).run()?;

        for name in ["vmlinuz", "initrd.img"] {
            let mut files = fs::read_dir(root.path("/boot"))?.flatten();
            let file = files.find(|file| file.file_name().to_string_lossy().starts_with(name));
            fs::rename(file.with_context(|| format!("the kernel's package left no {name}"))?.path(), dir.join(name))?;
        }
        Command::new("mke2fs").args(["-q", "-t", "ext4", "-d"]).arg(&root.0).arg(dir.join("disk")).arg("32G").run()?;
        Ok(fs::remove_dir_all(&root.0)?)
    })
}
