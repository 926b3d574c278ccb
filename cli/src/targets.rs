//! Which nodes a command means: names, a selector, or a group of an openshift-ansible inventory.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use clap_complete::ArgValueCandidates;
use okdctl_proto::{
    config::read_yaml,
    selector::Selector,
    v1::{Selection, Target},
};
use serde_json::Value;

use crate::{
    commands::completion,
    error::{Error, Result},
    inventory::{Host, Inventory},
    render::warn,
};

#[derive(clap::Args)]
#[group(id = "which", required = true)]
#[command(next_help_heading = "Nodes")]
pub struct Targets {
    /// A node's name, an unambiguous short name, an address or an agent's ID
    #[arg(value_name = "NODE", conflicts_with = "inventory", add = ArgValueCandidates::new(completion::nodes))]
    nodes: Vec<String>,
    /// The nodes with these labels, as in kubectl: rack=a,role!=db
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// An Ansible inventory: INI, YAML, a script, or the JSON of `ansible-inventory --list`
    #[arg(short, long, value_name = "PATH")]
    inventory: Option<PathBuf>,
    /// The inventory's group [default: new_workers for join and check, otherwise workers]
    #[arg(long, value_name = "NAME", requires = "inventory")]
    group: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Chosen {
    pub selection: Selection,
    /// The inventory's `openshift_pull_secret_path`.
    pub pull_secret: Option<PathBuf>,
    /// Each variable that has no effect, and why.
    pub unhonoured: BTreeMap<String, &'static str>,
}

impl Targets {
    /// Warns of what the inventory asks in vain.
    pub fn choose(&self, default_group: &str) -> Result<Chosen> {
        let mut chosen = match &self.inventory {
            Some(path) => {
                from_hosts(&group_of(&Inventory::load(path)?, path, self.group.as_deref().unwrap_or(default_group))?)?
            }
            None => Chosen { selection: named(&self.nodes), ..Chosen::default() },
        };
        chosen.selection.selector = self.selector.clone().unwrap_or_default();
        chosen.selection.selector.parse::<Selector>()?;
        if chosen.selection == Selection::default() {
            return Err(Error::usage("the selector is empty: name the nodes, or give a label"));
        }
        warn_of(&chosen.unhonoured)?;
        Ok(chosen)
    }
}

pub fn warn_of(unhonoured: &BTreeMap<String, &str>) -> Result<()> {
    for (variable, why) in unhonoured {
        warn(&format!("the inventory's {variable} is not honoured: {why}"))?;
    }
    Ok(())
}

pub fn named(names: &[String]) -> Selection {
    Selection {
        targets: names.iter().map(|name| Target { name: name.clone(), ..Target::default() }).collect(),
        ..Selection::default()
    }
}

pub fn group_of(inventory: &Inventory, path: &Path, group: &str) -> Result<Vec<Host>> {
    let path = path.display();
    match inventory.hosts_in(group) {
        Some(hosts) if hosts.is_empty() => Err(Error::usage(format!("{path}: the group {group} has no hosts"))),
        Some(hosts) => Ok(hosts),
        None => {
            let known: Vec<_> = inventory.groups().take(50).collect();
            Err(Error::usage(format!("{path} has no group {group}; it has: {}", known.join(", "))))
        }
    }
}

pub fn from_hosts(hosts: &[Host]) -> Result<Chosen> {
    let mut chosen = Chosen::default();
    let (mut pull_secrets, mut kubeconfigs) = (BTreeSet::new(), BTreeSet::new());
    for host in hosts {
        let mut target = Target { name: host.name.clone(), ..Target::default() };
        for (variable, value) in &host.vars {
            let plain = match value {
                Value::String(text) => Some(text.clone()).filter(|text| !text.contains("{{")),
                Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
                _ => None,
            };
            let unusable =
                |what: &str| Error::usage(format!("the inventory's {variable} for {} must be {what}", host.name));
            let text = || plain.clone().ok_or_else(|| unusable("plain text: templates and vault values are not read"));
            let why_not = match &**variable {
                "ansible_host" => {
                    target.address = plain.unwrap_or_default();
                    None
                }
                "openshift_node_machineconfigpool" => {
                    target.pool = text()?;
                    None
                }
                "openshift_node_bootstrap_port" => {
                    target.mcs_port = Some(text()?.parse::<u16>().map_err(|_| unusable("a port"))?.into());
                    None
                }
                // Variables come in order of name, so the endpoint is seen first, and outranks the server.
                "openshift_node_bootstrap_endpoint" | "openshift_node_bootstrap_server" => {
                    if target.mcs_url.is_empty() {
                        target.mcs_url = text()?;
                    }
                    None
                }
                "openshift_pull_secret_path" => {
                    pull_secrets.insert(expand_home(&text()?));
                    None
                }
                "openshift_kubeconfig_path" | "openshift_node_kubeconfig_path" => {
                    kubeconfigs.insert((variable, plain));
                    None
                }
                "openshift_node_tls_verify" => {
                    let is_on = matches!(&*text()?.to_lowercase(), "true" | "yes" | "on" | "1" | "y");
                    (!is_on).then_some("TLS is always verified; add the registry's CA to the cluster's trust bundle")
                }
                hook if hook.starts_with("openshift_node_") && hook.ends_with("_hook") => {
                    Some("hooks are executables in /etc/okdctl/hooks on the node")
                }
                "openshift_packages" | "openshift_node_packages" | "openshift_node_support_packages" => {
                    Some("list them under `packages` in a profile, with the built-in ones, which that list replaces")
                }
                other => other.starts_with("openshift_").then_some("okdctl has no such setting"),
            };
            chosen.unhonoured.extend(why_not.map(|why| (variable.clone(), why)));
        }
        chosen.selection.targets.push(target);
    }
    let mut servers = BTreeSet::new();
    for (variable, path) in kubeconfigs {
        match path.and_then(|path| api_server_of(&expand_home(&path))) {
            Some(server) => drop(servers.insert(server)),
            None => drop(
                chosen
                    .unhonoured
                    .insert(variable.clone(), "it cannot be read, so the controller's cluster is used unchecked"),
            ),
        }
    }
    if pull_secrets.len() > 1 || servers.len() > 1 {
        return Err(Error::usage(
            "the inventory's hosts have different pull secrets or clusters: run one command for each group",
        ));
    }
    chosen.selection.api_url = servers.pop_first().unwrap_or_default();
    Ok(Chosen { pull_secret: pull_secrets.pop_first(), ..chosen })
}

fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

/// Only the address of the current context's cluster is taken from it.
fn api_server_of(kubeconfig: &Path) -> Option<String> {
    let config: Value = read_yaml(kubeconfig).ok()?;
    let entry =
        |list: &str, name: &Value| config[list].as_array()?.iter().find(|entry| entry["name"] == *name).cloned();
    let current = entry("contexts", &config["current-context"])
        .and_then(|context| entry("clusters", &context["context"]["cluster"]));
    current.as_ref().unwrap_or(&config["clusters"][0])["cluster"]["server"].as_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(text: &str) -> Result<Chosen> {
        let folder = tempfile::tempdir().unwrap();
        let (path, kubeconfig) = (folder.path().join("hosts"), folder.path().join("kubeconfig"));
        std::fs::write(&kubeconfig, "clusters: [{name: c, cluster: {server: 'https://api.c.test:6443'}}]").unwrap();
        std::fs::write(&path, text.replace("KUBECONFIG", kubeconfig.to_str().unwrap())).unwrap();
        from_hosts(&group_of(&Inventory::load(&path)?, Path::new("hosts"), "new_workers")?)
    }

    #[test]
    fn the_playbooks_variables_are_honoured_or_named() {
        let text = "[all:vars]\nansible_user=root\nopenshift_kubeconfig_path=\"KUBECONFIG\"\nopenshift_node_tls_verify=false\n\
                    openshift_node_bootstrap_server=https://s:1\nopenshift_pull_secret_path=/p.json\nopenshift_fancy=1\n\
                    [new_workers]\nW-1 openshift_node_machineconfigpool=infra ansible_host=10.0.0.1 openshift_node_bootstrap_port=2\n\
                    w-2 openshift_node_bootstrap_endpoint=https://e/config/x # spare\n[workers]\nold\n";
        let chosen = choose(text).unwrap();
        let [first, second] = &chosen.selection.targets[..] else { panic!("{chosen:?}") };
        let expected = Target {
            name: "w-1".into(),
            address: "10.0.0.1".into(),
            pool: "infra".into(),
            mcs_url: "https://s:1".into(),
            mcs_port: Some(2),
            ..Target::default()
        };
        assert_eq!((first, &*second.mcs_url), (&expected, "https://e/config/x"));
        assert_eq!(chosen.selection.api_url, "https://api.c.test:6443");
        assert_eq!(chosen.pull_secret, Some("/p.json".into()));
        assert_eq!(chosen.unhonoured.keys().collect::<Vec<_>>(), ["openshift_fancy", "openshift_node_tls_verify"]);
        assert_eq!(choose(&format!("\u{feff}{}", text.replace('\n', " \r\n"))).unwrap(), chosen);
    }

    #[test]
    fn a_group_that_yields_no_hosts_is_an_error_and_not_a_success() {
        for (text, cause) in [
            ("[new_worker]\na\n", "no group new_workers"),
            ("[new_workers]\n[workers]\na\n", "has no hosts"),
            ("[new_workers]\na openshift_node_machineconfigpool='{{ p }}'\n", "plain text"),
            ("[new_workers]\na openshift_node_bootstrap_port=99999\n", "a port"),
        ] {
            assert!(choose(text).unwrap_err().message.contains(cause), "{text}");
        }
    }
}
