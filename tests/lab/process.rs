//! Running programs, and waiting for things.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

/// Long enough for an emulated machine on a busy host. It only bounds a hang; nothing is asserted about time.
const PATIENCE: Duration = Duration::from_secs(240);

/// How a program ended.
#[derive(Debug)]
pub struct Outcome {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Both streams.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

pub trait Run {
    /// Runs to the end, whatever the exit code.
    fn outcome(&mut self) -> Result<Outcome>;
    /// Returns standard output less its trailing white space. A failure carries the program's last lines.
    fn run(&mut self) -> Result<String>;
    /// Like [`Run::run`], feeding it `input`.
    fn run_with(&mut self, input: impl AsRef<[u8]>) -> Result<String>;
}

impl Run for Command {
    fn outcome(&mut self) -> Result<Outcome> {
        let output = self.output().with_context(|| format!("starting {}", describe(self)))?;
        let text = String::from_utf8_lossy_owned;
        Ok(Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) })
    }

    fn run(&mut self) -> Result<String> {
        let outcome = self.outcome()?;
        ensure!(outcome.code == Some(0), "{} failed:\n{}", describe(self), last_lines(&outcome.text(), 40));
        Ok(outcome.stdout.trim_end().to_owned())
    }

    fn run_with(&mut self, input: impl AsRef<[u8]>) -> Result<String> {
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_ref())?;
        file.rewind()?;
        self.stdin(Stdio::from(file)).run()
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}

pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// Calls `probe` until it succeeds. Gives up after four minutes, with its last error.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match probe() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > PATIENCE => return Err(error.context(format!("waiting for {what}"))),
            Err(_) => {
                std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_secs(1)))
            }
        }
    }
}

/// Maps every item on a thread of its own.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Set when [`become_root`] has started this program again.
pub const AFTER_SUDO: &str = "OKDCTL_LAB_AFTER_SUDO";

/// Replaces this program with itself under sudo, unless it is root already.
pub fn become_root() -> Result<()> {
    if nix::unistd::geteuid().is_root() {
        return Ok(());
    }
    let error = Command::new("sudo")
        .args(["--preserve-env", "env", &format!("{AFTER_SUDO}=1")])
        .arg(format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()))
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .exec();
    bail!("the lab needs root, and sudo did not start: {error}")
}
