//! An operation's steps on one time axis.

use std::io;

use okdctl_proto::now_ms;

use super::{Board, Line, Out, STEP_WIDTH, duration};

/// For a step's name and its time.
const LABEL_WIDTH: usize = STEP_WIDTH + 12;

pub fn print(board: &Board) -> io::Result<()> {
    let operation = &board.operation;
    let (start, end) = (operation.started_ms, operation.finished_ms.unwrap_or_else(now_ms));
    let columns = console::Term::stdout().size_checked().map_or(100, |(_, width)| usize::from(width));
    let width = columns.saturating_sub(LABEL_WIDTH + 1).clamp(10, 120);
    let column = |time: i64| {
        ((time - start) as f64 / (end - start).max(1) as f64 * width as f64).clamp(0.0, width as f64) as usize
    };

    let title = Line::new().bold(&operation.id).plain("  ").state(operation.state(), operation.state().word());
    let axis = format!("{:LABEL_WIDTH$}0{:>rest$}", "", duration(end - start), rest = width - 1);
    let mut lines = vec![title.dim(format!("  trace {}", operation.trace_id)), Line::new().dim(axis)];
    for node in &board.nodes {
        lines.push(Line::new().bold(&node.run.node).plain("  ").state(node.run.state(), node.run.state().word()));
        let mut steps: Vec<_> = node.steps.iter().map(|step| &step.record).collect();
        steps.sort_by_key(|step| step.started_ms);
        for step in steps {
            let finished = step.finished_ms.unwrap_or(end);
            let (from, length) =
                (column(step.started_ms).min(width - 1), column(finished).saturating_sub(column(step.started_ms)));
            let label = format!("  {:STEP_WIDTH$}{:>8}  {:from$}", step.step, duration(finished - step.started_ms), "");
            lines.push(
                Line::new().plain(label).state(step.state(), if length == 0 { "▏".into() } else { "█".repeat(length) }),
            );
        }
    }
    lines.extend(
        (!operation.trace_url.is_empty()).then(|| Line::new().plain(format!("Trace: {}", operation.trace_url))),
    );
    Out::Stdout.print(&lines)
}
