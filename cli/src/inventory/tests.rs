use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use rand::prelude::*;
use serde_json::{Value, json};

use super::{Host, Inventory};

const INI: &str = "# fleet\n[all:vars]\nuser=\"core\"\n\n[nodes:children]\nworkers\n[workers]\nw[1:2] zone='a b'\n";
const YAML: &str = "all:\n  vars:\n    user: core\nnodes:\n  children:\n    workers:\n      hosts:\n        w[1:2]:\n          zone: a b\n";
const JSON: &str = r#"{"_meta": {"hostvars": {"w1": {"zone": {"__ansible_unsafe": "a b"}}, "w2": {"zone": "a b"}}},
"all": {"vars": {"user": "core"}},
"nodes": {"children": ["workers"]},
"workers": {"hosts": ["w1", {"__ansible_unsafe": "w2"}]}}"#;

/// Errors lose the directory, and so start with the file's name.
fn load_files(target: &str, files: &[(&str, &[u8])]) -> Result<Inventory, String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        if content.starts_with(b"#!/bin/sh") {
            // A file that this process wrote can be "busy" while another test forks; a copy cannot.
            let copy = path.with_extension("copy");
            assert!(Command::new("install").args([&path, &copy]).status().unwrap().success());
            fs::rename(copy, path).unwrap();
        }
    }
    Inventory::load(&directory.path().join(target))
        .map_err(|error| error.to_string().replace(&format!("{}/", directory.path().display()), ""))
}

fn load(text: &str) -> Result<Inventory, String> {
    load_files("hosts", &[("hosts", text.as_bytes())])
}

fn names(inventory: &Inventory, group: &str) -> String {
    inventory.hosts_in(group).unwrap().into_iter().map(|host| host.name).collect::<Vec<_>>().join(" ")
}

fn first_vars(inventory: &Inventory) -> Value {
    json!(inventory.hosts_in("all").unwrap()[0].vars)
}

fn snapshot(inventory: &Inventory) -> Vec<(String, Vec<Host>)> {
    inventory.groups().map(|group| (group.to_owned(), inventory.hosts_in(group).unwrap())).collect()
}

#[test]
fn patterns_expand() {
    for (pattern, expected, port) in [
        ("W[1:3].Example.com", "w1.example.com w2.example.com w3.example.com", None),
        ("w[08:12:2]:2222", "w08 w10 w12", Some(2222)),
        ("[a:b]-[:1]x", "a-0x a-1x b-0x b-1x", None),
        ("[a:b]-[1:1]:22", "a-1 b-1", Some(22)),
        ("2001:DB8::1", "2001:db8::1", None),
        ("2001:db8::[a:b]", "2001:db8::a 2001:db8::b", None),
        ("[2001:db8::[1:2]]:22", "2001:db8::1 2001:db8::2", Some(22)),
        ("[::1]:22", "::1", Some(22)),
    ] {
        let inventory = load(pattern).unwrap();
        assert_eq!(names(&inventory, "ungrouped"), expected);
        assert_eq!(first_vars(&inventory)["ansible_port"], json!(port), "{pattern}");
    }
}

