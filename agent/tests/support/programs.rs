//! Stands in for every program. No process is ever started.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
};

use futures::{
    FutureExt,
    stream::{self, BoxStream, StreamExt},
};
use okdctl_agent::host::{ProcessEvent, Program, Runner};

use super::Root;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Unit {
    pub enabled: bool,
    pub running: bool,
}

pub struct Programs {
    root: Arc<Root>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: Vec<String>,
    /// By the start of a command line: the exit code, and the output.
    answers: BTreeMap<String, (i32, String)>,
    units: BTreeMap<String, Unit>,
}

impl Programs {
    pub(super) fn new(root: Arc<Root>) -> Self {
        Self { root, state: Mutex::default() }
    }

    /// Command lines that start so have no effect, and end so. A failure's output goes to standard error.
    pub fn answer(&self, start: &str, code: i32, output: &str) {
        self.state.lock().unwrap().answers.insert(start.into(), (code, output.into()));
    }

    pub fn install_unit(&self, name: &str, unit: Unit) {
        self.state.lock().unwrap().units.insert(name.into(), unit);
    }

    /// Every command line so far, other than systemd's being asked for a state.
    pub fn orders(&self) -> Vec<String> {
        self.state.lock().unwrap().calls.iter().filter(|call| !call.starts_with("systemctl show")).cloned().collect()
    }

    /// Has the real program's effect on the root, and returns its output. `None` for a program that is not modelled.
    fn imitate(&self, units: &mut BTreeMap<String, Unit>, words: &[&str]) -> Option<String> {
        match words {
            ["systemctl", "show", _, "--", names @ ..] => {
                return Some(names.iter().map(|name| describe(units.get(*name))).collect::<Vec<_>>().join("\n"));
            }
            ["systemctl", verb @ ("enable" | "disable"), "--", name] => {
                units.get_mut(*name)?.enabled = *verb == "enable"
            }
            ["systemctl", verb @ ("start" | "restart" | "stop"), "--", name] => {
                units.get_mut(*name)?.running = *verb != "stop"
            }
            ["systemctl", "daemon-reload" | "reboot"] => {}
            // A device's signature is kept as blkid would print it.
            ["mkfs.xfs", "-L", label, device] => {
                self.root.write(device, &format!("LABEL={label}\nUUID=77\nTYPE=xfs\n"))
            }
            ["blkid", .., device] => {
                return self.root.read(device).map(|held| if held.contains("TYPE=") { held } else { String::new() });
            }
            ["mount", _] => {}
            ["swapoff", "--all"] => self.root.write("/proc/swaps", "Filename Type Size Used Priority\n"),
            ["setsebool", "-P", settings @ ..] => {
                let store = "/var/lib/selinux/targeted/active/booleans.local";
                for setting in settings {
                    let (name, value) = setting.split_once('=')?;
                    self.root.write(&format!("/sys/fs/selinux/booleans/{name}"), &format!("{value} {value}"));
                    self.root.write(store, &format!("{}{setting}\n", self.root.read(store).unwrap_or_default()));
                }
            }
            _ => return None,
        }
        Some(String::new())
    }
}

fn describe(unit: Option<&Unit>) -> String {
    let Some(unit) = unit else { return "LoadState=not-found\nUnitFileState=\nActiveState=inactive\n".into() };
    let (enabled, active) =
        (if unit.enabled { "enabled" } else { "disabled" }, if unit.running { "active" } else { "inactive" });
    format!("LoadState=loaded\nUnitFileState={enabled}\nActiveState={active}\n")
}

impl Runner for Programs {
    fn spawn(&self, program: &Program) -> io::Result<BoxStream<'static, ProcessEvent>> {
        let words: Vec<_> = [&program.name].into_iter().chain(&program.arguments).map(String::as_str).collect();
        let (line, mut state) = (words.join(" "), self.state.lock().unwrap());
        state.calls.push(line.clone());
        let (code, output) = match state.answers.iter().rfind(|(start, _)| line.starts_with(*start)) {
            Some((_, answer)) => answer.clone(),
            None => (0, self.imitate(&mut state.units, &words).ok_or(io::ErrorKind::NotFound)?),
        };
        // So blkid says that it found nothing.
        let code = if program.name == "blkid" && output.is_empty() { 2 } else { code };
        let stream = if code == 0 { ProcessEvent::Stdout } else { ProcessEvent::Stderr };
        let events: Vec<_> = output.lines().map(String::from).map(stream).chain([ProcessEvent::Exit(code)]).collect();
        // A real program's output is never all there at once.
        Ok(stream::iter(events).then(|event| tokio::task::yield_now().map(|()| event)).boxed())
    }
}
