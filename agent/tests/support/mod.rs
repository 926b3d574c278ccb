//! An agent on a temporary root, whose programs are fakes.

pub mod programs;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use okdctl_agent::{executor::Executor, host::Host};
use okdctl_proto::v1::{
    AgentMessage, Command, HostState, Outcome, agent_message::Body, command::Action, outcome::Answer,
};
use tempfile::TempDir;
use tokio::sync::mpsc;

use self::programs::Programs;

pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The files of a host. Paths are absolute, as the agent sees them.
pub struct Root(TempDir);

impl Root {
    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    fn with_parents(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.with_parents(path), text).unwrap();
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.with_parents(path)).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    pub fn is_masked(&self, unit: &str) -> bool {
        fs::read_link(self.path(&format!("/etc/systemd/system/{unit}")))
            .is_ok_and(|target| target == Path::new("/dev/null"))
    }

    /// Each path's inode, mode and content. A file that is written anew differs, even with the same content.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, (u64, u32, String)> {
        let (mut found, mut pending) = (BTreeMap::new(), vec![self.path("/")]);
        while let Some(path) = pending.pop() {
            let meta = path.symlink_metadata().unwrap();
            if meta.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            let content = if meta.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
            found.insert(path, (meta.ino(), meta.mode(), String::from_utf8_lossy(&content).into()));
        }
        found
    }
}

pub struct Machine {
    pub root: Arc<Root>,
    pub programs: Arc<Programs>,
    pub executor: Arc<Executor>,
    messages: mpsc::Receiver<AgentMessage>,
    /// Every line of output so far.
    pub said: Vec<String>,
    /// The messages that they came in.
    pub batches: usize,
}

impl Machine {
    pub fn with_files(files: &[(&str, &str)]) -> Self {
        let root = Arc::new(Root(TempDir::new().unwrap()));
        root.write(BOOT_ID, "first-boot\n");
        files.iter().for_each(|(path, text)| root.write(path, text));
        Self::start(Arc::clone(&root), Arc::new(Programs::new(root)))
    }

    fn start(root: Arc<Root>, programs: Arc<Programs>) -> Self {
        let (executor, messages) = Executor::start(Host::new(root.path("/"), programs.clone())).unwrap();
        Self { root, programs, executor, messages, said: Vec::new(), batches: 0 }
    }

    pub fn restart_agent(self) -> Self {
        Self::start(self.root, self.programs)
    }

    pub async fn send(&mut self, command: Command) -> Outcome {
        self.executor.accept(command);
        self.next_outcome().await
    }

    pub async fn next_outcome(&mut self) -> Outcome {
        loop {
            match self.messages.recv().await.unwrap().body {
                Some(Body::Outcome(outcome)) => return outcome,
                Some(Body::Output(output)) => {
                    self.said.extend(output.lines);
                    self.batches += 1;
                    self.executor.grant_more(&output.command);
                }
                _ => {}
            }
        }
    }

    /// Performs an action three times, and returns its changes as "kind target: summary". On the way it asserts what
    /// every action owes: check mode touches nothing and foretells the changes, and a second run changes nothing.
    pub async fn converge(&mut self, action: Action) -> Vec<String> {
        let before = (self.root.snapshot(), self.programs.orders());
        let foretold = changes(&self.send(Command { check_only: true, ..command(action.clone()) }).await);
        assert_eq!((self.root.snapshot(), self.programs.orders()), before, "check mode changed the host");

        let made = changes(&self.send(command(action.clone())).await);
        assert_eq!(made, foretold, "check mode foretold other changes");

        let state = |machine: &Self| (machine.root.snapshot(), machine.programs.orders());
        let after = state(self);
        assert_eq!(changes(&self.send(command(action)).await), [""; 0], "a second run reported changes");
        assert_eq!(state(self), after, "a second run changed the host");
        made
    }

    pub async fn ensure(&mut self, state: HostState) -> Vec<String> {
        self.converge(Action::Ensure(state)).await
    }
}

/// With an ID of its own.
pub fn command(action: Action) -> Command {
    Command {
        id: rand::random::<u64>().to_string(),
        operation: "join-1".into(),
        timeout_ms: 600_000,
        action: Some(action),
        ..Command::default()
    }
}

/// Of a command that must have succeeded.
#[track_caller]
pub fn changes(outcome: &Outcome) -> Vec<String> {
    assert!(!matches!(outcome.answer, Some(Answer::Fault(_))), "{outcome:?}");
    outcome.changes.iter().map(|change| format!("{} {}: {}", change.kind, change.target, change.summary)).collect()
}

/// The message and the last lines of a command that must have failed.
#[track_caller]
pub fn fault(outcome: &Outcome) -> String {
    let Some(Answer::Fault(fault)) = &outcome.answer else { panic!("it succeeded: {outcome:?}") };
    [&fault.message].into_iter().chain(&fault.output).cloned().collect::<Vec<_>>().join("\n")
}
