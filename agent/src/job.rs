//! One command at work. An action plans each change here, which reports it and holds it back in check mode.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use okdctl_proto::{
    ignition::Ignition,
    text::redact,
    v1::{AgentMessage, Change, Output, agent_message::Body},
};
use tokio::{
    sync::{OnceCell, RwLock, Semaphore, mpsc},
    time::Instant,
};

use crate::{
    changes::Changes,
    fault::KnownFault,
    formats::diff,
    host::{Entry, Host, Program},
    undo::{Book, UndoLog, Writing},
};

/// Within the time that the controller goes on holding the node.
const TRANSACTION_GRACE: Duration = Duration::from_secs(25 * 60);
pub const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
const JOURNAL_BATCHES_AHEAD: usize = 4;

/// What an operation's commands share. It holds secrets, and so lives in memory alone.
#[derive(Default)]
pub struct Scratch {
    /// The served one, with the route that it took.
    pub config: OnceCell<(Arc<Ignition>, String)>,
    pub kubelet_key: OnceCell<rcgen::KeyPair>,
}

pub struct Job {
    pub id: String,
    pub host: Host,
    pub check_only: bool,
    /// Where the earlier state of what it changes is kept. An image keeps none.
    pub book: Option<Book>,
    pub deadline: Instant,
    pub scratch: Arc<Scratch>,
    pub outbox: mpsc::Sender<AgentMessage>,
    /// Batches of journal lines that the controller is ready for.
    pub credit: Arc<Semaphore>,
    pub changes: Mutex<Changes>,
    pub unlabelled_paths: Mutex<BTreeSet<PathBuf>>,
    /// Each program that must not be killed holds it for reading.
    pub transactions: RwLock<()>,
}

