//! The bill for storage that no running sandbox holds: the catalog's items, and the built-in templates and bakes.

use jiff::Timestamp;
use mayfly_catalog::{Class, Item};
use mayfly_ledger::{Connection, Json, Result, change, rows, set_setting, setting};
use mayfly_types::config::Config;
use mayfly_types::{ByteCount, Error, OrgId, Usage};

use crate::db::sandboxes;
use crate::db::stored::StoredAccumulator;
use crate::db::usage::{self, Spender};
use crate::model::accumulator::{Reading, UsageAccumulator};

const STORE_SETTING: &str = "store_tally";

/// Bills an item for what it has held since it was last billed.
///
/// The saved state of a hibernated sandbox is billed to the sandbox, and so appears on its receipt.
pub fn bill(db: &Connection, item: &Item, prices: &Config, now: Timestamp) -> Result<()> {
    if item.is_copy {
        return Ok(());
    }
    let reading = Reading::of_storage(item.billed(), now);
    let subject = match item.class {
        Class::Hibernated => return sandboxes::add_reading(db, &item.name.clone().into(), &reading, prices, now),
        Class::Volume | Class::Template => format!("{} {}", item.id, item.name),
        Class::Snapshot => item.id.clone(),
    };
    let Some(mut accumulator) = accumulator_of(db, item)? else { return Ok(()) };

    let added = accumulator.advance(&reading, prices);
    let kind = item.kind();
    let spender = Spender {
        org: &item.org,
        subject: &subject,
        kind: &kind,
        name: name_of(item),
        owner: &item.owner,
        key: Some(&item.key),
    };
    usage::add(db, spender, now, added)?;
    if let Some(database) = item.database.as_ref().filter(|_| added != Usage::default()) {
        usage::add_labels(db, &subject, &[("mayfly.purpose".into(), database.clone())].into())?;
    }
    change(db, "REPLACE INTO kept_tallies VALUES (?, ?)", (&item.id, Json(StoredAccumulator::from(accumulator))))?;
    Ok(())
}

/// Begins the bill of an item that another host has paid for until now.
pub fn start_bill(db: &Connection, id: &str, now: Timestamp) -> Result<()> {
    let accumulator = StoredAccumulator::from(UsageAccumulator::starting(now));
    change(db, "REPLACE INTO kept_tallies VALUES (?, ?)", (id, Json(accumulator)))?;
    Ok(())
}

/// Gives the name that an item is billed under. All versions of a template have the same.
fn name_of(item: &Item) -> Option<&str> {
    match item.class {
        Class::Snapshot | Class::Hibernated => item.label.as_deref(),
        Class::Volume => Some(item.label.as_ref().unwrap_or(&item.name)),
        Class::Template => item.name.split('@').next(),
    }
}

/// Gives what an item has been billed for so far, or `None` if it has been deleted.
fn accumulator_of(db: &Connection, item: &Item) -> Result<Option<UsageAccumulator>> {
    let sql = "SELECT tally FROM kept LEFT JOIN kept_tallies USING (id) WHERE id = ?";
    let mut found = rows(db, sql, [&item.id], |row| row.get::<_, Option<Json<StoredAccumulator>>>(0))?;
    Ok(match found.pop() {
        Some(Some(Json(stored))) => Some(stored.into()),
        Some(None) => Some(UsageAccumulator::starting(item.created_at)),
        None => None,
    })
}

/// Bills the host's own organization for the `bytes` that the built-in templates and their bakes take.
pub fn bill_store(db: &Connection, bytes: ByteCount, prices: &Config, now: Timestamp) -> Result<()> {
    let mut accumulator = match setting(db, STORE_SETTING)? {
        Some(text) => serde_json::from_str::<StoredAccumulator>(&text).map_err(Error::internal)?.into(),
        None => UsageAccumulator::default(),
    };

    let added = accumulator.advance(&Reading::of_storage(bytes, now), prices);
    let org = OrgId::system();
    let spender = Spender { org: &org, subject: "store", kind: "store", name: None, owner: org.as_str(), key: None };
    usage::add(db, spender, now, added)?;

    let stored = serde_json::json!(StoredAccumulator::from(accumulator));
    set_setting(db, STORE_SETTING, &stored.to_string())
}
