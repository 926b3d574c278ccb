//! Programs, run without a shell.

use std::{collections::VecDeque, fmt, io, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use futures::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use okdctl_proto::{limits::LINE_BYTES, text::Redactor, v1::fault::Kind};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_stream::wrappers::ReceiverStream;
use tracing::Instrument;

use super::Host;
use crate::fault::KnownFault;

const TAIL_LINES: usize = 20;
const MOST_CAPTURED_BYTES: usize = 1 << 20;
/// How long the output of a script that has ended is still shown.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub struct Program {
    pub name: String,
    pub arguments: Vec<String>,
    /// May hold a proxy's password, so it is never shown.
    pub environment: Vec<(String, String)>,
    /// A site's script. What it starts is killed with it, and is not waited for once the script has ended.
    pub is_script: bool,
}

impl Program {
    pub fn new(name: &str, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { name: name.into(), ..Self::default() }.with(arguments)
    }

    pub fn with(mut self, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.to_string()));
        self
    }
}

/// The name and the subcommand: enough to tell which call is meant.
impl fmt::Display for Program {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.arguments.first().filter(|first| !first.starts_with('-')) {
            Some(subcommand) => write!(out, "{} {subcommand}", self.name),
            None => out.write_str(&self.name),
        }
    }
}

#[derive(Debug)]
pub enum ProcessEvent {
    Stdout(String),
    Stderr(String),
    /// As a shell gives it: 128 plus the signal for a program that was killed.
    Exit(i32),
}

pub trait Runner: Send + Sync {
    /// The stream ends with `Exit`. Dropping it kills the program.
    fn spawn(&self, program: &Program) -> io::Result<BoxStream<'static, ProcessEvent>>;
}

pub struct SystemRunner;

impl Runner for SystemRunner {
    fn spawn(&self, program: &Program) -> io::Result<BoxStream<'static, ProcessEvent>> {
        let mut command = tokio::process::Command::new(&program.name);
        if program.is_script {
            command.process_group(0);
        }
        let mut child = command
            .args(&program.arguments)
            .envs(program.environment.iter().cloned())
            .env("LC_ALL", "C.UTF-8")
            // Or podman would report to systemd in the agent's name.
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let stdout = stream::iter(child.stdout.take()).flat_map(lines).map(ProcessEvent::Stdout);
        let stderr = stream::iter(child.stderr.take()).flat_map(lines).map(ProcessEvent::Stderr);
        let (is_script, id) = (program.is_script, child.id().and_then(|id| id.try_into().ok()));
        let mut group = KillsGroup(id.filter(|_| is_script).map(Pid::from_raw));
        let exit = async move {
            let status = child.wait().await.ok();
            group.spare();
            status.and_then(|end| end.code().or(end.signal().map(|signal| 128 + signal))).unwrap_or(-1)
        }
        .shared();
        let mut output = stream::select(stdout, stderr).boxed();
        if is_script {
            // Read to its end even when nobody listens: a closed pipe would kill what the script left running.
            let (sender, receiver) = tokio::sync::mpsc::channel(1);
            tokio::spawn(async move {
                while let Some(line) = output.next().await {
                    let _ = sender.send(line).await;
                }
            });
            let enough = exit.clone().then(|_| tokio::time::sleep(LAST_OUTPUT));
            output = ReceiverStream::new(receiver).take_until(enough).boxed();
        }
        Ok(output.chain(stream::once(exit).map(ProcessEvent::Exit)).boxed())
    }
}

struct KillsGroup(Option<Pid>);

impl KillsGroup {
    fn spare(&mut self) {
        self.0 = None;
    }
}

impl Drop for KillsGroup {
    fn drop(&mut self) {
        // It fails only if all have ended.
        let _ = self.0.map(|group| killpg(group, Signal::SIGKILL));
    }
}

pub(super) struct Chroot(pub std::path::PathBuf);

impl Runner for Chroot {
    fn spawn(&self, program: &Program) -> io::Result<BoxStream<'static, ProcessEvent>> {
        let inside = Program::new("chroot", [self.0.display()]).with([&program.name]).with(&program.arguments);
        SystemRunner.spawn(&Program { environment: program.environment.clone(), ..inside })
    }
}

