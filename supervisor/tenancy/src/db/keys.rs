//! The `keys` table, which has the hash of each API key and never the key itself.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Key, KeyId, OrgId, Role, SandboxId};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredRole {
    ReadOnly,
    Developer,
    Member,
    Admin,
}

impl From<Role> for StoredRole {
    fn from(role: Role) -> Self {
        match role {
            Role::ReadOnly => Self::ReadOnly,
            Role::Developer => Self::Developer,
            Role::Member => Self::Member,
            Role::Admin => Self::Admin,
        }
    }
}

impl From<StoredRole> for Role {
    fn from(stored: StoredRole) -> Self {
        match stored {
            StoredRole::ReadOnly => Self::ReadOnly,
            StoredRole::Developer => Self::Developer,
            StoredRole::Member => Self::Member,
            StoredRole::Admin => Self::Admin,
        }
    }
}

fn read_row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Key> {
    let Json::<StoredRole>(role) = row.get("role")?;
    let sandbox: Option<String> = row.get("sandbox")?;
    let Time(created_at) = row.get("created_at")?;
    let expires_at: Option<Time> = row.get("expires_at")?;
    let revoked_at: Option<Time> = row.get("revoked_at")?;
    Ok(Key {
        id: row.get::<_, String>("id")?.into(),
        org: row.get::<_, String>("org")?.into(),
        name: row.get("name")?,
        role: if row.get("is_developer")? { Role::Developer } else { role.into() },
        person: row.get("person")?,
        sandbox: sandbox.map(Into::into),
        created_at,
        expires_at: expires_at.map(|Time(at)| at),
        revoked_at: revoked_at.map(|Time(at)| at),
    })
}

pub fn insert(db: &Connection, key: &Key, hash: [u8; 32]) -> Result<()> {
    let sql = "INSERT INTO keys (id, org, name, role, is_developer, person, sandbox, hash, created_at, expires_at)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let is_developer = key.role == Role::Developer;
    let released_role = if is_developer { Role::ReadOnly } else { key.role };
    let row = (
        key.id.as_str(),
        key.org.as_str(),
        &key.name,
        Json(StoredRole::from(released_role)),
        is_developer,
        &key.person,
        key.sandbox.as_ref().map(SandboxId::as_str),
        hash,
        Time(key.created_at),
        key.expires_at.map(Time),
    );
    change(db, sql, row)?;
    Ok(())
}

pub fn by_id(db: &Connection, id: &str) -> Result<Option<Key>> {
    Ok(rows(db, "SELECT * FROM keys WHERE id = ?", [id], read_row)?.pop())
}

pub fn by_hash(db: &Connection, hash: [u8; 32]) -> Result<Option<Key>> {
    Ok(rows(db, "SELECT * FROM keys WHERE hash = ?", [hash], read_row)?.pop())
}

/// Gives up to `most` of an organization's keys, or of one person's, that were made after the key `after`, oldest first.
pub fn of_org(
    db: &Connection,
    org: &OrgId,
    person: Option<&str>,
    after: Option<&Key>,
    most: usize,
) -> Result<Vec<Key>> {
    let sql = "SELECT * FROM keys WHERE org = ?1 AND (?2 IS NULL OR person = ?2) AND (created_at, id) > (?3, ?4)
               ORDER BY created_at, id LIMIT ?5";
    let created_at = after.map_or(Timestamp::MIN, |key| key.created_at);
    let id = after.map_or("", |key| key.id.as_str());
    rows(db, sql, (org.as_str(), person, Time(created_at), id, i64::try_from(most).unwrap_or(i64::MAX)), read_row)
}

/// Gives a person's valid keys, their sandboxes' among them.
pub fn valid_of_person(db: &Connection, org: &OrgId, person: &str, now: Timestamp) -> Result<Vec<Key>> {
    let sql = "SELECT * FROM keys WHERE org = ? AND person = ? AND revoked_at IS NULL AND coalesce(expires_at > ?, 1)";
    rows(db, sql, (org.as_str(), person, Time(now)), read_row)
}

/// Revokes all of a person's keys, and gives their ids, which must be announced once this has committed.
pub fn revoke_of_person(db: &Connection, org: &OrgId, person: &str, now: Timestamp) -> Result<Vec<KeyId>> {
    let mut revoked = Vec::new();
    for key in valid_of_person(db, org, person, now)? {
        revoke(db, key.id.as_str(), now)?;
        revoked.push(key.id);
    }
    Ok(revoked)
}

/// Deletes up to `most` keys that were revoked or expired before `cutoff`, or that are not among the `kept` of their
/// organization that died last. Tells whether there were any.
///
/// The operator's keys of the name `spared` stay.
pub fn expire(
    db: &Connection,
    cutoff: Timestamp,
    now: Timestamp,
    kept: usize,
    spared: &str,
    most: u32,
) -> Result<bool> {
    let sql = "WITH dead AS (
                   SELECT id, org, coalesce(revoked_at, expires_at) AS died_at FROM keys
                   WHERE sandbox IS NULL AND (revoked_at NOT NULL OR expires_at <= ?)
                     AND NOT (name = ? AND org IN (SELECT id FROM orgs WHERE operator))),
               ranked AS (SELECT *, row_number() OVER (PARTITION BY org ORDER BY died_at DESC) AS place FROM dead)
               DELETE FROM keys WHERE id IN (SELECT id FROM ranked WHERE died_at < ? OR place > ? LIMIT ?)";
    change(db, sql, (Time(now), spared, Time(cutoff), kept as i64, most))
}

/// Counts the valid keys of one sandbox. Without a sandbox, it counts those of the organization itself.
pub fn count_valid(db: &Connection, org: &OrgId, sandbox: Option<&SandboxId>, now: Timestamp) -> Result<usize> {
    let sql = "SELECT count(*) FROM keys
               WHERE org = ? AND sandbox IS ? AND revoked_at IS NULL AND coalesce(expires_at > ?, 1)";
    let parameters = (org.as_str(), sandbox.map(SandboxId::as_str), Time(now));
    let count: i64 = db.query_row(sql, parameters, |row| row.get(0))?;
    Ok(count as usize)
}

/// Revokes a key, and tells whether it had not been revoked before.
pub fn revoke(db: &Connection, id: &str, now: Timestamp) -> Result<bool> {
    change(db, "UPDATE keys SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", (Time(now), id))
}

/// In a fleet the table also has the keys of other hosts' sandboxes, which this leaves out.
pub fn sandbox_key_ids(db: &Connection) -> Result<Vec<String>> {
    let sql = "SELECT id FROM keys WHERE sandbox IS NOT NULL
               AND (sandbox IN (SELECT id FROM sandboxes) OR NOT EXISTS (SELECT 1 FROM fleet_membership))";
    rows(db, sql, [], |row| row.get(0))
}

/// Deletes a sandbox's key, and tells whether it was there.
pub fn delete_sandbox_key(db: &Connection, id: &str) -> Result<bool> {
    change(db, "DELETE FROM keys WHERE id = ? AND sandbox IS NOT NULL", [id])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roles_are_stored_as_released() {
        let released = [(Role::ReadOnly, r#""read_only""#), (Role::Member, r#""member""#), (Role::Admin, r#""admin""#)];
        for (role, text) in released {
            assert_eq!(serde_json::to_string(&StoredRole::from(role)).unwrap(), text);
            let stored: StoredRole = serde_json::from_str(text).unwrap();
            assert_eq!(Role::from(stored), role);
        }
    }
}
