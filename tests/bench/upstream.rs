//! Upstream's sequence for a CoreOS node, with no okdctl and no sleeps: the config on disk, the pull, firstboot with its
//! reboot, and both CSRs approved at once.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use okdctl_proto::ignition::Ignition;
use serde_json::{Value, json};

use crate::node::{is_ready, is_validated};
use crate::tree::Tree;
use crate::{Lab, Node, Run};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const TIMEOUT: Duration = Duration::from_mins(5);

/// Returns when the Node is Ready and validated, and its serving certificate is issued.
pub fn join_as_upstream(lab: &Lab, node: &Node) -> Result<()> {
    write_config(lab, node)?;
    node.sh("systemctl start --no-block firstboot-osupdate.target")?;
    std::thread::scope(|scope| {
        let approver = scope.spawn(|| lab.watch(CSRS, TIMEOUT, |_, csr| approve_request(lab, csr)));
        let is_in_service = |object: &Value| {
            object["metadata"]["name"] == node.name() && is_ready(&object["status"]) && is_validated(object)
        };
        lab.watch("/api/v1/nodes", TIMEOUT, |_, object| Ok(is_in_service(object).then_some(())))?;
        approver.join().ok().context("the approver panicked")?
    })
}

/// Does what Ignition and CoreOS's units do at a first boot, with no container.
fn write_config(lab: &Lab, node: &Node) -> Result<()> {
    let config = Ignition::parse(lab.served_config("worker")?.to_string().into())?;
    let directory = tempfile::tempdir_in(lab.dir())?;
    let tree = Tree(directory.path().join("root"));
    config.files.iter().try_for_each(|(path, file)| tree.write(path, &file.content, file.mode))?;
    for unit in &config.units {
        unit.files()?
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .try_for_each(|(path, text)| tree.write(path, text, 0o644))?;
    }
    let archive = Command::new("tar").arg("-C").arg(&tree.0).args(["-c", "."]).output()?.stdout;
    let enabled = config.units.iter().filter(|unit| unit.enabled == Some(true) && unit.has_contents());
    let names: Vec<_> = enabled.map(|unit| &*unit.name).collect();
    let script =
        format!("tar -x -C / --no-overwrite-dir; update-ca-trust extract; systemctl enable {}", names.join(" "));
    node.command(&["sh", "-ec", &script])?.run_with(archive).map(drop)
}

/// Returns `Some` for a serving certificate that has been issued.
fn approve_request(lab: &Lab, csr: &Value) -> Result<Option<()>> {
    if csr["status"]["conditions"].is_null() {
        let path = format!("{CSRS}/{}/approval", csr["metadata"]["name"].as_str().context("the CSR has no name")?);
        lab.patch(&path, &json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}}))?;
    }
    let is_serving = csr["spec"]["signerName"] == "kubernetes.io/kubelet-serving";
    Ok((is_serving && csr["status"]["certificate"].is_string()).then_some(()))
}