/// No holder of these locks can panic half-way through a change.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Job {
    /// With no undo log and no deadline to speak of, until the executor sets them.
    pub fn new(host: Host, check_only: bool, outbox: mpsc::Sender<AgentMessage>) -> Self {
        Self {
            id: String::new(),
            book: None,
            deadline: Instant::now() + LONGEST,
            scratch: Arc::default(),
            credit: Arc::new(Semaphore::new(JOURNAL_BATCHES_AHEAD)),
            changes: Mutex::default(),
            unlabelled_paths: Mutex::default(),
            transactions: RwLock::default(),
            host,
            check_only,
            outbox,
        }
    }

    /// Progress is dropped when the controller cannot keep up.
    pub fn say(&self, line: &str) {
        let _ = self.outbox.try_send(self.output(vec![line.into()], false));
    }

    pub fn warn(&self, line: &str) {
        let _ = self.outbox.try_send(self.output(vec![redact(line)], true));
    }

    /// Waits until the controller wants more.
    pub async fn stream(&self, lines: Vec<String>) -> Result<()> {
        self.credit.acquire().await?.forget();
        Ok(self.outbox.send(self.output(lines, false)).await?)
    }

    fn output(&self, lines: Vec<String>, notable: bool) -> AgentMessage {
        AgentMessage { body: Some(Body::Output(Output { command: self.id.clone(), lines, notable })) }
    }

    /// Reports a change, and says whether to make it.
    #[must_use]
    pub fn plan(&self, change: Change) -> bool {
        self.report(change);
        !self.check_only
    }

    pub fn report(&self, change: Change) {
        lock(&self.changes).push(change);
    }

    pub fn remember(&self, addition: impl FnOnce(&mut UndoLog) -> Result<()>) -> Result<()> {
        self.book.filter(|_| !self.check_only).map_or(Ok(()), |book| book.add(&self.host, addition))
    }

    /// Runs a program, with its output as progress.
    pub async fn run(&self, program: Program) -> Result<String> {
        Ok(self.host.run_watching(&program, |line| self.say(line)).await?.ok()?)
    }

    /// For a program that leaves the host damaged if it is killed: the deadline waits for it.
    pub async fn run_to_its_end(&self, program: Program) -> Result<String> {
        let _transaction = self.transactions.read().await;
        self.run(program).await
    }

    pub async fn overdue(&self) {
        tokio::time::sleep_until(self.deadline).await;
        let _ = tokio::time::timeout(TRANSACTION_GRACE, self.transactions.write()).await;
    }

    /// A file that is made under a temporary name gets its folder's SELinux label, and not that of its own name. So
    /// the new files of `work` are labelled, also when it fails: a later attempt would not make them again.
    pub async fn labelling<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = work.await;
        let paths = std::mem::take(&mut *lock(&self.unlabelled_paths));
        if paths.is_empty() || !self.host.has_selinux() || !self.host.has_program("restorecon") {
            return result;
        }
        let paths = paths.iter().map(|path| path.display());
        let labelled = self.run(Program::new("restorecon", ["-i", "--"]).with(paths)).await;
        result.and_then(|value| labelled.map(|_| value))
    }

    /// Tries again, with back-off and in the open, while the fault is a passing one and `patience` lasts.
    pub async fn retrying<T, F: Future<Output = Result<T>>>(
        &self,
        patience: Duration,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let give_up = Instant::now() + patience.min(self.deadline.saturating_duration_since(Instant::now()));
        let delays =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_delay(Duration::from_secs(5));
        let mut delays = delays.without_max_times().build();
        loop {
            let error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let passing = error.downcast_ref::<KnownFault>().filter(|fault| fault.is_passing);
            match passing.zip(delays.next().filter(|delay| Instant::now() + *delay < give_up)) {
                Some((fault, delay)) => {
                    let detail = fault.output.last().map(|line| format!(": {line}")).unwrap_or_default();
                    self.warn(&format!("{fault}{detail}; retrying in {delay:?}"));
                    tokio::time::sleep(delay).await;
                }
                None => return Err(error),
            }
        }
    }

    /// How the file would change, if it would. With no `mode`, an existing file keeps its own.
    pub fn compare_file(&self, path: &Path, content: &[u8], mode: Option<u32>) -> Result<Option<(Change, u32)>> {
        let (old, old_mode) = match self.host.entry(path)? {
            Entry::File { mode, .. } => (self.host.read(path)?, Some(mode)),
            Entry::Absent | Entry::Link { .. } => (None, None),
            Entry::Directory { .. } => bail!("{} is a folder, and should be a file", path.display()),
        };
        let new_mode = mode.or(old_mode).unwrap_or(0o644);
        let summary = match (&old, old_mode) {
            (Some(old), Some(old_mode)) if old == content && old_mode == new_mode => return Ok(None),
            (Some(_), Some(old_mode)) if old_mode != new_mode => {
                format!("change, mode {old_mode:04o} to {new_mode:04o}")
            }
            (Some(_), _) => "change".into(),
            (None, _) => format!("create, mode {new_mode:04o}"),
        };
        let mut change = Change::new("file", path.display(), summary);
        let old = old.unwrap_or_default();
        if self.check_only && old != content {
            change.diff = diff::describe(path, &old, content, [old_mode.unwrap_or(new_mode), new_mode]);
        }
        Ok(Some((change, new_mode)))
    }

    pub fn write_file(&self, path: impl AsRef<Path>, content: &[u8], mode: Option<u32>) -> Result<()> {
        self.write(path.as_ref(), Writing { content, is_amendment: false }, mode)
    }

    /// Through a link, as an editor does.
    fn write(&self, path: &Path, writing: Writing, mode: Option<u32>) -> Result<()> {
        let (path, content) = (self.host.canonical(path)?, writing.content);
        if let Some((change, mode)) = self.compare_file(&path, content, mode)?
            && self.plan(change)
        {
            self.make_room(&path, Some(writing))?;
            self.host.replace(&path, content, mode, None)?;
        }
        Ok(())
    }

    /// A missing file is edited as an empty one.
    pub fn edit_file(&self, path: &str, mode_if_new: u32, edit: impl FnOnce(&str) -> String) -> Result<()> {
        let old = self.host.read(path)?;
        let text =
            str::from_utf8(old.as_deref().unwrap_or_default()).with_context(|| format!("{path} is not UTF-8 text"))?;
        let text = edit(text);
        self.write(
            path.as_ref(),
            Writing { content: text.as_bytes(), is_amendment: true },
            old.is_none().then_some(mode_if_new),
        )
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let (path, target) = (path.as_ref(), target.as_ref());
        let is_right = self.host.entry(path)? == Entry::Link { target: target.into() };
        if !is_right && self.plan(Change::new("link", path.display(), format!("point to {}", target.display()))) {
            self.make_room(path, None)?;
            self.host.replace_link(path, target)?;
        }
        Ok(())
    }

    pub fn directory(&self, path: &str, mode: Option<u32>) -> Result<()> {
        let path = self.host.canonical(path)?;
        let (verb, mode) = match (self.host.entry(&path)?, mode) {
            (Entry::Directory { mode: old }, Some(new)) if old != new => ("change", new),
            (Entry::Directory { .. }, _) => return Ok(()),
            (Entry::Absent, _) => ("create", mode.unwrap_or(0o755)),
            _ => bail!("{} is a file, and should be a folder", path.display()),
        };
        if self.plan(Change::new("folder", path.display(), format!("{verb}, mode {mode:04o}"))) {
            self.make_room(&path, None)?;
            self.host.make_directory(&path, mode)?;
        }
        Ok(())
    }

    /// Saves what is at `path`, and makes its folder.
    fn make_room(&self, path: &Path, writing: Option<Writing>) -> Result<()> {
        self.remember(|log| log.keep_for_writing(&self.host, path, writing))?;
        if !self.host.exists(path) {
            self.schedule_relabel(path);
        }
        self.host.make_parent(path)
    }

    /// `labelling` then labels `path`, and those of its ancestors that do not exist yet.
    pub fn schedule_relabel(&self, path: &Path) {
        let missing_ancestors = path.ancestors().skip(1).take_while(|ancestor| !self.host.exists(ancestor));
        lock(&self.unlabelled_paths).extend(missing_ancestors.chain([path]).map(PathBuf::from));
    }
}
