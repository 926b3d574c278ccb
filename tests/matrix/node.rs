//! A simulated host with its agent's process, and what systemd and the power supply do to both.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use okdctl_lab::standins::machine::Machine;
use okdctl_lab::tree::walk;

use crate::cable::{Break, Cable};
use crate::kernel::{AT_NEXT_SYNC, UNSYNCED};
use crate::observer::{note, now};
use crate::process::Process;

const SHUTDOWN_TIME: Duration = Duration::from_millis(200);
const BOOT_TIME: Duration = Duration::from_secs(5);

pub struct Node {
    pub machine: Arc<Machine>,
    pub cable: Arc<Cable>,
    pub config: PathBuf,
    pub clock_offset_ms: i64,
    /// A fault keeps the host off, or the agent from starting.
    pub is_held_down: bool,
    /// The agent is to die in the middle of writing its next file.
    pub dies_at_next_sync: bool,
    agent: Option<Process>,
    /// When the shutdown or the boot that is under way ends.
    due: Option<Duration>,
}

impl Node {
    pub fn new(machine: Arc<Machine>, config: PathBuf) -> Self {
        let cable = Cable::new(machine.is_cut_off.subscribe());
        Self {
            machine,
            cable,
            config,
            clock_offset_ms: 0,
            is_held_down: false,
            dies_at_next_sync: false,
            agent: None,
            due: Some(Duration::ZERO),
        }
    }

    pub fn has_agent(&self) -> bool {
        self.agent.is_some()
    }

    /// Up, with no reboot ahead.
    pub fn is_steady(&self) -> bool {
        self.machine.is_on() && !*self.machine.reboot_is_ordered.borrow()
    }

    pub fn turn(&mut self, elapsed: Duration, wall_clock_ms: i64) {
        self.follow_power();
        if self.agent.is_none() && self.machine.is_on() && !self.is_held_down && self.config.exists() {
            let (machine, config) = (Arc::clone(&self.machine), self.config.clone());
            self.agent = Some(Process::start(async move { machine.run_agent(&config).await }));
        }
        let Some(agent) = &mut self.agent else { return };
        if self.dies_at_next_sync {
            let machine = Arc::clone(&self.machine);
            AT_NEXT_SYNC.set(Some(Box::new(move || set_root_aside(&machine))));
        }
        agent.turn(elapsed, wall_clock_ms + self.clock_offset_ms);
        if self.dies_at_next_sync && AT_NEXT_SYNC.take().is_none() {
            self.end_agent();
        } else if let Some(why) = agent.exit() {
            self.machine.state().abuses.insert(format!("the agent ended: {why}"));
            (self.agent, self.is_held_down) = (None, true);
        }
    }

    fn follow_power(&mut self) {
        if self.is_steady() || (self.is_held_down && !self.machine.is_on()) {
            return;
        }
        let wait = if self.machine.is_on() { SHUTDOWN_TIME } else { BOOT_TIME };
        if now() < *self.due.get_or_insert(now() + wait) {
            return;
        }
        self.due = None;
        if self.machine.is_on() {
            self.agent = None;
            self.machine.switch_off().unwrap();
        } else {
            note(format!("{} boots", self.machine.name));
            self.machine.boot().unwrap();
        }
    }

    /// SIGKILL.
    pub fn kill_agent(&mut self, how: Break) {
        if self.has_agent() {
            set_root_aside(&self.machine);
            self.end_agent();
        }
        let _ = self.cable.breaks.send(how);
    }

    /// Whatever the agent has done since its root was set aside, its destructors included, never happened.
    fn end_agent(&mut self) {
        (self.agent, self.dies_at_next_sync) = (None, false);
        let root = &self.machine.root.0;
        if root.exists() {
            fs::remove_dir_all(root).unwrap();
        }
        fs::rename(root.with_extension("aside"), root).unwrap();
    }

    pub fn cut_power(&mut self) {
        self.kill_agent(Break::ControllerUnaware);
        self.machine.switch_off().unwrap();
        self.due = None;
        for path in walk(&self.machine.root.0).unwrap() {
            if UNSYNCED.with_borrow_mut(|unsynced| unsynced.remove(&path.symlink_metadata().unwrap().ino())) {
                fs::remove_file(&path).and_then(|()| fs::write(&path, "")).unwrap();
            }
        }
    }
}

fn set_root_aside(machine: &Machine) {
    fs::rename(&machine.root.0, machine.root.0.with_extension("aside")).unwrap();
}
