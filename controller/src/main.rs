use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nix::sys::stat::{Mode, umask};
use okdctl_controller::{backup, serve};

/// The okdctl controller: it serves agents and operators, and runs their operations.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve; on first start, create the CA, the database and an admin's config
    Serve(Box<serve::Options>),
    /// Write the CA and all state to a file; the controller may be running
    Backup(backup::Options),
    /// Fill an empty store from such a file
    Restore(backup::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    okdctl_proto::tls::install_crypto_provider();
    // The database holds the CA's key.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let result = match Arguments::parse().command {
        Command::Serve(options) => serve::run(*options).await,
        Command::Backup(options) => backup::back_up(options).await,
        Command::Restore(options) => backup::restore(options).await,
    };
    if let Err(error) = &result {
        eprintln!("error: {}", okdctl_proto::text::error_chain(error));
    }
    ExitCode::from(u8::from(result.is_err()))
}
