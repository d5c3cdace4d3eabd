//! The `oauth_grants` table.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::KeyId;
use serde::{Deserialize, Serialize};

use crate::model::grant::{Challenge, Grant, TimedDigest};

#[derive(Serialize, Deserialize)]
struct StoredGrant {
    key: String,
    client: String,
    next: Vec<String>,
    used: Option<(String, Timestamp)>,
    challenge: Option<(String, String)>,
    access: Vec<(String, Timestamp)>,
}

impl From<Grant> for StoredGrant {
    fn from(grant: Grant) -> Self {
        let pair = |timed: TimedDigest| (timed.digest, timed.until);
        Self {
            key: grant.key.to_string(),
            client: grant.client,
            next: grant.unused,
            used: grant.last_used.map(pair),
            challenge: grant.challenge.map(|challenge| (challenge.verifier_digest, challenge.redirect_uri)),
            access: grant.access.into_iter().map(pair).collect(),
        }
    }
}

impl StoredGrant {
    fn into_grant(self, id: &str) -> Grant {
        let timed = |(digest, until)| TimedDigest { digest, until };
        Grant {
            id: id.into(),
            key: self.key.into(),
            client: self.client,
            unused: self.next,
            last_used: self.used.map(timed),
            challenge: self
                .challenge
                .map(|(verifier_digest, redirect_uri)| Challenge { verifier_digest, redirect_uri }),
            access: self.access.into_iter().map(timed).collect(),
        }
    }
}

/// Finds a grant, unless it has expired.
pub fn find(db: &Connection, id: &str, now: Timestamp) -> Result<Option<Grant>> {
    let sql = "SELECT record FROM oauth_grants WHERE id = ? AND expires_at > ?";
    let mut found: Vec<Json<StoredGrant>> = rows(db, sql, (id, Time(now)), |row| row.get(0))?;
    Ok(found.pop().map(|Json(stored)| stored.into_grant(id)))
}

pub fn save(db: &Connection, grant: &Grant, expires_at: Timestamp) -> Result<()> {
    let record = Json(StoredGrant::from(grant.clone()));
    let row = (&grant.id, grant.key.as_str(), record, Time(expires_at));
    change(db, "REPLACE INTO oauth_grants VALUES (?, ?, ?, ?)", row)?;
    Ok(())
}

pub fn delete(db: &Connection, id: &str) -> Result<()> {
    change(db, "DELETE FROM oauth_grants WHERE id = ?", [id])?;
    Ok(())
}

/// Deletes every expired grant, and all of `key`'s but the `keep` that expire last.
pub fn prune(db: &Connection, key: &KeyId, keep: u32, now: Timestamp) -> Result<()> {
    let sql = "DELETE FROM oauth_grants WHERE expires_at <= ? OR id IN
               (SELECT id FROM oauth_grants WHERE key = ? ORDER BY expires_at DESC LIMIT -1 OFFSET ?)";
    change(db, sql, (Time(now), key.as_str(), keep))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_is_stored_as_released() {
        let released = r#"{"key":"k1","client":"c","next":["n"],"used":["u","2026-01-01T00:00:30Z"],"challenge":["v","app:/back"],"access":[["a","2026-01-01T01:00:00Z"]]}"#;
        let grant = serde_json::from_str::<StoredGrant>(released).unwrap().into_grant("oauth1");
        assert_eq!(grant.challenge.as_ref().unwrap().redirect_uri, "app:/back");
        assert_eq!(serde_json::to_string(&StoredGrant::from(grant)).unwrap(), released);
    }
}
