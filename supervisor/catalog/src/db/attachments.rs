//! The table `attachments`, which says which sandboxes have each volume.

use mayfly_ledger::{Connection, Result, change, rows};
use mayfly_types::SandboxId;

use crate::model::kind;

pub struct Attachment {
    /// The name of the attachment as a resource.
    pub name: String,
    /// The id of the volume.
    pub volume: String,
    pub sandbox: SandboxId,
    pub read_only: bool,
}

fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<Attachment>> {
    let sql = format!("SELECT name, volume, sandbox, read_only FROM attachments WHERE {condition} ORDER BY rowid");
    rows(db, &sql, parameters, |row| {
        let sandbox: String = row.get(2)?;
        Ok(Attachment { name: row.get(0)?, volume: row.get(1)?, sandbox: sandbox.into(), read_only: row.get(3)? })
    })
}

pub fn all(db: &Connection) -> Result<Vec<Attachment>> {
    select(db, "true", [])
}

pub fn of_volume(db: &Connection, volume: &str) -> Result<Vec<Attachment>> {
    select(db, "volume = ?", [volume])
}

pub fn find(db: &Connection, name: &str) -> Result<Option<Attachment>> {
    Ok(select(db, "name = ?", [name])?.pop())
}

/// Lists the ids of the volumes whose attachment to a sandbox has not been released.
pub fn volumes_of(db: &Connection, sandbox: &SandboxId) -> Result<Vec<String>> {
    let sql =
        "SELECT detail ->> 'volume' FROM resources WHERE holder = ? AND kind = ? AND closed_at IS NULL ORDER BY id";
    rows(db, sql, [sandbox.as_str(), kind::ATTACHMENT], |row| row.get(0))
}

pub fn insert(db: &Connection, attachment: &Attachment) -> Result<()> {
    let Attachment { name, volume, sandbox, read_only } = attachment;
    change(db, "INSERT INTO attachments VALUES (?, ?, ?, ?)", (volume, sandbox.as_str(), name, read_only))?;
    Ok(())
}

pub fn delete(db: &Connection, name: &str) -> Result<()> {
    change(db, "DELETE FROM attachments WHERE name = ?", [name])?;
    Ok(())
}
