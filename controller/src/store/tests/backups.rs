//! Backups, and the samples of each format.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Result;
use okdctl_proto::v1::{AuditEntry, State};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Executor};

use super::{
    AUDIT, Place, assert_refused,
    whole::{assert_read_whole, sample},
};
use crate::{
    fleet::{AgentRecord, Fleet, Token, UserRecord},
    store::{Backup, OperationRecord, RunRecord, SavedStep, Store, database::FORMAT},
};

on_both![
    a_backup_goes_there_and_back_and_resumes_nothing,
    a_backup_of_a_busy_store_shows_one_moment,
    a_bad_file_or_a_store_with_state_is_refused_and_nothing_changes,
];

impl Place {
    async fn restore(&self, file: &Path) -> Result<Vec<String>> {
        self.database.restore(&Backup::verify(file)?).await
    }
}

async fn assert_records_whole<T: Serialize + DeserializeOwned>(store: &Store, table: &str) -> Result<()> {
    let sql = AssertSqlSafe(format!("SELECT record FROM {table}"));
    let records: Vec<String> = sqlx::query_scalar(sql).fetch_all(&store.pool).await?;
    assert!(!records.is_empty(), "the sample has no {table}");
    for record in records {
        assert_read_whole(&serde_json::from_str(&record)?, &serde_json::from_str::<T>(&record)?);
    }
    Ok(())
}

/// Every sample holds the same history. Returns its store.
async fn assert_sample_whole(place: &Place) -> Result<Store> {
    let store = place.open().await?;
    assert_records_whole::<AgentRecord>(&store, "agents").await?;
    assert_records_whole::<UserRecord>(&store, "users").await?;
    assert_records_whole::<Token>(&store, "tokens").await?;
    assert_records_whole::<OperationRecord>(&store, "operations").await?;
    assert_records_whole::<RunRecord>(&store, "runs").await?;
    assert_records_whole::<SavedStep>(&store, "steps").await?;
    assert_records_whole::<AuditEntry>(&store, "audit").await?;
    let (ca, fleet) = (store.own_secret::<Value>("ca").await?.unwrap(), Fleet::load(store.clone()).await?);
    assert_eq!(fleet.authority().certificate_pem(), ca["certificate"]);
    assert!(fleet.authority().previous_id().is_some() && fleet.holder_of("node-1").is_some());
    assert_eq!((fleet.agents().len(), fleet.users().len(), store.recent_operations(9).await?.len()), (2, 2, 3));
    Ok(store)
}

#[tokio::test]
async fn the_sample_of_every_store_format_opens_whole_and_can_be_backed_up_as_it_is() -> Result<()> {
    for format in 1..=FORMAT {
        let (place, restored) = (Place::sqlite(), Place::sqlite());
        fs::copy(sample(&format!("store-{format}.db")), place.path("okdctl.db"))?;
        place.database.back_up(&place.path("backup")).await?;
        assert_eq!(place.database.format().await?, format);
        assert_eq!(assert_sample_whole(&place).await?.unfinished_operations().await?.len(), 1);
        restored.restore(&place.path("backup")).await?;
        assert_sample_whole(&restored).await?;
    }
    Ok(())
}

