//! The outbox. Triggers note which row has changed, and the row itself is read when it is sent.

use mayfly_ledger::{Connection, Result, change, rows};

use crate::db::tables::{TABLES, array_of, shared_columns};

/// One row of the outbox.
pub struct Pending {
    pub number: i64,
    /// The table that the changed row is in.
    pub source: String,
    pub key: String,
    /// The version of the definitions when the row was changed.
    pub based_on: i64,
}

/// Changes that go into the outbox. In `key` and `only_if`, `ROW.` stands for the row.
struct Watch {
    table: &'static str,
    /// What the outbox calls the change.
    source: &'static str,
    /// `update` may be followed by `of` and columns.
    on: &'static [&'static str],
    key: &'static str,
    only_if: &'static str,
}

const fn by_id(table: &'static str, on: &'static [&'static str]) -> Watch {
    Watch { table, source: table, on, key: "ROW.id", only_if: "1" }
}

const ALL: &[&str] = &["insert", "update", "delete"];
const COMING_AND_GOING: &[&str] = &["insert", "delete"];

/// What is on this host. The control planes are told of all of it again after the host has been declared lost.
const THINGS: [Watch; 6] = [
    by_id("sandboxes", &["insert", "update of record, tally, ending, confirmed_at"]),
    Watch { only_if: "ROW.kind != 'hibernated'", ..by_id("kept", ALL) },
    by_id("databases", ALL),
    by_id("builds", COMING_AND_GOING),
    by_id("runs", COMING_AND_GOING),
    by_id("files", COMING_AND_GOING),
];

/// What is added to and never taken back, so that it is sent once.
const RECORDS: [Watch; 4] = [
    // Each transaction has one posting that is negative.
    Watch { key: "json_array(ROW.org, ROW.number)", only_if: "ROW.amount < 0", ..by_id("postings", &["insert"]) },
    Watch { key: "json_array(ROW.org, ROW.id)", ..by_id("events", &["insert"]) },
    Watch { key: "json_array(ROW.subject, ROW.period)", ..by_id("usage", &["insert", "update"]) },
    Watch { key: "json_array(ROW.subject, ROW.name)", ..by_id("usage_labels", &["insert"]) },
];

/// Rows that are part of what another row tells.
const PARTS: [Watch; 3] = [
    Watch {
        source: "sandboxes",
        key: "ROW.holder",
        only_if: "ROW.holder GLOB 's[0-9a-f]*'",
        ..by_id("resources", &["insert", "update"])
    },
    Watch { source: "sandboxes", key: "ROW.name", only_if: "ROW.kind = 'hibernated'", ..by_id("kept", ALL) },
    Watch {
        source: "usage",
        key: "json_array(ROW.subject, ROW.period)",
        ..by_id("usage_details", &["update of name"])
    },
];

fn make_trigger(db: &Connection, table: &str, source: &str, on: &str, key: &str, only_if: &str) -> Result<()> {
    let verb = on.split(' ').next().unwrap_or(on);
    let name = format!("fleet_{source}_after_{verb}_of_{table}");
    let sql = format!(
        "DROP TRIGGER IF EXISTS {name};
         CREATE TRIGGER {name} AFTER {on} ON {table} WHEN {only_if} BEGIN
             INSERT INTO fleet_outbox (source, key, based_on)
             SELECT '{source}', {key}, definitions FROM fleet_membership WHERE NOT is_applying;
         END"
    );
    Ok(db.execute_batch(&sql.replace("ROW.", if verb == "delete" { "OLD." } else { "NEW." }))?)
}

/// Makes the triggers anew, so that they fit the tables as this version has them.
pub fn install(db: &Connection) -> Result<()> {
    for table in &TABLES {
        let update = format!("update of {}", shared_columns(db, table)?.join(", "));
        for on in ["insert", &update, "delete"] {
            make_trigger(db, table.name, table.name, on, &array_of("ROW.", table.key), "1")?;
        }
    }
    for watch in THINGS.iter().chain(&RECORDS).chain(&PARTS) {
        for on in watch.on {
            make_trigger(db, watch.table, watch.source, on, watch.key, watch.only_if)?;
        }
    }
    Ok(())
}

fn add_rows(db: &Connection, table: &str, key: &str, only_if: &str) -> Result<()> {
    let sql = format!(
        "INSERT INTO fleet_outbox (source, key, based_on)
         SELECT '{table}', {key}, 0 FROM {table} WHERE {only_if} ORDER BY rowid"
    );
    Ok(db.execute_batch(&sql.replace("ROW.", ""))?)
}

pub fn add_all_things(db: &Connection) -> Result<()> {
    THINGS.iter().try_for_each(|watch| add_rows(db, watch.table, watch.key, watch.only_if))
}

/// Adds all that a host had before it joined.
pub fn add_everything(db: &Connection) -> Result<()> {
    for table in &TABLES {
        add_rows(db, table.name, &array_of("", table.key), "1")?;
    }
    add_all_things(db)?;
    RECORDS.iter().try_for_each(|watch| add_rows(db, watch.table, watch.key, watch.only_if))
}

/// Gives the changes among the `most` rows that follow the number `after`. A row that changed twice is there once.
pub fn pending(db: &Connection, after: i64, most: u32) -> Result<Vec<Pending>> {
    let sql = "SELECT max(number), source, key, min(based_on)
               FROM (SELECT * FROM fleet_outbox WHERE number > ? ORDER BY number LIMIT ?) GROUP BY source, key ORDER BY 1";
    rows(db, sql, (after, most), |row| {
        Ok(Pending { number: row.get(0)?, source: row.get(1)?, key: row.get(2)?, based_on: row.get(3)? })
    })
}

pub fn has_more(db: &Connection, after: i64) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM fleet_outbox WHERE number > ?")?.exists([after])?)
}

/// Deletes the rows that the control planes have, and the notes about foreign things of which nothing is left.
pub fn remove_through(db: &Connection, number: i64) -> Result<()> {
    change(db, "DELETE FROM fleet_outbox WHERE number <= ?", [number])?;
    let sql = "DELETE FROM fleet_foreign WHERE NOT EXISTS (SELECT 1 FROM fleet_outbox)
               AND id NOT IN (SELECT id FROM sandboxes) AND id NOT IN (SELECT id FROM kept)";
    change(db, sql, [])?;
    Ok(())
}