fn lines(pipe: impl AsyncRead + Unpin) -> impl Stream<Item = String> {
    stream::unfold(BufReader::new(pipe), async |mut reader| {
        let (mut line, mut cut_off) = (Vec::new(), Vec::new());
        let mut length = (&mut reader).take(LINE_BYTES as u64).read_until(b'\n', &mut line).await.ok()?;
        while length == LINE_BYTES && !line.ends_with(b"\n") && !cut_off.ends_with(b"\n") {
            cut_off.clear();
            length = (&mut reader).take(LINE_BYTES as u64).read_until(b'\n', &mut cut_off).await.ok()?;
        }
        (!line.is_empty()).then(|| (String::from_utf8_lossy(&line).trim_end_matches(['\n', '\r']).into(), reader))
    })
}

pub struct Finished {
    program: String,
    pub code: i32,
    pub stdout: String,
    /// The last lines of both outputs, with secrets hidden.
    pub tail: Vec<String>,
}

impl Finished {
    /// The standard output of a program that succeeded.
    pub fn ok(self) -> Result<String, KnownFault> {
        if self.code == 0 {
            return Ok(self.stdout);
        }
        let message = format!("{} exited with status {}", self.program, self.code);
        Err(KnownFault { output: self.tail, ..KnownFault::lasting(Kind::Program, message) })
    }
}

impl Host {
    pub fn spawn(&self, program: &Program) -> Result<BoxStream<'static, ProcessEvent>> {
        self.runner.spawn(program).with_context(|| format!("cannot run {}", program.name))
    }

    pub async fn run(&self, program: Program) -> Result<String> {
        Ok(self.run_watching(&program, |_| {}).await?.ok()?)
    }

    /// `on_line` sees both outputs, with secrets hidden.
    pub async fn run_watching(&self, program: &Program, on_line: impl Fn(&str)) -> Result<Finished> {
        let span = tracing::info_span!("program", otel.name = %program);
        let mut events = self.spawn(program)?;
        let (mut code, mut stdout, mut tail, mut redactor) = (-1, String::new(), VecDeque::new(), Redactor::default());
        while let Some(event) = events.next().instrument(span.clone()).await {
            match &event {
                ProcessEvent::Exit(status) => code = *status,
                ProcessEvent::Stdout(line) | ProcessEvent::Stderr(line) => {
                    if matches!(event, ProcessEvent::Stdout(_)) && stdout.len() < MOST_CAPTURED_BYTES {
                        stdout.extend([line, "\n"]);
                    }
                    let shown = redactor.line(line);
                    on_line(&shown);
                    if tail.len() == TAIL_LINES {
                        tail.pop_front();
                    }
                    tail.push_back(shown.into_owned());
                }
            }
        }
        Ok(Finished { program: program.to_string(), code, stdout, tail: tail.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the ID of the process that the script leaves behind.
    async fn start_script(background: &str, end: &str) -> (BoxStream<'static, ProcessEvent>, Pid) {
        let script =
            Program { is_script: true, ..Program::new("sh", ["-c", &format!("({background}) & echo $!; {end}")]) };
        let mut events = SystemRunner.spawn(&script).unwrap();
        let Some(ProcessEvent::Stdout(id)) = events.next().await else { panic!("the script said nothing") };
        (events, Pid::from_raw(id.parse().unwrap()))
    }

    async fn until(holds: impl Fn() -> bool) {
        for _ in 0..6000 {
            if holds() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("it never came to hold");
    }

    /// A zombie has no command line.
    fn is_running(id: Pid) -> bool {
        std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| !line.is_empty())
    }

    #[tokio::test]
    async fn what_a_script_leaves_running_goes_on_and_is_not_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let (go, done) = (folder.path().join("go"), folder.path().join("done"));
        let later = format!("until test -e {go:?}; do sleep 0.01; done; echo late && touch {done:?}");
        let events: Vec<_> = start_script(&later, "exit 7").await.0.collect().await;
        std::fs::write(go, "").unwrap();
        std::assert_matches!(events[..], [ProcessEvent::Exit(7)]);
        until(|| done.exists()).await;
    }

    #[tokio::test]
    async fn a_script_that_is_given_up_is_killed_with_what_it_started() {
        let (events, left) = start_script("sleep 600", "wait").await;
        until(|| is_running(left)).await;
        drop(events);
        until(|| !is_running(left)).await;
    }

    #[tokio::test]
    async fn an_endless_line_is_cut_and_the_next_one_is_whole() {
        for length in [LINE_BYTES - 1, LINE_BYTES, LINE_BYTES + 1, 3 * LINE_BYTES] {
            let output = format!("{}\r\n\nnext", "x".repeat(length));
            let seen: Vec<_> = lines(output.as_bytes()).collect().await;
            assert_eq!(seen, ["x".repeat(length.min(LINE_BYTES)), String::new(), "next".into()]);
        }
    }
}
