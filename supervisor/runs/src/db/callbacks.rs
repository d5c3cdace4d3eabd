//! The table `callbacks`. A row is made with its run, armed by the commit that ends the run, and closed after its last
//! attempt.

use jiff::Timestamp;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Callback, CallbackAttempt, Error, Run};

use super::stored::callback::{StoredAttempt, StoredDelivery};

/// A callback with the body to send to it.
pub struct Delivery {
    pub callback: Callback,
    pub body: String,
}

fn key_owner(run: &str) -> String {
    format!("{run}:callback")
}

fn seal(db: &Connection, vault: &Vault, run: &str, delivery: Delivery) -> Result<Json<Sealed>> {
    let stored = StoredDelivery { callback: delivery.callback.into(), body: delivery.body };
    Ok(Json(vault.seal(db, &key_owner(run), &stored)?))
}

pub fn register(db: &Connection, vault: &Vault, run: &str, callback: Callback) -> Result<()> {
    let sealed = seal(db, vault, run, Delivery { callback, body: String::new() })?;
    change(db, "INSERT INTO callbacks (run, sealed) VALUES (?, ?)", (run, sealed))?;
    Ok(())
}

/// Returns `None` if the run has no callback, or it has been closed.
pub fn find(db: &Connection, vault: &Vault, run: &str) -> Result<Option<Delivery>> {
    let mut found =
        rows(db, "SELECT sealed FROM callbacks WHERE run = ? AND sealed NOT NULL", [run], |row| row.get(0))?;
    let Some(Json(sealed)) = found.pop() else { return Ok(None) };
    let stored: StoredDelivery = vault.open(db, &key_owner(run), &sealed)?;
    Ok(Some(Delivery { callback: stored.callback.into(), body: stored.body }))
}

/// If `run` has a callback, makes the run its body and makes it due now.
pub fn arm(db: &Connection, vault: &Vault, run: &Run, now: Timestamp) -> Result<()> {
    let Some(mut delivery) = find(db, vault, &run.id)? else { return Ok(()) };
    delivery.body = serde_json::to_string(run).map_err(Error::internal)?;
    let sealed = seal(db, vault, &run.id, delivery)?;
    change(db, "UPDATE callbacks SET sealed = ?, next_at = ? WHERE run = ?", (sealed, Time(now), &run.id))?;
    Ok(())
}

/// Destroys a callback's URL, secret and body. The log of its attempts stays.
pub fn close(db: &Connection, run: &str) -> Result<()> {
    change(db, "UPDATE callbacks SET sealed = NULL, next_at = NULL WHERE run = ?", [run])?;
    Vault::destroy_key(db, &key_owner(run))
}

/// The attempts at a run's callback, oldest first.
pub fn attempts(db: &Connection, run: &str) -> Result<Vec<CallbackAttempt>> {
    let mut found = rows(db, "SELECT attempts FROM callbacks WHERE run = ?", [run], |row| row.get(0))?;
    let Some(Json::<Vec<StoredAttempt>>(stored)) = found.pop() else { return Ok(Vec::new()) };
    Ok(stored.into_iter().map(Into::into).collect())
}

/// Replaces the log of attempts. The last one says when the callback is next due.
pub fn set_attempts(db: &Connection, run: &str, attempts: Vec<CallbackAttempt>) -> Result<()> {
    let next_at = attempts.last().and_then(|last| last.next_at);
    let stored: Vec<StoredAttempt> = attempts.into_iter().map(Into::into).collect();
    let row = (Json(stored), next_at.map(Time), run);
    change(db, "UPDATE callbacks SET attempts = ?, next_at = ? WHERE run = ?", row)?;
    Ok(())
}

/// Gives the first time after `now` at which a callback becomes due.
pub fn next_due_after(db: &Connection, now: Timestamp) -> Result<Option<Timestamp>> {
    let sql = "SELECT min(next_at) FROM callbacks WHERE next_at > ?";
    let earliest: Option<Time> = db.query_row(sql, [Time(now)], |row| row.get(0))?;
    Ok(earliest.map(|Time(at)| at))
}

/// Gives the ids of the runs whose callbacks are due: of each organization, the `most` that are longest overdue.
pub fn due(db: &Connection, now: Timestamp, most: usize) -> Result<Vec<String>> {
    let sql = "SELECT run FROM (
                   SELECT run, row_number() OVER (PARTITION BY org ORDER BY next_at, run) AS place
                   FROM callbacks JOIN runs ON runs.id = run WHERE next_at <= ?)
               WHERE place <= ?";
    rows(db, sql, (Time(now), most as i64), |row| row.get(0))
}
