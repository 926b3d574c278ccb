//! What is printed when an operation has ended: checks, a dry run's changes, and failures grouped by cause.

use std::io;

use console::Style;
use okdctl_proto::{
    text::some_of,
    v1::{Change, CheckResult, Diagnosis, Evidence, Failure, State, check_result::Verdict},
};

use super::{Board, Line, Out, board::Node, count, duration};

const NAMES_SHOWN: usize = 20;

pub fn ending(board: &Board) -> io::Result<()> {
    let operation = &board.operation;
    let is_check = operation.kind == "check";
    if is_check {
        Out::Stdout.print(&checks(board))?;
    } else if operation.dry_run {
        board
            .nodes
            .iter()
            .filter(|node| node.run.state().is_success())
            .try_for_each(|node| Out::Stdout.print(&changes(node)))?;
    }
    let is_shown = |node: &Node| is_check && node.steps.iter().any(|step| !step.record.checks.is_empty());
    Out::Stderr.print(&failures(&operation.id, board.nodes.iter().filter(|node| !is_shown(node))))?;

    let (state, took) = (operation.state(), duration(operation.finished_ms.unwrap_or_default() - operation.started_ms));
    let verdict = match &board.nodes[..] {
        _ if operation.dry_run => format!("Dry run of {}: nothing was changed", count(board.nodes.len(), "node")),
        [only] if state.is_success() => format!("{}: {}", only.run.node, only.run.summary),
        [only] => format!("{}: {}", only.run.node, state.word()),
        all if is_check => format!(
            "{} of {} passed",
            all.iter().filter(|node| node.run.state().is_success()).count(),
            count(all.len(), "node")
        ),
        all => format!("{}: {}", count(all.len(), "node"), board.tally()),
    };
    let mut lines = vec![Line::new(), Line::new().state(state, verdict).dim(format!("  ({took})"))];
    // A node that was refused has no step to go on from.
    let is_half_done = |node: &Node| !node.run.state().is_success() && node.run.state() != State::Refused;
    if board.nodes.iter().any(is_half_done) && !board.is_a_question() {
        lines.push(Line::new().plain("To go on from there: ").plain(operation.retry_command()));
    }
    if !board.is_a_question() && state != State::Refused {
        let by_hand = format!("{} (okdctl operation trace {})", operation.trace_id, operation.id);
        lines.push(Line::new().plain("Trace: ").plain(if operation.trace_url.is_empty() {
            &by_hand
        } else {
            &operation.trace_url
        }));
    }
    Out::Stdout.print(&lines)
}

/// One node's checks in full; of several, only what is not plainly fine.
fn checks(board: &Board) -> Vec<Line> {
    let mut lines = Vec::new();
    for node in &board.nodes {
        let all = node.steps.iter().flat_map(|step| &step.record.checks);
        let shown: Vec<_> = all.filter(|check| board.nodes.len() == 1 || check.verdict() != Verdict::Passed).collect();
        if board.nodes.len() > 1 {
            let summary = node.run.failure.as_ref().map_or(&node.run.summary, |failure| &failure.cause);
            lines.push(Line::new().bold(&node.run.node).plain(": ").state(node.run.state(), summary));
        }
        lines.extend(shown.into_iter().flat_map(check));
    }
    lines
}

fn check(check: &CheckResult) -> Vec<Line> {
    let state = match check.verdict() {
        Verdict::Passed => State::Done,
        Verdict::Failed => State::Failed,
        Verdict::Warning | Verdict::Waived => State::Pending,
    };
    let found = Line::new()
        .state(state, format!("  {:9}", check.verdict().word()))
        .plain(format!("{:17}", check.id))
        .plain(&check.found);
    let remedy = (!check.remedy.is_empty()).then(|| Line::new().plain(" ".repeat(28)).bold(&check.remedy));
    [found].into_iter().chain(remedy).collect()
}

fn changes(node: &Node) -> Vec<Line> {
    let all: Vec<&Change> = node.steps.iter().flat_map(|step| &step.record.changes).collect();
    let title = if all.is_empty() { "nothing would change".into() } else { count_changes(all.iter().copied()) };
    let mut lines = vec![Line::new(), Line::new().bold(format!("{}: {title}", node.run.node))];
    for change in all {
        lines.push(
            Line::new()
                .yellow(format!("  {:8}", change.kind))
                .plain(&change.target)
                .dim(format!("  {}", change.summary)),
        );
        lines.extend(change.diff.lines().map(|line| {
            let style = match line.chars().next() {
                Some('+') => Style::new().green(),
                Some('-') => Style::new().red(),
                _ => Style::new().dim(),
            };
            Line::new().plain(" ".repeat(10)).styled(style, line)
        }));
    }
    lines
}

