//! What happens by the clock: schedules, callbacks, and forgetting. Each sleeps until its next time in the ledger.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::{Connection, Time, change};
use mayfly_types::Result;

use crate::records::{self, Record};
use crate::{Runs, callbacks, files};

/// The clock may be set while it sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const DRAINING_POLL: Duration = Duration::from_secs(5);
const BATCH: u32 = 100;

#[derive(Debug, Clone, Copy)]
enum Duty {
    Schedules,
    Callbacks,
    Runs,
    Files,
    Contents,
}

impl Runs {
    pub(crate) fn start_upkeep(self: &Arc<Self>) {
        for duty in [Duty::Schedules, Duty::Callbacks, Duty::Runs, Duty::Files, Duty::Contents] {
            let runs = self.clone();
            self.tasks.spawn(async move { runs.stopping.run_until_cancelled(runs.keep_up(duty)).await });
        }
    }

    async fn keep_up(self: &Arc<Self>, duty: Duty) {
        let mut nudges = self.nudges.subscribe();
        loop {
            nudges.mark_unchanged();
            let pause = self.do_if_due(duty).await.unwrap_or_else(|error| {
                tracing::warn!("the upkeep of {duty:?} failed: {error}");
                AFTER_FAILURE
            });
            tokio::select! {
                () = tokio::time::sleep(pause.min(LONGEST_SLEEP)) => {}
                Ok(()) = nudges.changed() => {}
            }
        }
    }

    /// Gives the time until it is next due.
    async fn do_if_due(self: &Arc<Self>, duty: Duty) -> Result<Duration> {
        let sql = match duty {
            Duty::Schedules => "SELECT min(next_at) FROM schedules",
            Duty::Callbacks => "SELECT min(next_at) FROM callbacks",
            Duty::Runs => "SELECT min(due_at) FROM runs",
            Duty::Files => "SELECT min(expires_at) FROM files",
            Duty::Contents => "SELECT min(0) FROM deleted_files",
        };
        let next =
            self.host.ledger.read(move |db| Ok(db.query_row(sql, [], |row| row.get::<_, Option<Time>>(0))?)).await?;
        let now = self.host.now();
        match (next, duty) {
            (None, _) => return Ok(LONGEST_SLEEP),
            (Some(Time(next)), _) if next > now => return Ok(next.duration_since(now).unsigned_abs()),
            (_, Duty::Schedules) => self.start_due().await?,
            (_, Duty::Callbacks) => self.deliver_due().await?,
            (_, Duty::Runs) => self.tend_due(now).await?,
            (_, Duty::Contents) => self.erase_one().await?,
            (_, Duty::Files) => {
                let condition = "id IN (SELECT id FROM files WHERE expires_at <= ? LIMIT 100)";
                let delete = move |db: &Connection| files::delete_where(db, condition, [Time(now)]).map(drop);
                self.host.ledger.write_even_if_full("files.expiry", delete).await?;
            }
        }
        Ok(Duration::ZERO)
    }

    async fn tend_due(&self, now: Timestamp) -> Result<()> {
        let mut due =
            self.host.ledger.read(move |db| records::select(db, "due_at <= ? LIMIT ?", (Time(now), BATCH))).await?;
        for Record { run, .. } in due.iter_mut().filter(|record| record.run.destroyed_at.is_none()) {
            if let Some(sandbox) = run.sandbox_id.clone() {
                run.destroyed_at = self.sandboxes.account_of(sandbox).await?.1;
            }
        }
        let config = &self.host.config;
        let brief =
            [config.zero_retention_events_seconds, config.zero_retention_output_seconds].map(Duration::from_secs);
        let retention = self.retention();
        let tend =
            move |db: &Connection| due.into_iter().try_for_each(|record| tend(db, record, now, brief, retention));
        Ok(self.host.ledger.write_even_if_full("runs.expiry", tend).await?)
    }
}

/// For a run that has ended. `brief` is how long one with zero retention keeps its events and its output.
fn tend(
    db: &Connection,
    mut record: Record,
    now: Timestamp,
    brief: [Duration; 2],
    retention: Duration,
) -> mayfly_ledger::Result<()> {
    let ended = record.run.ended_at.unwrap_or(now);
    let id = record.run.id.clone();
    let [events, content] =
        brief.map(|time| ended + if record.run.zero_data_retention { time.min(retention) } else { retention });
    if events <= now {
        record.forget_events(db)?;
    }
    if content <= now {
        record.forget_content(db)?;
    }
    let is_draining = record.run.sandbox_id.is_some() && record.run.destroyed_at.is_none();
    let times = [events, content, ended + retention].into_iter().filter(|at| *at > now);
    match times.min() {
        Some(next) => {
            record.save(db)?;
            records::set_due(db, &id, if is_draining { next.min(now + DRAINING_POLL) } else { next })
        }
        None => {
            callbacks::close(db, &id)?;
            change(db, "DELETE FROM runs WHERE id = ?", [&id]).map(drop)
        }
    }
}
