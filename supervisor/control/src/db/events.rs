//! The table `events`. Each organization's are numbered as they arrive, under its lock, so a reader misses none.

use jiff::Timestamp;
use mayfly_fleet::protocol::changes;
use mayfly_types::{Event, KeyId, OrgId, Result};

use crate::db::connection::{Db, Row, change, figure, parsed, rows, signed, time};

const PAGE: i64 = 200;

pub async fn insert(db: &impl Db, event: &changes::Event) -> Result<()> {
    let sql = "WITH counted AS (INSERT INTO orgs (id, events) VALUES ($1, 1)
                   ON CONFLICT (id) DO UPDATE SET events = orgs.events + 1 RETURNING events)
               INSERT INTO events SELECT $1, events, $2, $3, $4, $5, $6 FROM counted";
    let changes::Event { org, at, actor, action, subject, detail } = event;
    let actor = actor.as_ref().map(KeyId::as_str);
    change(db, sql, &[&org.as_str(), &at.as_millisecond(), &actor, action, subject, &detail.to_string()])
        .await
        .map(drop)
}

fn read(row: &Row) -> Result<Event> {
    Ok(Event {
        id: figure(row, "id"),
        at: time(row.get("at")),
        actor: row.get::<_, Option<String>>("actor").map(Into::into),
        action: row.get("action"),
        subject: row.get("subject"),
        detail: parsed(row, "detail")?,
    })
}

/// Gives a page of the events that follow the one with the id `after`, in order.
pub async fn page(db: &impl Db, org: &OrgId, after: u64) -> Result<Vec<Event>> {
    let sql = "SELECT * FROM events WHERE org = $1 AND id > $2 ORDER BY id LIMIT $3";
    rows(db, sql, &[&org.as_str(), &signed(after), &PAGE]).await?.iter().map(read).collect()
}

/// What a search of the log looks for.
pub struct Search {
    pub text: String,
    /// The keys whose names have the text.
    pub actors: Vec<String>,
    pub before: u64,
    pub limit: u64,
}

/// Gives the events that a search finds, newest first.
pub async fn latest(db: &impl Db, org: &OrgId, Search { text, actors, before, limit }: &Search) -> Result<Vec<Event>> {
    let sql = "SELECT * FROM events WHERE org = $1 AND id < $2
               AND (strpos(action, $3) > 0 OR strpos(subject, $3) > 0 OR strpos(detail, $3) > 0 OR actor = ANY($4))
               ORDER BY id DESC LIMIT $5";
    rows(db, sql, &[&org.as_str(), &signed(*before), text, actors, &signed(*limit)]).await?.iter().map(read).collect()
}

/// Deletes some of the events from before `cutoff`, and tells whether there were any.
pub async fn expire(db: &impl Db, cutoff: Timestamp) -> Result<bool> {
    let sql = "DELETE FROM events WHERE (org, id) IN (SELECT org, id FROM events WHERE at < $1 LIMIT 1000)";
    change(db, sql, &[&cutoff.as_millisecond()]).await
}
