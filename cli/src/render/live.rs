//! The part of a terminal that is redrawn: what runs now. It stays within the screen for any number of nodes.

use std::io;

use console::{Term, truncate_str};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use okdctl_proto::{now_ms, v1::State};

use super::{Board, Line, Out, STEP_WIDTH, duration};

const SPINNER: [&str; 10] = ["⠋ ", "⠙ ", "⠹ ", "⠸ ", "⠼ ", "⠴ ", "⠦ ", "⠧ ", "⠇ ", "⠏ "];
const MOST_ROWS: usize = 15;

pub struct Live {
    area: ProgressBar,
    frame: usize,
}

impl Live {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
        Self { area: ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear), frame: 0 }
    }

    /// Prints above the redrawn part.
    pub fn keep(&self, line: &Line) {
        self.area.println(line.paint(Out::Stderr));
    }

    /// Lets the last frame stand. The terminal's echo of Ctrl-C has moved the cursor, so erasing would miss a row.
    pub fn freeze(&self) -> io::Result<()> {
        self.area.set_draw_target(ProgressDrawTarget::hidden());
        Out::Stderr.print(&[Line::new()])
    }

    pub fn redraw(&mut self, board: &Board, name_width: usize) {
        self.frame += 1;
        let (height, width) = Term::stderr().size();
        let spinner = SPINNER.get(self.frame % SPINNER.len()).unwrap_or(&"");
        self.area.set_message(draw(board, spinner, name_width, (height.into(), width.into())).join("\n"));
    }
}

/// A row that wrapped or scrolled away could not be erased, so none is wider than the screen, or beyond its height.
fn draw(board: &Board, spinner: &str, name_width: usize, (height, width): (usize, usize)) -> Vec<String> {
    let since = |started_ms: i64| format!("{:>7}  ", duration(now_ms() - started_ms));
    let row = |label: String, started_ms: i64, doing: &str| {
        Line::new().state(State::Running, spinner).plain(label).plain(since(started_ms)).dim(doing.replace('\t', " "))
    };
    let mut lines: Vec<_> = match &board.nodes[..] {
        [only] => only
            .running()
            .map(|step| row(format!("{:STEP_WIDTH$}", step.record.step), step.record.started_ms, &step.doing))
            .collect(),
        all => {
            let running = all.iter().filter(|node| node.run.state() == State::Running);
            running
                .map(|node| {
                    let step = node.running().find(|step| !step.doing.is_empty()).or(node.running().last());
                    let (name, doing) = step.map_or(("", ""), |step| (&step.record.step, &step.doing));
                    row(
                        format!("{:name_width$}  {name:STEP_WIDTH$}", node.run.node),
                        node.run.started_ms.unwrap_or_default(),
                        doing,
                    )
                })
                .collect()
        }
    };
    let room = height.saturating_sub(4).min(MOST_ROWS);
    if lines.len() > room {
        let hidden = lines.drain(room..).count();
        lines.push(Line::new().dim(format!("  and {hidden} more")));
    }
    if board.nodes.len() > 1 {
        // It ends where the rows' times begin. On a narrow screen the counts matter more than the bar.
        let length = width.saturating_sub(50).clamp(4, spinner.chars().count() + name_width + "  ".len() + STEP_WIDTH);
        let filled = board.nodes.iter().filter(|node| node.run.state().is_over()).count() * length / board.nodes.len();
        let bar = Line::new().state(State::Done, "━".repeat(filled)).dim("─".repeat(length - filled));
        lines.push(bar.plain(since(board.operation.started_ms)).plain(board.tally()));
    }
    lines.iter().map(|line| truncate_str(&line.paint(Out::Stderr), width.saturating_sub(1), "…").into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use console::{measure_text_width, strip_ansi_codes};
    use okdctl_proto::v1::{NodeRun, Operation, Progress, StepRecord, event::Body};

    use super::*;

    /// Every fifth node is done, and the rest are in the middle of `steps`.
    fn busy_board(nodes: usize, steps: &[&str]) -> Board {
        let names: Vec<_> = (1..=nodes).map(|number| format!("node-{number}")).collect();
        let (mut board, started_ms) = (Board::default(), now_ms());
        board.take(&Body::Operation(Operation { nodes: names.clone(), started_ms, ..Operation::default() }));
        for (place, node) in names.into_iter().enumerate() {
            let state = if place % 5 == 4 { State::Done } else { State::Running }.into();
            board.take(&Body::Node(NodeRun {
                node: node.clone(),
                state,
                started_ms: Some(started_ms),
                ..NodeRun::default()
            }));
            for step in steps.iter().map(ToString::to_string) {
                let record =
                    StepRecord { node: node.clone(), step: step.clone(), state, started_ms, ..StepRecord::default() };
                board.take(&Body::Step(record));
                board.take(&Body::Progress(Progress {
                    node: node.clone(),
                    step,
                    text: "層\t\n".repeat(90),
                    notable: false,
                }));
            }
        }
        board
    }

    #[test]
    fn any_number_of_nodes_fits_any_screen() {
        for nodes in [1, 3, 500] {
            let board = busy_board(nodes, &["swap", "sysctl", "selinux", "host", "pull", "credential"]);
            for (height, width) in [(50, 200), (24, 80), (10, 40), (5, 20)] {
                let lines = draw(&board, "* ", 8, (height, width));
                assert!((1..height).contains(&lines.len()), "{nodes} nodes, {height} rows: {lines:#?}");
                let fits = |line: &String| measure_text_width(line) < width && !line.contains(['\t', '\n']);
                assert!(lines.iter().all(fits), "{nodes} nodes, {width} columns: {lines:#?}");
            }
        }
    }

    #[test]
    fn the_times_of_the_rows_and_of_the_bar_share_a_column() {
        let lines = draw(&busy_board(2, &["pull"]), "* ", 6, (24, 100));
        let time_ends = |line: &String| strip_ansi_codes(line).chars().skip(29).take(3).collect::<String>();
        assert_eq!(lines.iter().map(time_ends).collect::<Vec<_>>(), ["s  "; 3], "{lines:#?}");
    }

    #[test]
    fn nodes_without_a_row_are_counted() {
        let lines = draw(&busy_board(500, &["pull"]), "* ", 8, (24, 40));
        let lines: Vec<_> = lines.iter().map(|line| strip_ansi_codes(line)).collect();
        assert!(lines[0].starts_with("* node-1    pull "), "{lines:#?}");
        assert_eq!(lines[MOST_ROWS], "  and 385 more");
        assert!(lines[MOST_ROWS + 1].ends_with("100 done, 400 running"), "{lines:#?}");
    }
}
