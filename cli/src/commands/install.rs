//! `okdctl install`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use okdctl_proto::{
    config::{read_text, read_text_up_to},
    limits::IGNITION_BYTES,
    names::{HostPath, ImageRef, LabelKey, Release, UnitName},
    v1::{self, InstallerFiles, ListNodesRequest, Role, Selection, Spec, Target, spec::Work},
};

use super::{
    inspect::parse_unit,
    maintain::Unneeded,
    operate::{Common, DryRun},
};
use crate::{
    client::Connection,
    error::{Error, Result},
    inventory::Inventory,
    targets::{from_hosts, group_of, warn_of},
};

const GROUPS: [(&str, Role); 3] =
    [("bootstrap", Role::Bootstrap), ("masters", Role::Master), ("workers", Role::Worker)];
const FILES: [&str; 4] = ["bootstrap.ign", "master.ign", "worker.ign", "auth/kubeconfig"];

#[derive(clap::Args)]
#[command(mut_arg("timeout", |timeout| timeout.default_value("90m")))]
pub struct Install {
    /// The folder that `openshift-install create ignition-configs` wrote
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// An Ansible inventory with the groups bootstrap, masters and workers [default: go by agents' labels]
    #[arg(short, long, value_name = "PATH")]
    inventory: Option<PathBuf>,
    /// Without an inventory, the agents' label whose value is bootstrap, master or worker
    #[arg(long, value_name = "KEY", default_value = "role", conflicts_with = "inventory")]
    role_label: LabelKey,
    /// Do not start this unit of bootstrap.ign; approve-csr.service is never started
    #[arg(long, value_name = "UNIT", value_parser = parse_unit, value_delimiter = ',')]
    exclude_service: Vec<UnitName>,
    /// A blank device on every host, to format for containers' storage
    #[arg(long, value_name = "DEVICE")]
    storage_device: Option<HostPath>,
    /// CRI-O's pause image [default: the release's]
    #[arg(long, value_name = "IMAGE")]
    pause_image: Option<ImageRef>,
    /// The release's image [default: the one that bootstrap.ign names]
    #[arg(long, value_name = "IMAGE")]
    release_image: Option<ImageRef>,
    /// The OKD release, such as 4.18 [default: the one that bootstrap.ign names]
    #[arg(long, value_name = "VERSION")]
    release: Option<Release>,
    /// Its Kubernetes, such as 1.31 [default: that of the release]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Release>,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    consent: Unneeded,
}

pub fn read_folder(folder: &Path) -> Result<InstallerFiles> {
    let missing: Vec<_> = FILES.into_iter().filter(|name| !folder.join(name).is_file()).collect();
    if !missing.is_empty() {
        return Err(Error::usage(format!(
            "{} lacks {}: run `openshift-install create ignition-configs`",
            folder.display(),
            missing.join(", ")
        )));
    }
    let [bootstrap, master, worker, kubeconfig] = FILES.map(|name| folder.join(name));
    Ok(InstallerFiles {
        bootstrap: read_text_up_to(&bootstrap, IGNITION_BYTES)?,
        master: read_text(&master)?,
        worker: read_text(&worker)?,
        kubeconfig: read_text(&kubeconfig)?,
    })
}

impl Install {
    pub async fn run(self, connection: &Connection) -> Result {
        let files = read_folder(&self.dir)?;
        let targets = match &self.inventory {
            Some(path) => from_inventory(path)?,
            None => from_labels(connection, &self.role_label).await?,
        };
        fn text(value: &Option<impl ToString>) -> String {
            value.as_ref().map(ToString::to_string).unwrap_or_default()
        }
        let options = v1::Install {
            release: text(&self.release),
            kubernetes: text(&self.kubernetes),
            release_image: text(&self.release_image),
            pause_image: text(&self.pause_image),
            storage_device: text(&self.storage_device),
            exclude_services: self.exclude_service.iter().map(UnitName::to_string).collect(),
        };
        let spec = Spec { work: Some(Work::Install(options)), dry_run: self.dry_run.is_set(), ..Spec::default() };
        let mut request = self.common.request(spec, Selection { targets, ..Selection::default() }, None)?;
        request.secrets.get_or_insert_default().installer = Some(files);
        self.common.start(connection, request).await
    }
}

fn from_inventory(path: &Path) -> Result<Vec<Target>> {
    let (inventory, mut targets) = (Inventory::load(path)?, Vec::<Target>::new());
    let mut unhonoured = BTreeMap::new();
    for (group, role) in GROUPS {
        // A compact cluster has no workers.
        let hosts = if role == Role::Worker {
            inventory.hosts_in(group).unwrap_or_default()
        } else {
            group_of(&inventory, path, group)?
        };
        let variables = hosts.iter().flat_map(|host| host.vars.keys()).filter(|name| name.starts_with("openshift_"));
        unhonoured
            .extend(variables.map(|name| (name.clone(), "install goes by the installer's folder and its own options")));
        let earlier = targets.len();
        for target in from_hosts(&hosts)?.selection.targets {
            if targets.iter().take(earlier).any(|other| other.name == target.name) {
                return Err(Error::refused(format!(
                    "{} is in {group} and in another of the groups, and may have only one role",
                    target.name
                )));
            }
            targets.push(Target { name: target.name, address: target.address, role: role.into(), ..Target::default() });
        }
    }
    warn_of(&unhonoured)?;
    Ok(targets)
}

async fn from_labels(connection: &Connection, key: &LabelKey) -> Result<Vec<Target>> {
    let request = ListNodesRequest {
        selection: Some(Selection { selector: key.to_string(), ..Selection::default() }),
        watch: false,
    };
    let nodes =
        connection.open().await?.list_nodes(request).await?.into_inner().message().await?.unwrap_or_default().nodes;
    let target = |node: v1::NodeInfo| {
        let value = node.labels.get(&**key)?;
        let (_, role) =
            GROUPS.into_iter().find(|(group, _)| group.trim_end_matches('s') == value.trim_end_matches('s'))?;
        matches!(&*node.agent, "online" | "offline").then(|| Target {
            name: node.agent_id,
            role: role.into(),
            ..Target::default()
        })
    };
    let targets: Vec<_> = nodes.into_iter().filter_map(target).collect();
    if targets.is_empty() {
        return Err(Error::refused(format!(
            "no agent has the label {key}=bootstrap, master or worker: set it with `okdctl agent label`, or give -i"
        )));
    }
    Ok(targets)
}
