//! Gathers what the preflight checks judge. It changes nothing.

use anyhow::Result;
use futures::future::join_all;
use okdctl_proto::{
    names::Word,
    v1::{Survey, SurveyHost},
};

use super::{credential, mcd, packages, parse_all, swap, sysctl};
use crate::{
    facts,
    host::{Host, Program},
    job::Job,
};

const KUBELET_PORT: u16 = 10250;
const TRACES_OF_A_CLUSTER: [&str; 6] = [
    credential::CLIENT_CERTIFICATE,
    credential::KUBECONFIG,
    "/etc/kubernetes/kubeconfig",
    "/etc/kubernetes/admin.conf",
    mcd::CURRENT_CONFIG,
    "/var/lib/etcd/member",
];

pub async fn perform(job: &Job, request: &SurveyHost) -> Result<Survey> {
    let host = &job.host;
    let programs: Vec<Word> = parse_all(&request.programs)?;
    let versions = join_all(programs.iter().filter(|name| host.has_program(name)).map(|name| version(host, name)));
    let (versions, missing) = tokio::join!(versions, packages::missing(host, &request.packages));
    let missing = missing?;
    let (mut installable_packages, mut unavailable_packages) = (Vec::new(), Vec::new());
    for (package, is_offered) in missing.iter().zip(packages::on_offer(host, &missing).await?) {
        if is_offered { &mut installable_packages } else { &mut unavailable_packages }.push(package.to_string());
    }
    Ok(Survey {
        static_hostname: static_hostname(host),
        fips: host.peek("/proc/sys/crypto/fips_enabled").trim() == "1",
        cgroup_v2: host.exists("/sys/fs/cgroup/cgroup.controllers"),
        available_memory_bytes: facts::memory().map_or(0, |system| system.available_memory()),
        swap_used_bytes: swap::active(host).iter().map(|area| area.used_bytes).sum(),
        free_disk_bytes: host.free_bytes("/var/lib/containers")?,
        foreign_swap: swap::foreign_sources(host)?,
        sysctl_overrides: sysctl::overrides(host, &request.sysctls)?,
        kubelet_port_busy: is_listening(host, KUBELET_PORT),
        leftovers: TRACES_OF_A_CLUSTER.into_iter().filter(|path| host.exists(path)).map(String::from).collect(),
        programs: versions.into_iter().collect(),
        installable_packages,
        unavailable_packages,
        ostree_booted: host.exists("/run/ostree-booted"),
        ostree_live: host.exists("/run/ostree-live"),
        missing_tools: request.tools.iter().filter(|tool| !host.has_program(tool)).cloned().collect(),
        agent_path: std::env::current_exe()?.display().to_string(),
    })
}

/// A program that does not run is one check's finding, and must not hide the others'.
async fn version(host: &Host, program: &Word) -> (String, String) {
    let output = host.run(Program::new(program, ["--version"])).await.unwrap_or_else(|error| error.to_string());
    (program.to_string(), output.lines().next().unwrap_or_default().into())
}

fn static_hostname(host: &Host) -> String {
    let file = host.peek("/etc/hostname");
    let name = file.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    // Installers write localhost to mean that DHCP decides.
    name.filter(|name| !matches!(*name, "localhost" | "localhost.localdomain")).unwrap_or_default().into()
}

fn is_listening(host: &Host, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let sockets = host.peek("/proc/net/tcp") + &host.peek("/proc/net/tcp6");
    sockets.lines().any(|line| {
        matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, local, _, LISTEN, ..] if local.ends_with(&format!(":{port:04X}")))
    })
}
