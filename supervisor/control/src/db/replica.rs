//! Queries of a control plane's own copy of the definitions, which is a ledger like a host's.

use std::collections::HashMap;

use mayfly_ledger::{Connection, Json, Result, rows};
use mayfly_types::OrgId;

pub fn org_of_repository(db: &Connection, id: &str) -> Result<Option<OrgId>> {
    let mut found: Vec<String> = rows(db, "SELECT org FROM repositories WHERE id = ?", [id], |row| row.get(0))?;
    Ok(found.pop().map(Into::into))
}

/// Gives the name under which each key of an organization acts, by the key's id.
pub fn actors(db: &Connection, org: &OrgId) -> Result<HashMap<String, String>> {
    let sql = "SELECT id, coalesce(person, name) FROM keys WHERE org = ? AND coalesce(person, name) != ''";
    Ok(rows(db, sql, [org.as_str()], |row| row.try_into())?.into_iter().collect())
}

/// Gives the names of those of these keys and organizations that have one, by id.
pub fn names(db: &Connection, ids: &[String]) -> Result<HashMap<String, String>> {
    let sql = "SELECT id, name FROM (SELECT id, name FROM keys UNION ALL SELECT id, name FROM orgs)
               WHERE name != '' AND id IN (SELECT value FROM json_each(?))";
    Ok(rows(db, sql, [Json(ids)], |row| row.try_into())?.into_iter().collect())
}
