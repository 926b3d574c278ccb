//! Times a join of fresh nodes: by okdctl, by the bare commands and by Ansible.

use anyhow::{Result, ensure};

use super::agent_cost::{idle_cpu_ms_per_minute, resident_mebibytes, seconds_to_next_command};
use super::playbooks::{Playbooks, add_stubs};
use super::print_figures;
use super::turns::{ratios, take_turns, timed};
use crate::node::Agent;
use crate::process::in_parallel;
use crate::{Lab, Node, NodeOptions, Run, checkout};

#[derive(Clone, Copy, Debug)]
enum Side {
    Floor,
    Okdctl,
    Ansible,
    /// okdctl's join after `--stage`.
    Staged,
}

/// What okdctl's turns yield beside their time.
#[derive(Default)]
struct Details {
    check: Vec<f64>,
    agent_memory: Vec<f64>,
    agent_resume: Vec<f64>,
}

pub fn measure(lab: &Lab, playbooks: &Playbooks, count: usize, rounds: u8, as_json: bool) -> Result<()> {
    let (case, mut details) = (format!("join-{count}"), Details::default());
    // If a new lab is slow at first, that counts against okdctl.
    let mut sides = vec![Side::Okdctl, Side::Floor, Side::Ansible];
    sides.extend((count == 1).then_some(Side::Staged));
    let seconds = take_turns(&case, rounds, &sides, |side, round| {
        let names: Vec<_> =
            (1..=count).map(|number| format!("{side:?}-{count}-{round}-{number}").to_lowercase()).collect();
        let nodes = lab.add_nodes(&names, side.machine())?;
        let seconds = match side {
            Side::Floor => timed(|| join_by_script(lab, &nodes))?.0,
            Side::Okdctl => join_by_okdctl(lab, &nodes, &mut details)?,
            Side::Ansible => playbooks.join(&nodes)?.time()?,
            Side::Staged => {
                lab.okdctl(&["join", "--stage"]).args(&names).run()?;
                timed(|| lab.okdctl(&["join"]).args(&names).run())?.0
            }
        };
        in_parallel(&nodes, verify)?;
        lab.reset()?;
        Ok(seconds)
    })?;

    let [okdctl, floor, ansible] = [0, 1, 2].map(|side| &seconds[side]);
    let mut figures = vec![
        ("okdctl", okdctl.clone()),
        ("floor", floor.clone()),
        ("ansible", ansible.clone()),
        ("ratio", ratios(okdctl, floor)),
        ("speedup", ratios(ansible, okdctl)),
        ("check_share", ratios(&details.check, okdctl)),
        ("agent_rss_mib", details.agent_memory),
    ];
    if let Some(staged) = seconds.get(3) {
        figures.extend([
            ("staged", staged.clone()),
            ("staged_speedup", ratios(ansible, staged)),
            ("agent_resume", details.agent_resume.clone()),
            ("agent_resume_share", ratios(&details.agent_resume, okdctl)),
            ("agent_idle_cpu_ms_per_min", vec![idle_cpu_ms_per_minute(lab)?]),
        ]);
    }
    print_figures(&case, rounds, figures, as_json);
    Ok(())
}

impl Side {
    /// Each side's machines have what it needs to reach them, and no more.
    fn machine(self) -> NodeOptions<'static> {
        match self {
            Self::Okdctl | Self::Staged => NodeOptions::default(),
            Self::Floor => NodeOptions { agent: Agent::Absent, ..Default::default() },
            Self::Ansible => {
                NodeOptions { agent: Agent::Absent, ssh: true, edit: Some(&add_stubs), ..Default::default() }
            }
        }
    }
}

/// Joins nodes without okdctl.
pub fn join_by_script(lab: &Lab, nodes: &[Node]) -> Result<()> {
    let (script, image, ca) = (checkout("tests/bench/floor.sh"), lab.images()?.mcd, lab.certificate_file("root-ca"));
    in_parallel(nodes, |node| lab.command(&script).args([node.name(), &image]).arg(&ca).run()).map(drop)
}

fn join_by_okdctl(lab: &Lab, nodes: &[Node], details: &mut Details) -> Result<f64> {
    let okdctl = |arguments: &[&str]| timed(|| lab.okdctl(arguments).args(nodes.iter().map(Node::name)).run());
    details.agent_memory.extend(in_parallel(nodes, resident_mebibytes)?);
    details.check.push(okdctl(&["check"])?.0);
    let (seconds, events) = okdctl(&["join", "-o", "json"])?;
    if let [node] = nodes {
        details.agent_resume.push(seconds_to_next_command(lab, node, &events)?);
    }
    Ok(seconds)
}

fn verify(node: &Node) -> Result<()> {
    node.ensure_joined()?;
    ensure!(node.boots()?.len() == 2, "{} was not rebooted exactly once", node.name());
    Ok(())
}
