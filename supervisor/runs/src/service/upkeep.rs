//! What happens by the clock: schedules, callbacks and expiry. Each duty sleeps until its next time in the ledger.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_types::Result;

use crate::db::runs::{self, RunRecord};
use crate::db::{callbacks, files, schedules};
use crate::rules::retention::Retention;
use crate::service::front::Runs;

/// No duty sleeps longer than this, because the clock may be set meanwhile.
const MAX_SLEEP: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// How often an ended run asks whether its sandbox has been confirmed gone.
const DRAINING_POLL: Duration = Duration::from_secs(5);
const RUNS_PER_BATCH: u32 = 100;

#[derive(Debug, Clone, Copy)]
enum Duty {
    Schedules,
    Callbacks,
    Runs,
    Files,
    Contents,
}

impl Duty {
    const ALL: [Self; 5] = [Self::Schedules, Self::Callbacks, Self::Runs, Self::Files, Self::Contents];
}

impl Runs {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        for duty in Duty::ALL {
            let runs = self.clone();
            self.tasks.spawn(async move { runs.stopping.run_until_cancelled(runs.keep_up(duty)).await });
        }
    }

    async fn keep_up(self: &Arc<Self>, duty: Duty) {
        let mut deadlines = self.context.deadlines_changed.subscribe();
        loop {
            deadlines.mark_unchanged();
            let pause = match self.do_due(duty).await {
                Ok(Some(at)) => at.duration_since(self.context.now()).try_into().unwrap_or(Duration::ZERO),
                Ok(None) => MAX_SLEEP,
                Err(error) => {
                    tracing::warn!("the upkeep of {duty:?} failed: {error}");
                    RETRY_DELAY
                }
            };
            tokio::select! {
                () = tokio::time::sleep(pause.min(MAX_SLEEP)) => {}
                Ok(()) = deadlines.changed() => {}
            }
        }
    }

    /// Does what is due of a duty, and gives the time at which to look again.
    async fn do_due(self: &Arc<Self>, duty: Duty) -> Result<Option<Timestamp>> {
        let now = self.context.now();
        // While the clock is in doubt, only what has zero data retention is deleted for its age.
        let is_held = !self.context.catalog.may_delete_old_records();
        match duty {
            Duty::Schedules => self.when_due(schedules::next_due, self.fire_due_schedules()).await,
            Duty::Callbacks => self.start_due_callbacks().await,
            Duty::Runs => self.when_due(runs::next_due, self.expire_due_runs(now, is_held)).await,
            Duty::Files => {
                let next_expiry = move |db: &Connection| files::next_expiry(db, is_held);
                self.when_due(next_expiry, self.file_store.delete_expired(now, is_held)).await
            }
            Duty::Contents => self.when_due(files::next_erasure, self.file_store.erase_one()).await,
        }
    }

    /// Does `work` if the time that `next_due` reads has come, and gives that time.
    async fn when_due(
        &self,
        next_due: impl FnOnce(&Connection) -> mayfly_ledger::Result<Option<Timestamp>> + Send + 'static,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Option<Timestamp>> {
        let due_at = self.context.ledger.read(next_due).await?;
        if due_at.is_some_and(|at| at <= self.context.now()) {
            work.await?;
        }
        Ok(due_at)
    }

    async fn expire_due_runs(&self, now: Timestamp, is_held: bool) -> Result<()> {
        let mut due = self.context.ledger.read(move |db| runs::due(db, now, RUNS_PER_BATCH)).await?;
        for RunRecord { run, .. } in &mut due {
            if run.destroyed_at.is_none()
                && let Some(sandbox) = run.sandbox_id.clone()
            {
                run.destroyed_at = self.sandboxes.account_of(sandbox).await?.destroyed_at;
            }
        }
        let retention = self.context.retention();
        let expire_all = move |db: &Connection| {
            for mut record in due {
                if is_held && !record.run.zero_data_retention {
                    record.save(db)?;
                    runs::set_due(db, &record.run.id, now + MAX_SLEEP)?;
                } else {
                    expire(db, record, retention, now)?;
                }
            }
            Ok(())
        };
        Ok(self.context.ledger.write_even_if_full("runs.expiry", expire_all).await?)
    }
}

/// Deletes the parts of an ended run that have expired, and sets when to look at it again.
fn expire(db: &Connection, mut record: RunRecord, retention: Retention, now: Timestamp) -> mayfly_ledger::Result<()> {
    let expiry = retention.expiry(record.run.ended_at.unwrap_or(now), record.run.zero_data_retention);
    if expiry.events <= now {
        record.delete_events(db)?;
    }
    if expiry.content <= now {
        record.delete_content(db)?;
    }
    let Some(mut next) = expiry.next_after(now) else {
        callbacks::close(db, &record.run.id)?;
        return runs::delete(db, &record.run.id);
    };
    let is_draining = record.run.sandbox_id.is_some() && record.run.destroyed_at.is_none();
    if is_draining {
        next = next.min(now + DRAINING_POLL);
    }
    record.save(db)?;
    runs::set_due(db, &record.run.id, next)
}
