//! A node as an emulated machine: slow, but with its own kernel, and so real swap, SELinux and reboots.

use std::ffi::OsStr;
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::process::Command;

use anyhow::Result;

use super::Node;
use crate::network::BRIDGE;
use crate::tree::{Tree, walk};
use crate::{Run, install};

const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 security=selinux mitigations=off";

impl Node {
    /// Copies the shared disk, and writes `files` into the copy.
    pub(super) fn create_vm(&self, files: &Tree) -> Result<()> {
        Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(self.path("key")).run()?;
        files.copy(&self.path("key.pub"), "/root/.ssh/authorized_keys")?;
        let disk = self.path("disk");
        Command::new("cp")
            .args(["--sparse=always", "--reflink=auto"])
            .arg(install::vm_image()?.join("disk"))
            .arg(&disk)
            .run()?;

        let mut script = String::new();
        for source in walk(&files.0)?.iter().skip(1) {
            let (path, found) = (format!("/{}", source.strip_prefix(&files.0)?.display()), source.symlink_metadata()?);
            if found.is_dir() {
                // debugfs leaks an inode when asked for a directory that exists.
                let stat = Command::new("debugfs").args(["-R", &format!("stat \"{path}\"")]).arg(&disk).run()?;
                if stat.is_empty() {
                    writeln!(script, "mkdir \"{path}\"")?;
                }
                continue;
            }
            writeln!(script, "rm \"{path}\"")?;
            if found.is_symlink() {
                writeln!(script, "symlink \"{path}\" \"{}\"", fs::read_link(source)?.display())?;
            } else if !found.file_type().is_char_device() {
                writeln!(script, "write \"{}\" \"{path}\"\nsif \"{path}\" mode 0{:o}", source.display(), found.mode())?;
            }
        }
        Command::new("debugfs").args(["-w", "-f", "-"]).arg(disk).run_with(script).map(drop)
    }

    pub(super) fn start_vm(&self) -> Result<()> {
        let (qemu, image, port) = (install::qemu()?, install::vm_image()?, self.port());
        self.remove_port(self.lab.command("ip"))?;
        let cable = format!("tuntap add {port} mode tap\nlink set {port} master {BRIDGE} up\n");
        self.lab.command("ip").args(["-batch", "-"]).run_with(cable)?;
        self.limit_download_rate(self.lab.command("tc"))?;

        let libraries = qemu.join("usr/lib/x86_64-linux-gnu");
        let mut vm = self.lab.command(qemu.join("usr/bin/qemu-system-x86_64"));
        vm.env("LD_LIBRARY_PATH", format!("{}:{}", libraries.display(), qemu.join("lib/x86_64-linux-gnu").display()));
        vm.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        vm.arg("-L").arg(qemu.join("usr/share/qemu")).arg("-L").arg(qemu.join("usr/share/seabios"));
        vm.args(["-M", "q35", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2048"]);
        vm.args(["-nodefaults", "-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci"]);
        vm.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd.img"));
        vm.args(["-append", KERNEL_ARGUMENTS]);
        vm.args(["-drive", &format!("file={},format=raw,if=virtio,cache=unsafe", self.path("disk").display())]);
        vm.args(["-netdev", &format!("tap,id=lab,ifname={port},script=no,downscript=no")]);
        let [high, low] = self.hardware.slot.0.to_be_bytes();
        vm.args(["-device", &format!("virtio-net-pci,netdev=lab,romfile=,mac=02:77:00:01:{high:02x}:{low:02x}")]);
        self.power().start(&mut vm)
    }

    pub(super) fn vm_command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let quoted = words.iter().map(|word| format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''")));
        let mut ssh = self.lab.command("ssh");
        ssh.args([
            "-F",
            "none",
            "-oBatchMode=yes",
            "-oConnectTimeout=20",
            "-oServerAliveInterval=10",
            "-oLogLevel=error",
        ]);
        // Only the lab's own machines are on this network.
        ssh.args(["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oKexAlgorithms=curve25519-sha256"]);
        ssh.arg("-i").arg(self.path("key")).arg(format!("root@{}", self.ipv4())).args(quoted);
        ssh
    }
}
