//! An operation as it happens: redrawn on a terminal, as plain lines in a pipe, or as events.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use okdctl_proto::{
    text::some_of,
    v1::{Change, NodeRun, State, StepRecord, check_result::Verdict, event::Body},
};

use super::{
    Board, Format, Line, Out, STEP_WIDTH,
    board::{Node, Step},
    duration, events,
    live::Live,
    report,
};

/// With more nodes than this, even a log gets one line for each node and not for each step.
const MOST_NODES_BY_STEP: usize = 10;
/// How often a log is told what the running steps are at.
const REMINDER: Duration = Duration::from_secs(30);

pub struct Progress {
    pub board: Board,
    mode: Mode,
    name_width: usize,
    reminded: Instant,
}

enum Mode {
    Live(Live),
    Plain,
    Events(Format),
}

impl Progress {
    pub fn new(format: Option<Format>, wants_plain: bool) -> Self {
        let is_terminal = io::stdout().is_terminal() && io::stderr().is_terminal() && !console::is_dumb();
        let mode = match format {
            Some(format) => Mode::Events(format),
            None if is_terminal && !wants_plain => Mode::Live(Live::new()),
            None => Mode::Plain,
        };
        Self { board: Board::default(), mode, name_width: 0, reminded: Instant::now() }
    }

    pub fn show(&mut self, event: &Body) -> io::Result<()> {
        if !self.board.take(event) {
            return Ok(());
        }
        if let Body::Operation(operation) = event {
            self.name_width = operation.nodes.iter().map(String::len).max().unwrap_or_default().min(40);
        }
        match &self.mode {
            Mode::Events(format) => format.print_item(&events::describe(&self.board.operation, event)),
            Mode::Live(live) => {
                self.lines(event).iter().for_each(|line| live.keep(line));
                Ok(())
            }
            Mode::Plain => self.log(&self.lines(event)),
        }
    }

    fn log(&self, lines: &[Line]) -> io::Result<()> {
        if self.board.is_a_question() { Out::Stderr } else { Out::Stdout }.print(lines)
    }

    pub fn redraw(&mut self) -> io::Result<()> {
        match &mut self.mode {
            Mode::Live(live) => live.redraw(&self.board, self.name_width),
            Mode::Plain if self.reminded.elapsed() > REMINDER => {
                self.reminded = Instant::now();
                self.log(&self.reminders())?;
            }
            Mode::Plain | Mode::Events(_) => {}
        }
        Ok(())
    }

    fn reminders(&self) -> Vec<Line> {
        let steps = self.board.nodes.iter().flat_map(Node::running).filter(|step| !step.doing.is_empty());
        let line = |step: &Step| self.start(&step.record.node, &step.record.step, State::Running).plain(&step.doing);
        steps.take(MOST_NODES_BY_STEP).map(line).collect()
    }

    pub fn remark(&self, text: &str) -> io::Result<()> {
        let line = Line::new().yellow(text);
        match &self.mode {
            Mode::Live(live) => live.keep(&line),
            Mode::Plain | Mode::Events(_) => Out::Stderr.print(&[line])?,
        }
        Ok(())
    }

    /// If the operation has ended, clears what was being redrawn, and reports.
    pub fn finish(self) -> io::Result<Board> {
        let is_for_people = !matches!(self.mode, Mode::Events(_));
        if let (Mode::Live(live), false) = (&self.mode, self.board.is_over()) {
            live.freeze()?;
        }
        drop(self.mode);
        if is_for_people && self.board.is_over() {
            report::ending(&self.board)?;
        }
        Ok(self.board)
    }

    fn lines(&self, event: &Body) -> Vec<Line> {
        let (is_live, nodes) = (matches!(self.mode, Mode::Live(_)), self.board.nodes.len());
        let by_step = nodes == 1 || (!is_live && nodes <= MOST_NODES_BY_STEP && !self.board.is_a_question());
        match event {
            Body::Operation(operation) if !operation.state().is_over() => {
                let dry_run = if operation.dry_run { " (dry run)" } else { "" };
                let title = Line::new().bold(format!("{} {}{dry_run}", operation.kind, some_of(&operation.nodes, 3)));
                vec![title.dim(format!("  on {}, operation {}", operation.cluster, operation.id))]
            }
            Body::Step(step) if step.state() == State::Running && nodes == 1 && !is_live => {
                vec![self.start(&step.node, &step.step, State::Running).plain("started")]
            }
            Body::Step(step) if step.state().is_over() && by_step => {
                let doubts =
                    step.checks.iter().filter(|check| matches!(check.verdict(), Verdict::Warning | Verdict::Waived));
                let doubts = doubts.filter(|_| self.board.operation.kind != "check").map(|check| {
                    self.start(&step.node, "", State::Pending)
                        .yellow(format!("{} {}: ", check.verdict().word(), check.id))
                        .plain(&check.found)
                });
                [self.step_end(step)].into_iter().chain(doubts).collect()
            }
            Body::Phase(name) => vec![Line::new().bold(format!("Phase: {name}"))],
            Body::Progress(progress) if progress.notable => {
                vec![self.start(&progress.node, &progress.step, State::Pending).yellow(&progress.text)]
            }
            Body::Node(run) if run.state().is_over() && nodes > 1 && !self.board.is_a_question() => {
                vec![self.node_end(run, by_step)]
            }
            _ => Vec::new(),
        }
    }

