//! Times the commands that take an Ignition config, an inventory or a node's pods, each small and large.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::growth::{Comparison, Meter};
use super::history::numbers_to_fill;
use crate::standins::mcs::Fault;
use crate::standins::worker_config::ignition_file;
use crate::{Lab, Node, NodeOptions, Run};

const CONFIG_BYTES: [usize; 2] = [100_000, 10_000_000];
const REFUSED: i32 = 3;

pub fn measure(lab: &Lab, rounds: u8, as_json: bool) -> Result<()> {
    let compare = Comparison { lab, rounds, as_json };
    let nodes = lab.add_nodes(&["fed-small", "fed-large"], NodeOptions::default())?;
    compare.of("inventory", [50, 5000], |meter, hosts| inventory(lab, meter, hosts))?;
    configs(compare, &nodes)?;
    compare.of("pods", [5, 250], |meter, count| pods(lab, meter, &nodes[0], count))
}

/// Half of the hosts have an agent, which is offline, and half have none. So each is looked up, and then refused.
fn inventory(lab: &Lab, meter: &mut Meter, hosts: usize) -> Result<()> {
    lab.kill_controller()?;
    lab.query_store(&format!(
        "{} INSERT INTO agents SELECT new, NULL, json_set(record, '$.id', new, '$.facts.machine_id', new,
           '$.facts.hostname', printf('host-%05d.lab.test', n), '$.labels', json_object('copy', 'yes'))
         FROM (SELECT n, printf('%08x%056d', n, 0) AS new FROM numbers),
              (SELECT record FROM agents WHERE record LIKE '%fed-small%' LIMIT 1)",
        numbers_to_fill("agents", hosts / 2)
    ))?;
    let (mut ini, mut racks) = (String::from("[all:vars]\nansible_user=root\n"), json!({}));
    for number in 0..hosts {
        let (name, rack) = (format!("host-{number:05}.lab.test"), format!("rack_{}", number / 25));
        let address = format!("10.200.{}.{}", number / 250, number % 250 + 1);
        if number % 25 == 0 {
            ini += &format!("[new_workers:children]\n{rack}\n[{rack}:vars]\nrack={rack}\n[{rack}]\n");
            racks[&rack]["vars"]["rack"] = rack.clone().into();
        }
        ini += &format!("{name} ansible_host={address} serial={number}\n");
        racks[&rack]["hosts"][name] = json!({"ansible_host": address, "serial": number});
    }
    let yaml = json!({"all": {"vars": {"ansible_user": "root"}, "children": {"new_workers": {"children": racks}}}});
    fs::write(lab.path("hosts.ini"), &ini)?;
    fs::write(lab.path("and-one.ini"), ini + "[new_workers]\nfed-small\n")?;
    fs::write(lab.path("hosts.yaml"), serde_saphyr::to_string(&yaml)?)?;

    meter.start_afresh(None)?;
    for file in ["hosts.ini", "hosts.yaml"] {
        meter.both(&format!("join -i {file}"), &format!("okdctl join -i {file}"), REFUSED)?;
        ensure!(meter.output()?.lines().count() == hosts + 2, "not every host of {file} has its event");
    }
    meter.replay(REFUSED)?;
    retry_and_cancel(lab, meter)?;
    approve(lab, meter, &format!("asking-{hosts}"))?;
    meter.once("agent label", &format!("okdctl agent label -l copy=yes hosts={hosts}"), 0)?;
    meter.once("agent revoke", "okdctl agent revoke -l copy=yes --yes", 0)?;
    lab.query_store("DELETE FROM agents WHERE json_extract(record, '$.labels.copy') = 'yes'").map(drop)
}

/// The operation that is cancelled has one real node beside the others, which waits for a stalled MCS.
fn retry_and_cancel(lab: &Lab, meter: &mut Meter) -> Result<()> {
    meter.both("operation retry", &format!("okdctl operation retry {}", meter.newest_operation()?), REFUSED)?;
    lab.node("fed-small")?.wait_for_agent("online")?;
    lab.set_mcs_fault(Some(Fault::Stall))?;
    let id = lab.okdctl(&["join", "--wait=false", "-i"]).arg(lab.path("and-one.ini")).run()?;
    meter.once("operation cancel", &format!("okdctl operation cancel {id}"), 0)?;
    lab.okdctl(&["operation", "watch", &id]).outcome()?;
    lab.set_mcs_fault(None)
}

