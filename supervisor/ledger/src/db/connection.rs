//! Opening the ledger's file for writing or for reading, and copying it.

use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use crate::db::settings::setting;
use crate::db::{reserve, schema};
use crate::error::Result;

const CACHED_STATEMENTS: usize = 64;

/// Opens or creates the file, migrates it, and reserves space for its log.
pub fn open_writer(path: &Path) -> Result<Connection> {
    let mut writer = Connection::open(path)?;
    writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
    writer.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON")?;
    writer.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    schema::migrate(&mut writer)?;
    reserve::allocate_log(&writer, path)?;
    Ok(writer)
}

pub fn open_reader(path: &Path) -> Result<Connection> {
    let reader = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    reader.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512")?;
    // A first query makes SQLite open its files now, while there is sure to be room for that.
    setting(&reader, schema::OLDEST_READER)?;
    Ok(reader)
}

/// Copies what has been committed to `target`, less what no backup may hold.
pub fn copy_for_backup(path: &Path, target: &Path) -> Result<()> {
    let reader = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    reader.execute("VACUUM INTO ?", [target.to_string_lossy()])?;
    let copy = Connection::open(target)?;
    copy.execute_batch(include_str!("left_out.sql"))?;
    Ok(())
}
