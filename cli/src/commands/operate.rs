//! What every command that starts an operation shares: its options, its confirmation and its span.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    sync::mpsc,
    time::Duration,
};

use okdctl_proto::{
    config::{parse_yaml, read_text},
    names::SimpleName,
    profile::Profile,
    text::some_of,
    trace,
    v1::{SecretInputs, Selection, Spans, Spec, StartRequest},
};
use tracing_subscriber::prelude::*;

use super::{follow::Watching, millis};
use crate::{
    client::Connection,
    error::{Error, Exit, Result},
    render::note,
};

const SPAN_REPORT_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Operation")]
pub struct Common {
    /// Go on although these checks fail, such as memory,swap-returns; or `all`
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
    /// How long each node may take, such as 90s or 1h30m; 0 for no limit
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// A built-in profile, or one in the controller's folder [default: the node's own]
    #[arg(long, value_name = "NAME", conflicts_with = "file")]
    profile: Option<SimpleName>,
    /// A profile in a file of yours
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    watching: Watching,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Operation")]
pub struct DryRun {
    /// Show what would change, and change nothing
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "server")]
    #[arg(value_parser = ["server", "client", "true", "none", "false"], hide_possible_values = true)]
    dry_run: Option<String>,
}

impl DryRun {
    pub fn is_set(&self) -> bool {
        self.dry_run.as_deref().is_some_and(|mode| !matches!(mode, "none" | "false"))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Operation")]
pub struct Consent {
    /// Do not ask before what cannot be undone
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    /// `action` goes before the nodes' names.
    pub fn obtain(&self, connection: &Connection, action: &str, selection: &Selection) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let names: Vec<_> = selection.targets.iter().map(|target| &target.name).collect();
        let which = if names.is_empty() {
            format!("every node that matches {}", selection.selector)
        } else {
            some_of(&names, 10)
        };
        if !io::stdin().is_terminal() {
            return Err(Error::usage(format!("this would {action} {which}: confirm with --yes")));
        }
        note(&format!("In context {}, this will {action} {which}.", connection.chosen()?.0))?;
        io::stderr().write_all(b"Go on? [y/N] ")?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        if matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
            Ok(())
        } else {
            Err(Error::refused("not confirmed; nothing was changed"))
        }
    }
}

/// Both are parsed here as well, so that an error can name its file.
pub fn read_secrets(pull_secret: Option<&PathBuf>, profile: Option<&PathBuf>) -> Result<SecretInputs> {
    let read = |path: &PathBuf| match read_text(path)? {
        text if text.trim().is_empty() => Err(Error::usage(format!("{} is empty", path.display()))),
        text => Ok(text),
    };
    let mut secrets =
        SecretInputs { pull_secret: pull_secret.map(read).transpose()?.unwrap_or_default(), ..SecretInputs::default() };
    if let Some(path) = pull_secret {
        serde_json::from_str::<serde_json::Value>(&secrets.pull_secret)
            .map_err(|error| Error::usage(format!("{} is not JSON: {error}", path.display())))?;
    }
    if let Some(path) = profile {
        secrets.profile = read(path)?;
        parse_yaml::<Profile>(&secrets.profile, path)?;
    }
    Ok(secrets)
}

impl Common {
    /// `own` is the part of the spec that differs by command.
    pub fn request(&self, own: Spec, selection: Selection, pull_secret: Option<&PathBuf>) -> Result<StartRequest> {
        let spec = Spec {
            timeout_ms: millis(self.timeout),
            ignore_checks: self.ignore_preflight_errors.iter().map(|id| id.trim().into()).collect(),
            profile: self.profile.as_deref().unwrap_or_default().into(),
            // A dry run reports on every node.
            max_failures: if own.dry_run { 0 } else { own.max_failures },
            ..own
        };
        let secrets = read_secrets(pull_secret, self.file.as_ref())?;
        Ok(StartRequest {
            selection: Some(selection),
            spec: Some(spec),
            secrets: Some(secrets),
            traceparent: String::new(),
        })
    }

    /// Starts the operation under a span of its own, which is the root of the trace, and follows it.
    pub async fn start(&self, connection: &Connection, request: StartRequest) -> Result {
        let (sender, ended_spans) = mpsc::channel();
        let _tracing =
            tracing_subscriber::registry().with(trace::layer(move |span| drop(sender.send(span)))).set_default();
        let kind = request.spec.as_ref().map_or("", Spec::kind);
        let span = tracing::info_span!("command", otel.name = format!("okdctl {kind}"));

        let mut client = connection.open().await?;
        let started =
            client.start(StartRequest { traceparent: trace::traceparent_of(&span), ..request }).await?.into_inner();
        let exit = self.watching.after_start(connection, &mut client, &started).await;
        if matches!(exit, Ok(Exit::Failed | Exit::Refused)) {
            trace::mark_failed(&span, "not every node succeeded");
        }
        drop(span);
        if !started.attached {
            // A trace without its root is no reason to fail the command.
            let report = client.report_spans(Spans { spans: ended_spans.try_iter().collect() });
            let _ = tokio::time::timeout(SPAN_REPORT_TIME, report).await;
        }
        exit
    }
}
