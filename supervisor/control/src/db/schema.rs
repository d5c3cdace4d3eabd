//! The tables' format, and the fleet's own row. Migrations only add, so the release before can still use the tables.

use mayfly_types::Result;

use crate::db::connection::{Db, Transaction, change, failed, row, rows, the_row};

const MIGRATIONS: [&str; 2] = [include_str!("../../migrations/0001.sql"), include_str!("../../migrations/0002.sql")];

/// Waits for other control planes that are starting. The lock lasts until the transaction ends.
pub async fn lock_for_start(db: &Transaction<'_>) -> Result<()> {
    rows(db, "SELECT pg_advisory_xact_lock(hashtext('mayfly start'))", &[]).await.map(drop)
}

pub async fn migrate(db: &Transaction<'_>) -> Result<()> {
    db.batch_execute("CREATE TABLE IF NOT EXISTS migrations (number bigint PRIMARY KEY)").await.map_err(failed)?;
    let done: i64 = the_row(db, "SELECT count(*) FROM migrations", &[]).await?.get(0);
    for (number, migration) in (1..).zip(MIGRATIONS).skip(done as usize) {
        db.batch_execute(migration).await.map_err(failed)?;
        change(db, "INSERT INTO migrations VALUES ($1)", &[&(number as i64)]).await?;
    }
    Ok(())
}

pub struct Founding {
    pub id: String,
    pub secrets: Vec<u8>,
}

pub async fn founding(db: &impl Db) -> Result<Option<Founding>> {
    let found = row(db, "SELECT id, secrets FROM fleet", &[]).await?;
    Ok(found.map(|row| Founding { id: row.get(0), secrets: row.get(1) }))
}

pub async fn found(db: &impl Db, founding: &Founding) -> Result<()> {
    change(db, "INSERT INTO fleet (id, secrets) VALUES ($1, $2)", &[&founding.id, &founding.secrets]).await.map(drop)
}
