//! Times a standby's takeover, with ten agents: after SIGKILL, and after a silence such as a power cut leaves.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::print_figures;
use crate::{Lab, NodeOptions, wait_for};

const AGENTS: usize = 10;
/// The controller's default.
const TAKEOVER_AFTER: &str = "4s";

pub fn measure(lab: &Lab, rounds: u8, as_json: bool) -> Result<()> {
    let pair = lab.start_pair(TAKEOVER_AFTER)?;
    let names: Vec<_> = (1..=AGENTS).map(|number| format!("taken-{number}")).collect();
    lab.add_nodes(&names, NodeOptions::default())?;
    let mut active = 0;
    let mut take_over = |signal| -> Result<[f64; 2]> {
        let process = pair.member(active).process().context("the active controller has ended")?;
        let started = Instant::now();
        process.signal(signal);
        pair.wait_for(1 - active, "ok")?;
        let serving = started.elapsed().as_secs_f64();
        wait_for("every agent to be back", || {
            let online = lab.list("nodes")?.iter().filter(|node| node["agent"] == "online").count();
            ensure!(online == AGENTS, "{online} are online");
            Ok(())
        })?;
        let back = started.elapsed().as_secs_f64();
        eprintln!("takeover, {signal}: serving after {serving:.2} s, every agent back after {back:.2} s");
        pair.member(active).kill()?;
        pair.start(active, "standby")?;
        active = 1 - active;
        Ok([serving, back])
    };
    let cli = lab.okdctl(&["join", "--parallel=10"]).args(&names).stdout(Stdio::piped()).spawn()?;
    let joining = during_joins(cli, || take_over(Signal::SIGKILL))?;
    let (mut killed, mut silent) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        killed.push(take_over(Signal::SIGKILL)?);
        silent.push(take_over(Signal::SIGSTOP)?);
    }
    for (case, samples) in [("takeover-joins", vec![joining]), ("takeover", killed), ("takeover-silent", silent)] {
        let column = |index: usize| samples.iter().map(|sample| sample[index]).collect();
        print_figures(case, samples.len().try_into()?, [("serving", column(0)), ("agents_back", column(1))], as_json);
    }
    drop(pair);
    lab.reset()
}

/// Runs `blow` once the joins are pulling their image, and sees them to their end.
fn during_joins<T>(mut cli: Child, blow: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut lines = BufReader::new(cli.stdout.take().context("no output")?).lines().map_while(Result::ok);
    lines.find(|line| line.contains("pull")).context("no join came to its pull")?;
    let result = blow()?;
    let last = lines.last();
    ensure!(cli.wait()?.success(), "the joins failed: {last:?}");
    Ok(result)
}
