//! Space that the ledger holds in its own files, so that a full disk blocks no destroy.
//!
//! A ballast file would not do: a guest could take the space in the moment between its removal and the commit.

use std::path::Path;

use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rustix::fs::{FallocateFlags, fallocate};

use crate::{Error, Ledger, Result};

/// Four times what the log holds before a checkpoint.
const LOG_BYTES: u64 = 16 << 20;
const FREE_PAGES: i64 = 1024;
/// With less than this free, ordinary writes would start on the reserve.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub fn require_room(path: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(path).map_err(Error::failed)?;
    if disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES { Err(Error::Full) } else { Ok(()) }
}

/// Allocates the write-ahead log ahead, and keeps it from being deleted.
pub fn for_log(db: &Connection, path: &Path) -> Result<()> {
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    // SQLite holds no lock on this file, so closing it here releases none.
    let log = std::fs::File::options().write(true).open(log).map_err(Error::failed)?;
    if let Err(error) = fallocate(log, FallocateFlags::KEEP_SIZE, 0, LOG_BYTES) {
        tracing::warn!("cannot reserve space for the ledger, so a full disk may delay destroys: {error}");
    }
    Ok(())
}

impl Ledger {
    /// Tops up the free pages in the main file.
    pub async fn replenish(&self) -> Result<()> {
        let pragma = |db: &Connection, name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        let (free, page) = self.read(move |db| Ok((pragma(db, "freelist_count")?, pragma(db, "page_size")?))).await?;
        if free >= FREE_PAGES / 2 {
            return Ok(());
        }
        // Two commits: pages that are freed in the commit that made them are never written.
        let fill = "INSERT INTO reserve VALUES (zeroblob(?))";
        self.write("reserve", move |db| crate::change(db, fill, [FREE_PAGES * page])).await?;
        self.write_even_if_full("reserve", |db| crate::change(db, "DELETE FROM reserve", []).map(drop)).await
    }
}