    fn start(&self, node: &str, step: &str, state: State) -> Line {
        let line = match self.mode {
            Mode::Live(_) => Line::new().state(state, mark(state)),
            _ => Line::new(),
        };
        let names_node = self.board.nodes.len() > 1 || matches!(self.mode, Mode::Plain);
        let line = if names_node { line.plain(format!("{node:0$}  ", self.name_width)) } else { line };
        line.plain(format!("{step:STEP_WIDTH$}"))
    }

    fn step_end(&self, step: &StepRecord) -> Line {
        let state = step.state();
        let is_planned = self.board.operation.dry_run && state == State::Done && !step.changes.is_empty();
        let line = self.start(&step.node, &step.step, state);
        let line = self.with_state(line, state, if is_planned { "planned" } else { state.word() });
        let summary = match &step.changes[..] {
            _ if !step.summary.is_empty() => step.summary.clone(),
            [] if state != State::Done && matches!(self.mode, Mode::Live(_)) => state.word().into(),
            [] => String::new(),
            [only] => describe(only, &step.step),
            several => report::count_changes(several),
        };
        line.plain(format!("{:>7}  ", duration(step.finished_ms.unwrap_or_default() - step.started_ms))).dim(summary)
    }

    fn node_end(&self, run: &NodeRun, by_step: bool) -> Line {
        let state = run.state();
        let took = run.started_ms.zip(run.finished_ms).map(|(start, end)| duration(end - start)).unwrap_or_default();
        let words = run.failure.as_ref().map_or(&run.summary, |failure| &failure.cause);
        let line = match self.mode {
            Mode::Plain if by_step => self.with_state(self.start(&run.node, "(all)", state), state, state.word()),
            _ => self.start(&run.node, state.word(), state),
        };
        line.plain(format!("{took:>7}  ")).plain(words)
    }

    /// A terminal has a mark in place of the word.
    fn with_state(&self, line: Line, state: State, word: &str) -> Line {
        if matches!(self.mode, Mode::Live(_)) { line } else { line.state(state, format!("{word:10}")) }
    }
}

/// Leaves out what the line says already: the node, and the step's name.
fn describe(change: &Change, step: &str) -> String {
    let target = match &*change.kind {
        "name" | "node" | "host" => "",
        "csr" => "the kubelet's CSR",
        "file" => change.target.rsplit('/').next().unwrap_or_default(),
        _ => change.target.split("@sha256").next().unwrap_or_default(),
    };
    [target, &change.summary].into_iter().filter(|part| !["", step].contains(part)).collect::<Vec<_>>().join(": ")
}

fn mark(state: State) -> &'static str {
    match state {
        State::Done | State::Unchanged => "✓ ",
        State::Failed | State::Refused => "✗ ",
        State::Pending | State::Running => "! ",
        State::Cancelled | State::Skipped => "- ",
    }
}

#[cfg(test)]
mod tests {
    use okdctl_proto::v1;

    use super::*;

    #[test]
    fn a_log_is_reminded_of_what_a_running_step_waits_for() {
        let (mut progress, node, step) = (Progress::new(None, true), String::from("w1"), String::from("drain"));
        let record = |state: State| StepRecord {
            node: node.clone(),
            step: step.clone(),
            state: state.into(),
            ..Default::default()
        };
        let waiting =
            v1::Progress { node: node.clone(), step: step.clone(), text: "waiting for a/b".into(), notable: false };
        let operation = v1::Operation { nodes: vec![node.clone()], ..Default::default() };
        let shown = [
            Body::Operation(operation),
            Body::Step(record(State::Running)),
            Body::Progress(waiting),
            Body::Step(record(State::Done)),
        ]
        .map(|event| {
            progress.board.take(&event);
            progress.reminders().iter().map(|line| line.paint(Out::Stdout)).collect::<String>()
        });
        assert_eq!(shown, ["", "", "w1  drain        waiting for a/b", ""]);
    }

    #[test]
    fn a_change_repeats_neither_its_node_nor_its_step() {
        for (step, kind, target, summary, shown) in [
            ("pull", "image", "quay.io/okd/mco@sha256:0f", "pull", "quay.io/okd/mco"),
            ("cordon", "node", "node-1", "cordon", ""),
            ("claim", "name", "node-1", "bind to agent 0f", "bind to agent 0f"),
            ("host", "file", "/etc/hostname", "change", "hostname: change"),
        ] {
            assert_eq!(describe(&Change::new(kind, target, summary), step), shown);
        }
    }
}
