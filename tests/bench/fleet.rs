//! One controller with thousands of simulated hosts: idle, coming back after its restart, and joining all at once.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::print_figures;
use crate::build::Profile;
use crate::network::SERVICES_IPV4;
use crate::product::CONTROLLER_PORT;
use crate::{Lab, Run, wait_for};

pub const MCS_PORT: u16 = 22625;
pub const POOL: &str = "worker";
/// Two rounds of keepalives.
const IDLE_TIME: Duration = Duration::from_secs(40);
const LISTINGS: usize = 9;

pub fn measure_idle(lab: &Lab, profile: Profile, count: usize, as_json: bool) -> Result<()> {
    start_hosts(lab, profile, count)?;
    let mut figures = Vec::new();
    // The last of them are still being stored.
    std::thread::sleep(Duration::from_secs(5));
    let before = controller_seconds(lab)?;
    std::thread::sleep(IDLE_TIME);
    figures.push(("idle_share_of_a_core", vec![(controller_seconds(lab)? - before) / IDLE_TIME.as_secs_f64()]));
    figures.push(("peak_mib", vec![controller_peak_mebibytes(lab)?]));
    let killed = Instant::now();
    lab.kill_controller()?;
    lab.start_controller()?;
    wait_until_online(lab, count)?;
    figures.push(("all_back_seconds", vec![killed.elapsed().as_secs_f64()]));
    figures.push(("peak_mib_after_restart", vec![controller_peak_mebibytes(lab)?]));
    print_figures(&format!("agents-{count}"), 1, figures, as_json);
    Ok(())
}

pub fn measure_joins(lab: &Lab, profile: Profile, count: usize, as_json: bool) -> Result<()> {
    // No kubelet listens, so the controller gets the default permissions, with which it does not probe them.
    lab.kubectl(&["delete", "clusterrolebinding", "okdctl-kubelet-probe"])?;
    let mut config = lab.worker_config()?;
    for list in ["/storage/files", "/systemd/units"] {
        let entries = config.pointer_mut(list).and_then(Value::as_array_mut).context("an empty config")?;
        entries.retain(|entry| !entry.to_string().contains("filler-"));
    }
    lab.set_pool(POOL, &config)?;
    lab.pause_node_controller()?;
    start_hosts(lab, profile, count)?;

    let mut join =
        lab.okdctl(&["join", "--profile=okd", "--ignore-preflight-errors=disk", "--max-failures=0", "-o=json"]);
    join.arg(format!("--parallel={count}")).arg(format!("--mcs-url=https://{SERVICES_IPV4}:{MCS_PORT}"));
    let (started, cpu_before, requests_before) =
        (Instant::now(), controller_seconds(lab)?, lab.requests_of_controller()?);
    let events = join.args((0..count).map(|number| format!("sim-{number}"))).outcome()?;
    let mut figures = vec![
        ("seconds", vec![started.elapsed().as_secs_f64()]),
        ("cpu_ms_a_join", vec![(controller_seconds(lab)? - cpu_before) * 1000.0 / count as f64]),
        ("requests_a_join", vec![(lab.requests_of_controller()? - requests_before) as f64 / count as f64]),
        ("peak_mib", vec![controller_peak_mebibytes(lab)?]),
    ];
    let failures: Vec<_> = events.stdout.lines().filter(|line| line.contains(r#""failure":{"#)).collect();
    ensure!(events.code == Some(0), "{} joins failed: {:?} {}", failures.len(), failures.first(), events.stderr);
    let is_ready = |node: &&Value| node["status"] == json!("Ready");
    ensure!(lab.list("nodes")?.iter().filter(is_ready).count() == count, "not every node is Ready");

    for (names, format) in
        [(["table_ms", "kubectl_over_table"], None), (["json_ms", "kubectl_over_json"], Some("-o=json"))]
    {
        let time = |program| milliseconds(lab.command(program).args(["get", "nodes"]).args(format));
        let pair = |_| time("okdctl").and_then(|ours| Ok((ours, time("kubectl")? / ours)));
        let (times, ratios) = (0..LISTINGS).map(pair).collect::<Result<(Vec<_>, Vec<_>)>>()?;
        figures.extend(names.into_iter().zip([times, ratios]));
    }
    print_figures(&format!("fleet-{count}"), 1, figures, as_json);
    Ok(())
}

fn start_hosts(lab: &Lab, profile: Profile, count: usize) -> Result<()> {
    let config = lab.path("simulated.yaml");
    fs::write(&config, lab.okdctl(&["token", "create", "--uses", &count.to_string(), "-o", "agent-config"]).run()?)?;
    lab.daemon("fleet").start(lab.command(profile.fleet_program()?).arg(count.to_string()).arg(config))?;
    wait_until_online(lab, count)
}

fn wait_until_online(lab: &Lab, count: usize) -> Result<()> {
    let (url, wanted) =
        (format!("http://127.0.0.1:{}/metrics", CONTROLLER_PORT + 1), format!("{{state=\"online\"}} {count}\n"));
    let is_complete = wait_for("every agent", || {
        let metrics = lab.curl().arg(&url).run()?;
        let has_ended = lab.daemon("fleet").has_ended();
        let online = metrics.lines().find(|line| line.contains("\"online\"")).unwrap_or_default().to_owned();
        (has_ended || metrics.contains(&wanted)).then_some(!has_ended).context(online)
    })?;
    is_complete.then_some(()).with_context(|| lab.daemon("fleet").log())
}

fn milliseconds(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    command.stdout(Stdio::null()).run()?;
    Ok(started.elapsed().as_secs_f64() * 1000.0)
}

fn controller_file(lab: &Lab, name: &str) -> Result<String> {
    let process = lab.daemon("controller").process().context("the controller has ended")?;
    Ok(fs::read_to_string(format!("/proc/{}/{name}", process.pid))?)
}

/// User and system time, which the kernel counts in hundredths.
fn controller_seconds(lab: &Lab) -> Result<f64> {
    let stat = controller_file(lab, "stat")?;
    let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
    Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

fn controller_peak_mebibytes(lab: &Lab) -> Result<f64> {
    let status = controller_file(lab, "status")?;
    let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kibibytes.context("no VmHWM")?.parse::<f64>()? / 1024.0)
}
