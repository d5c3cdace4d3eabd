//! The `settings` table: single values that the supervisor remembers by name.

use rusqlite::{Connection, OptionalExtension};

use crate::db::query::change;
use crate::error::Result;

pub fn set_setting(db: &Connection, name: &str, value: &str) -> Result<()> {
    change(db, "REPLACE INTO settings VALUES (?, ?)", (name, value))?;
    Ok(())
}

pub fn setting(db: &Connection, name: &str) -> Result<Option<String>> {
    let found = db.query_row("SELECT value FROM settings WHERE name = ?", [name], |row| row.get(0));
    Ok(found.optional()?)
}
