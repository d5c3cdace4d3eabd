//! The file's format. Migrations only add, so an older supervisor can open a newer file unless that says otherwise.

use rusqlite::Connection;
use rusqlite_migration::{M, Migrations};

use crate::db::settings::setting;
use crate::error::{Error, Result};

/// The setting that names the oldest format whose supervisor may open the file.
pub const OLDEST_READER: &str = "oldest_reader";

const MIGRATIONS: &[M<'_>] = &[
    M::up(include_str!("../../migrations/0001.sql")),
    M::up(include_str!("../../migrations/0002.sql")),
    M::up(include_str!("../../migrations/0003.sql")),
    M::up(include_str!("../../migrations/0004.sql")),
    M::up(include_str!("../../migrations/0005.sql")),
    M::up(include_str!("../../migrations/0006.sql")),
    M::up(include_str!("../../migrations/0007.sql")),
];

/// The format that this version writes.
pub const FORMAT: u32 = MIGRATIONS.len() as u32;

/// Brings an older file up to [`FORMAT`]. A newer file is left as it is, or refused.
pub fn migrate(db: &mut Connection) -> Result<()> {
    let found: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found <= FORMAT {
        return Migrations::from_slice(MIGRATIONS).to_latest(db).map_err(Error::failed);
    }
    let oldest_reader = setting(db, OLDEST_READER)?;
    match oldest_reader.and_then(|version| version.parse::<u32>().ok()) {
        Some(oldest) if oldest <= FORMAT => Ok(()),
        _ => Err(Error::failed(format!("it has format {found}, which is too new for this supervisor's {FORMAT}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_file_opens_unless_it_says_otherwise() {
        let mut db = Connection::open_in_memory().unwrap();
        migrate(&mut db).unwrap();
        db.execute_batch("PRAGMA user_version = 90; CREATE TABLE later (x)").unwrap();
        migrate(&mut db).unwrap();
        db.execute_batch("UPDATE settings SET value = '89' WHERE name = 'oldest_reader'").unwrap();
        assert!(migrate(&mut db).unwrap_err().to_string().contains("format 90"));
    }
}
