//! What an agent costs its host, and how soon it is at work again after a reboot.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use okdctl_proto::tls::KEEPALIVE;
use serde_json::Value;

use super::maintenance::{interval, whole_trace};
use super::turns::timed;
use crate::{Lab, Node, NodeOptions};

/// The agent's folder in `/proc`, for a shell.
const PROCESS: &str = "/proc/$(systemctl show --property=MainPID --value okdctl-agent)";
/// For what follows an agent's enrolment to end.
const SETTLING: Duration = Duration::from_secs(2);

pub fn resident_mebibytes(node: &Node) -> Result<f64> {
    let line = node.sh(&format!("grep VmRSS {PROCESS}/status"))?;
    Ok(line.split_whitespace().nth(1).context("no VmRSS")?.parse::<f64>()? / 1024.0)
}

/// From when systemd started the agent in this boot, to its first action in the join that printed `events`. A container
/// has the host's clock.
pub fn seconds_to_next_command(lab: &Lab, node: &Node, events: &str) -> Result<f64> {
    let boot_id = node.boot_id()?;
    let is_of_this_boot = |span: &&Value| {
        span["tags"].as_array().into_iter().flatten().any(|tag| tag["key"] == "boot_id" && tag["value"] == boot_id)
    };
    let spans = whole_trace(lab, events, 1)?;
    let (command, _) =
        spans.iter().filter(is_of_this_boot).filter_map(interval).min().context("no action in this boot")?;
    Ok((command as f64 - start_time(node)?) / 1e6)
}

/// Of a connected agent that is asked nothing, over two keepalives.
pub fn idle_cpu_ms_per_minute(lab: &Lab) -> Result<f64> {
    let node = lab.add_node("idle", NodeOptions::default())?;
    std::thread::sleep(SETTLING);
    let before = nanoseconds_by_thread(&node)?;
    let (seconds, after) = timed(|| {
        std::thread::sleep(2 * KEEPALIVE);
        nanoseconds_by_thread(&node)
    })?;
    node.wait_for_agent("online")?;
    lab.reset()?;
    let nanoseconds: f64 = after.iter().map(|(thread, spent)| spent - before.get(thread).unwrap_or(&0.0)).sum();
    Ok(nanoseconds / 1e6 / (seconds / 60.0))
}

/// From the scheduler, because the ticks in `stat` are too coarse.
fn nanoseconds_by_thread(node: &Node) -> Result<HashMap<String, f64>> {
    let lines = node.sh(&format!("grep --with-filename --only-matching '^[0-9]*' {PROCESS}/task/*/schedstat"))?;
    let threads = lines.lines().filter_map(|line| line.split_once(':'));
    threads.map(|(thread, spent)| Ok((thread.into(), spent.parse()?))).collect()
}

/// In microseconds. From the bus, because `systemctl show` rounds it to seconds.
fn start_time(node: &Node) -> Result<f64> {
    let answer = node.sh("busctl get-property org.freedesktop.systemd1 \
        /org/freedesktop/systemd1/unit/okdctl_2dagent_2eservice org.freedesktop.systemd1.Service ExecMainStartTimestamp")?;
    Ok(answer.trim_start_matches("t ").parse()?)
}
