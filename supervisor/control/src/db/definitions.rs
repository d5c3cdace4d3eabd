//! The table `definitions`: the rows that every host has a copy of, each encrypted under the master key.

use mayfly_fleet::protocol::changes::{Definition, Definitions, Proposal};
use mayfly_ledger::vault::Vault;
use mayfly_types::{Error, Result};

use crate::db::connection::{Db, Transaction, change, row, rows, the_row};

/// The writer of a row whose change was refused. Every host then takes the row as it stands.
const NOBODY: &str = "";

fn place(table: &str, key: &str) -> String {
    format!("{table} {key}")
}

pub async fn version(db: &impl Db) -> Result<i64> {
    Ok(the_row(db, "SELECT definitions FROM fleet", &[]).await?.get(0))
}

pub async fn since(db: &impl Db, vault: &Vault, known: i64) -> Result<Definitions> {
    // The version is read first, so that nothing below it can be missing from the rows.
    let mut definitions = Definitions { version: version(db).await?, changed: Vec::new() };
    if definitions.version <= known {
        return Ok(definitions);
    }
    for found in rows(db, "SELECT source, key, sealed FROM definitions WHERE version > $1", &[&known]).await? {
        let mut definition = Definition { table: found.get(0), key: found.get(1), row: None };
        if let Some(sealed) = found.get::<_, Option<&[u8]>>(2) {
            let plain = vault.unwrap_at(&place(&definition.table, &definition.key), sealed)?;
            definition.row = serde_json::from_slice(&plain).map_err(Error::internal)?;
        }
        definitions.changed.push(definition);
    }
    Ok(definitions)
}

/// Takes a writer's changes, and gives the tables of those that it refused.
///
/// The fleet's row stays locked until the commit, so versions commit in order.
pub async fn propose(
    db: &Transaction<'_>,
    vault: &Vault,
    writer: &str,
    mut proposals: Vec<Proposal>,
) -> Result<Vec<String>> {
    let mut refused = Vec::new();
    if proposals.is_empty() {
        return Ok(refused);
    }
    let version: i64 =
        the_row(db, "UPDATE fleet SET definitions = definitions + 1 RETURNING definitions", &[]).await?.get(0);
    // A deletion may free a name that another of the changes takes.
    proposals.sort_by_key(|proposal| proposal.definition.row.is_some());
    for proposal in proposals {
        let Definition { table, key, row } = &proposal.definition;
        if is_outdated(db, writer, &proposal).await? {
            let sql = "INSERT INTO definitions (source, key, version, writer) VALUES ($1, $2, $3, $4)
                       ON CONFLICT (source, key) DO UPDATE SET version = $3, writer = $4";
            change(db, sql, &[table, key, &version, &NOBODY]).await?;
            refused.push(table.clone());
            continue;
        }

        let mut sealed = None;
        if let Some(row) = row {
            sealed = Some(vault.wrap(&place(table, key), &serde_json::to_vec(row).map_err(Error::internal)?)?);
        }
        let sql = "INSERT INTO definitions VALUES ($1, $2, $3, $4, $5, $6)
                   ON CONFLICT (source, key) DO UPDATE SET version = $3, writer = $4, unique_name = $5, sealed = $6";
        change(db, sql, &[table, key, &version, &writer, &proposal.unique_name, &sealed]).await?;
    }
    Ok(refused)
}

/// Tells whether a change was made without knowing of another writer's, to the same row or the same name.
async fn is_outdated(db: &impl Db, writer: &str, proposal: &Proposal) -> Result<bool> {
    let Proposal { definition: Definition { table, key, row: proposed }, based_on, unique_name } = proposal;
    let sql = "SELECT 1 FROM definitions WHERE source = $1 AND key = $2 AND version > $3 AND writer != $4
                   AND (sealed IS NOT NULL OR $6)
               UNION ALL SELECT 1 FROM definitions WHERE source = $1 AND key != $2 AND unique_name = $5";
    Ok(row(db, sql, &[table, key, based_on, &writer, unique_name, &proposed.is_some()]).await?.is_some())
}
