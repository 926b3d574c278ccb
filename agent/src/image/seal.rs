//! `image seal`, and what counts as an identity.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use okdctl_proto::v1::Change;

use super::{discard, is_in_image, prepare::AGENT_UNIT};
use crate::{
    actions::credential,
    host::{Entry, Host, STATE_DIR, systemd::systemctl},
    job::Job,
};

/// Emptied and not removed: without the file, systemd treats the next boot as the first and applies presets.
const MACHINE_ID: &str = "/etc/machine-id";
const IDENTITIES: [&str; 21] = [
    "/etc/hostname",
    "/etc/iscsi/initiatorname.iscsi",
    "/etc/nvme/hostid",
    "/etc/nvme/hostnqn",
    "/etc/openvswitch/conf.db",
    "/etc/openvswitch/system-id.conf",
    "/etc/origin/node/certificates",
    "/etc/origin/node/node.kubeconfig",
    "/var/lib/NetworkManager/secret_key",
    "/var/lib/cloud/data",
    "/var/lib/cloud/instance",
    "/var/lib/cloud/instances",
    "/var/lib/cloud/sem",
    "/var/lib/openvswitch/conf.db",
    "/var/lib/openvswitch/system-id.conf",
    "/var/lib/random-seed",
    "/var/lib/systemd/credential.secret",
    "/var/lib/systemd/random-seed",
    "/var/lib/urandom/random-seed",
    credential::KUBECONFIG,
    credential::PKI_DIR,
];

/// Each identity that the image holds.
pub fn identities(host: &Host) -> Result<Vec<PathBuf>> {
    let is_host_key =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("ssh_host_"));
    let mut paths: Vec<PathBuf> = IDENTITIES.map(PathBuf::from).into();
    paths.extend(host.list(STATE_DIR)?);
    paths.extend(host.list("/etc/ssh")?.into_iter().filter(is_host_key));
    // Usually a link to the other one, and then no identity of its own.
    let dbus_copy = Path::new("/var/lib/dbus/machine-id");
    paths.extend(matches!(host.entry(dbus_copy)?, Entry::File { .. }).then(|| dbus_copy.into()));
    paths.extend((!matches!(host.peek(MACHINE_ID).trim(), "" | "uninitialized")).then(|| MACHINE_ID.into()));
    let mut present = Vec::new();
    for path in paths {
        let is_empty = matches!(host.entry(&path), Ok(Entry::Directory { .. })) && host.list(&path)?.is_empty();
        if !is_empty && is_in_image(host, &path)? {
            present.push(path);
        }
    }
    Ok(present)
}

/// systemd keeps this link while a unit runs.
fn is_running(host: &Host, unit: &str) -> bool {
    matches!(host.entry(format!("/run/systemd/units/invocation:{unit}")), Ok(Entry::Link { .. }))
}

pub async fn perform(job: &Job) -> Result<()> {
    let host = &job.host;
    let has_credential = [credential::CLIENT_CERTIFICATE, credential::KUBECONFIG, "/etc/origin/node/node.kubeconfig"]
        .iter()
        .any(|path| host.exists(path));
    let has_service = ["kubelet.service", "origin-node.service", "atomic-openshift-node.service"]
        .iter()
        .any(|unit| is_running(host, unit));
    ensure!(
        !(has_credential && has_service),
        "this host is a running member of a cluster; take it out first with `okdctl remove`"
    );
    // It would write its certificate again. systemd would write the random seed again, when it stops that unit.
    for unit in [AGENT_UNIT, "systemd-random-seed.service"] {
        if is_running(host, unit) && job.plan(Change::new("unit", unit, "stop")) {
            job.run(systemctl("stop", unit)).await?;
        }
    }
    for path in identities(host)? {
        if path == Path::new(MACHINE_ID) { job.write_file(path, b"", None) } else { discard(job, "identity", &path) }?;
    }
    Ok(())
}
