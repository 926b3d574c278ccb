//! `okdctl config`.

use std::path::PathBuf;

use clap_complete::ArgValueCandidates;
use okdctl_proto::{
    config::{ADMIN_CONFIG, Address, ClientConfig, ClientContext, read_yaml, write_private_yaml},
    rfc3339, tls,
};
use serde_json::{Value, json};

use super::completion;
use crate::{
    client::{Connection, context_of},
    error::{Error, Exit, Result},
    render::{
        Format, say,
        table::{Table, header},
    },
};

#[derive(clap::Subcommand)]
pub enum Config {
    /// List the contexts
    #[command(visible_alias = "get-contexts")]
    Contexts {
        /// As data, for programs
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Format>,
    },
    /// Make a context the current one
    #[command(visible_alias = "use-context")]
    Context {
        /// As `okdctl config contexts` lists it
        #[arg(add = ArgValueCandidates::new(completion::contexts))]
        name: String,
    },
    /// Add the contexts of another file, such as a controller's admin.yaml, and switch to its current one
    Merge {
        /// The config to copy from
        file: PathBuf,
    },
    /// Remove a context, with its key
    Remove {
        /// As `okdctl config contexts` lists it
        #[arg(add = ArgValueCandidates::new(completion::contexts))]
        name: String,
    },
    /// Show the context in use, and when its certificate expires
    Info {
        /// As data, for programs
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Format>,
    },
}

impl Config {
    pub fn run(self, connection: &Connection) -> Result {
        let (path, in_use) = (connection.own_path(), connection.path());
        if in_use.ends_with(ADMIN_CONFIG) && matches!(self, Self::Context { .. } | Self::Remove { .. }) {
            let file = in_use.display();
            return Err(Error::usage(format!(
                "{file} is the controller's: for a config of your own, run `okdctl config merge {file}` with no --config or OKDCTL_CONFIG"
            )));
        }
        match self {
            Self::Contexts { output } => {
                let config = connection.read()?;
                let all = config
                    .contexts
                    .iter()
                    .map(|(name, context)| describe(name, context, *name == config.current_context));
                print(output, &all.collect::<Vec<_>>())?;
            }
            Self::Info { output } => {
                let (name, context) = connection.chosen()?;
                print(output, &[describe(&name, &context, true)])?;
            }
            Self::Context { name } => {
                let config = connection.read()?;
                context_of(&config, &name)?;
                write_private_yaml(&path, &ClientConfig { current_context: name.clone(), ..config })?;
                say(&format!("The current context is {name}."))?;
            }
            Self::Remove { name } => {
                let mut config = connection.read()?;
                context_of(&config, &name)?;
                config.contexts.remove(&name);
                write_private_yaml(&path, &config)?;
                let advice = if name == config.current_context {
                    " It was the current one: choose another with `okdctl config context NAME`."
                } else {
                    ""
                };
                say(&format!("Removed context {name}.{advice}"))?;
            }
            Self::Merge { file } => {
                let own = if path.exists() { read_yaml(&path)? } else { ClientConfig::default() };
                let merged = merge(own, read_yaml(&file)?);
                write_private_yaml(&path, &merged)?;
                say(&format!("Merged into {}; the current context is {}.", path.display(), merged.current_context))?;
            }
        }
        Ok(Exit::Done)
    }
}

/// A context is never overwritten, since its key may exist nowhere else: a newcomer of the same name gets a number.
fn merge(mut own: ClientConfig, other: ClientConfig) -> ClientConfig {
    for (wanted, context) in other.contexts {
        let mut names = [wanted.clone()].into_iter().chain((2..).map(|number| format!("{wanted}-{number}")));
        let name = names.find(|name| own.contexts.get(name).is_none_or(|known| *known == context)).unwrap_or_default();
        if wanted == other.current_context {
            own.current_context = name.clone();
        }
        own.contexts.insert(name, context);
    }
    own
}

fn describe(name: &str, context: &ClientContext, is_current: bool) -> Value {
    let expires = tls::certificate_validity(context.certificate.as_bytes()).map(|(_, end)| rfc3339(end));
    let controllers: Vec<_> = context.controllers.iter().map(Address::to_string).collect();
    json!({"name": name, "current": is_current, "controllers": controllers, "expires": expires})
}

fn print(output: Option<Format>, contexts: &[Value]) -> std::io::Result<()> {
    if let Some(format) = output {
        return format.print(&json!({"items": contexts}));
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
    let row = |context: &Value| {
        let controllers: Vec<_> = context["controllers"].as_array().into_iter().flatten().map(text).collect();
        vec![
            if context["current"] == true { "*" } else { " " }.into(),
            text(&context["name"]),
            controllers.join(","),
            text(&context["expires"]),
        ]
    };
    Table::default()
        .print([header(&["CURRENT", "NAME", "CONTROLLERS", "EXPIRES"])].into_iter().chain(contexts.iter().map(row)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_loses_no_key_and_adds_none_twice() {
        let with_key = |key: &str| {
            let context = ClientContext {
                controllers: Vec::new(),
                ca: String::new(),
                certificate: String::new(),
                key: key.into(),
            };
            ClientConfig { current_context: "a".into(), contexts: [("a".into(), context)].into() }
        };
        let merged = merge(merge(with_key("old"), with_key("new")), with_key("new"));
        let keys: Vec<_> = merged.contexts.iter().map(|(name, context)| (&**name, &*context.key)).collect();
        assert_eq!((keys, &*merged.current_context), (vec![("a", "old"), ("a-2", "new")], "a-2"));
    }
}