async fn a_backup_goes_there_and_back_and_resumes_nothing(place: Place) -> Result<()> {
    let ended = place.restore(&sample("backup-1.jsonl")).await?;
    let store = assert_sample_whole(&place).await?;
    let operation = store.operation(&ended[0]).await?.unwrap();
    assert_eq!((ended.len(), operation.info.state(), operation.was_restored), (1, State::Failed, true));
    assert!(store.unfinished_operations().await?.is_empty());
    let run = store.run(&ended[0], "node-2").await?.unwrap().status;
    assert!(run.state() == State::Failed && run.failure.unwrap().cause.contains("unfinished in the backup"));

    // More than one statement of a restore takes.
    let numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 250)";
    let many = format!("{numbers} INSERT INTO audit SELECT 'many-' || n, n, '{{}}' FROM numbers");
    store.pool.execute(AssertSqlSafe(many)).await?;
    let (mut rows, file, back) = (place.rows().await?, place.path("backup"), Place::sqlite());
    store.pool.execute("INSERT INTO secrets VALUES ('join-1', 'inputs', 'CANARY')").await?;
    for _ in ["new", "in place of the first"] {
        place.database.back_up(&file).await?;
    }
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);
    assert!(!fs::read_to_string(&file)?.contains("CANARY"));
    assert!(back.restore(&file).await?.is_empty());
    let mut restored = back.rows().await?;
    for (rows, restores) in [(&mut rows, 1), (&mut restored, 2)] {
        let audit = rows.get_mut("audit").unwrap();
        assert_eq!(audit.extract_if(.., |row| row.contains(r#""action":"restore""#)).count(), restores);
    }
    assert_eq!(restored, rows);
    Ok(())
}

async fn a_backup_of_a_busy_store_shows_one_moment(place: Place) -> Result<()> {
    place.restore(&sample("backup-1.jsonl")).await?;
    let (store, is_over) = (place.open().await?, AtomicBool::new(false));
    let count = |text: &str, table: &str| text.matches(&format!(r#""table":"{table}""#)).count();
    let write = async {
        while !is_over.load(Ordering::Relaxed) {
            let agent = AgentRecord { id: crate::random_id(16), ..Default::default() };
            store.save_agents(&[agent], None, &[AUDIT]).await?;
        }
        anyhow::Ok(())
    };
    let back_up = async {
        let sample = fs::read_to_string(sample("backup-1.jsonl"))?;
        let mut sizes = std::collections::HashSet::new();
        while sizes.len() < 8 {
            place.database.back_up(&place.path("backup")).await?;
            let text = fs::read_to_string(place.path("backup"))?;
            let added = |table| count(&text, table) - count(&sample, table);
            // One more, for the restore.
            assert_eq!(added("audit"), added("agents") + 1);
            sizes.insert(added("agents"));
        }
        is_over.store(true, Ordering::Relaxed);
        anyhow::Ok(())
    };
    tokio::try_join!(write, back_up).map(drop)
}

async fn a_bad_file_or_a_store_with_state_is_refused_and_nothing_changes(place: Place) -> Result<()> {
    let (good, elsewhere) = (fs::read_to_string(sample("backup-1.jsonl"))?, Place::sqlite());
    let (file, lines) = (elsewhere.path("backup"), good.split_inclusive('\n').collect::<Vec<_>>());
    for (text, why) in [
        (String::new(), "no okdctl backup"),
        ("{}\n".into(), "no okdctl backup"),
        (lines[0].into(), "cut short"),
        (lines[..lines.len() - 1].concat(), "cut short"),
        (good[..good.len() - 9].into(), "cut short"),
        ([&lines[..3], &lines[4..]].concat().concat(), "digest does not match"),
        (good.replacen("viewer", "admin", 1), "digest does not match"),
        (good.replacen(r#"{"row""#, "\0", 1), "damaged in line 2"),
        (good.repeat(2), "more after its end"),
        ("{\"okdctl_backup\":2}\n".into(), "has format 2, and this controller reads up to 1"),
        (good.replacen(r#""store_format":2"#, r#""store_format":99"#, 1), "has store format 99"),
    ] {
        fs::write(&file, &text)?;
        assert_refused(place.restore(&file).await, why);
        assert_eq!((fs::read_to_string(&file)?, place.database.format().await?), (text, 0));
    }
    assert_refused(place.database.back_up(&place.path("backup")).await, "holds no state");
    assert!(place.files().is_empty());

    let store = place.open().await?;
    Fleet::load(store.clone()).await?;
    let rows = place.rows().await?;
    assert_refused(place.restore(&sample("backup-1.jsonl")).await, "holds state already");
    assert_eq!(place.rows().await?, rows);
    fs::write(&file, "another program's")?;
    assert_refused(place.database.back_up(&file).await, "is no backup");
    assert_eq!(fs::read_to_string(&file)?, "another program's");
    Ok(())
}
