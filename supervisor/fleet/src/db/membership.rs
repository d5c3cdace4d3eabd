//! The row that says that this ledger is part of a fleet, and the small tables that go with it.

use mayfly_ledger::{Connection, Json, Result, change, rows};

/// What the row of `fleet_membership` has.
#[derive(Clone, Copy)]
pub struct Membership {
    pub definitions: i64,
    pub sessions: i64,
    pub epoch: i64,
}

pub fn find(db: &Connection) -> Result<Option<Membership>> {
    let read = |row: &rusqlite::Row<'_>| {
        Ok(Membership { definitions: row.get(0)?, sessions: row.get(1)?, epoch: row.get(2)? })
    };
    Ok(rows(db, "SELECT definitions, sessions, epoch FROM fleet_membership", [], read)?.pop())
}

pub fn insert(db: &Connection) -> Result<()> {
    change(db, "INSERT INTO fleet_membership (definitions) VALUES (0)", [])?;
    Ok(())
}

pub fn count_session(db: &Connection) -> Result<()> {
    change(db, "UPDATE fleet_membership SET sessions = sessions + 1", [])?;
    Ok(())
}

pub fn set_epoch(db: &Connection, epoch: i64) -> Result<()> {
    change(db, "UPDATE fleet_membership SET epoch = ?", [epoch])?;
    Ok(())
}

pub fn set_homes(db: &Connection, orgs: &[String]) -> Result<()> {
    change(db, "DELETE FROM fleet_homes", [])?;
    change(db, "INSERT INTO fleet_homes SELECT value FROM json_each(?)", [Json(orgs)])?;
    Ok(())
}

pub fn is_foreign(db: &Connection, id: &str) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM fleet_foreign WHERE id = ?")?.exists([id])?)
}

pub fn set_foreign(db: &Connection, id: &str, is_foreign: bool) -> Result<()> {
    let sql = if is_foreign {
        "INSERT OR IGNORE INTO fleet_foreign VALUES (?)"
    } else {
        "DELETE FROM fleet_foreign WHERE id = ?"
    };
    change(db, sql, [id])?;
    Ok(())
}

/// Lists the sandboxes and the items that this host has as its own.
pub fn inventory(db: &Connection) -> Result<Vec<String>> {
    let sql = "SELECT id FROM sandboxes WHERE confirmed_at IS NULL
               UNION SELECT id FROM kept WHERE kind != 'hibernated' AND state = 'ready'
               EXCEPT SELECT id FROM fleet_foreign";
    rows(db, sql, [], |row| row.get(0))
}