#[test]
fn ini_values_are_typed() {
    for (text, expected) in [
        ("-22", json!(-22)),
        ("1.5", json!(1.5)),
        ("0644", json!("0644")),
        ("10.0.0.1", json!("10.0.0.1")),
        ("True", json!(true)),
        ("true", json!("true")),
        ("'22'", json!("22")),
        (r#""a \" # b" # note"#, json!("a \" # b")),
        ("core ; note", json!("core")),
        ("core # note", json!("core")),
        ("a#b;c", json!("a#b;c")),
        ("{'a': 1}", json!("{'a': 1}")),
        ("", json!("")),
    ] {
        assert_eq!(first_vars(&load(&format!("h\n[all:vars]\nv = {text}")).unwrap())["v"], expected, "{text}");
    }
}

#[test]
fn groups_keep_file_order() {
    let inventory = load("c\nlone\n[x]\nb\na\n[y] ; note\nc # note\nA\nb\n[both:children]\ny\nx\n[empty]").unwrap();
    for (group, hosts) in
        [("all", "c lone b a"), ("ungrouped", "lone"), ("y", "c a b"), ("both", "b a c"), ("empty", "")]
    {
        assert_eq!(names(&inventory, group), hosts, "{group}");
    }
    assert_eq!(inventory.hosts_in("missing"), None);
}

#[test]
fn variables_follow_precedence() {
    for (text, winner) in [
        ("[a]\nh\n[a:vars]\nv=a\n[all:vars]\nv=all", "a"),
        ("[a]\nh\n[z:children]\na\n[a:vars]\nv=a\n[z:vars]\nv=z\nansible_group_priority=9", "a"),
        ("[b]\nh\n[a]\nh\n[b:vars]\nv=b\n[a:vars]\nv=a", "b"),
        ("[b]\nh\n[a]\nh\n[b:vars]\nv=b\n[a:vars]\nv=a\nansible_group_priority=2", "a"),
        ("[a]\nh v=host\n[a:vars]\nv=a", "host"),
    ] {
        assert_eq!(first_vars(&load(text).unwrap()), json!({ "v": winner }), "{text}");
    }
}

#[test]
fn formats_and_ways_of_saving_agree() {
    let expected = snapshot(&load(INI).unwrap());
    for clean in [INI, YAML, JSON] {
        let saved = [clean.replace('\n', "\r\n"), clean.replace('\n', "  \n"), format!("\u{feff}{clean}")];
        for text in saved.into_iter().chain([clean.to_owned(), clean.replace("w[", "W[").replace("w1", "W1")]) {
            assert_eq!(snapshot(&load(&text).unwrap()), expected, "{text}");
        }
    }
}

#[test]
fn faults_name_file_line_and_cause() {
    for (text, expected) in [
        ("\n", "hosts: empty"),
        ("[a]\n[b", "hosts:2: expected [GROUP]"),
        ("[a:var]", "hosts:1: expected [GROUP]"),
        ("[a]\nh v='x", "hosts:2: expected a closing quote"),
        ("[a]\nh v", "hosts:2: expected NAME=VALUE"),
        ("[a]\npassword=secret", "hosts:2: invalid host \"password=\""),
        ("[a]\nh:99999", "hosts:2: invalid host \"h:99999\": expected a port"),
        ("h[3:1]", "hosts:1: invalid host"),
        ("h[01:100]", "hosts:1: invalid host"),
        ("h[1:3:0]", "hosts:1: invalid host"),
        ("h[0:18446744073709551615]", "hosts:1: more than the limit of 100000 hosts"),
        ("h[1:999][1:999]", "hosts:1: more than the limit"),
        ("a\nh[1:100000]", "hosts:2: more than the limit"),
        ("[a:children]\nb", "hosts:2: the child group \"b\" is not defined"),
        ("h\n[a:vars]\nv=1", "hosts:2: variables for the group \"a\""),
        ("[c]\n[a:children]\nb\n[b:children]\na\nc", "hosts:5: making \"a\" a child of \"b\""),
        ("[a:children]\nall", "hosts:2: making \"all\""),
        ("---\nplugin: aws_ec2", "hosts:2: this configures an inventory plugin"),
        ("$ANSIBLE_VAULT;1.1;AES256\n00", "hosts:1: encrypted"),
        ("#!/usr/bin/python3\nimport json", "hosts:1: this is a script"),
        ("a:\n  hosts:\n    h:\n   i:", "hosts:4: invalid YAML"),
        ("a:\n  vars:\n  hosts:\n    - h", "hosts:3: expected hosts as"),
        ("a:\n  hosts:\n    h:\n    i[1:]:\n    j:", "hosts:4: invalid host"),
        ("a:\n  hosts:\n  h:", "hosts:3: unknown key \"h\""),
        ("a:\n  children:\n    b:\n    a:", "hosts:4: making \"a\""),
        ("{\"a\": [],\n\"b\" []}", "hosts:2: invalid JSON"),
        ("{\"a\": [],\n\"b\": {\"hosts\": [1]}\n}", "hosts:2: expected a list of names"),
        ("#!/bin/sh\nexit 3", "hosts --list: the inventory script failed"),
        ("#!/bin/sh\necho oops", "hosts --list:1: invalid JSON"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.starts_with(expected), "{text:?} gave {error}");
    }
    assert!(load_files("hosts", &[("hosts", b"a\n\xe9")]).unwrap_err().starts_with("hosts:2: not UTF-8"));
}

#[test]
fn an_oversized_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(65 << 20).unwrap();
    assert!(Inventory::load(file.path()).unwrap_err().to_string().ends_with("limit of 64 MiB"));
}

