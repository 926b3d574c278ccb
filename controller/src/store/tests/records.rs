//! Reading and writing, epochs, pruning and formats.

use std::time::Duration;

use anyhow::Result;
use okdctl_proto::{
    now_ms,
    v1::{NodeRun, Operation, SecretInputs, StepRecord},
};
use serde_json::json;
use sqlx::{AssertSqlSafe, Executor, Row};

use super::{AUDIT, Place, assert_refused};
use crate::{
    fleet::{AgentRecord, Token, UserRecord},
    store::{Database, OperationRecord, Retention, RunRecord, SavedStep, Store, backup::TABLES},
};

on_both![
    what_is_saved_is_read_back_and_a_failed_change_leaves_nothing,
    a_takeover_waits_for_a_write_and_ends_every_later_one,
    pruning_spares_the_newest_the_unfinished_and_those_in_use,
    a_newer_store_is_refused_and_left_as_it_is,
    a_backup_knows_every_column_and_no_lookup_reads_the_whole_history,
];

fn operation(id: &str, started_ms: i64, finished_ms: Option<i64>) -> OperationRecord {
    let info =
        Operation { id: id.into(), started_ms, finished_ms, nodes: vec!["b".into(), "a".into()], ..Default::default() };
    let record = json!({"info": info, "spec": {}, "attempt": 1, "traceparent": "", "is_cancelled": false, "secret_flags": ["--file"]});
    serde_json::from_value(record).unwrap()
}

fn run(node: &str) -> RunRecord {
    RunRecord {
        status: NodeRun { node: node.into(), ..Default::default() },
        agent: None,
        target: Default::default(),
        wave: 0,
    }
}

fn step(name: &str, finished_ms: i64) -> SavedStep {
    let record =
        StepRecord { node: "a".into(), step: name.into(), finished_ms: Some(finished_ms), ..Default::default() };
    SavedStep { record, output: json!("é\0'\\") }
}

fn agent(id: &str, node: Option<&str>) -> AgentRecord {
    let placement = json!({"pool": "worker", "labels": {}, "taints": []});
    let claim = node.map(|name| json!({"name": name, "membership": "joined", "placement": placement}));
    serde_json::from_value(json!({"id": id, "claim": claim})).unwrap()
}

fn token(id: &str) -> Token {
    serde_json::from_value(json!({"info": {"id": id}, "sha256": ""})).unwrap()
}

fn user() -> UserRecord {
    let user =
        json!({"id": "u", "name": "alice", "role": "viewer", "expires_ms": 1, "is_revoked": false, "authority": ""});
    serde_json::from_value(user).unwrap()
}

fn ids(operations: Vec<OperationRecord>) -> Vec<String> {
    operations.into_iter().map(|operation| operation.info.id).collect()
}

async fn what_is_saved_is_read_back_and_a_failed_change_leaves_nothing(place: Place) -> Result<()> {
    let store = place.open().await?;
    assert_eq!([store.setting_or("s", "first").await?, store.setting_or("s", "second").await?], ["first"; 2]);
    store.save_agents(&[agent("1", None), agent("2", None), agent("3", Some("n"))], Some(&token("t")), &[]).await?;
    assert!(store.save_agents(&[agent("4", None), agent("1", Some("n"))], Some(&token("u")), &[AUDIT]).await.is_err());
    store.delete_agent("2", AUDIT).await?;
    store.save_user(&user(), AUDIT).await?;
    let secrets = SecretInputs { pull_secret: "CANARY".into(), ..Default::default() };
    store.begin_operation(&operation("ended", 1, None), &[run("a"), run("b")], &secrets, AUDIT).await?;
    store.begin_operation(&operation("open", now_ms(), None), &[], &secrets, AUDIT).await?;
    for (name, finished_ms) in [("x", 1), ("y", 2), ("x", 3)] {
        store.save_step("ended", &step(name, finished_ms)).await?;
    }
    store.save_operation(&operation("ended", 1, Some(now_ms())), None).await?;

    let store = place.open().await?;
    let mut agents = store.agents().await?;
    agents.sort_by_key(|agent| agent.id.clone());
    assert!(agents == [agent("1", None), agent("3", Some("n"))]);
    assert_eq!((store.tokens().await?.len(), store.token("t").await?.is_some()), (1, true));
    assert_eq!((&*store.users().await?[0].name, store.audit_entries(9).await?.len()), ("alice", 4));
    assert_eq!(ids(store.recent_operations(9).await?), ["open", "ended"]);
    assert_eq!(ids(store.unfinished_operations().await?), ["open"]);
    assert!([store.secret_inputs("open").await?, store.secret_inputs("ended").await?] == [secrets, Default::default()]);
    let runs = store.runs(&store.operation("ended").await?.unwrap().info).await?;
    assert_eq!(runs.iter().map(|run| &run.status.node).collect::<Vec<_>>(), ["b", "a"]);
    let steps = store.steps("ended").await?;
    assert_eq!(steps.iter().map(|step| &step.record.step).collect::<Vec<_>>(), ["y", "x"]);
    assert_eq!(steps[0].output, step("", 0).output);
    Ok(())
}

