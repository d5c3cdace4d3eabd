//! Statements for the copy of a ledger that a backup holds. No supervisor has that copy open.

use mayfly_ledger::{Connection, Result};

pub fn format(db: &Connection) -> Result<u32> {
    Ok(db.pragma_query_value(None, "user_version", |row| row.get(0))?)
}

/// Notes that every file is on this host, since a backup has fetched what was in the bucket.
pub fn mark_all_local(db: &Connection) -> Result<()> {
    Ok(db.execute_batch("UPDATE store_references SET remote = 0")?)
}
