//! A rendered worker config with a real one's size and shape, for the lab's nodes.

use std::fs;

use anyhow::Result;
use base64::prelude::*;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{Lab, checkout};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// With these the config has some 40 files and 24 units, and is served in some 350 KB.
const FILLER_FILES: usize = 31;
const FILLER_UNITS: usize = 11;

/// An entry of `storage.files`.
pub fn ignition_file(path: &str, contents: &str, mode: u32) -> Value {
    let source = format!("data:,{}", utf8_percent_encode(contents, ESCAPED));
    json!({"path": path, "mode": mode, "overwrite": true, "contents": {"source": source}})
}

/// Adds `file` to `config`, in place of any with the same path.
pub fn add_file(config: &mut Value, file: Value) {
    let mut files = config["storage"]["files"].as_array().cloned().unwrap_or_default();
    files.retain(|other| other["path"] != file["path"]);
    files.push(file);
    config["storage"]["files"] = files.into();
}

impl Lab {
    /// The Ignition config that every pool starts with. Edit it and pass it to [`Lab::set_pool`].
    pub fn worker_config(&self) -> Result<Value> {
        Ok(json!({
            "ignition": {"version": "3.4.0"},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA admin@lab.test"]}]},
            "storage": {"files": self.worker_files()?},
            "systemd": {"units": self.worker_units()?},
        }))
    }

    fn template(&self, name: &str) -> Result<String> {
        let (template, images) = (fs::read_to_string(checkout("tests/standins/worker").join(name))?, self.images()?);
        Ok(template.replace("@MCD_IMAGE@", &images.mcd).replace("@SHELL_IMAGE@", &images.shell))
    }

    fn worker_files(&self) -> Result<Vec<Value>> {
        let in_base64 = |path: &str, contents: &str| {
            let source = format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(contents));
            json!({"path": path, "mode": 0o644, "overwrite": true, "contents": {"compression": "", "source": source}})
        };
        let trust_bundle = "/etc/pki/ca-trust/source/anchors/openshift-config-user-ca-bundle.crt";
        let crio_config = format!("[crio.image]\npause_image = \"{}\"\n", self.images()?.pause);
        let mut files = vec![
            ignition_file(trust_bundle, &self.certificate("registry-ca")?, 0o600),
            ignition_file("/var/lib/kubelet/config.json", &self.pull_secret()?, 0o600),
            ignition_file("/etc/kubernetes/ca.crt", &self.certificate("root-ca")?, 0o644),
            ignition_file("/etc/mco/proxy.env", "# The cluster has no proxy.\n", 0o644),
            ignition_file("/etc/kubernetes/kubelet-plugins/volume/exec/.dummy", "", 0o755),
            ignition_file("/etc/sysctl.d/arp.conf", "net.ipv4.conf.all.arp_announce = 2\n", 0o644),
            in_base64("/etc/containers/registries.conf", "unqualified-search-registries = []\n"),
            in_base64("/etc/crio/crio.conf.d/00-default", &crio_config),
            in_base64("/etc/kubernetes/kubelet.conf", &self.template("kubelet.conf")?),
        ];
        let script = format!("#!/bin/sh\n{}", "# As long as one of a real config's scripts.\n".repeat(62));
        files
            .extend((0..FILLER_FILES).map(|n| ignition_file(&format!("/usr/local/bin/filler-{n}.sh"), &script, 0o755)));
        Ok(files)
    }

    fn worker_units(&self) -> Result<Vec<Value>> {
        let drop_in = |name: &str, contents: &str| json!({"name": name, "contents": contents});
        let mut units = vec![
            json!({
                "name": "kubelet.service", "enabled": true, "contents": self.template("kubelet.service")?,
                "dropins": [
                    drop_in("10-mco-default-env.conf", ""),
                    drop_in("20-logging.conf", "[Service]\nEnvironment=KUBELET_LOG_LEVEL=2\n"),
                ],
            }),
            json!({"name": "kubelet-dependencies.target", "contents": self.template("kubelet-dependencies.target")?}),
            // These have no contents. The last three are not installed either.
            json!({"name": "openvswitch.service", "enabled": true}),
            json!({
                "name": "ovsdb-server.service", "enabled": true,
                "dropins": [drop_in("10-ovsdb-restart.conf", "[Service]\nRestart=on-failure\n")],
            }),
            json!({"name": "crio.service", "dropins": [drop_in("05-mco-ordering.conf", "[Unit]\nAfter=kubelet-dependencies.target\n")]}),
            json!({"name": "rpm-ostreed.service", "dropins": [drop_in("10-mco-default-env.conf", "[Service]\nEnvironmentFile=/etc/mco/proxy.env\n")]}),
            json!({"name": "zincati.service", "dropins": [drop_in("mco-disabled.conf", "[Unit]\nConditionPathExists=/enoent\n")]}),
        ];
        for name in [
            "firstboot-osupdate.target",
            "machine-config-daemon-firstboot.service",
            "machine-config-daemon-pull.service",
            "nodeip-configuration.service",
            "ovs-configuration.service",
        ] {
            units.push(json!({"name": name, "enabled": true, "contents": self.template(name)?}));
        }
        let filler =
            "[Service]\nType=oneshot\nExecStart=/usr/local/bin/filler-0.sh\n\n[Install]\nWantedBy=multi-user.target\n";
        units.extend(
            (0..FILLER_UNITS)
                .map(|n| json!({"name": format!("filler-{n}.service"), "enabled": n > 1, "contents": filler})),
        );
        Ok(units)
    }
}
