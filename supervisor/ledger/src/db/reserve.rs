//! Space that the ledger holds in its own files, so that a full disk blocks no destroy.
//!
//! A ballast file would not do: a guest could take the space in the moment between its removal and the commit.

use std::fs::File;
use std::path::Path;

use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rustix::fs::{FallocateFlags, fallocate};

use crate::db::query::change;
use crate::error::{Error, Result};

/// The space for the write-ahead log, which is four times what it holds before a checkpoint.
const LOG_BYTES: u64 = 16 << 20;
/// How many free pages the main file is topped up with.
const FREE_PAGES: i64 = 1024;
/// With less than this free on the disk, ordinary writes would start on the reserve.
const MIN_FREE_BYTES: u64 = 1 << 20;

/// Refuses an ordinary write that would use the reserve.
pub fn require_room(path: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(path).map_err(Error::failed)?;
    if disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES {
        return Err(Error::Full);
    }
    Ok(())
}

/// Allocates the write-ahead log ahead, and keeps it from being deleted.
pub fn allocate_log(db: &Connection, path: &Path) -> Result<()> {
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let mut log_path = path.as_os_str().to_owned();
    log_path.push("-wal");
    // SQLite holds no lock on this file, so closing it here releases none.
    let log = File::options().write(true).open(log_path).map_err(Error::failed)?;
    if let Err(error) = fallocate(log, FallocateFlags::KEEP_SIZE, 0, LOG_BYTES) {
        tracing::warn!("cannot reserve space for the ledger, so a full disk may delay destroys: {error}");
    }
    Ok(())
}

/// Gives the size of the filler that would top up the free pages, once half of them have been used.
pub fn filler_needed(db: &Connection) -> Result<Option<i64>> {
    let free_pages: i64 = db.pragma_query_value(None, "freelist_count", |row| row.get(0))?;
    let page_bytes: i64 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
    Ok((free_pages < FREE_PAGES / 2).then_some(FREE_PAGES * page_bytes))
}

pub fn add_filler(db: &Connection, bytes: i64) -> Result<()> {
    change(db, "INSERT INTO reserve VALUES (zeroblob(?))", [bytes])?;
    Ok(())
}

pub fn remove_filler(db: &Connection) -> Result<()> {
    change(db, "DELETE FROM reserve", [])?;
    Ok(())
}