#[test]
fn a_small_file_cannot_expand_past_the_limits() {
    assert_eq!(load("h[1:100000]").unwrap().graph.members(super::ALL).len(), 100_000);
    let large = "x".repeat(1 << 20);
    let aliases: String =
        (1..10).map(|n| format!("    v{n}: &v{n} [{}]\n", format!("*v{},", n - 1).repeat(9))).collect();
    for (text, cause) in [
        ("h[0:100000]".into(), "limit of 100000 hosts"),
        ("h".repeat(513), "too long"),
        (format!("{}h1", "h[1:1000]\n".repeat(2000)), "limit of 2000000 times"),
        (format!("h[1:1024] v={large}"), "limit of 1 GiB"),
        (format!("h[1:1024]\n[all:vars]\nv={large}"), "limit of 1 GiB"),
        (format!("all:\n  vars:\n    v0: &v0 {large}\n{aliases}"), "invalid YAML"),
    ] {
        let error = load(&text).map(drop).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn any_nesting_of_ranges_gives_the_hosts_of_a_groups_descendants() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..200 {
        let (mut sections, mut expected) = (Vec::new(), Vec::<BTreeSet<String>>::new());
        for group in 0..6 {
            let (first, stride) = (rng.random_range(0..20), rng.random_range(1..4));
            let last = first + rng.random_range(0..6);
            let mut hosts: BTreeSet<_> = (first..=last).step_by(stride).map(|n| format!("h{n}")).collect();
            let mut section = format!("[g{group}]\nh[{first}:{last}:{stride}]\n[g{group}:children]\n");
            for child in (0..group).filter(|_| rng.random_bool(0.3)) {
                section += &format!("g{child}\n");
                hosts.extend(expected[child].clone());
            }
            sections.push(section);
            expected.push(hosts);
        }
        sections.shuffle(&mut rng);
        let inventory = load(&sections.concat()).unwrap();
        for (group, hosts) in expected.into_iter().enumerate() {
            let mut found: Vec<_> = names(&inventory, &format!("g{group}")).split(' ').map(String::from).collect();
            found.sort();
            assert_eq!(found, Vec::from_iter(hosts), "g{group} of {sections:?}");
        }
    }
}

#[test]
fn vault_values_stay_opaque() {
    let inventory =
        load("a:\n  hosts:\n    h:\n      v: !vault |\n        $ANSIBLE_VAULT;1.1;AES256\n        00\n").unwrap();
    assert_eq!(first_vars(&inventory), json!({ "v": { "__ansible_vault": "$ANSIBLE_VAULT;1.1;AES256\n00\n" } }));
}

#[test]
fn a_directory_merges_files_scripts_and_vars() {
    let files: &[(&str, &[u8])] = &[
        ("1.ini", b"[a]\nh own=inline\n[a:vars]\nshared=inline"),
        ("2", b"#!/bin/sh\n[ $1 = --list ] && echo '{\"a\": [\"h\", \"i\"]}' || echo '{\"asked\": true}'"),
        ("3", b""),
        ("README.md", b"not an inventory"),
        ("group_vars/all/main.yml", b"shared: file"),
        ("group_vars/all/empty.yml", b"---\n# nothing\n"),
        ("host_vars/H.yml", b"own: file"),
    ];
    let inventory = load_files("", files).unwrap();
    assert_eq!(names(&inventory, "a"), "h i");
    assert_eq!(first_vars(&inventory), json!({ "asked": true, "own": "file", "shared": "file" }));
}

#[test]
fn a_pipe_is_read() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(JSON.as_bytes()).unwrap();
    drop(writer);
    let inventory = Inventory::load(Path::new(&format!("/dev/fd/{}", reader.as_raw_fd()))).unwrap();
    assert_eq!(names(&inventory, "nodes"), "w1 w2");
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    let chain: String = (0..20_000).map(|level| format!("[g{level}:children]\ng{}\n", level + 1)).collect();
    assert_eq!(names(&load(&format!("{chain}[g20000]\nh")).unwrap(), "g0"), "h");
    let block: String = (0..500).map(|level| format!("{}children:\n", " ".repeat(level))).collect();
    for text in [block, "{\"a\":".repeat(20_000), format!("a: {}", "[".repeat(20_000))] {
        assert!(load(&text).is_err());
    }
}

#[test]
fn a_mutated_inventory_loads_consistently_or_names_its_file() {
    let fragments =
        ["[", "]", ":", "\n", " ", "'", "\"", "\\", "#", "=", "é", "0", "{", "- ", "*a", "&a ", "all", "[a:c]"];
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..1500 {
        let mut text = [INI, YAML, JSON].choose(&mut rng).unwrap().to_string();
        for _ in 0..rng.random_range(1..4) {
            let start = text.floor_char_boundary(rng.random_range(0..text.len()));
            let end = text.floor_char_boundary(start + rng.random_range(0..4));
            text.replace_range(start..end, fragments.choose(&mut rng).unwrap());
        }
        let outcome = load(&text).map(|inventory| snapshot(&inventory));
        assert_eq!(outcome, load(&text.replace('\n', "\r\n")).map(|inventory| snapshot(&inventory)), "{text:?}");
        match outcome {
            Err(error) => assert!(error.starts_with("hosts:"), "{text:?} gave {error}"),
            Ok(groups) => {
                let all = &groups[0].1;
                for host in groups.iter().flat_map(|(_, hosts)| hosts) {
                    assert_eq!(all.iter().filter(|other| *other == host).count(), 1, "{text:?}");
                }
            }
        }
    }
}
