use std::{path::PathBuf, process::ExitCode, sync::Arc};

use clap::{Parser, Subcommand};
use okdctl_agent::{executor::Executor, host::Host, image, link};
use okdctl_proto::{config::AGENT_CONFIG, text, tls, trace};
use tracing_subscriber::{filter::filter_fn, prelude::*};

/// The okdctl node agent: it dials the controller and carries out its commands.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Connect to the controller and stay connected
    Run {
        /// The controller's addresses, its CA and a token; waited for if it is missing
        #[arg(long, value_name = "FILE", default_value = AGENT_CONFIG)]
        config: PathBuf,
    },
    /// Make, seal and check a golden image
    #[command(subcommand)]
    Image(image::Command),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    tls::install_crypto_provider();
    let result = match Arguments::parse().command {
        Command::Run { config } => run(config).await,
        Command::Image(command) => command.run().await,
    };
    if let Err(error) = &result {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}

async fn run(config: PathBuf) -> anyhow::Result<()> {
    let (executor, outbox) = Executor::start(Host::this_machine())?;
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).fmt_fields(text::log_fields());
    let log = log.without_time().with_target(false);
    let spans = Arc::clone(&executor);
    tracing_subscriber::registry()
        .with(log.with_filter(filter_fn(|meta| meta.is_event() && meta.target().starts_with("okdctl"))))
        .with(trace::layer(move |span| spans.report_span(span)))
        .init();
    link::run(&config, executor, outbox).await
}
