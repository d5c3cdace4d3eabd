//! Reads the rows of the shared tables for the fleet, and writes the fleet's rows into them.

use std::collections::{BTreeMap, HashSet};

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_types::{Error, KeyId};
use rusqlite::params_from_iter;
use rusqlite::types::Value as Stored;
use serde_json::{Value, json};

use crate::db::outbox::Pending;
use crate::db::tables::{TABLES, Table, array_of, shared_columns};
use crate::protocol::changes::{Definition, Definitions, Proposal, Row};

fn to_json(stored: Stored) -> Value {
    match stored {
        Stored::Null => Value::Null,
        Stored::Integer(number) => json!(number),
        Stored::Real(number) => json!(number),
        Stored::Text(text) => json!(text),
        Stored::Blob(bytes) => json!(bytes),
    }
}

fn from_json(value: &Value) -> Result<Stored> {
    Ok(match value {
        Value::Null => Stored::Null,
        Value::String(text) => Stored::Text(text.clone()),
        Value::Number(number) => number.as_i64().map_or(Stored::Real(number.as_f64().unwrap_or(0.0)), Stored::Integer),
        bytes => Stored::Blob(serde_json::from_value(bytes.clone()).map_err(Error::internal)?),
    })
}

/// Gives the value of an SQL expression for one row, if that is there.
fn evaluate(db: &Connection, table: &Table, key: &str, expression: &str) -> Result<Option<String>> {
    let sql = format!("SELECT {expression} FROM {} WHERE {}", table.name, table.has_key());
    Ok(rows(db, &sql, [key], |row| row.get(0))?.pop())
}

fn secrets_owner(db: &Connection, table: &Table, key: &str) -> Result<Option<String>> {
    table.secrets_of.map_or(Ok(None), |owner| evaluate(db, table, key, owner))
}

fn read(db: &Connection, vault: &Vault, table: &Table, key: &str) -> Result<Option<Row>> {
    let names = shared_columns(db, table)?;
    let sql = format!("SELECT * FROM {} WHERE {}", table.name, table.has_key());
    let mut found = rows(db, &sql, [key], |row| {
        let column = |name: &String| Ok((name.clone(), to_json(row.get(name.as_str())?)));
        names.iter().map(column).collect::<rusqlite::Result<BTreeMap<_, _>>>()
    })?;
    let Some(columns) = found.pop() else { return Ok(None) };
    let owner_key = match secrets_owner(db, table, key)? {
        Some(owner) => vault.export_key(db, &owner)?,
        None => None,
    };
    Ok(Some(Row { columns, owner_key }))
}

/// Describes a change in the outbox, if it is one of a definition.
pub fn proposal(db: &Connection, vault: &Vault, pending: &Pending) -> Result<Option<Proposal>> {
    let Some(table) = Table::called(&pending.source) else { return Ok(None) };
    let key = &pending.key;
    let mut unique_name = None;
    if !table.unique.is_empty() {
        unique_name = evaluate(db, table, key, &array_of("", table.unique))?;
    }
    let definition = Definition { table: table.name.into(), key: key.clone(), row: read(db, vault, table, key)? };
    Ok(Some(Proposal { definition, based_on: pending.based_on, unique_name }))
}

fn delete(db: &Connection, table: &Table, key: &str) -> Result<()> {
    // The fleet deletes an organization only if two hosts gave the same name to one each, and this one came second.
    if table.name == "orgs" {
        for dependent in ["keys", "people"] {
            change(db, &format!("DELETE FROM {dependent} WHERE org = ?1 ->> 0"), [key])?;
        }
    }
    let owner = secrets_owner(db, table, key)?;
    change(db, &format!("DELETE FROM {} WHERE {}", table.name, table.has_key()), [key])?;
    owner.map_or(Ok(()), |owner| Vault::destroy_key(db, &owner))
}

