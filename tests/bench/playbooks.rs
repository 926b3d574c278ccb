//! Ansible's side of the benchmarks: the playbooks in `ansible/`, or those of an openshift-ansible checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::turns::timed;
use crate::tree::{Tree, walk};
use crate::{Lab, Node, Run, checkout, install};

/// The first lines of upstream's tasks that need RPM packages or SELinux. `docs/benchmarks.md` lists them too.
const LEFT_OUT: [&str; 14] = [
    "name: Update Yum Cache",
    "name: Get available cri-o RPM versions",
    "name: Set fact crio_latest",
    "name: Fail if cri-o is less than",
    "name: Disable container-tools",
    "name: Install openshift packages",
    "name: Gather the package facts",
    "name: Remove conflicts from openshift-hyperkube",
    "name: set package facts",
    "name: Update the network backend to Netavark",
    "import_tasks: ipsec.yml",
    "name: Setting sebool container_manage_cgroup",
    "name: Setting sebool container_use_cephfs",
    "name: Setting sebool virt_use_samba",
];
const LEFT_OUT_TAG: &str = "not-in-the-lab";

pub struct Playbooks<'a> {
    lab: &'a Lab,
    /// Holds `ansible.cfg`.
    root: PathBuf,
    /// Holds `scaleup.yml` and `upgrade.yml`.
    folder: PathBuf,
}

/// A playbook that is ready to run, so that its set-up is not timed.
pub struct Play {
    command: Command,
    /// Ansible's sockets, cached facts and log, of which no run may find an earlier one's.
    _home: TempDir,
}

impl Play {
    /// Runs it, and returns the seconds that it took.
    pub fn time(mut self) -> Result<f64> {
        Ok(timed(|| self.command.run())?.0)
    }
}

impl<'a> Playbooks<'a> {
    pub fn new(lab: &'a Lab, upstream: Option<&Path>) -> Result<Self> {
        install::ansible()?;
        Tree(lab.path("bin")).merge(&checkout("tests/bench/ansible/bin"))?;
        fs::write(lab.path("pull-secret.json"), lab.pull_secret()?)?;
        let Some(upstream) = upstream else {
            let root = checkout("tests/bench/ansible");
            return Ok(Self { lab, folder: root.clone(), root });
        };
        let root = lab.path("openshift-ansible");
        copy_with_tags(upstream, &root)?;
        Ok(Self { lab, folder: root.join("playbooks"), root })
    }

    pub fn join(&self, nodes: &[Node]) -> Result<Play> {
        // Upstream waits until the cluster has a Node.
        self.lab.apply(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "control-plane"}})])?;
        self.prepare("scaleup.yml", "new_workers", nodes)
    }

    pub fn upgrade(&self, nodes: &[Node]) -> Result<Play> {
        self.prepare("upgrade.yml", "workers", nodes)
    }

    fn prepare(&self, playbook: &str, group: &str, nodes: &[Node]) -> Result<Play> {
        let lab = self.lab;
        lab.apply(&what_upstream_reads(lab)?)?;
        let hosts: Map<_, _> =
            nodes.iter().map(|node| (node.name().into(), json!({"ansible_host": node.ipv4()}))).collect();
        let variables = json!({
            "ansible_user": "root",
            "ansible_ssh_private_key_file": lab.ssh_key()?,
            "ansible_ssh_common_args": "-F none -o UserKnownHostsFile=/dev/null",
            "openshift_kubeconfig_path": lab.kubeconfig(),
            "pull_secret_file": lab.path("pull-secret.json"),
        });
        // Not in the lab's folder: the path of a socket has to be short.
        let home = tempfile::tempdir()?;
        let inventory = home.path().join("inventory.json");
        fs::write(&inventory, json!({"all": {"vars": variables, "children": {group: {"hosts": hosts}}}}).to_string())?;

        let mut command = lab.command("ansible-playbook");
        command.args(["--skip-tags", LEFT_OUT_TAG, "--inventory"]).arg(inventory).arg(self.folder.join(playbook));
        command.env("ANSIBLE_CONFIG", self.root.join("ansible.cfg")).env("HOME", home.path()).env("LC_ALL", "C.UTF-8");
        command.env("ANSIBLE_LOG_PATH", lab.path("logs/ansible.log"));
        Ok(Play { command, _home: home })
    }
}

/// For a node's `edit`: the services and folders that upstream's tasks expect of the packages that they install.
pub fn add_stubs(root: &Tree) -> Result<()> {
    for unit in ["NetworkManager", "crio"] {
        root.copy(&checkout("tests/bench/ansible/stub.service"), &format!("/usr/lib/systemd/system/{unit}.service"))?;
    }
    let folders = ["/etc/NetworkManager/conf.d", "/etc/pki/ca-trust/source/anchors"];
    Ok(folders.iter().try_for_each(|folder| fs::create_dir_all(root.path(folder)))?)
}

/// What every OKD cluster has, and okdctl does not need.
fn what_upstream_reads(lab: &Lab) -> Result<[Value; 3]> {
    let metadata = |name| json!({"namespace": "openshift-config", "name": name});
    Ok([
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "openshift-config"}}),
        json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": metadata("pull-secret"),
            "stringData": {".dockerconfigjson": lab.pull_secret()?},
        }),
        json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata("user-ca-bundle"),
            "data": {"ca-bundle.crt": lab.certificate("registry-ca")?},
        }),
    ])
}

fn copy_with_tags(upstream: &Path, copy: &Path) -> Result<()> {
    ensure!(upstream.join("playbooks/scaleup.yml").exists(), "{} has no playbooks/scaleup.yml", upstream.display());
    fs::create_dir_all(copy)?;
    // With links followed, so that no write to the copy can reach the checkout.
    let parts = ["ansible.cfg", "playbooks", "roles"].map(|part| upstream.join(part));
    Command::new("cp").args(["--recursive", "--dereference"]).args(parts).arg(copy).run()?;
    for file in walk(copy)?.iter().filter(|file| file.extension().is_some_and(|extension| extension == "yml")) {
        let tasks = fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
        fs::write(file, tag_left_out(&tasks))?;
    }
    Ok(())
}

/// Edits lines, since to parse the YAML and write it anew could change what Ansible makes of the rest.
fn tag_left_out(tasks: &str) -> String {
    let tag = |line: &str| match line.split_once("- ") {
        Some((indent, first)) if indent.trim().is_empty() && LEFT_OUT.iter().any(|task| first.starts_with(task)) => {
            format!("{line}\n{indent}  tags: [{LEFT_OUT_TAG}]\n")
        }
        _ => format!("{line}\n"),
    };
    tasks.lines().map(tag).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_listed_task_is_tagged_and_at_its_own_depth() {
        let tasks = "# - name: Update Yum Cache\n- name: Other\n  block:\n  - name: Update Yum Cache\n";
        assert_eq!(super::tag_left_out(tasks), format!("{tasks}    tags: [not-in-the-lab]\n"));
    }
}