async fn a_takeover_waits_for_a_write_and_ends_every_later_one(place: Place) -> Result<()> {
    let far = now_ms() * 2;
    assert!((now_ms()..far).contains(&place.open().await?.epoch()));
    let old = Store::take_over(&place.database, far, None).await?;
    let mut change = old.begin().await?;
    let write = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        change.execute("INSERT INTO settings VALUES ('late', 'write')").await?;
        anyhow::Ok(change.commit().await?)
    };
    let take_over = async {
        let new = place.open().await?;
        anyhow::Ok((new.setting("late").await?, new))
    };
    let ((), (seen, new)) = tokio::try_join!(write, take_over)?;
    assert_eq!((seen.as_deref(), old.epoch(), new.epoch()), (Some("write"), far, far + 1));

    for (id, finished_ms) in [("1", 1), ("2", 2)] {
        new.save_operation(&operation(id, 0, Some(finished_ms)), None).await?;
    }
    let before = place.rows().await?;
    for result in [
        old.setting_or("s", "v").await.map(drop),
        old.save_own_secret("s", &"v").await,
        old.audit(AUDIT).await,
        old.save_agents(&[agent("1", None)], None, &[]).await,
        old.delete_agent("1", AUDIT).await,
        old.save_user(&user(), AUDIT).await,
        old.save_token(&token("t"), AUDIT).await,
        old.begin_operation(&operation("o", 0, None), &[], &Default::default(), AUDIT).await,
        old.save_operation(&operation("o", 0, None), None).await,
        old.save_run("o", &run("a")).await,
        old.save_step("o", &step("s", 0)).await,
        old.prune(Retention { keep_operations: 1, keep_audit: Duration::ZERO }).await.map(drop),
    ] {
        assert_refused(result, "another controller has taken the store over");
    }
    assert_eq!(place.rows().await?, before);
    Ok(())
}

async fn pruning_spares_the_newest_the_unfinished_and_those_in_use(place: Place) -> Result<()> {
    let store = place.open().await?;
    // More than a batch of them ended in one millisecond, and more than a batch are in use.
    for number in 0..60 {
        let (id, finished_ms) = (format!("{number:02}"), (number > 0).then_some(number.max(50)));
        store.begin_operation(&operation(&id, number, finished_ms), &[run("a")], &Default::default(), AUDIT).await?;
        store.save_step(&id, &step("s", 0)).await?;
        if (1..=25).contains(&number) {
            let last_run = Some((id.clone(), "a".into()));
            store.save_agents(&[AgentRecord { last_run, ..agent(&id, None) }], None, &[]).await?;
        }
    }
    let retention =
        |keep_operations, days: u64| Retention { keep_operations, keep_audit: Duration::from_secs(days * 86400) };
    assert_eq!(store.prune(retention(59, 1)).await?, (0, 0));
    assert_eq!(store.prune(retention(3, 1)).await?, (31, 0));
    let kept: Vec<_> = (0..=25).chain(57..60).rev().map(|number| format!("{number:02}")).collect();
    assert_eq!(ids(store.recent_operations(99).await?), kept);
    let rows = place.rows().await?;
    assert_eq!(["runs", "steps", "audit"].map(|table| rows[table].len()), [29, 29, 60]);

    let old: Vec<_> = (1..=1200).map(|number| format!("('old-{number}', {number}, '{{}}')")).collect();
    store.pool.execute(AssertSqlSafe(format!("INSERT INTO audit VALUES {}", old.join(", ")))).await?;
    assert_eq!(store.prune(retention(3, u64::MAX / 86400)).await?, (0, 0));
    assert_eq!(store.prune(retention(70, 1)).await?, (0, 1190));
    assert_eq!(store.prune(retention(3, 1)).await?, (0, 10));
    Ok(())
}

