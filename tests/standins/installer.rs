//! A stand-in for `openshift-install create ignition-configs`, and the host that can run its `bootstrap.ign`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::*;
use serde_json::{Value, json};

use super::mcs;
use super::worker_config::ignition_file;
use crate::cluster::control_plane::{MANAGER_FLAGS, api_server_flags};
use crate::cluster::okd::foundations;
use crate::network::API_INTERNAL_NAME;
use crate::tree::Tree;
use crate::{Lab, Node, NodeOptions};

/// Is all over `bootstrap.ign`, so that any piece of it that is left somewhere can be found.
pub const SECRET: &str = "InstallersOwnSecret";
/// The lab's kubelet is newer than its release's.
pub const KUBERNETES: &str = "--kubernetes=1.34";
const HOME: &str = "/opt/openshift";
/// With these, `bootstrap.ign` has some 6 MB, which is more than gRPC takes by default.
const FILLER_FILES: usize = 60;

impl Lab {
    /// A node with the programs that a real one would pull. The load balancer leads to it from now on.
    pub fn add_bootstrap_node(&self, name: &str) -> Result<Node> {
        let edit = |root: &Tree| {
            ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "lab"]
                .iter()
                .try_for_each(|name| root.copy(&self.path("bin").join(name), &format!("/usr/bin/{name}")))
        };
        let node = self.add_node(name, NodeOptions { edit: Some(&edit), ..Default::default() })?;
        self.balance_to(&node)?;
        Ok(node)
    }

    /// Writes the folder for a cluster of this many masters. `more` are further files for `bootstrap.ign`.
    pub fn create_ignition_configs(&self, name: &str, masters: usize, more: &[Value]) -> Result<PathBuf> {
        let folder = Tree(self.path(name));
        let bootstrap = json!({
            "ignition": {"version": "3.2.0"},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA admin@lab.test"]}]},
            "storage": {"files": ([&self.bootstrap_files()?, more].concat())},
            "systemd": {"units": bootstrap_units(masters)},
        });
        folder.write("bootstrap.ign", bootstrap.to_string(), 0o640)?;
        let ca =
            format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(self.certificate("root-ca")?));
        for pool in ["master", "worker"] {
            let pointer = json!({"ignition": {
                "version": "3.2.0",
                "config": {"merge": [{"source": format!("https://{API_INTERNAL_NAME}:{}/config/{pool}", mcs::PORT)}]},
                "security": {"tls": {"certificateAuthorities": [{"source": ca}]}},
            }});
            folder.write(&format!("{pool}.ign"), pointer.to_string(), 0o640)?;
        }
        folder.write("auth/kubeconfig", self.admin_kubeconfig()?, 0o600)?;
        Ok(folder.0)
    }

    fn bootstrap_files(&self) -> Result<Vec<Value>> {
        let own = |path: &str, contents: &str| ignition_file(&format!("{HOME}/{path}"), contents, 0o600);
        let list = |items: Vec<Value>| json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        let download = format!(
            "#!/bin/sh\nRELEASE_IMAGE={}\nexec podman pull --quiet \"$RELEASE_IMAGE\"\n",
            self.images()?.release
        );
        let version = self.read_settings()?.format_version();
        let version = format!("apiVersion: v1\nkind: ConfigMap\ndata:\n  invoker: user\n  version: {version}\n");
        let mut files = vec![
            ignition_file("/usr/local/bin/release-image-download.sh", &download, 0o555),
            ignition_file("/usr/local/bin/bootkube.sh", include_str!("bootkube.sh"), 0o555),
            ignition_file("/root/.docker/config.json", &self.pull_secret()?, 0o600),
            ignition_file("/etc/pki/ca-trust/source/anchors/ca.crt", &self.certificate("registry-ca")?, 0o600),
            json!({"path": "/etc/motd", "mode": 0o644, "append": [{"source": "data:,This%20is%20the%20bootstrap%20node.%0A"}]}),
            own("openshift/openshift-install-manifests.yaml", &version),
            own("auth/kubeconfig", &self.admin_kubeconfig()?),
            own("manifests/0-foundations.json", &list(foundations())),
        ];
        for (folder, name) in [("tls", "kube-ca"), ("tls", "api"), ("tls", "admin"), ("mcs", "mcs")] {
            files.push(own(&format!("{folder}/{name}.crt"), &self.certificate(name)?));
            files.push(own(&format!("{folder}/{name}.key"), &fs::read_to_string(self.key_file(name))?));
        }
        let mut objects = self.okd_objects()?;
        for (pool, path) in [("master", "mcs/master.json"), ("worker", "worker.json")] {
            let (name, [rendered, pool]) = self.render_pool(pool, &self.worker_config()?)?;
            // The cluster does not know this token, so a kubelet gets in by okdctl's credential or not at all.
            files.push(own(path, &self.as_served(&name, rendered.clone(), "unknown")?.to_string()));
            objects.extend([rendered, pool]);
        }
        files.push(own("manifests/1-cluster.json", &list(objects)));
        let filler = format!("{SECRET}\n").repeat(4000);
        files.extend((0..FILLER_FILES).map(|n| own(&format!("openshift/99-filler-{n}.yaml"), &filler)));
        Ok(files)
    }
}

fn bootstrap_units(masters: usize) -> Vec<Value> {
    let unit = |name: &str, settings: String| {
        let contents = format!("{settings}\n\n[Install]\nWantedBy=multi-user.target\n");
        json!({"name": format!("{name}.service"), "enabled": true, "contents": contents})
    };
    let server = |name: &str, command: String| {
        let command = command.replace("=PKI", &format!("={HOME}/tls")).split_whitespace().collect::<Vec<_>>().join(" ");
        unit(name, format!("[Service]\nExecStart={command}\nRestart=always\nRestartSec=1"))
    };
    let marker = |name: &str| unit(name, format!("[Service]\nType=oneshot\nExecStart=touch {HOME}/{name}.ran"));
    let manager = format!("--kubeconfig={HOME}/auth/kubeconfig --leader-elect=false --secure-port=0 {MANAGER_FLAGS}");
    let bootkube = format!(
        "[Unit]\nWants=release-image.service\nAfter=release-image.service\nStartLimitIntervalSec=0\n\
         ConditionPathExists=!{HOME}/.bootkube.done\n\n\
         [Service]\nExecStart=/usr/local/bin/bootkube.sh {masters}\nRestart=on-failure"
    );
    let download = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/usr/local/bin/release-image-download.sh\n";
    vec![
        server("etcd", "etcd --data-dir=/var/lib/etcd --unsafe-no-fsync".into()),
        server("kube-apiserver", format!("kube-apiserver {}", api_server_flags())),
        server("kube-controller-manager", format!("kube-controller-manager {manager}")),
        server("machine-config-server", format!("lab bootstrap-mcs {HOME}/mcs")),
        json!({"name": "release-image.service", "contents": download}),
        unit("bootkube", bootkube),
        marker("progress"),
        marker("approve-csr"),
    ]
}
