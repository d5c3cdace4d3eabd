//! The table `databases`.

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_types::{Code, OrgId, limits};

use crate::model::record::{Record, no_such_database};

fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<Record>> {
    rows(db, &format!("SELECT record FROM databases WHERE {condition} ORDER BY rowid"), parameters, |row| {
        let Json(record) = row.get(0)?;
        Ok(record)
    })
}

/// Refuses a name that is taken, and one database too many.
pub fn insert(db: &Connection, record: &Record) -> Result<()> {
    let org = record.org.as_str();
    if !select(db, "org = ? AND name = ?", (org, &record.name))?.is_empty() {
        return Err(Code::Conflict.with(format!("there is a database {:?} already", record.called())).into());
    }
    let count: i64 = db.query_row("SELECT count(*) FROM databases WHERE org = ?", [org], |row| row.get(0))?;
    if count >= limits::DATABASES_PER_ORG as i64 {
        let why = format!("the organization has {} databases already: delete some", limits::DATABASES_PER_ORG);
        return Err(Code::Conflict.with(why).into());
    }
    change(db, "INSERT INTO databases VALUES (?, ?, ?, ?)", (&record.id, org, &record.name, Json(record)))?;
    Ok(())
}

pub fn by_id(db: &Connection, id: &str) -> Result<Option<Record>> {
    Ok(select(db, "id = ?", [id])?.pop())
}

pub fn require(db: &Connection, id: &str) -> Result<Record> {
    Ok(by_id(db, id)?.ok_or_else(|| no_such_database(id))?)
}

/// Lists the databases that have this name, or whose ids begin with this.
pub fn called(db: &Connection, org: &OrgId, text: &str) -> Result<Vec<Record>> {
    select(db, "org = ?1 AND (name = ?2 OR substr(id, 1, length(?2)) = ?2)", [org.as_str(), text])
}

/// Lists an organization's databases, oldest first.
pub fn of_org(db: &Connection, org: &OrgId) -> Result<Vec<Record>> {
    select(db, "org = ?", [org.as_str()])
}

pub fn all(db: &Connection) -> Result<Vec<Record>> {
    select(db, "1", [])
}

/// Changes a database's record, and gives it as it is afterwards.
pub fn amend(db: &Connection, id: &str, amend: impl FnOnce(&mut Record)) -> Result<Record> {
    let mut record = require(db, id)?;
    amend(&mut record);
    change(db, "UPDATE databases SET record = ? WHERE id = ?", (Json(&record), id))?;
    Ok(record)
}

/// Removes a database's row, and destroys the key that its password is sealed under.
pub fn remove(db: &Connection, id: &str) -> Result<()> {
    Vault::destroy_key(db, id)?;
    change(db, "DELETE FROM databases WHERE id = ?", [id])?;
    Ok(())
}
