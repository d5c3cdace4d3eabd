//! The table `connections`. Each one's URL and headers are sealed under a key that its deletion destroys.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_types::{Code, ConnectionType, OrgId, SavedConnection};
use mayfly_util::convert::one;
use mayfly_util::convert_fields;
use serde::{Deserialize, Serialize};

use crate::rules::target::Target;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredType {
    Http,
    Mcp,
}

/// The column `connections.record`.
#[derive(Serialize, Deserialize)]
struct StoredConnection {
    id: String,
    name: String,
    #[serde(rename = "type")]
    kind: StoredType,
    description: Option<String>,
    header_names: Vec<String>,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
    tools: Option<Vec<String>>,
    owner: String,
    created_at: Timestamp,
}

/// What is sealed in `connections.sealed`.
#[derive(Serialize, Deserialize)]
struct StoredTarget {
    url: String,
    headers: BTreeMap<String, String>,
}

impl From<ConnectionType> for StoredType {
    fn from(kind: ConnectionType) -> Self {
        match kind {
            ConnectionType::Http => Self::Http,
            ConnectionType::Mcp => Self::Mcp,
        }
    }
}

impl From<StoredType> for ConnectionType {
    fn from(kind: StoredType) -> Self {
        match kind {
            StoredType::Http => Self::Http,
            StoredType::Mcp => Self::Mcp,
        }
    }
}

convert_fields!(SavedConnection <=> StoredConnection {
    id, name, kind: one, description, header_names, methods, paths, tools, owner, created_at,
});

fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<SavedConnection>> {
    rows(db, &format!("SELECT record FROM connections WHERE {condition}"), parameters, |row| {
        let Json::<StoredConnection>(stored) = row.get(0)?;
        Ok(stored.into())
    })
}

pub fn list(db: &Connection, org: &OrgId) -> Result<Vec<SavedConnection>> {
    select(db, "org = ? ORDER BY name", [org.as_str()])
}

pub fn find(db: &Connection, org: &OrgId, name: &str) -> Result<SavedConnection> {
    match select(db, "org = ? AND name = ?", [org.as_str(), name])?.pop() {
        Some(saved) => Ok(saved),
        None => Err(Code::NotFound.with(format!("there is no connection {name:?}")).into()),
    }
}

pub fn exists(db: &Connection, id: &str) -> Result<bool> {
    let found = rows(db, "SELECT 1 FROM connections WHERE id = ?", [id], |_| Ok(()))?;
    Ok(!found.is_empty())
}

/// Unseals the URL and headers of a connection that exists.
pub fn target(db: &Connection, vault: &Vault, id: &str) -> Result<Target> {
    let Json::<Sealed>(sealed) = db.query_row("SELECT sealed FROM connections WHERE id = ?", [id], |row| row.get(0))?;
    let StoredTarget { url, headers } = vault.open(db, id, &sealed)?;
    Ok(Target { url, headers })
}

pub fn insert(db: &Connection, vault: &Vault, org: &OrgId, saved: &SavedConnection, target: Target) -> Result<()> {
    let sealed = vault.seal(db, &saved.id, &StoredTarget { url: target.url, headers: target.headers })?;
    let row = (&saved.id, org.as_str(), &saved.name, Json(StoredConnection::from(saved.clone())), Json(sealed));
    change(db, "INSERT INTO connections VALUES (?, ?, ?, ?, ?)", row)?;
    Ok(())
}

pub fn delete(db: &Connection, id: &str) -> Result<()> {
    Vault::destroy_key(db, id)?;
    change(db, "DELETE FROM connections WHERE id = ?", [id])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_stored_as_the_first_release_stored_it() {
        let released = r#"{"id":"conn_1","name":"api","type":"http","description":null,"header_names":["Authorization"],"methods":["GET"],"paths":null,"tools":null,"owner":"admin","created_at":"2026-01-02T03:04:05Z"}"#;
        let saved = SavedConnection::from(serde_json::from_str::<StoredConnection>(released).unwrap());
        assert_eq!(serde_json::to_string(&StoredConnection::from(saved)).unwrap(), released);
    }
}
