//! Shell completion and manual pages.

use std::{ffi::OsString, path::Path, time::Duration};

use clap::{CommandFactory, FromArgMatches};
use clap_complete::{CompletionCandidate, env::Shells};
use okdctl_proto::{
    names::NodeName,
    v1::{ListNodesRequest, ListOperationsRequest},
};

use super::{Arguments, block_on};
use crate::{
    client::{Client, Connection},
    error::{Error, Exit, Result},
};

/// A shell that waits longer seems to hang.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn print_script(shell: &str) -> Result {
    let shells = Shells::builtins();
    let completer =
        shells.completer(shell).ok_or_else(|| Error::usage(format!("there is no completion for {shell}")))?;
    completer.write_registration("COMPLETE", "okdctl", "okdctl", "okdctl", &mut std::io::stdout())?;
    Ok(Exit::Done)
}

pub fn write_manual(folder: &Path) -> Result {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .map_err(|error| Error::usage(format!("cannot write in {}: {error}", folder.display())))?;
    Ok(Exit::Done)
}

/// The shell runs `okdctl -- WORDS`, with the words that have been typed.
fn connection() -> Connection {
    connection_in(std::env::args_os().skip(2))
}

fn connection_in(typed: impl Iterator<Item = OsString>) -> Connection {
    let (mut words, mut follows_break) = (Vec::<OsString>::new(), false);
    for word in typed {
        // bash hands over `--context=admin@bastion` as five words.
        let is_break = ["=", "@", ":"].iter().any(|mark| word == *mark);
        match words.last_mut().filter(|_| is_break || follows_break) {
            Some(last) => last.push(word),
            None => words.push(word),
        }
        follows_break = is_break;
    }
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(words);
    let mut connection = matches.and_then(|matches| Connection::from_arg_matches(&matches)).unwrap_or_default();
    // The shell has expanded nothing yet.
    if let Some(in_home) = connection.config.as_ref().and_then(|path| path.strip_prefix("~").ok()) {
        connection.config = std::env::home_dir().map(|home| home.join(in_home));
    }
    connection
}

/// With no answer there is nothing to offer, and no place for an error.
fn ask(question: impl AsyncFnOnce(Client) -> Result<Vec<String>>) -> Vec<CompletionCandidate> {
    let answer = async { question(connection().open().await?).await };
    let words = block_on(async { tokio::time::timeout(PATIENCE, answer).await.map_err(Error::failed)? });
    words.unwrap_or_default().into_iter().map(CompletionCandidate::new).collect()
}

pub fn nodes() -> Vec<CompletionCandidate> {
    ask(async |mut client| {
        let list =
            client.list_nodes(ListNodesRequest::default()).await?.into_inner().message().await?.unwrap_or_default();
        // A host chooses its own name, and this one goes to a shell.
        Ok(list.nodes.into_iter().map(|node| node.name).filter(|name| name.parse::<NodeName>().is_ok()).collect())
    })
}

pub fn operations() -> Vec<CompletionCandidate> {
    ask(async |mut client| {
        let list = client.list_operations(ListOperationsRequest { limit: 30 }).await?.into_inner();
        Ok(list.operations.into_iter().map(|operation| operation.id).collect())
    })
}

pub fn contexts() -> Vec<CompletionCandidate> {
    connection().read().unwrap_or_default().contexts.into_keys().map(CompletionCandidate::new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn completion_asks_the_controller_that_the_typed_flags_name() {
        let config = std::env::home_dir().unwrap().join("site");
        for line in [
            "okdctl --config ~/site --context admin@b join no",
            "okdctl operation watch --config=~/site --context=admin@b ",
            "okdctl explain --config = ~/site --context = admin @ b ",
            "okdctl --context admin@b --config ~/site join --pool infra node-1 ",
        ] {
            let found = connection_in(line.split(' ').map(Into::into));
            assert_eq!((found.config.as_ref(), found.context.as_deref()), (Some(&config), Some("admin@b")), "{line}");
        }
    }
}
