//! Compares the inventory reader with the real `ansible-inventory`.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use okdctl::inventory::Inventory;
use serde_json::{Value, json};
use tempfile::TempDir;

fn write(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        if content.starts_with("#!") {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
    }
    directory
}

fn ansible_list(path: &Path) -> Output {
    Command::new("ansible-inventory")
        .args(["--list", "-i"])
        .arg(path)
        .env("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "true")
        .env("LC_ALL", "C.UTF-8")
        .stdin(Stdio::null())
        .output()
        .expect("ansible-inventory is not installed")
}

fn listed<'a>(listing: &'a Value, group: &str, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    listing[group][key].as_array().into_iter().flatten().map(|name| unwrap_unsafe(name).as_str().unwrap())
}

fn unwrap_unsafe(value: &Value) -> &Value {
    value.get("__ansible_unsafe").unwrap_or(value)
}

fn descendants<'a>(listing: &'a Value, group: &'a str) -> BTreeSet<&'a str> {
    listed(listing, group, "children").flat_map(|child| descendants(listing, child)).chain([group]).collect()
}

fn assert_matches(inventory: &Inventory, listing: &Value) {
    assert_eq!(inventory.groups().collect::<BTreeSet<_>>(), descendants(listing, "all"));
    for group in inventory.groups() {
        let expected: BTreeMap<_, Value> = descendants(listing, group)
            .into_iter()
            .flat_map(|member| listed(listing, member, "hosts"))
            .map(|host| {
                let vars = listing["_meta"]["hostvars"][host].as_object().into_iter().flatten();
                (host.to_lowercase(), vars.map(|(name, value)| (name, unwrap_unsafe(value).clone())).collect())
            })
            .collect();
        let hosts = inventory.hosts_in(group).unwrap();
        assert_eq!(hosts.len(), expected.len(), "group {group}");
        for host in hosts {
            assert_eq!(Some(&json!(host.vars)), expected.get(&host.name), "{} in {group}", host.name);
        }
    }
}

