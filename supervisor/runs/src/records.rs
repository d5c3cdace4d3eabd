//! Runs in the ledger. What a run was told and said is apart from its record, under two keys that can be destroyed.

use jiff::Timestamp;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Code, OrgId, Run, RunContent, RunEvent};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::budget::Budget;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// With no content, and its cost as of the last time that it was saved.
    pub run: Run,
    pub org: OrgId,
    pub budget: Budget,
    pub events: u64,
}

fn events_key(run: &str) -> String {
    format!("{run}:events")
}

pub fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<Record>> {
    rows(db, &format!("SELECT record FROM runs WHERE {condition}"), parameters, |row| Ok(row.get::<_, Json<_>>(0)?.0))
}

pub fn find(db: &Connection, org: &OrgId, id: &str) -> Result<Record> {
    let found = select(db, "id = ? AND org = ?", [id, org.as_str()])?.pop();
    Ok(found.ok_or_else(|| Code::NotFound.with(format!("there is no run {:?}", format!("{id:.64}"))))?)
}

pub fn count_open(db: &Connection, org: &OrgId) -> Result<usize> {
    Ok(rows(db, "SELECT 1 FROM runs WHERE org = ? AND ended_at IS NULL", [org.as_str()], |_| Ok(()))?.len())
}

/// When upkeep is next to see to it.
pub fn set_due(db: &Connection, id: &str, at: Timestamp) -> Result<()> {
    change(db, "UPDATE runs SET due_at = ? WHERE id = ?", (Time(at), id)).map(drop)
}

impl Record {
    pub fn insert(&self, db: &Connection) -> Result<()> {
        change(db, "INSERT INTO runs (id, org, record) VALUES (?, ?, ?)", (&self.run.id, self.org.as_str(), Json(self)))
            .map(drop)
    }

    pub fn save(&mut self, db: &Connection) -> Result<()> {
        self.run.cost = self.budget.cost();
        self.run.cost_micros = self.budget.total();
        let row = (Json(&*self), self.run.ended_at.map(Time), &self.run.id);
        change(db, "UPDATE runs SET record = ?, ended_at = ? WHERE id = ?", row).map(drop)
    }

    /// The record is to be saved afterwards.
    pub fn add_event(&mut self, db: &Connection, vault: &Vault, at: Timestamp, kind: &str, data: Value) -> Result<()> {
        self.events += 1;
        let event = RunEvent { id: self.events, at, kind: kind.into(), data, cost_micros: self.budget.total() };
        let sealed = Json(vault.seal(db, &events_key(&self.run.id), &event)?);
        change(db, "INSERT INTO run_events VALUES (?, ?, ?)", (&self.run.id, self.events as i64, sealed)).map(drop)
    }

    pub fn events_after(&self, db: &Connection, vault: &Vault, after: u64, most: u32) -> Result<Vec<RunEvent>> {
        let sql = "SELECT sealed FROM run_events WHERE run = ? AND id > ? ORDER BY id LIMIT ?";
        let sealed = rows(db, sql, (&self.run.id, after.min(self.events) as i64, most), |row| row.get(0))?;
        sealed.iter().map(|Json(sealed)| vault.open(db, &events_key(&self.run.id), sealed)).collect()
    }

    pub fn forget_events(&self, db: &Connection) -> Result<()> {
        change(db, "DELETE FROM run_events WHERE run = ?", [&self.run.id])?;
        Vault::destroy_key(db, &events_key(&self.run.id))
    }

    pub fn set_content(&self, db: &Connection, vault: &Vault, content: &RunContent) -> Result<()> {
        change(
            db,
            "REPLACE INTO run_contents VALUES (?, ?)",
            (&self.run.id, Json(vault.seal(db, &self.run.id, content)?)),
        )
        .map(drop)
    }

    pub fn content(&self, db: &Connection, vault: &Vault) -> Result<RunContent> {
        let sealed = rows(db, "SELECT sealed FROM run_contents WHERE run = ?", [&self.run.id], |row| row.get(0))?.pop();
        sealed.map_or(Ok(RunContent::default()), |Json(sealed)| vault.open(db, &self.run.id, &sealed))
    }

    pub fn forget_content(&self, db: &Connection) -> Result<()> {
        change(db, "DELETE FROM run_contents WHERE run = ?", [&self.run.id])?;
        Vault::destroy_key(db, &self.run.id)
    }

    /// A failure always has an `error`, if only its code's name.
    pub fn with(self, mut content: RunContent) -> Run {
        content.error =
            content.error.or(self.run.error_code.map(|code| mayfly_types::wire_name(&code).replace('_', " ")));
        Run { content, ..self.run }
    }
}
