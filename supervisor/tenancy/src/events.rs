//! The log of who did what. An event commits together with the change that it tells of, and is never altered.

use futures_util::{Stream, TryStreamExt, stream};
use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Error, Event, KeyId, OrgId};
use serde_json::Value;

use crate::{Caller, Tenancy};

const BATCH: u32 = 500;

/// Who is acting, for which organization, and when.
#[derive(Debug, Clone)]
pub struct Act {
    pub org: OrgId,
    /// `None` is the supervisor.
    pub actor: Option<KeyId>,
    pub at: Timestamp,
}

impl Act {
    pub fn by(caller: &Caller, at: Timestamp) -> Self {
        Self { org: caller.org.id.clone(), actor: Some(caller.key.id.clone()), at }
    }

    pub fn by_supervisor(org: OrgId, at: Timestamp) -> Self {
        Self { org, actor: None, at }
    }

    pub fn record(&self, db: &Connection, action: &str, subject: &str, detail: Value) -> Result<()> {
        self.record_in(db, &self.org, action, subject, detail)
    }

    /// Each organization counts its own events, so their ids say nothing of another's activity.
    pub fn record_in(&self, db: &Connection, org: &OrgId, action: &str, subject: &str, detail: Value) -> Result<()> {
        let count = "UPDATE orgs SET events = events + 1 WHERE id = ? RETURNING events";
        let id: i64 = db.prepare_cached(count)?.query_row([org.as_str()], |row| row.get(0))?;
        let row =
            (org.as_str(), id, Time(self.at), self.actor.as_ref().map(KeyId::as_str), action, subject, Json(detail));
        change(db, "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }
}

/// Deletes up to `most` events from before `cutoff`, and tells whether there were any.
pub fn expire(db: &Connection, cutoff: Timestamp, most: u32) -> Result<bool> {
    change(
        db,
        "DELETE FROM events WHERE rowid IN (SELECT rowid FROM events WHERE at < ? LIMIT ?)",
        (Time(cutoff), most),
    )
}

fn event(row: &rusqlite::Row<'_>) -> rusqlite::Result<Event> {
    Ok(Event {
        id: row.get::<_, i64>("id")? as u64,
        at: row.get::<_, Time>("at")?.0,
        actor: row.get::<_, Option<String>>("actor")?.map(Into::into),
        action: row.get("action")?,
        subject: row.get("subject")?,
        detail: row.get::<_, Json<_>>("detail")?.0,
    })
}

impl Tenancy {
    /// For something that is done outside the ledger.
    pub async fn log(
        &self,
        caller: &Caller,
        action: &'static str,
        subject: &'static str,
        detail: Value,
    ) -> Result<(), Error> {
        let act = Act::by(caller, (self.clock)());
        Ok(self.ledger.write_even_if_full("event", move |db| act.record(db, action, subject, detail)).await?)
    }

    /// An organization's events after `after`, in order. With `follow`, the stream never ends.
    pub fn events(
        &self,
        org: OrgId,
        after: u64,
        subject: Option<String>,
        follow: bool,
    ) -> impl Stream<Item = Result<Event, Error>> + use<> {
        let ledger = self.ledger.clone();
        let batches = stream::try_unfold(
            (i64::try_from(after).unwrap_or(i64::MAX), ledger.commits()),
            move |(after, mut commits)| {
                let ledger = ledger.clone();
                let org = org.to_string();
                let subject = subject.clone();
                async move {
                    commits.mark_unchanged();
                    let sql = "SELECT * FROM events WHERE org = ? AND id > ? ORDER BY id LIMIT ?";
                    let mut batch = ledger.read(move |db| rows(db, sql, (org, after, BATCH), event)).await?;
                    if batch.is_empty() && (!follow || commits.changed().await.is_err()) {
                        return Ok::<_, Error>(None);
                    }
                    let after = batch.last().map_or(after, |last| last.id as i64);
                    batch.retain(|event| subject.as_ref().is_none_or(|subject| *subject == event.subject));
                    Ok(Some((stream::iter(batch.into_iter().map(Ok)), (after, commits))))
                }
            },
        );
        batches.try_flatten()
    }
}
