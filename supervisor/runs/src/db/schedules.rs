//! The tables `schedules` and `schedule_starts`. Each schedule is sealed under a key that its deletion destroys.

use jiff::Timestamp;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{KeyId, OrgId, Run, Schedule, ScheduledStart};

use super::stored::run::StoredRecord;
use super::stored::schedule::{StoredScheduleRecord, StoredStart};

/// How many of a schedule's latest starts its history keeps.
const KEPT_STARTS: u32 = 1000;
/// Every host of a fleet has every schedule, and only the home of its organization fires it.
const FIRES_HERE: &str = "(org IN fleet_homes OR NOT EXISTS (SELECT 1 FROM fleet_membership))";

#[derive(Clone)]
pub struct ScheduleRecord {
    pub id: String,
    pub org: OrgId,
    /// The schedule acts as this key, which created it or last resumed it.
    pub key: KeyId,
    pub schedule: Schedule,
}

impl From<StoredScheduleRecord> for ScheduleRecord {
    fn from(stored: StoredScheduleRecord) -> Self {
        Self { id: stored.id, org: stored.org, key: stored.key, schedule: stored.schedule.into() }
    }
}

impl From<ScheduleRecord> for StoredScheduleRecord {
    fn from(record: ScheduleRecord) -> Self {
        Self { id: record.id, org: record.org, key: record.key, schedule: record.schedule.into() }
    }
}

pub struct DueSchedule {
    pub org: OrgId,
    pub name: String,
}

fn select(
    db: &Connection,
    vault: &Vault,
    condition: &str,
    parameters: impl rusqlite::Params,
) -> Result<Vec<ScheduleRecord>> {
    let sql = format!("SELECT id, sealed, next_at FROM schedules WHERE {condition}");
    let found: Vec<(String, Json<Sealed>, Option<Time>)> = rows(db, &sql, parameters, |row| row.try_into())?;
    let mut records = Vec::new();
    for (id, Json(sealed), next_at) in found {
        let stored: StoredScheduleRecord = vault.open(db, &id, &sealed)?;
        let mut record = ScheduleRecord::from(stored);
        // A backup clears the column `next_at`, so a schedule that is restored from one comes back paused.
        if record.schedule.next_at.is_some() && next_at.is_none() {
            record.schedule.paused = true;
        }
        record.schedule.next_at = next_at.map(|Time(at)| at);
        records.push(record);
    }
    Ok(records)
}

pub fn list(db: &Connection, vault: &Vault, org: &OrgId) -> Result<Vec<ScheduleRecord>> {
    select(db, vault, "org = ? ORDER BY name", [org.as_str()])
}

pub fn find(db: &Connection, vault: &Vault, org: &OrgId, name: &str) -> Result<Option<ScheduleRecord>> {
    Ok(select(db, vault, "org = ? AND name = ?", [org.as_str(), name])?.pop())
}

pub fn names(db: &Connection, org: &OrgId) -> Result<Vec<String>> {
    rows(db, "SELECT name FROM schedules WHERE org = ?", [org.as_str()], |row| row.get(0))
}

/// The names of the schedules that start this workflow.
pub fn names_using(db: &Connection, org: &OrgId, workflow: &str) -> Result<Vec<String>> {
    rows(db, "SELECT name FROM schedules WHERE org = ? AND workflow = ?", [org.as_str(), workflow], |row| row.get(0))
}

/// Inserts a schedule, or updates the one with the same id.
pub fn save(db: &Connection, vault: &Vault, record: &ScheduleRecord) -> Result<()> {
    let Schedule { definition, next_at, .. } = &record.schedule;
    let sealed = vault.seal(db, &record.id, &StoredScheduleRecord::from(record.clone()))?;
    let sql =
        "INSERT INTO schedules VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET sealed = ?5, next_at = ?6";
    let row =
        (&record.id, record.org.as_str(), &definition.name, &definition.workflow, Json(sealed), next_at.map(Time));
    change(db, sql, row)?;
    Ok(())
}

pub fn delete(db: &Connection, id: &str) -> Result<()> {
    change(db, "DELETE FROM schedules WHERE id = ?", [id])?;
    Vault::destroy_key(db, id)
}

/// Appends to a schedule's history, and drops its oldest entries.
pub fn add_start(db: &Connection, id: &str, start: ScheduledStart) -> Result<()> {
    change(db, "INSERT INTO schedule_starts VALUES (?, ?)", (id, Json(StoredStart::from(start))))?;
    let trim = "DELETE FROM schedule_starts WHERE rowid IN
                (SELECT rowid FROM schedule_starts WHERE schedule = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
    change(db, trim, (id, KEPT_STARTS))?;
    Ok(())
}

/// A schedule's history, newest first, with the status and cost of each run that is still kept.
pub fn starts(db: &Connection, id: &str) -> Result<Vec<ScheduledStart>> {
    let sql = "SELECT start.record, runs.record FROM schedule_starts start
               LEFT JOIN runs ON runs.id = start.record ->> 'run'
               WHERE schedule = ? ORDER BY start.rowid DESC";
    rows(db, sql, [id], |row| {
        let Json::<StoredStart>(stored) = row.get(0)?;
        let record: Option<Json<StoredRecord>> = row.get(1)?;
        let run = record.map(|Json(record)| Run::from(record.run));
        let status = run.as_ref().map(|run| run.status);
        let cost_micros = run.as_ref().map(|run| run.cost_micros);
        Ok(ScheduledStart { status, cost_micros, ..stored.into() })
    })
}

pub fn next_due(db: &Connection) -> Result<Option<Timestamp>> {
    let sql = format!("SELECT min(next_at) FROM schedules WHERE {FIRES_HERE}");
    let earliest: Option<Time> = db.query_row(&sql, [], |row| row.get(0))?;
    Ok(earliest.map(|Time(at)| at))
}

/// The longest overdue schedule of each organization.
pub fn due(db: &Connection, now: Timestamp, limit: u32) -> Result<Vec<DueSchedule>> {
    let sql = format!(
        "SELECT org, name, min(next_at) FROM schedules WHERE next_at <= ? AND {FIRES_HERE}
         GROUP BY org ORDER BY 3 LIMIT ?"
    );
    rows(db, &sql, (Time(now), limit), |row| {
        let org: String = row.get(0)?;
        Ok(DueSchedule { org: org.into(), name: row.get(1)? })
    })
}
