//! The tables `attempts` and `singles`, which keep something from happening twice on two hosts.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::Result;

use crate::db::connection::{Db, change, row, the_row};

/// Counts one more request with an Idempotency-Key, and gives the host that they all go to.
///
/// That is `host`, unless another host that is not lost may have carried out an earlier one.
pub async fn begin(db: &impl Db, key: &[u8], host: &str, now: Timestamp) -> Result<String> {
    let sql = "INSERT INTO attempts VALUES ($1, $2, 1, $3) ON CONFLICT (key) DO UPDATE SET
                   unrefused = attempts.unrefused + 1, at = $3,
                   host = coalesce((SELECT id FROM hosts WHERE id = attempts.host AND standing = 'member' AND attempts.unrefused > 0), $2)
               RETURNING host";
    Ok(the_row(db, sql, &[&key, &host, &now.as_millisecond()]).await?.get(0))
}

/// Gives the host that may have carried out a request with this key.
pub async fn host_of(db: &impl Db, key: &[u8]) -> Result<Option<String>> {
    let sql = "SELECT host FROM attempts JOIN hosts ON hosts.id = host WHERE key = $1 AND unrefused > 0 AND standing = 'member'";
    Ok(row(db, sql, &[&key]).await?.map(|row| row.get(0)))
}

/// Notes that the host has refused a request without starting anything.
pub async fn refuse(db: &impl Db, key: &[u8]) -> Result<()> {
    change(db, "UPDATE attempts SET unrefused = unrefused - 1 WHERE key = $1", &[&key]).await.map(drop)
}

/// Takes a name for a while, and tells whether it was free.
pub async fn take_single(db: &impl Db, name: &str, time: Duration) -> Result<bool> {
    let sql = "INSERT INTO singles VALUES ($1, now() + make_interval(secs => $2))
               ON CONFLICT (name) DO UPDATE SET until = excluded.until WHERE singles.until < now()";
    change(db, sql, &[&name, &time.as_secs_f64()]).await
}

/// Takes a name for a while, whether or not it is free.
pub async fn hold_single(db: &impl Db, name: &str, time: Duration) -> Result<()> {
    let sql = "INSERT INTO singles VALUES ($1, now() + make_interval(secs => $2))
               ON CONFLICT (name) DO UPDATE SET until = excluded.until";
    change(db, sql, &[&name, &time.as_secs_f64()]).await.map(drop)
}

pub async fn is_single_taken(db: &impl Db, name: &str) -> Result<bool> {
    Ok(row(db, "SELECT 1 FROM singles WHERE name = $1 AND until >= now()", &[&name]).await?.is_some())
}

pub async fn free_single(db: &impl Db, name: &str) -> Result<()> {
    change(db, "DELETE FROM singles WHERE name = $1", &[&name]).await.map(drop)
}

/// Deletes the attempts from before `cutoff`, and the names whose time is over.
pub async fn expire(db: &impl Db, cutoff: Timestamp) -> Result<()> {
    change(db, "DELETE FROM attempts WHERE at < $1", &[&cutoff.as_millisecond()]).await?;
    change(db, "DELETE FROM singles WHERE until < now()", &[]).await.map(drop)
}
