//! Times the commands that read the store, or the user's config, when those hold little and when they hold much.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::growth::{Comparison, Meter};
use crate::{Lab, Node, NodeOptions, Run};

/// Of so many past operations, one is a join and the others are checks.
const JOIN_IN_EVERY: usize = 20;

pub fn measure(lab: &Lab, rounds: u8, as_json: bool) -> Result<()> {
    let compare = Comparison { lab, rounds, as_json };
    let node = lab.add_node("storied", NodeOptions::default())?;
    let run = |command| {
        lab.okdctl(&[command, node.name()]).run()?;
        lab.okdctl(&["get", "operations", "--limit=1", "-o", "name"]).run()
    };
    let (check, join) = (run("check")?, run("join")?);
    compare.of("operations", [100, 100_000], |meter, count| {
        copy_operations(lab, &check, &join, count)?;
        past_operations(lab, meter, &node, count)
    })?;
    compare.of("users", [100, 10_000], |meter, count| users_and_tokens(lab, meter, count))?;
    compare.of("contexts", [10, 1000], |meter, count| contexts(lab, meter, count))
}

/// SQL for a table `numbers`, of as many `n` as `table` lacks rows to have `count`.
pub fn numbers_to_fill(table: &str, count: usize) -> String {
    format!(
        "CREATE TEMP TABLE numbers AS SELECT value AS n FROM generate_series((SELECT count(*) FROM {table}) + 1, {count});"
    )
}

/// Each copy is a minute older than the last, and has its original's run and steps, and an audit record.
fn copy_operations(lab: &Lab, check: &str, join: &str, count: usize) -> Result<()> {
    lab.kill_controller()?;
    let numbers = numbers_to_fill("operations", count);
    lab.query_store(&format!(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000; BEGIN; {numbers}
         CREATE TEMP TABLE copies AS
           SELECT id AS original, json_extract(record, '$.info.kind') || '-' || lower(hex(randomblob(6))) AS id,
                  started_ms - n * 60000 AS started, finished_ms - n * 60000 AS finished, record
           FROM numbers JOIN operations ON id = iif(n % {JOIN_IN_EVERY} = 0, '{join}', '{check}');
         INSERT INTO operations SELECT id, started, finished,
           json_set(record, '$.info.id', id, '$.info.started_ms', started, '$.info.finished_ms', finished) FROM copies;
         INSERT INTO runs SELECT id, node, runs.record FROM copies JOIN runs ON operation = original;
         INSERT INTO steps SELECT id, node, step, steps.record FROM copies JOIN steps ON operation = original;
         INSERT INTO audit SELECT id, started, json_set(entry, '$.at_ms', started)
           FROM copies, (SELECT record AS entry FROM audit WHERE record LIKE '%{join}%' LIMIT 1);
         COMMIT; PRAGMA journal_mode = WAL"
    ))?;
    // Or the controller's first write would wait for all of this to reach the disk.
    Ok(fs::File::open(lab.path("controller/okdctl.db"))?.sync_all()?)
}

fn past_operations(lab: &Lab, meter: &mut Meter, node: &Node, count: usize) -> Result<()> {
    meter.controller_start()?;
    meter.start_afresh(Some(node))?;
    meter.both("get operations", "okdctl get operations", 0)?;
    meter.both("explain", &format!("okdctl explain {}", node.name()), 0)?;
    meter.both("get audit", "okdctl get audit", 0)?;
    meter.replay(0)?;
    meter.repeat("completion of an ID", "env COMPLETE=fish okdctl -- okdctl operation watch join-", 0)?;
    ensure!(meter.output()?.starts_with("join-"), "no operation is offered");

    for kind in ["audit", "operations"] {
        let line = format!("okdctl get {kind} --limit={count}");
        meter.once(&format!("get {kind}, all -o json"), &format!("{line} -o json"), 0)?;
        meter.once(&format!("get {kind}, all"), &line, 0)?;
        ensure!(meter.output()?.lines().count() == count + 1, "`{line}` lists fewer");
    }
    meter.once("backup", "okdctl-controller backup --state-dir=controller bench.backup", 0)?;
    meter.once("restore", "okdctl-controller restore --state-dir=restored bench.backup", 0)?;
    fs::remove_file(lab.path("bench.backup"))?;
    Ok(fs::remove_dir_all(lab.path("restored"))?)
}

fn users_and_tokens(lab: &Lab, meter: &mut Meter, count: usize) -> Result<()> {
    lab.kill_controller()?;
    for (table, changes) in [("users", "'$.id', new, '$.name', 'user-' || n"), ("tokens", "'$.info.id', new")] {
        lab.query_store(&format!(
            "{} INSERT INTO {table} SELECT new, json_set(record, {changes})
             FROM (SELECT n, printf('%0*d', length(id), n) AS new, record FROM numbers, (SELECT * FROM {table} LIMIT 1))",
            numbers_to_fill(table, count)
        ))?;
    }
    meter.start_afresh(None)?;
    meter.both("get users", "okdctl get users", 0)?;
    meter.both("get tokens", "okdctl get tokens", 0)?;
    meter.both("token create", "okdctl token create", 0)?;
    let token: Value = serde_json::from_str(&meter.output()?)?;
    meter.once("token revoke", &format!("okdctl token revoke {}", token["id"].as_str().context("it has no ID")?), 0)?;
    meter.once("user create", &format!("okdctl user create one-of-{count}"), 0)?;
    fs::write(lab.path("user.yaml"), meter.output()?)?;
    meter.repeat("user renew", "okdctl --config=user.yaml user renew", 0)?;
    meter.once("user revoke", &format!("okdctl user revoke one-of-{count}"), 0)?;
    meter.once("ca rotate", "okdctl ca rotate", 0)?;
    meter.both("ca status", "okdctl ca status", 0)?;
    meter.once("ca retire", "okdctl ca retire --force", 0)
}

fn contexts(lab: &Lab, meter: &mut Meter, count: usize) -> Result<()> {
    let mut config: Value = serde_saphyr::from_str(&fs::read_to_string(lab.admin_config())?)?;
    let context = config["contexts"][config["current_context"].as_str().context("no context is current")?].clone();
    (1..count).for_each(|number| config["contexts"][format!("site-{number}")] = context.clone());
    fs::write(lab.path("contexts.yaml"), serde_saphyr::to_string(&config)?)?;
    let okdctl = |words: &str| format!("okdctl --config=contexts.yaml {words}");
    meter.both("config contexts", &okdctl("config contexts"), 0)?;
    meter.both("config info", &okdctl("config info"), 0)?;
    meter.repeat("get operations", &okdctl("get operations"), 0)?;
    meter.repeat("config context", &okdctl("config context site-1"), 0)?;
    meter.repeat("config merge", &okdctl("config merge contexts.yaml"), 0)?;
    meter.once("config remove", &okdctl("config remove site-2"), 0)?;
    meter.repeat("completion", &okdctl("completion bash"), 0)
}
