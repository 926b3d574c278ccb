//! The faults, and what each may fairly do to an operation.

use std::time::Duration;

use anyhow::Result;
use okdctl_lab::standins::machine::NODES;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::cable::Break;
use crate::cluster::Health;
use crate::kernel::set_full;
use crate::objects::Objects;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Fault {
    KillController,
    KillAgent,
    CutPower,
    Partition,
    HalfOpen,
    RestartApi,
    ExpireWatch,
    Answer429,
    Answer500,
    FillNodeDisk,
    FillControllerDisk,
    HangPodman,
    StepClock,
    DeleteNode,
    StopCollector,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Length {
    Moment,
    /// Past the keepalives, and the time for which a Node still reads Ready.
    Minute,
    /// Until the operation has ended, or is overdue.
    Lasting,
}

impl Length {
    pub fn duration(self) -> Duration {
        match self {
            Self::Moment => Duration::from_secs(2),
            Self::Minute => Duration::from_secs(50),
            Self::Lasting => 4 * crate::scenario::TIMEOUT,
        }
    }
}

const AWAY: &[&str] = &["agent", "host is off"];

impl Fault {
    /// A failure has to name its cause by one of these. With none, the operation has to succeed.
    pub fn excuses(self, length: Length, step: &str) -> &'static [&'static str] {
        let is_lasting = length == Length::Lasting;
        // A check reports what it finds, and does not wait long for it to pass.
        let is_checked = step == "check";
        match self {
            Self::KillAgent | Self::CutPower if is_lasting => AWAY,
            Self::Partition if is_lasting || (length == Length::Minute) => {
                &["agent", "host is off", "i/o timeout", "no answer", "cannot reach the kubelet"]
            }
            Self::RestartApi if is_lasting || is_checked => &["API server", "fault at"],
            Self::Answer429 if is_lasting || is_checked => &["429"],
            Self::Answer500 if is_lasting || is_checked => &["500"],
            Self::FillNodeDisk => &["o space left", "0.0 GiB free"],
            Self::FillControllerDisk => &["disk is full"],
            Self::HangPodman if is_lasting => &["podman", "machine-config-daemon did not end"],
            Self::StepClock if is_lasting || is_checked => &["clock"],
            Self::DeleteNode => &["was deleted", "not a node"],
            _ => &[],
        }
    }

    pub fn begin(self, world: &mut World, dice: &mut StdRng) {
        let node = &mut world.nodes[0];
        match self {
            Self::KillController => world.kill_controller(),
            Self::KillAgent => {
                node.kill_agent(Break::Closed);
                node.is_held_down = true;
            }
            Self::CutPower => {
                node.cut_power();
                node.is_held_down = true;
            }
            Self::Partition => drop(node.machine.is_cut_off.send_replace(true)),
            Self::HalfOpen => {
                drop(node.cable.breaks.send(*[Break::ControllerUnaware, Break::AgentUnaware].choose(dice).unwrap()))
            }
            Self::RestartApi => drop(world.cluster.health.send_replace(Health::Down)),
            Self::ExpireWatch if dice.random() => world.cluster.change(Objects::compact),
            Self::ExpireWatch => world.cluster.change(|objects| objects.stalls += 1),
            Self::Answer429 => drop(world.cluster.health.send_replace(Health::Refusing(429))),
            Self::Answer500 => drop(
                world.cluster.health.send_replace(*[Health::Refusing(500), Health::Forgetful].choose(dice).unwrap()),
            ),
            Self::FillNodeDisk => set_full(&node.machine.root.0, true),
            Self::FillControllerDisk => set_full(&world.state_dir(), true),
            Self::HangPodman => drop(node.machine.podman_hangs.send_replace(true)),
            Self::StepClock => {
                let clock =
                    if dice.random() { &mut node.clock_offset_ms } else { &mut world.controller_clock_offset_ms };
                *clock = [-72, -2, 2, 72].choose(dice).unwrap() * 3_600_000;
            }
            Self::DeleteNode => {
                let path = format!("{NODES}/{}", node.machine.name);
                world.cluster.change(|objects| objects.delete(&path, &serde_json::Value::Null));
            }
            Self::StopCollector => drop(world.collector_is_stopped.send_replace(true)),
        }
    }

    pub fn end(self, world: &mut World) -> Result<()> {
        match self {
            Self::KillController => world.start_controller(false)?,
            // A restarted server has only the present in its cache.
            Self::RestartApi => world.cluster.change(Objects::compact),
            _ => {}
        }
        world.cluster.health.send_replace(Health::Up);
        world.collector_is_stopped.send_replace(false);
        world.controller_clock_offset_ms = 0;
        set_full(&world.state_dir(), false);
        let node = &mut world.nodes[0];
        (node.is_held_down, node.clock_offset_ms) = (false, 0);
        node.machine.is_cut_off.send_replace(false);
        node.machine.podman_hangs.send_replace(false);
        set_full(&node.machine.root.0, false);
        Ok(())
    }
}