fn approve(lab: &Lab, meter: &mut Meter, name: &str) -> Result<()> {
    let node = lab.add_node_without_token(name)?;
    meter.once("agent approve", &format!("okdctl agent approve {name}"), 0)?;
    node.remove()
}

/// The same number of bytes in three shapes. The last joins both nodes.
fn configs(compare: Comparison, nodes: &[Node]) -> Result<()> {
    let (lab, once) = (compare.lab, Comparison { rounds: 1, ..compare });
    let serve = |section: &str, list: &str, bytes: usize, entry: &dyn Fn(usize) -> Value| {
        let mut config = lab.served_config("worker")?;
        let mut entries = config[section][list].as_array().cloned().unwrap_or_default();
        entries.extend((0..bytes / (entry(0).to_string().len() + 1)).map(entry));
        config[section][list] = entries.into();
        lab.set_mcs_fault(Some(Fault::Body(config.to_string())))
    };
    let file =
        |number: usize, text: &str| ignition_file(&format!("/etc/bulk/{:03}/{number:06}", number / 500), text, 0o644);
    let check = format!("okdctl check {}", nodes[0].name());

    once.of("config of groups", CONFIG_BYTES, |meter, bytes| {
        serve("passwd", "groups", bytes, &|number| json!({"name": format!("g{number:06}")}))?;
        meter.start_afresh(Some(&nodes[0]))?;
        meter.once("check", &check, 0)
    })?;
    once.of("config of tiny files", CONFIG_BYTES, |meter, bytes| {
        serve("storage", "files", bytes, &|number| file(number, "on"))?;
        meter.start_afresh(Some(&nodes[0]))?;
        meter.once("check", &check, 0)?;
        meter.both("join --dry-run", &format!("okdctl join --dry-run {}", nodes[0].name()), 0)
    })?;
    let text: String = (0..400).map(|line| format!("setting_{line} = value {line}\n")).collect();
    once.of("config", CONFIG_BYTES, |meter, bytes| {
        let node = &nodes[usize::from(bytes == CONFIG_BYTES[1])];
        serve("storage", "files", bytes, &|number| file(number, &text))?;
        meter.start_afresh(Some(node))?;
        meter.both("check", &format!("okdctl check {}", node.name()), 0)?;
        meter.both("join --dry-run", &format!("okdctl join --dry-run {}", node.name()), 0)?;
        // In two parts, since the agent's peak would be lost in the reboot.
        meter.once("join --stage", &format!("okdctl join --stage {}", node.name()), 0)?;
        meter.replay(0)?;
        meter.once("join, staged", &format!("okdctl join {}", node.name()), 0)?;
        node.sh("test -s /etc/bulk/000/000001").map(drop)
    })?;
    lab.set_mcs_fault(None)
}

/// The kubelet is frozen, so the pods never start, and with no grace period each is gone as soon as it is evicted.
fn pods(lab: &Lab, meter: &mut Meter, node: &Node, count: usize) -> Result<()> {
    meter.start_afresh(Some(node))?;
    node.sh("systemctl kill --kill-who=main --signal=STOP kubelet")?;
    let environment: Vec<_> = (0..30).map(|n| json!({"name": format!("SETTING_{n}"), "value": "a value"})).collect();
    let container = json!({"name": "main", "image": "registry.invalid/none", "env": environment});
    let spec = json!({"nodeName": node.name(), "terminationGracePeriodSeconds": 0, "containers": [container]});
    let pod = |n| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": format!("pod-{n}")}, "spec": spec});
    lab.apply(&(0..count).map(pod).collect::<Vec<_>>())?;

    meter.both("reboot --dry-run", &format!("okdctl reboot --force --dry-run {}", node.name()), 0)?;
    meter.once("reboot -o json", &format!("okdctl reboot --force {} -o json", node.name()), 0)?;
    let events = meter.output()?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let drain =
        events.iter().rfind(|event| event["step"] == "drain" && event["event"] == "step").context("no drain")?;
    ensure!(drain["changes"].as_array().map(Vec::len) == Some(count), "not every pod was evicted");
    meter.record("its drain", vec![("seconds", drain["seconds"].as_f64().context("the drain has no time")?)]);
    meter.replay(0)
}
