//! Steps are most of what is written. All that wait for the database share one transaction, and so one sync.

use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::{SavedStep, Store, encode};
use crate::lock;

const UPSERT: &str = "INSERT INTO steps VALUES ($1, $2, $3, $4) \
                      ON CONFLICT (operation, node, step) DO UPDATE SET record = excluded.record";

#[derive(Clone, Default)]
pub(super) struct Waiting(Arc<Mutex<Vec<Row>>>);

struct Row {
    columns: [String; 4],
    stored: oneshot::Sender<Result<()>>,
}

impl Store {
    /// Returns once it is on disk.
    pub async fn save_step(&self, operation: &str, step: &SavedStep) -> Result<()> {
        let columns = [operation.into(), step.record.node.clone(), step.record.step.clone(), encode(step)?];
        let (stored, answer) = oneshot::channel();
        {
            let mut waiting = lock(&self.waiting_steps.0);
            if waiting.is_empty() {
                // In a task, so that a caller who gives up does not take the others' steps along.
                tokio::spawn(self.clone().write_waiting_steps());
            }
            waiting.push(Row { columns, stored });
        }
        answer.await?
    }

    async fn write_waiting_steps(self) {
        let change = self.begin().await;
        let rows = std::mem::take(&mut *lock(&self.waiting_steps.0));
        let write = async {
            let mut change = change?;
            for Row { columns: [operation, node, step, record], .. } in &rows {
                sqlx::query(UPSERT)
                    .bind(&**operation)
                    .bind(&**node)
                    .bind(&**step)
                    .bind(&**record)
                    .execute(&mut *change)
                    .await?;
            }
            anyhow::Ok(change.commit().await?)
        };
        let written = write.await;
        for row in rows {
            let _ = row.stored.send(written.as_ref().copied().map_err(|error| anyhow!("{error:#}")));
        }
    }
}
