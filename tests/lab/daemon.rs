//! Background processes that outlive the command that started them.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::process::last_lines;
use crate::{Lab, wait_for};

/// A live process, as `/proc` shows it.
pub struct Process {
    pub pid: i32,
    pub name: String,
    parent: i32,
    /// Tells it from a later process with the same ID.
    started: String,
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (head, tail) = stat.rsplit_once(") ")?;
        let fields: Vec<_> = tail.split(' ').collect();
        let (name, parent) = (head.split_once('(')?.1.into(), fields.get(1)?.parse().ok()?);
        // A zombie's other threads may still hold its sockets and files.
        let ended = fields.first() == Some(&"Z") && fields.get(17) == Some(&"1");
        (!ended).then_some(Self { pid, name, parent, started: (*fields.get(19)?).into() })
    }

    pub fn child_named(&self, name: &str) -> Option<Self> {
        let pids = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter_map(Self::read).find(|process| process.parent == self.pid && process.name == name)
    }

    pub fn signal(&self, signal: Signal) {
        // It may have ended just now, which serves as well.
        let _ = kill(Pid::from_raw(self.pid), signal);
    }
}

/// A process of the lab, known by a PID file and a log.
pub struct Daemon {
    name: String,
    pid_file: PathBuf,
    pub log_file: PathBuf,
}

impl Lab {
    pub fn daemon(&self, name: &str) -> Daemon {
        let (pid_file, log_file) = (self.path(format!("pids/{name}")), self.path(format!("logs/{name}.log")));
        Daemon { name: name.into(), pid_file, log_file }
    }
}

impl Daemon {
    pub fn start(&self, command: &mut Command) -> Result<()> {
        self.start_with_input(command.stdin(Stdio::null())).map(drop)
    }

    pub(crate) fn start_with_input(&self, command: &mut Command) -> Result<Option<ChildStdin>> {
        ensure!(self.process().is_none(), "{} is running already", self.name);
        let log = File::options().create(true).append(true).open(&self.log_file)?;
        // Its own process group keeps the terminal's Ctrl-C from it.
        command.process_group(0).current_dir("/").stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("starting {}", self.name))?;
        let process = Process::read(child.id().try_into()?).with_context(|| self.obituary())?;
        fs::write(&self.pid_file, format!("{} {}", process.pid, process.started))?;
        let input = child.stdin.take();
        std::thread::spawn(move || child.wait());
        Ok(input)
    }

    pub fn process(&self) -> Option<Process> {
        let recorded = fs::read_to_string(&self.pid_file).ok()?;
        let (pid, started) = recorded.split_once(' ')?;
        Process::read(pid.parse().ok()?).filter(|process| process.started == started)
    }

    pub fn has_ended(&self) -> bool {
        fs::metadata(&self.pid_file).is_ok_and(|file| file.len() > 0) && self.process().is_none()
    }

    /// Waits for `probe` to succeed, and fails at once if the process ends first.
    pub fn wait_until<T>(&self, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let ready = wait_for(&self.name, || self.process().map(|_| probe()).transpose());
        ready.with_context(|| last_lines(&self.log(), 20))?.with_context(|| self.obituary())
    }

    pub fn wait_for_exit(&self) -> Result<()> {
        wait_for(&format!("{} to end", self.name), || self.process().is_none().then_some(()).context("it still runs"))
    }

    pub fn kill(&self) -> Result<()> {
        if let Some(process) = self.process() {
            process.signal(Signal::SIGKILL);
        }
        self.wait_for_exit()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log_file).unwrap_or_default())
    }

    fn obituary(&self) -> String {
        format!("{} has ended:\n{}", self.name, last_lines(&self.log(), 20))
    }
}
