//! What is known of an operation. It tells news from what a reconnection sends again.

use std::collections::{HashMap, HashSet};

use okdctl_proto::v1::{NodeRun, Operation, State, StepRecord, event::Body};

#[derive(Default)]
pub struct Board {
    pub operation: Operation,
    /// In the operation's order.
    pub nodes: Vec<Node>,
    places: HashMap<String, usize>,
    phases: HashSet<String>,
}

#[derive(Default)]
pub struct Node {
    pub run: NodeRun,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub record: StepRecord,
    /// Its latest progress.
    pub doing: String,
}

impl Node {
    pub fn running(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| step.record.state() == State::Running)
    }
}

impl Board {
    /// Returns whether the event is news.
    pub fn take(&mut self, event: &Body) -> bool {
        match event {
            Body::Operation(operation) => {
                if self.nodes.is_empty() {
                    let waiting = |name: &String| Node {
                        run: NodeRun { node: name.clone(), ..NodeRun::default() },
                        steps: Vec::new(),
                    };
                    self.nodes = operation.nodes.iter().map(waiting).collect();
                    self.places = operation.nodes.iter().cloned().zip(0..).collect();
                }
                std::mem::replace(&mut self.operation, operation.clone()) != *operation
            }
            Body::Node(run) => self.node(&run.node).is_some_and(|node| {
                let is_news = !node.run.state().is_over() && node.run.state != run.state;
                if is_news {
                    node.run = run.clone();
                }
                is_news
            }),
            Body::Step(record) => self.node(&record.node).is_some_and(|node| {
                let order = |record: &StepRecord| (record.started_ms, record.state().is_over());
                let known = node.steps.iter().position(|step| step.record.step == record.step);
                if known
                    .and_then(|place| node.steps.get(place))
                    .is_some_and(|step| order(&step.record) >= order(record))
                {
                    return false;
                }
                let step = Step { record: record.clone(), doing: String::new() };
                match known.and_then(|place| node.steps.get_mut(place)) {
                    Some(known) => *known = step,
                    None => node.steps.push(step),
                }
                true
            }),
            Body::Phase(name) => self.phases.insert(name.clone()),
            Body::Progress(progress) => {
                let step = self
                    .node(&progress.node)
                    .and_then(|node| node.steps.iter_mut().find(|step| step.record.step == progress.step));
                step.filter(|step| step.record.state() == State::Running)
                    .map(|step| step.doing = progress.text.clone())
                    .is_some()
            }
        }
    }

    fn node(&mut self, name: &str) -> Option<&mut Node> {
        self.nodes.get_mut(*self.places.get(name)?)
    }

    pub fn is_over(&self) -> bool {
        self.operation.state().is_over()
    }

    /// Its result is data, and its progress only an aside.
    pub fn is_a_question(&self) -> bool {
        self.operation.dry_run || self.operation.kind == "check"
    }

    /// Such as "3 done, 1 failed".
    pub fn tally(&self) -> String {
        use State::*;
        let count = |state: State| (self.nodes.iter().filter(|node| node.run.state() == state).count(), state.word());
        let counts = [Done, Unchanged, Running, Pending, Failed, Refused, Cancelled, Skipped].map(count);
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"))
            .collect::<Vec<_>>()
            .join(", ")
    }
}