/// Both the source and what Ansible prints for it must read as Ansible reads the source.
fn compare(target: &str, files: &[(&str, &str)]) {
    let source = write(files);
    let path = source.path().join(target);
    let output = ansible_list(&path);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    let listing = serde_json::from_str(&printed).unwrap();
    assert_matches(&Inventory::load(&path).unwrap(), &listing);
    let saved = write(&[("listing", &printed)]);
    assert_matches(&Inventory::load(&saved.path().join("listing")).unwrap(), &listing);
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn openshift_3_and_4() {
    let hosts = r#"
[OSEv3:children]
masters
nodes  # all of them
etcd
new_workers

[OSEv3:vars]
ansible_ssh_user=root
openshift_release="3.11"
openshift_master_api_port = 8443 # the default
; openshift_deployment_type=origin

[all:vars]
ansible_become=True
openshift_kubeconfig_path="~/.kube/config"

[masters]
Master[1:3].example.com
[etcd]
Master[1:3].example.com
[nodes]
Master[1:3].example.com openshift_node_group_name='node-config-master'
node[01:04].example.com openshift_schedulable=False note="two words" # compute
[new_workers]
worker-[1:3].example.com openshift_node_machineconfigpool=infra
[workers]
"#;
    compare("hosts", &[("hosts", hosts)]);
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn patterns_and_values() {
    let hosts = r#"
lone:2200
moved
[patterns]
moved:2201
r[a:e:2]-n[08:10].example.com:2222
[x:z].example.com
s[:2]
192.0.2.[1:9:4]
2001:db8::1
2001:db8::[a:c]
[2001:db8::2]:2022
[192.0.2.100]:23 ansible_port=24
[values]
v a=1 b="2" c="'3'" d=1.50 e=007 f=true g=None h= i=x=y j=a\ b k="x # y" l=x;y m=cut#here
[values:vars]
n=0x1F
o=1_000
p=-4
q=1e3
r='it\'s'
s="tab\there"
t=a#b
u={{ template }}
v=4.18.1
w="a" and "b"
x=yes
"#;
    compare("hosts", &[("hosts", hosts)]);
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn precedence_with_vars_directories() {
    let hosts = "lone\n[leaf]\nh1 own=inline\n[a]\nh1\nh2\n[b]\nh2\nh3\n[c]\nh3\n\
        [top:children]\nmid\nleaf\n[mid:children]\nleaf\n\
        [all:vars]\nv=all\n[ungrouped:vars]\nv=ungrouped\n[top:vars]\nv=top\n[mid:vars]\nv=mid\nw=mid\n\
        [leaf:vars]\nv=leaf\nshared=leaf\n[a:vars]\nv=a\nw=a\nansible_group_priority=5\n[b:vars]\nv=b\n[c:vars]\nv=c\n";
    compare(
        "hosts",
        &[
            ("hosts", hosts),
            ("group_vars/all.yml", "shared: all\nown: all"),
            ("group_vars/a", "file: a"),
            ("group_vars/a.yml", "shadowed: true"),
            ("group_vars/b/1.yml", "file: b1\nlist: [1, {k: v}]"),
            ("group_vars/b/2/deep.json", r#"{"file": "b2"}"#),
            ("group_vars/b/notes.txt", "not YAML: ["),
            ("group_vars/c.yaml", ""),
            ("group_vars/unused.yml", "not YAML: ["),
            ("host_vars/h1.json", r#"{"own": "file"}"#),
        ],
    );
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn yaml() {
    let hosts = r#"
all:
  hosts:
    lone:
    w1.example.com:
  vars: &common
    ansible_become: yes
    mode: 0644
    quoted: "no"
    raw: !unsafe "{{ raw }}"
    nothing:
    secret: !vault |
      $ANSIBLE_VAULT;1.1;AES256
      61626364
  children:
    nodes:
      vars: {pool: nodes, labels: {a: 1}}
      children:
        workers:
          vars: {pool: worker, labels: {b: 2.5}}
          hosts:
            w[1:3].example.com:2222:
              <<: *common
              ansible_become: off
            192.0.2.1: {}
            "2001:db8::1":
        empty:
single:
  hosts: only.example.com
  children: empty
"#;
    compare("hosts.yml", &[("hosts.yml", hosts)]);
    compare("hosts.json", &[("hosts.json", r#"{"a": {"hosts": {"h[1:2]": {"v": 1}}, "vars": {"w": null}}}"#)]);
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn directory_with_scripts() {
    let with_meta = r#"#!/bin/sh
echo '{"cloud": {"hosts": ["c1"], "children": ["a", "none"], "vars": {"v": "cloud"}},
       "_meta": {"hostvars": {"c1": {"id": 7}, "stray": {"id": 8}}}}'
"#;
    let without_meta = r#"#!/bin/sh
if [ "$1" = --list ]; then echo '{"old": ["O1", "h1"]}'; else echo "{\"asked\": \"$2\"}"; fi
"#;
    compare(
        "",
        &[
            ("1-static", "[a]\nh1 v=first\n"),
            ("2-more/hosts.yml", "b:\n  hosts:\n    h1: {v: second}\n"),
            ("3-cloud.sh", with_meta),
            ("4-old.sh", without_meta),
            ("5-parents", "[top:children]\na\nb\n[old:vars]\nw=1\n"),
            ("hosts.bak", "[stale]\nold\n"),
            (".hidden", "[stale]\nold\n"),
            ("group_vars/cloud.yml", "region: north"),
        ],
    );
}

#[test]
#[ignore = "needs ansible-inventory; cargo lab test runs it"]
fn both_refuse() {
    for hosts in [
        "[a:children]\nb\n[b:children]\na\n",
        "[a:children]\nall\n",
        "[a:children]\nmissing\n",
        "[missing:vars]\nv=1\n",
        "[a]\nh[01:100]\n",
        "[a]\nh v='open\n",
        "a:\n  hosts:\n    - h\n",
    ] {
        let source = write(&[("hosts", hosts)]);
        let path = source.path().join("hosts");
        assert!(!ansible_list(&path).status.success(), "{hosts}");
        assert!(Inventory::load(&path).is_err(), "{hosts}");
    }
}
