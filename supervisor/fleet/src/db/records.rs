//! Reads the rows that the outbox names, apart from definitions, sandboxes and items.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, rows};
use mayfly_sandbox::usage_columns::{KIND, NAME, OWNER};
use mayfly_types::{ByteCount, Charges, Mib, Micros, Usage};

use crate::db::membership::is_foreign;
use crate::protocol::changes::{Change, Event, Kind, Label, Leg, Thing, Transfer, UsageEntry, id_in};

pub fn event(db: &Connection, key: &str) -> Result<Option<Change>> {
    let sql = "SELECT * FROM events WHERE org = ?1 ->> 0 AND id = ?1 ->> 1 AND subject NOT IN fleet_foreign";
    let mut found = rows(db, sql, [key], |row| {
        let Time(at) = row.get("at")?;
        let Json(detail) = row.get("detail")?;
        Ok(Change::Event(Event {
            org: row.get::<_, String>("org")?.into(),
            at,
            actor: row.get::<_, Option<String>>("actor")?.map(Into::into),
            action: row.get("action")?,
            subject: row.get("subject")?,
            detail,
        }))
    })?;
    Ok(found.pop())
}

pub fn usage(db: &Connection, key: &str) -> Result<Option<Change>> {
    let sql = format!(
        "SELECT usage.*, {KIND} AS kind, {NAME} AS name, {OWNER} AS owner, model, tools, surcharge
         FROM usage LEFT JOIN usage_details AS details USING (subject, period)
         WHERE subject = ?1 ->> 0 AND period = ?1 ->> 1"
    );
    let Some(entry) = rows(db, &sql, [key], read_usage)?.pop() else { return Ok(None) };
    if is_foreign(db, id_in(&entry.subject))? {
        return Ok(None);
    }
    Ok(Some(Change::Usage(entry.into())))
}

fn read_usage(row: &rusqlite::Row<'_>) -> rusqlite::Result<UsageEntry> {
    let figure = |column: &str| row.get::<_, Option<i64>>(column).map(|figure| figure.unwrap_or(0) as u64);
    let Time(at) = row.get("at")?;
    Ok(UsageEntry {
        subject: row.get("subject")?,
        period: row.get("period")?,
        org: row.get::<_, String>("org")?.into(),
        key: row.get("key")?,
        at,
        kind: row.get("kind")?,
        name: row.get("name")?,
        owner: row.get("owner")?,
        usage: Usage {
            cpu_ms: figure("cpu")?,
            memory_mib_seconds: figure("memory")?,
            storage_mib_seconds: figure("storage")?,
            egress_bytes: ByteCount(figure("egress")?),
            ingress_bytes: ByteCount(figure("ingress")?),
            cost_micros: Micros(figure("cost")?),
        },
        charges: Charges {
            model_micros: Micros(figure("model")?),
            tools_micros: Micros(figure("tools")?),
            surcharge_micros: Micros(figure("surcharge")?),
        },
    })
}

pub fn label(db: &Connection, key: &str) -> Result<Option<Change>> {
    let sql = "SELECT subject, name, value FROM usage_labels WHERE subject = ?1 ->> 0 AND name = ?1 ->> 1";
    let read = |row: &rusqlite::Row<'_>| Ok(Label { subject: row.get(0)?, name: row.get(1)?, value: row.get(2)? });
    Ok(rows(db, sql, [key], read)?.pop().map(Change::Label))
}

pub fn transfer(db: &Connection, key: &str) -> Result<Option<Change>> {
    let sql = "SELECT org, at, run, json_group_array(json_object('account', account, 'amount', amount))
               FROM postings WHERE org = ?1 ->> 0 AND number = ?1 ->> 1 GROUP BY number";
    let mut found = rows(db, sql, [key], |row| {
        let Time(at) = row.get(1)?;
        let Json::<Vec<Leg>>(legs) = row.get(3)?;
        Ok(Change::Transfer(Transfer { org: row.get::<_, String>(0)?.into(), at, subject: row.get(2)?, legs }))
    })?;
    Ok(found.pop())
}

/// Tells where a database, a build, a run or a file is. Its host describes it when asked.
pub fn location(db: &Connection, table: &str, kind: Kind, id: &str) -> Result<Change> {
    let name_and_owner = if kind == Kind::Database { "name, record ->> 'owner'" } else { "NULL, ''" };
    let mut found = rows(db, &format!("SELECT org, {name_and_owner} FROM {table} WHERE id = ?"), [id], |row| {
        Ok(Thing {
            id: id.into(),
            org: row.get::<_, String>(0)?.into(),
            kind,
            name: row.get(1)?,
            owner: row.get(2)?,
            created_at: Timestamp::UNIX_EPOCH,
            stored: Mib(0),
            snapshot: None,
            life: None,
            movable: None,
            is_detached: false,
        })
    })?;
    Ok(found.pop().map_or_else(|| Change::Gone(id.into()), |thing| Change::Thing(thing.into())))
}
