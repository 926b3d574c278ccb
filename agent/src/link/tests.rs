//! The agent's stored formats, and its memory of epochs.

#[path = "../../../tests/samples/whole.rs"]
mod whole;

use std::{fs, path::PathBuf, sync::Arc};

use okdctl_proto::config::{AgentConfig, ClientConfig, read_yaml};
use serde::Serialize;
use serde_json::Value;
use tempfile::TempDir;

use self::whole::{assert_read_whole, sample};
use super::{epoch::Epoch, identity::Identity};
use crate::{
    executor::Executor,
    host::{Host, SystemRunner},
    journal::Journal,
    undo::{Book, UndoLog},
};

/// Nothing here runs a program.
fn host_with_samples() -> (TempDir, Host, PathBuf) {
    let root = TempDir::new().unwrap();
    let state = root.path().join("var/lib/okdctl");
    fs::create_dir_all(&state).unwrap();
    for file in fs::read_dir(sample("agent-1")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), state.join(file.file_name())).unwrap();
    }
    let host = Host::new(root.path().into(), Arc::new(SystemRunner));
    (root, host, state)
}

fn assert_same_as_sample(name: &str, read: &impl Serialize) {
    let mut stored: Value = serde_json::from_slice(&fs::read(sample("agent-1").join(name)).unwrap()).unwrap();
    assert_eq!(stored.as_object_mut().unwrap().remove("format"), Some(1.into()));
    assert_read_whole(&stored, read);
}

#[test]
fn the_samples_of_state_and_configs_open_whole() {
    let (_root, host, _) = host_with_samples();
    assert_same_as_sample("journal.json", &Journal::open(&host).unwrap());
    assert_same_as_sample("undo.json", &Book::Join.read(&host).unwrap());
    assert_same_as_sample("trial.json", &Book::Trial.read(&host).unwrap());

    let config: AgentConfig = read_yaml(&sample("agent-config-1.yaml")).unwrap();
    assert_read_whole(&read_yaml(&sample("agent-config-1.yaml")).unwrap(), &config);
    let cli: ClientConfig = read_yaml(&sample("cli-config-1.yaml")).unwrap();
    assert_read_whole(&read_yaml(&sample("cli-config-1.yaml")).unwrap(), &cli);

    let (epoch, identity) = (Epoch::load(&host).unwrap(), Identity::load_or_create(&host).unwrap());
    assert_same_as_sample("epoch.json", &epoch);
    assert!(epoch.highest(&config.ca) > 0);
    let trust: Value = read_yaml(&sample("agent-1/trust.json")).unwrap();
    assert_eq!(identity.ca(&config.ca), trust["ca"]);
    assert_ne!(identity.ca(&config.ca), config.ca);
}

#[tokio::test]
async fn a_newer_state_file_is_refused_and_left_as_it_is() {
    fn change(log: &mut UndoLog) -> anyhow::Result<()> {
        log.had_swap ^= true;
        Ok(())
    }
    type Open = fn(&Host) -> anyhow::Result<()>;
    let files: [(&str, Open); 5] = [
        ("journal.json", |host| Executor::start(host.clone()).map(drop)),
        ("undo.json", |host| Book::Join.add(host, change)),
        ("trial.json", |host| Book::Trial.add(host, change)),
        ("trust.json", |host| Identity::load_or_create(host).map(drop)),
        ("epoch.json", |host| Epoch::load(host).map(drop)),
    ];
    for (name, open) in files {
        let (_root, host, state) = host_with_samples();
        let newer = r#"{"format": 2, "outcomes": "of another shape", "paths": 7}"#;
        fs::write(state.join(name), newer).unwrap();
        let error = open(&host).unwrap_err().to_string();
        assert!(error.contains(&format!("{name} has format 2")) && error.contains("update the agent"), "{error}");
        assert_eq!(fs::read_to_string(state.join(name)).unwrap(), newer);
    }
}

#[test]
fn an_older_epoch_is_refused_after_a_restart_and_when_nothing_can_be_written() {
    let (_root, host, state) = host_with_samples();
    Epoch::default().admit(&host, "ca", 7).unwrap();
    let mut epoch = Epoch::load(&host).unwrap();
    assert!(epoch.admit(&host, "ca", 6).unwrap_err().to_string().contains("epoch 6 is older than 7"));
    epoch.admit(&host, "ca", 7).unwrap();

    // Not even root can put a file in a directory's place.
    fs::remove_file(state.join("epoch.json")).unwrap();
    fs::create_dir(state.join("epoch.json")).unwrap();
    epoch.admit(&host, "ca", 9).unwrap();
    assert!(epoch.admit(&host, "ca", 8).is_err());
    fs::remove_dir(state.join("epoch.json")).unwrap();
    epoch.admit(&host, "ca", 9).unwrap();
    assert_eq!(Epoch::load(&host).unwrap().highest("ca"), 9);

    epoch.admit(&host, "another site's CA", 1).unwrap();
}
