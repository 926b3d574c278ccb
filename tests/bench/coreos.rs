//! Times the join of one CoreOS node in the server model: by okdctl, after `--stage`, and by upstream's sequence.

use anyhow::{Result, ensure};

use super::print_figures;
use super::turns::{ratios, take_turns, timed};
use super::upstream::join_as_upstream;
use crate::node::Agent;
use crate::{Lab, NodeOptions, Run};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Okdctl,
    Upstream,
    Staged,
}

pub fn measure(lab: &Lab, rounds: u8, as_json: bool) -> Result<()> {
    let (mut firmware_reboots, mut staged_registry_bytes) = (Vec::new(), Vec::new());
    let seconds = take_turns("coreos-1", rounds, &[Side::Okdctl, Side::Upstream, Side::Staged], |side, round| {
        let name = format!("{side:?}-{round}").to_lowercase();
        let agent = if side == Side::Upstream { Agent::Absent } else { Agent::Online };
        let node = lab.add_node(&name, NodeOptions { coreos: true, agent, ..Default::default() })?;
        if side == Side::Staged {
            lab.okdctl(&["join", "--stage", &name]).run()?;
        }
        let initial_bytes = lab.count_registry_bytes()?;
        let (seconds, ()) = timed(|| match side {
            Side::Upstream => join_as_upstream(lab, &node),
            Side::Okdctl | Side::Staged => lab.okdctl(&["join", &name]).run().map(drop),
        })?;
        node.ensure_joined()?;
        node.ensure_validated()?;
        let reboot_count = node.count_firmware_reboots();
        match side {
            Side::Upstream => {
                ensure!(reboot_count == 1, "upstream's sequence rebooted {reboot_count} times, expected 1")
            }
            Side::Okdctl | Side::Staged => firmware_reboots.push(reboot_count as f64),
        }
        if side == Side::Staged {
            staged_registry_bytes.push((lab.count_registry_bytes()? - initial_bytes) as f64);
        }
        lab.reset()?;
        Ok(seconds)
    })?;

    let [okdctl, upstream, staged] = [0, 1, 2].map(|side| &seconds[side]);
    let figures = [
        ("upstream", upstream.clone()),
        ("okdctl", okdctl.clone()),
        ("staged", staged.clone()),
        ("ratio", ratios(okdctl, upstream)),
        ("staged_speedup", ratios(upstream, staged)),
        ("firmware_reboots", firmware_reboots),
        ("staged_registry_bytes", staged_registry_bytes),
    ];
    print_figures("coreos-1", rounds, figures, as_json);
    Ok(())
}
