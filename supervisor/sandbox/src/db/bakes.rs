//! The table `bakes`: the saved guests of the built-in templates, by the key of all that each depends on.

use std::collections::HashMap;

use jiff::Timestamp;
use mayfly_chunks::{Digest, Root};
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{OrgId, Shape};
use serde::{Deserialize, Serialize};

/// The column `bakes.record`. Released versions read and write these bytes.
#[derive(Serialize, Deserialize)]
pub struct StoredBake {
    pub template: String,
    pub shape: Shape,
    /// The digests of the memory, the devices and the disk.
    pub files: [Digest; 3],
    pub created_at: Option<Timestamp>,
}

impl StoredBake {
    /// Gives the name that the audit shows.
    pub fn name(&self) -> String {
        let Shape { cpu, memory_mb, disk_mb } = self.shape;
        format!("{} ({cpu} cpu, {memory_mb}, disk {disk_mb})", self.template)
    }
}

pub struct BakeRow {
    pub key: String,
    pub bake: StoredBake,
}

/// Gives every bake, starting with the one that was used last.
pub fn all(db: &Connection) -> Result<Vec<BakeRow>> {
    rows(db, "SELECT key, record FROM bakes ORDER BY used_at DESC", [], |row| {
        let Json(bake) = row.get(1)?;
        Ok(BakeRow { key: row.get(0)?, bake })
    })
}

/// Gives the files of every bake, which the store must keep.
pub fn roots(db: &Connection) -> Result<Vec<Root>> {
    let root = |BakeRow { bake, .. }| Root {
        name: bake.name(),
        scope: OrgId::system(),
        files: bake.files.into(),
        is_remote: false,
    };
    Ok(all(db)?.into_iter().map(root).collect())
}

/// Gives when each bake was last used, by its key.
pub fn last_uses(db: &Connection) -> Result<HashMap<String, Timestamp>> {
    let uses = rows(db, "SELECT key, used_at FROM bakes", [], |row| {
        let Time(used_at) = row.get(1)?;
        Ok((row.get(0)?, used_at))
    })?;
    Ok(uses.into_iter().collect())
}

/// Adds a bake, in place of any other with its key.
pub fn insert(db: &Connection, key: &str, bake: &StoredBake, now: Timestamp) -> Result<()> {
    change(db, "REPLACE INTO bakes VALUES (?, ?, ?, ?)", (key, OrgId::system().as_str(), Json(bake), Time(now)))?;
    Ok(())
}

pub fn set_used_at(db: &Connection, key: &str, at: Timestamp) -> Result<()> {
    change(db, "UPDATE bakes SET used_at = ? WHERE key = ?", (Time(at), key))?;
    Ok(())
}

pub fn delete(db: &Connection, key: &str) -> Result<()> {
    change(db, "DELETE FROM bakes WHERE key = ?", [key])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bake_keeps_its_bytes() {
        let json = concat!(
            r#"{"template":"base","shape":{"cpu":1,"memory_mb":512,"disk_mb":4096},"files":["#,
            r#""1111111111111111111111111111111111111111111111111111111111111111","#,
            r#""2222222222222222222222222222222222222222222222222222222222222222","#,
            r#""3333333333333333333333333333333333333333333333333333333333333333"],"#,
            r#""created_at":"2026-01-01T00:00:00Z"}"#,
        );
        let bake: StoredBake = serde_json::from_str(json).unwrap();

        assert_eq!(serde_json::to_string(&bake).unwrap(), json);
    }
}
