//! The rows of a hibernated sandbox, as they go from one host of a fleet to another.

use mayfly_catalog::{Environment, Item, kind};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, change, resource};
use mayfly_tenancy::accounts;
use mayfly_types::{OrgId, Sandbox, SandboxId};
use serde::{Deserialize, Serialize};

use crate::db::sandboxes::{self, SandboxRow};
use crate::db::secrets;
use crate::db::stored::{StoredAccumulator, StoredRecord};
use crate::model::record::Record;

/// A sandbox's row, with its secrets unsealed.
#[derive(Serialize, Deserialize)]
pub struct PortableSandbox {
    record: StoredRecord,
    accumulator: StoredAccumulator,
    environment: Environment,
}

/// Tells whether a sandbox has nothing that only this host can give it.
pub fn is_self_contained(db: &Connection, sandbox: &Sandbox) -> Result<bool> {
    let uses_host = sandbox.purpose.is_some()
        || sandbox.database.is_some()
        || !sandbox.connections.is_empty()
        || !sandbox.volumes.is_empty();
    let has_header_rules =
        db.prepare_cached("SELECT 1 FROM header_rules WHERE sandbox = ?")?.exists([sandbox.id.as_str()])?;
    if uses_host || has_header_rules || accounts::spending(db, &sandbox.id)?.is_some() {
        return Ok(false);
    }

    let stays_behind = [mayfly_tenancy::KEY_KIND, crate::model::resources::EXTERNAL_KIND, kind::ATTACHMENT];
    let open = resource::open(db, sandbox.id.as_str())?;
    Ok(!open.iter().any(|row| stays_behind.contains(&row.resource.kind.as_str())))
}

/// Tells whether a sandbox that has not ended has its own copy of a volume.
pub fn is_copied(db: &Connection, volume: &Item) -> Result<bool> {
    let sql = "SELECT 1 FROM sandboxes, json_each(record, '$.sandbox.volumes') AS mount
               WHERE confirmed_at IS NULL AND org = ? AND mount.value ->> 'name' = ?";
    Ok(db.prepare_cached(sql)?.exists([volume.org.as_str(), &volume.name])?)
}

pub fn export(db: &Connection, vault: &Vault, row: &SandboxRow) -> Result<PortableSandbox> {
    let environment = secrets::open(db, vault, &row.record)?;
    let record = Record { secrets: None, variables: None, reply: None, ..row.record.clone() };
    Ok(PortableSandbox { record: record.into(), accumulator: row.accumulator.clone().into(), environment })
}

/// Records a sandbox as this host's, and gives its record.
pub fn import(db: &Connection, vault: &Vault, org: &OrgId, portable: PortableSandbox, host: &str) -> Result<Record> {
    let mut record = Record::from(portable.record);
    record.sandbox.host = Some(host.into());
    secrets::seal(db, vault, &mut record, &portable.environment)?;
    sandboxes::insert(db, org, &record)?;
    change(
        db,
        "UPDATE sandboxes SET tally = ? WHERE id = ?",
        (Json(portable.accumulator), record.sandbox.id.as_str()),
    )?;
    Ok(record)
}

/// Deletes the rows of a sandbox that is another host's now, and tells whether all its resources here were gone.
pub fn forget(db: &Connection, id: &SandboxId) -> Result<bool> {
    if sandboxes::find(db, id)?.is_some_and(|row| row.confirmed_at.is_none()) {
        return Ok(false);
    }
    forget_usage(db, id.as_str())?;
    change(db, "DELETE FROM sandboxes WHERE id = ?", [id.as_str()])?;
    resource::forget(db, id.as_str())?;
    accounts::forget(db, id.as_str())?;
    Ok(true)
}

/// Deletes what a sandbox or an item has used here, which the fleet would count again if it came back.
pub fn forget_usage(db: &Connection, id: &str) -> Result<()> {
    for table in ["usage", "usage_labels"] {
        // A volume's and a template's subject is the id, a space and the name.
        change(db, &format!("DELETE FROM {table} WHERE subject >= ?1 AND subject < ?1 || '!'"), [id])?;
    }
    Ok(())
}
