//! What the programs of this thread's world report through `tracing`: their log, and their steps.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use okdctl_controller::telemetry::{Exporter, Service};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

#[derive(Default)]
pub struct Seen {
    pub round: usize,
    pub now: Duration,
    /// The last round in which a message passed, or a step began or ended.
    pub last_active: usize,
    pub log: Vec<String>,
    pub steps: Vec<StepRun>,
    pub exporter: Exporter,
}

pub struct StepRun {
    span: Id,
    pub node: String,
    pub name: String,
    pub first_round: usize,
    pub last_round: Option<usize>,
}

thread_local! {
    pub static SEEN: RefCell<Seen> = RefCell::default();
}

pub fn note(line: impl AsRef<str>) {
    SEEN.with_borrow_mut(|seen| seen.log.push(format!("{:9.3} {}", seen.now.as_secs_f64(), line.as_ref())));
}

pub fn mark_activity() {
    SEEN.with_borrow_mut(|seen| seen.last_active = seen.round);
}

pub fn now() -> Duration {
    SEEN.with_borrow(|seen| seen.now)
}

pub fn install() {
    let export = |span| SEEN.with_borrow(|seen| seen.exporter.clone()).export(Service::Controller, span);
    let is_ours = filter_fn(|meta| meta.target().starts_with("okdctl"));
    tracing_subscriber::registry().with(Observer.with_filter(is_ours)).with(okdctl_proto::trace::layer(export)).init();
}

struct Observer;

#[derive(Default)]
struct Fields(BTreeMap<&'static str, String>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}").trim_matches('"').into());
    }
}

impl<S: Subscriber> tracing_subscriber::Layer<S> for Observer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, _: Context<'_, S>) {
        mark_activity();
        if attributes.metadata().name() == "step" {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            let (node, name) = (fields.0["node"].clone(), fields.0["otel.name"].clone());
            note(format!("{node}: step {name}"));
            SEEN.with_borrow_mut(|seen| {
                seen.steps.push(StepRun { span: id.clone(), node, name, first_round: seen.round, last_round: None });
            });
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        mark_activity();
        SEEN.with_borrow_mut(|seen| {
            let open = seen.steps.iter_mut().find(|step| step.span == id && step.last_round.is_none());
            open.into_iter().for_each(|step| step.last_round = Some(seen.round));
        });
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        note(format!("[{}] {}", event.metadata().target(), fields.0["message"]));
    }
}
