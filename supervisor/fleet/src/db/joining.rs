//! Makes the ledger of a host that stood alone into that of a member, in one commit.

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, change};
use mayfly_types::InstanceId;

use crate::db::{definitions, membership, outbox};
use crate::protocol::changes::Definitions;

/// The tables in which an organization has something that its users have made.
const USED_IN: [&str; 13] = [
    "sandboxes",
    "kept",
    "databases",
    "builds",
    "repositories",
    "runs",
    "files",
    "workflows",
    "connections",
    "secrets",
    "people",
    "postings",
    "trust_rules",
];

/// Deletes the organization that operated the host, if it has nothing but keys.
fn delete_unused_operator(db: &Connection) -> Result<()> {
    let unused = USED_IN.map(|table| format!(" AND id NOT IN (SELECT org FROM {table})")).concat();
    for (table, column) in [("keys", "org"), ("events", "org"), ("orgs", "id")] {
        let sql = format!("DELETE FROM {table} WHERE {column} IN (SELECT id FROM orgs WHERE operator{unused})");
        change(db, &sql, [])?;
    }
    Ok(())
}

pub fn join(db: &Connection, vault: &Vault, instance: &InstanceId, name: &str, fleet: &Definitions) -> Result<()> {
    delete_unused_operator(db)?;
    let orgs = fleet.changed.iter().filter(|one| one.table == "orgs").filter_map(|one| one.row.as_ref());
    let taken = Vec::from_iter(orgs.filter_map(|row| row.columns.get("name")));
    let rename =
        "UPDATE orgs SET name = substr(name, 1, 54) || '-' || ? WHERE name IN (SELECT value FROM json_each(?))";
    change(db, rename, (instance.as_str(), Json(taken)))?;
    change(db, "UPDATE orgs SET operator = 0", [])?;

    // Its groups name organizations, and those names may mean others in the fleet.
    change(db, "DELETE FROM identity_provider", [])?;
    change(db, "UPDATE sandboxes SET record = json_set(record, '$.sandbox.host', ?)", [name])?;

    membership::insert(db)?;
    outbox::install(db)?;
    outbox::add_everything(db)?;
    definitions::apply(db, vault, fleet, 0)?;
    Ok(())
}
