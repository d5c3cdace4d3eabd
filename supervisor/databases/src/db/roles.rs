//! The table `database_roles`. A sandbox may connect only while it has a row here that is not revoked.

use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_types::{SandboxId, limits};

use crate::model::record::SandboxRole;

fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<SandboxRole>> {
    rows(db, &format!("SELECT record FROM database_roles WHERE {condition} ORDER BY rowid"), parameters, |row| {
        let Json(role) = row.get(0)?;
        Ok(role)
    })
}

pub fn insert(db: &Connection, role: &SandboxRole) -> Result<()> {
    let count = of_database(db, &role.database)?.len() + 1;
    limits::at_most("the database", count, limits::SANDBOXES_PER_DATABASE, "sandboxes")?;
    change(db, "INSERT INTO database_roles VALUES (?, ?, 0, ?)", (role.sandbox.as_str(), &role.database, Json(role)))?;
    Ok(())
}

/// Finds a sandbox's role, unless that has been revoked.
pub fn of_sandbox(db: &Connection, sandbox: &SandboxId) -> Result<Option<SandboxRole>> {
    Ok(select(db, "sandbox = ? AND NOT is_revoked", [sandbox.as_str()])?.pop())
}

/// Lists the roles that a database is to have.
pub fn of_database(db: &Connection, database: &str) -> Result<Vec<SandboxRole>> {
    select(db, "database = ? AND NOT is_revoked", [database])
}

/// Lists every role, including those that are revoked and not yet dropped.
pub fn all(db: &Connection) -> Result<Vec<SandboxRole>> {
    select(db, "1", [])
}

/// Revokes a sandbox's role, and gives it if it has one.
pub fn revoke(db: &Connection, sandbox: &SandboxId) -> Result<Option<SandboxRole>> {
    change(db, "UPDATE database_roles SET is_revoked = 1 WHERE sandbox = ?", [sandbox.as_str()])?;
    Ok(select(db, "sandbox = ?", [sandbox.as_str()])?.pop())
}

pub fn remove(db: &Connection, sandbox: &SandboxId) -> Result<()> {
    change(db, "DELETE FROM database_roles WHERE sandbox = ?", [sandbox.as_str()])?;
    Ok(())
}
