//! The bill: a row of `usage` and of `usage_details` for each subject and quarter-hour, which outlives the subject.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_ledger::{Connection, Result, Time, change, rows};
use mayfly_types::{Charges, KeyId, Micros, OrgId, Usage};

/// Every time zone's days and months begin on such a boundary.
const PERIOD_MS: i64 = 15 * 60 * 1000;

/// What usage is of, and whom it is billed to.
pub struct Spender<'a> {
    pub org: &'a OrgId,
    /// The id of the sandbox, run, snapshot, volume or template that the usage is of.
    pub subject: &'a str,
    /// Which of those the subject is.
    pub kind: &'a str,
    /// What users call the subject, if it has a name.
    pub name: Option<&'a str>,
    pub owner: &'a str,
    pub key: Option<&'a KeyId>,
}

/// Bills what the host has measured.
pub fn add(db: &Connection, spender: Spender<'_>, at: Timestamp, added: Usage) -> Result<()> {
    insert(db, spender, at, added, Charges::default())
}

/// Bills calls that are paid for out of the credits.
pub fn add_charges(db: &Connection, spender: Spender<'_>, at: Timestamp, charges: Charges) -> Result<()> {
    insert(db, spender, at, Usage { cost_micros: charges.total(), ..Usage::default() }, charges)
}

fn signed(figure: u64) -> i64 {
    i64::try_from(figure).unwrap_or(i64::MAX)
}

fn insert(db: &Connection, spender: Spender<'_>, at: Timestamp, added: Usage, charges: Charges) -> Result<()> {
    if added == Usage::default() {
        return Ok(());
    }
    let period = at.as_millisecond() / PERIOD_MS;

    let sql = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        cpu = cpu + excluded.cpu, memory = memory + excluded.memory, storage = storage + excluded.storage,
        egress = egress + excluded.egress, ingress = ingress + excluded.ingress, cost = cost + excluded.cost";
    let figures = (
        spender.subject,
        period,
        spender.org.as_str(),
        spender.key.map(KeyId::as_str),
        Time(at),
        signed(added.cpu_ms),
        signed(added.memory_mib_seconds),
        signed(added.storage_mib_seconds),
        signed(added.egress_bytes.0),
        signed(added.ingress_bytes.0),
        signed(added.cost_micros.0),
    );
    change(db, sql, figures)?;

    // A quarter-hour in which the subject changes hands is the new owner's.
    let sql = "INSERT INTO usage_details VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        name = coalesce(excluded.name, name), owner = excluded.owner,
        model = model + excluded.model, tools = tools + excluded.tools, surcharge = surcharge + excluded.surcharge";
    let details = (
        spender.subject,
        period,
        spender.kind,
        spender.name,
        spender.owner,
        signed(charges.model_micros.0),
        signed(charges.tools_micros.0),
        signed(charges.surcharge_micros.0),
    );
    change(db, sql, details)?;
    Ok(())
}

/// Gives a name to all of a subject's usage so far.
pub fn set_name(db: &Connection, subject: &str, name: Option<&str>) -> Result<()> {
    change(db, "UPDATE usage_details SET name = ? WHERE subject = ?", (name, subject))?;
    Ok(())
}

/// Keeps a subject's metadata for grouping. A label that it has already stays as it is.
pub fn add_labels(db: &Connection, subject: &str, metadata: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in metadata {
        change(db, "INSERT OR IGNORE INTO usage_labels VALUES (?, ?, ?)", (subject, name, value))?;
    }
    Ok(())
}

/// Sums the cost of every subject of an organization that is labelled with a purpose.
pub fn cost_of_purpose(db: &Connection, org: &OrgId, purpose: &str) -> Result<Micros> {
    let sql = "SELECT total(cost) FROM usage_labels JOIN usage USING (subject)
        WHERE name = 'mayfly.purpose' AND value = ? AND org = ?";
    let total: f64 = db.query_row(sql, (purpose, org.as_str()), |row| row.get(0))?;
    Ok(Micros(total as u64))
}

/// Deletes a subject's labels if neither its usage nor its receipt is left.
pub fn remove_unused_labels(db: &Connection, subject: &str) -> Result<()> {
    let sql = "DELETE FROM usage_labels WHERE subject = ?1
        AND NOT EXISTS (SELECT 1 FROM usage WHERE subject = ?1) AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = ?1)";
    change(db, sql, [subject])?;
    Ok(())
}

/// Deletes up to `most` rows from before `cutoff`, and tells whether there were any.
pub fn expire(db: &Connection, cutoff: Timestamp, most: u32) -> Result<bool> {
    let sql = "DELETE FROM usage WHERE rowid IN (SELECT rowid FROM usage WHERE at < ? LIMIT ?) RETURNING subject";
    let subjects: Vec<String> = rows(db, sql, (Time(cutoff), most), |row| row.get(0))?;
    for subject in &subjects {
        remove_unused_labels(db, subject)?;
    }
    Ok(!subjects.is_empty())
}
