//! The `owner_keys` table: each owner's key, wrapped by the master key and written in hexadecimal.

use rusqlite::Connection;

use crate::db::query::{change, rows};
use crate::error::Result;

pub fn insert(db: &Connection, owner: &str, wrapped: &str) -> Result<()> {
    change(db, "INSERT INTO owner_keys VALUES (?, ?)", (owner, wrapped))?;
    Ok(())
}

pub fn find(db: &Connection, owner: &str) -> Result<Option<String>> {
    Ok(rows(db, "SELECT wrapped FROM owner_keys WHERE owner = ?", [owner], |row| row.get(0))?.pop())
}

/// Gives one of the owners that have a key, if any has.
pub fn any_owner(db: &Connection) -> Result<Option<String>> {
    Ok(rows(db, "SELECT owner FROM owner_keys LIMIT 1", [], |row| row.get(0))?.pop())
}

pub fn delete(db: &Connection, owner: &str) -> Result<()> {
    change(db, "DELETE FROM owner_keys WHERE owner = ?", [owner])?;
    Ok(())
}
