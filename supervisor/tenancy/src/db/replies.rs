//! The `replies` table: the first reply to each request that had an idempotency key.

use jiff::Timestamp;
use mayfly_ledger::vault::Sealed;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::OrgId;

pub struct Reply {
    /// The fingerprint of the request that was answered.
    pub fingerprint: [u8; 32],
    /// The reply's body, as it was sent.
    pub body: Sealed,
}

pub fn save(db: &Connection, name: &str, org: &OrgId, reply: Reply, at: Timestamp) -> Result<()> {
    let row = (name, org.as_str(), reply.fingerprint, Json(reply.body), Time(at));
    change(db, "REPLACE INTO replies VALUES (?, ?, ?, ?, ?)", row)?;
    Ok(())
}

/// Finds a reply, unless it is from before `cutoff`.
pub fn find(db: &Connection, name: &str, cutoff: Timestamp) -> Result<Option<Reply>> {
    let sql = "SELECT fingerprint, sealed FROM replies WHERE name = ? AND at >= ?";
    let mut found = rows(db, sql, (name, Time(cutoff)), |row| {
        let Json(body) = row.get("sealed")?;
        Ok(Reply { fingerprint: row.get("fingerprint")?, body })
    })?;
    Ok(found.pop())
}

pub fn delete(db: &Connection, name: &str) -> Result<()> {
    change(db, "DELETE FROM replies WHERE name = ?", [name])?;
    Ok(())
}

/// Deletes up to `most` replies from before `cutoff`, and gives their names.
pub fn delete_before(db: &Connection, cutoff: Timestamp, most: u32) -> Result<Vec<String>> {
    let sql = "DELETE FROM replies WHERE name IN (SELECT name FROM replies WHERE at < ? LIMIT ?) RETURNING name";
    rows(db, sql, (Time(cutoff), most), |row| row.get(0))
}