fn write(db: &Connection, vault: &Vault, table: &Table, key: &str, row: &Row) -> Result<()> {
    let mut names = shared_columns(db, table)?;
    names.retain(|name| row.columns.contains_key(name));
    let mut values = vec![Stored::Text(key.into())];
    for name in &names {
        values.push(from_json(&row.columns[name])?);
    }

    // The fleet will refuse a row of this host's that has the same name.
    if !table.unique.is_empty() {
        let same = Vec::from_iter(table.unique.iter().map(|column| format!("{column} = ?2 ->> '{column}'")));
        let condition = format!("NOT ({}) AND {}", table.has_key(), same.join(" AND "));
        let sql = format!("SELECT {} FROM {} WHERE {condition}", array_of("", table.key), table.name);
        for rival in rows::<String>(db, &sql, (key, Json(&row.columns)), |row| row.get(0))? {
            delete(db, table, &rival)?;
        }
    }

    // A replacement would delete the rows that refer to this one.
    let columns = names.join(", ");
    let places = Vec::from_iter((2..=values.len()).map(|number| format!("?{number}"))).join(", ");
    let update = format!("UPDATE {} SET ({columns}) = ({places}) WHERE {}", table.name, table.has_key());
    if !change(db, &update, params_from_iter(&values))? {
        change(db, &format!("INSERT INTO {} ({columns}) VALUES ({places})", table.name), params_from_iter(&values))?;
    }

    if let Some(owner_key) = row.owner_key
        && let Some(owner) = secrets_owner(db, table, key)?
    {
        vault.import_key(db, &owner, owner_key)?;
    }
    Ok(())
}

/// Tells whether a row is of an organization that the fleet has refused.
fn lacks_org(db: &Connection, row: &Row) -> Result<bool> {
    let Some(Value::String(org)) = row.columns.get("org") else { return Ok(false) };
    Ok(!db.prepare_cached("SELECT 1 FROM orgs WHERE id = ?")?.exists([org])?)
}

/// Gives the id of the key that a definition revokes or deletes, if it does.
fn ended_key(definition: &Definition) -> Option<KeyId> {
    let has_ended = definition.row.as_ref().is_none_or(|row| row.columns.get("revoked_at").is_some_and(Value::is_i64));
    let [id]: [KeyId; 1] = serde_json::from_str(&definition.key).ok()?;
    (definition.table == "keys" && has_ended).then_some(id)
}

/// Writes the fleet's definitions, and gives the keys that have ended.
///
/// A row that has changed here since the outbox's number `sent` is left alone: the fleet will take that change, or
/// send its own row again.
pub fn apply(db: &Connection, vault: &Vault, definitions: &Definitions, sent: i64) -> Result<Vec<KeyId>> {
    let sql = "SELECT source, key FROM fleet_outbox WHERE number > ?";
    let unsent: HashSet<(String, String)> = rows(db, sql, [sent], |row| row.try_into())?.into_iter().collect();
    let of_table = |table: &'static Table| {
        let is_wanted =
            |one: &&Definition| one.table == table.name && !unsent.contains(&(one.table.clone(), one.key.clone()));
        Vec::from_iter(definitions.changed.iter().filter(is_wanted))
    };

    change(db, "UPDATE fleet_membership SET is_applying = 1", [])?;
    // Deletions come first, since a new row may have the name of a deleted one.
    for table in TABLES.iter().rev() {
        for deleted in of_table(table).into_iter().filter(|one| one.row.is_none()) {
            delete(db, table, &deleted.key)?;
        }
    }
    for table in &TABLES {
        for Definition { key, row, .. } in of_table(table) {
            if let Some(row) = row
                && !lacks_org(db, row)?
            {
                write(db, vault, table, key, row)?;
            }
        }
    }
    change(db, "UPDATE fleet_membership SET is_applying = 0, definitions = ?", [definitions.version])?;
    Ok(definitions.changed.iter().filter_map(ended_key).collect())
}
