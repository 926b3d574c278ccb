//! One file for each command, or family of commands.

mod agent;
mod ca;
pub(crate) mod completion;
mod config;
mod follow;
mod get;
mod inspect;
mod install;
mod join;
mod maintain;
mod operate;
mod operation;
mod token;
mod user;

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};

use crate::{client::Connection, error::Result};

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 a node failed, 2 usage, 3 refused before any change, 130 detached by Ctrl-C.";

/// Adds your own machines to an OKD cluster, and looks after them.
#[derive(Parser)]
#[command(name = "okdctl", version, after_help = EXIT_CODES, max_term_width = 110)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Make hosts into workers: check, prepare, reboot, and wait for Ready
    Join(join::Join),
    /// Run a join's checks, and change nothing
    Check(join::Check),
    /// Bring up a new cluster: bootstrap, masters, workers
    Install(install::Install),
    #[command(flatten)]
    Maintain(maintain::Maintain),
    /// List nodes, operations, tokens, users or the audit record
    #[command(subcommand)]
    Get(get::Get),
    /// Name the most likely reason why a node does not work, and its fix
    Explain(inspect::Explain),
    /// Print a node's journal
    Logs(inspect::Logs),
    /// Write a bundle of facts and journals, with secrets hidden
    Support(inspect::Support),
    /// Watch, cancel, retry or trace an operation
    #[command(subcommand)]
    Operation(operation::Operation),
    /// Create or revoke the tokens with which agents enrol; `get tokens` lists them
    #[command(subcommand)]
    Token(token::Token),
    /// Approve, revoke or label agents
    #[command(subcommand)]
    Agent(agent::Agent),
    /// Create or revoke the controller's users; `get users` lists them
    #[command(subcommand)]
    User(user::User),
    /// Rotate the controller's CA
    #[command(subcommand)]
    Ca(ca::Authority),
    /// Manage the contexts in your config
    #[command(subcommand)]
    Config(config::Config),
    /// Print the script that makes a shell complete okdctl's commands and node names
    Completion {
        /// For bash, put `source <(okdctl completion bash)` in ~/.bashrc
        #[arg(value_parser = ["bash", "zsh", "fish", "elvish", "powershell"])]
        shell: String,
    },
    /// Write the manual pages into a folder
    Man {
        /// Such as /usr/local/share/man/man1
        folder: PathBuf,
    },
}

impl Arguments {
    pub async fn run(self) -> Result {
        let connection = &self.connection;
        match self.command {
            Command::Join(command) => command.run(connection).await,
            Command::Check(command) => command.run(connection).await,
            Command::Install(command) => command.run(connection).await,
            Command::Maintain(command) => command.run(connection).await,
            Command::Get(command) => command.run(connection).await,
            Command::Explain(command) => command.run(connection).await,
            Command::Logs(command) => command.run(connection).await,
            Command::Support(command) => command.run(connection).await,
            Command::Operation(command) => command.run(connection).await,
            Command::Token(command) => command.run(connection).await,
            Command::Agent(command) => command.run(connection).await,
            Command::User(command) => command.run(connection).await,
            Command::Ca(command) => command.run(connection).await,
            Command::Config(command) => command.run(connection),
            Command::Completion { shell } => completion::print_script(&shell),
            Command::Man { folder } => completion::write_manual(&folder),
        }
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup that lost the race for the controller is not waited for.
    runtime.shutdown_background();
    result
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent() {
        super::Arguments::command().debug_assert();
    }
}
