//! Times a rolling upgrade, one node at a time: by okdctl and by Ansible, on the same nodes.

use anyhow::{Result, ensure};

use super::maintenance::{desire_new_config, start_pod};
use super::playbooks::{Playbooks, add_stubs};
use super::print_figures;
use super::turns::{ratios, take_turns, timed};
use crate::process::in_parallel;
use crate::{Lab, Node, NodeOptions, Run, wait_for};

#[derive(Clone, Copy, Debug)]
enum Side {
    Okdctl,
    Ansible,
}

pub fn measure(lab: &Lab, playbooks: &Playbooks, count: usize, rounds: u8, as_json: bool) -> Result<()> {
    let case = format!("upgrade-{count}");
    let names: Vec<_> = (1..=count).map(|number| format!("rolled-{number}")).collect();
    let nodes = lab.add_nodes(&names, NodeOptions { ssh: true, edit: Some(&add_stubs), ..Default::default() })?;
    lab.okdctl(&["join"]).args(&names).run()?;
    let mut boots = 2;
    let seconds = take_turns(&case, rounds, &[Side::Okdctl, Side::Ansible], |side, round| {
        let mark = format!("{side:?} {round}");
        in_parallel(&nodes, |node| start_pod(lab, node))?;
        desire_new_config(lab, &mark)?;
        let seconds = match side {
            Side::Okdctl => timed(|| lab.okdctl(&["upgrade", "--max-unavailable=1", "--force"]).args(&names).run())?.0,
            Side::Ansible => playbooks.upgrade(&nodes)?.time()?,
        };
        boots += 1;
        in_parallel(&nodes, |node| verify(node, &mark, boots))?;
        ensure!(lab.kubectl(&["get", "pods", "--output=name"])?.is_empty(), "a pod was not evicted");
        Ok(seconds)
    })?;

    let [okdctl, ansible] = [0, 1].map(|side| seconds[side].clone());
    let speedup = ratios(&ansible, &okdctl);
    print_figures(&case, rounds, [("okdctl", okdctl), ("ansible", ansible), ("speedup", speedup)], as_json);
    lab.reset()
}

fn verify(node: &Node, mark: &str, boots: usize) -> Result<()> {
    let name = node.name();
    ensure!(node.sh("cat /etc/upgraded")? == mark, "{name} does not have the new config");
    ensure!(node.boots()?.len() == boots, "{name} was not rebooted exactly once");
    ensure!(node.object()?["spec"]["unschedulable"] != true, "{name} is still cordoned");
    // A playbook may have taken the Ready of the earlier boot for this one's. The wait is not held against it.
    wait_for("the node to be Ready in this boot", || node.ensure_joined())
}
