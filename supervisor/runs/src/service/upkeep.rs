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

    fn next_due(self, db: &Connection) -> mayfly_ledger::Result<Option<Timestamp>> {
        match self {
            Self::Schedules => schedules::next_due(db),
            Self::Callbacks => callbacks::next_due(db),
            Self::Runs => runs::next_due(db),
            Self::Files => files::next_expiry(db),
            Self::Contents => files::next_erasure(db),
        }
    }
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
            let pause = self.do_if_due(duty).await.unwrap_or_else(|error| {
                tracing::warn!("the upkeep of {duty:?} failed: {error}");
                RETRY_DELAY
            });
            tokio::select! {
                () = tokio::time::sleep(pause.min(MAX_SLEEP)) => {}
                Ok(()) = deadlines.changed() => {}
            }
        }
    }

    /// Does a duty if it is due, and gives how long to sleep before looking again.
    async fn do_if_due(self: &Arc<Self>, duty: Duty) -> Result<Duration> {
        let Some(due_at) = self.context.ledger.read(move |db| duty.next_due(db)).await? else { return Ok(MAX_SLEEP) };
        let now = self.context.now();
        if due_at > now {
            return Ok(due_at.duration_since(now).unsigned_abs());
        }
        match duty {
            Duty::Schedules => self.fire_due_schedules().await?,
            Duty::Callbacks => self.deliver_due_callbacks().await?,
            Duty::Runs => self.expire_due_runs(now).await?,
            Duty::Files => self.file_store.delete_expired(now).await?,
            Duty::Contents => self.file_store.erase_one().await?,
        }
        Ok(Duration::ZERO)
    }

    async fn expire_due_runs(&self, now: Timestamp) -> Result<()> {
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
            for record in due {
                expire(db, record, retention, now)?;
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