pub fn count_changes<'a>(changes: impl IntoIterator<Item = &'a Change>) -> String {
    let (rest, listed): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| change.kind == Change::UNLISTED);
    format!("{}{}", if rest.is_empty() { "" } else { "more than " }, count(listed.len(), "change"))
}

/// Nodes that failed for one cause get one entry, with the first one's evidence.
fn failures<'a>(operation: &str, nodes: impl Iterator<Item = &'a Node>) -> Vec<Line> {
    let mut groups: Vec<(&Node, &Failure, Vec<&str>)> = Vec::new();
    let mut places = std::collections::HashMap::new();
    for (node, failure) in nodes.filter_map(|node| Some((node, node.run.failure.as_ref()?))) {
        let own_cause = failure.cause.replace(&node.run.node, "").replace(|c: char| c.is_ascii_digit(), "");
        let cause = failure.diagnosis.as_ref().map_or(own_cause, |found| found.id.clone());
        let place = *places.entry((node.run.state, &failure.step, cause)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((.., names)) => names.push(&node.run.node),
            None => groups.push((node, failure, vec![&node.run.node])),
        }
    }
    let mut lines = Vec::new();
    for (first, failure, names) in groups {
        let at = if failure.step.is_empty() { String::new() } else { format!(" at step {}", failure.step) };
        let title = Line::new().red(format!("{} {}{at}: ", some_of(&names, NAMES_SHOWN), first.run.state().word()));
        lines.extend([Line::new(), title.plain(&failure.cause)]);
        let likely = failure.diagnosis.as_ref().filter(|found| found.cause != failure.cause);
        lines.extend(likely.map(|found| Line::new().bold("  Most likely: ").plain(&found.cause)));
        let all_evidence = || failure.evidence.iter().chain(failure.diagnosis.iter().flat_map(|found| &found.evidence));
        if names.len() > 1 && all_evidence().next().is_some() {
            lines.push(Line::new().dim(format!(
                "  From {}; `okdctl operation watch {operation} -o json` has each node's own.",
                first.run.node
            )));
        }
        lines.extend(all_evidence().flat_map(evidence));
        lines.extend((!failure.remedy.is_empty()).then(|| Line::new().bold("  What to do: ").plain(&failure.remedy)));
    }
    lines
}

fn evidence(evidence: &Evidence) -> Vec<Line> {
    let lines = evidence.lines.iter().map(|line| Line::new().plain("    ").plain(line));
    [Line::new().yellow(format!("  {}:", evidence.source))].into_iter().chain(lines).collect()
}

pub fn diagnosis(found: &Diagnosis) -> io::Result<()> {
    let mut lines =
        vec![Line::new().bold(format!("{}: ", found.node)).plain(&found.cause).dim(format!("  [{}]", found.id))];
    lines.extend(found.evidence.iter().flat_map(evidence));
    lines.extend((!found.fix.is_empty()).then(|| Line::new().bold("  What to do: ").plain(&found.fix)));
    Out::Stdout.print(&lines)
}

#[cfg(test)]
mod tests {
    use okdctl_proto::v1::NodeRun;

    use super::*;

    #[test]
    fn failures_of_one_cause_are_told_once_and_without_escapes() {
        let failed = |name: &str, step: &str, cause: &str| {
            let failure = Failure { step: step.into(), cause: cause.into(), ..Failure::default() };
            Node {
                run: NodeRun {
                    node: name.into(),
                    state: State::Failed.into(),
                    failure: Some(failure),
                    ..NodeRun::default()
                },
                steps: Vec::new(),
            }
        };
        let nodes = [
            failed("a1", "pull", "a1 at 10.0.0.1 is denied"),
            failed("c", "apply", "bad \x1b[2J"),
            failed("b2", "pull", "b2 at 10.0.0.2 is denied"),
        ];
        let lines: Vec<_> = failures("join-1", nodes.iter())
            .iter()
            .map(|line| console::strip_ansi_codes(&line.paint(Out::Stderr)).into_owned())
            .collect();
        assert_eq!(
            lines,
            ["", "a1, b2 failed at step pull: a1 at 10.0.0.1 is denied", "", "c failed at step apply: bad \\u{1b}[2J"]
        );
    }
}