#[tokio::test]
async fn a_secret_that_was_deleted_just_before_a_crash_is_erased_at_the_next_start() -> Result<()> {
    let (place, crashed) = (Place::sqlite(), Place::sqlite());
    let store = place.open().await?;
    let secrets = SecretInputs { pull_secret: "CANARY".into(), ..Default::default() };
    store.begin_operation(&operation("ended", 1, None), &[], &secrets, AUDIT).await?;
    store.pool.execute("DELETE FROM secrets").await?;
    place.files().iter().try_for_each(|(name, bytes)| std::fs::write(crashed.folder.path().join(name), bytes))?;
    let holds_it = || crashed.files().values().any(|bytes| String::from_utf8_lossy(bytes).contains("CANARY"));
    assert!(holds_it());

    let _running = crashed.open().await?;
    assert!(!holds_it());
    Ok(())
}

async fn a_newer_store_is_refused_and_left_as_it_is(place: Place) -> Result<()> {
    let store = place.open().await?;
    store.save_own_secret("ca", &"key").await?;
    store.pool.execute("UPDATE _sqlx_migrations SET version = 99 WHERE version = 2").await?;
    // As a crash leaves it, with the news only in the write-ahead log.
    let crashed = Place::sqlite();
    place.files().iter().try_for_each(|(name, bytes)| std::fs::write(crashed.folder.path().join(name), bytes))?;
    let rows = place.rows().await?;
    store.pool.close().await;
    for place in [Some(&place), store.is_sqlite.then_some(&crashed)].into_iter().flatten() {
        let files = place.files();
        assert_refused(place.open().await, "has format 99, and this controller reads up to");
        assert_refused(place.database.back_up(&place.path("backup")).await, "has format 99");
        assert!(place.files() == files);
        assert_eq!(place.rows().await?, rows);
    }
    Ok(())
}

async fn a_backup_knows_every_column_and_no_lookup_reads_the_whole_history(place: Place) -> Result<()> {
    let store = place.open().await?;
    let mut connection = store.pool.acquire().await?;
    let (columns, explain, bad_words) = match place.database {
        Database::Sqlite(_) => (
            "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'",
            "EXPLAIN QUERY PLAN",
            ["SCAN operations\n", "TEMP B-TREE"],
        ),
        Database::Postgres { .. } => {
            // Or it would rightly scan tables as small as these.
            connection.execute("SET enable_seqscan = off; SET enable_bitmapscan = off").await?;
            let columns =
                "SELECT table_name || '.' || column_name FROM information_schema.columns WHERE table_schema = 'public'";
            (columns, "EXPLAIN", ["Seq Scan", "Sort"])
        }
    };
    let mut found: Vec<String> = sqlx::query_scalar(columns).fetch_all(&mut *connection).await?;
    found.retain(|column| !column.starts_with("_sqlx"));
    let mut known: Vec<_> =
        TABLES.iter().flat_map(|(table, columns)| columns.iter().map(move |name| format!("{table}.{name}"))).collect();
    found.sort();
    known.sort();
    assert_eq!(found, known);

    let source = [include_str!("../operations.rs"), include_str!("../mod.rs")].concat();
    let lookups: Vec<_> = source.split('"').filter(|text| text.starts_with("SELECT record FROM")).collect();
    assert!(lookups.len() >= 7);
    for lookup in lookups {
        let sql =
            format!("{explain} {}", lookup.replace("LIMIT $1", "LIMIT 9").replace("$1", "'a'").replace("$2", "'b'"));
        let lines = connection.fetch_all(AssertSqlSafe(sql)).await?;
        let plan: String = lines.iter().map(|line| line.get::<String, _>(line.len() - 1) + "\n").collect();
        assert!(
            plan.to_lowercase().contains("index") && !bad_words.iter().any(|word| plan.contains(word)),
            "{lookup}: {plan}"
        );
    }
    Ok(())
}
