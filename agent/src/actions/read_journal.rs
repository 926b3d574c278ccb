//! Streams the journal, as fast as the reader takes it.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use okdctl_proto::{
    limits::BATCH_LINES,
    names::UnitName,
    text::Redactor,
    v1::{ReadJournal, fault::Kind},
};
use tokio_stream::StreamExt;

use super::parse_all;
use crate::{
    fault::KnownFault,
    host::{ProcessEvent, Program},
    job::Job,
};

/// How long a line waits for others. journalctl writes a few at a time, and the controller reads only so many messages
/// a second.
const GATHERING: Duration = Duration::from_millis(20);

pub async fn perform(job: &Job, request: &ReadJournal) -> Result<()> {
    let units: Vec<UnitName> = parse_all(&request.units)?;
    let program = Program::new("journalctl", ["--no-pager", "--quiet", "--output=short-iso", "--no-hostname"])
        .with([if request.previous_boot { "--boot=-1" } else { "--boot=0" }])
        .with([request.last_lines.map_or("--lines=all".into(), |count| format!("--lines={count}"))])
        .with(request.follow.then_some("--follow"))
        .with(units.iter().map(|unit| format!("--unit={unit}")));
    let mut batches = pin!(job.host.spawn(&program)?.chunks_timeout(BATCH_LINES, GATHERING));
    let (mut redactor, mut complaint, mut code) = (Redactor::default(), None, 0);
    while let Some(events) = batches.next().await {
        let mut lines = Vec::new();
        for event in events {
            match event {
                ProcessEvent::Stdout(line) => lines.push(redactor.line(&line).into_owned()),
                ProcessEvent::Stderr(line) => complaint = Some(line),
                ProcessEvent::Exit(status) => code = status,
            }
        }
        if !lines.is_empty() {
            job.stream(lines).await?;
        }
    }
    if code == 0 {
        return Ok(());
    }
    let what = if request.previous_boot {
        "the previous boot's journal, which only a persistent journal keeps"
    } else {
        "the journal"
    };
    let why = complaint.unwrap_or_else(|| format!("journalctl exited with status {code}"));
    Err(KnownFault::lasting(Kind::Program, format!("cannot read {what}: {why}")).into())
}
