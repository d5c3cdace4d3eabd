//! The table `usage`: a row for each subject and quarter-hour, which outlives the subject's receipt.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_ledger::{Connection, Result, Time, change, rows};
use mayfly_types::{ByteCount, KeyId, Micros, OrgId, Usage, UsageRow};

/// Every time zone's days and months begin on such a boundary.
const PERIOD_MS: i64 = 15 * 60 * 1000;

/// Whom usage is billed to.
pub struct Spender<'a> {
    pub org: &'a OrgId,
    /// The sandbox, snapshot, volume or template that the usage is of.
    pub subject: &'a str,
    pub key: Option<&'a KeyId>,
}

/// What usage is summed by.
pub enum Grouping {
    Subject,
    Key,
    Org,
    /// The value that each sandbox has for this key of its metadata.
    Label(String),
}

/// Which usage to sum, and how.
pub struct UsageQuery {
    /// Without one, the sums cover every organization.
    pub org: Option<OrgId>,
    pub grouping: Grouping,
    pub since: Timestamp,
    pub until: Timestamp,
    pub limit: usize,
}

pub fn add(db: &Connection, spender: Spender<'_>, at: Timestamp, added: Usage) -> Result<()> {
    if added == Usage::default() {
        return Ok(());
    }
    let sql = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        cpu = cpu + excluded.cpu, memory = memory + excluded.memory, storage = storage + excluded.storage,
        egress = egress + excluded.egress, ingress = ingress + excluded.ingress, cost = cost + excluded.cost";
    let signed = |figure: u64| i64::try_from(figure).unwrap_or(i64::MAX);
    let values = (
        spender.subject,
        at.as_millisecond() / PERIOD_MS,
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
    change(db, sql, values)?;
    Ok(())
}

/// Keeps a sandbox's metadata for grouping.
pub fn add_labels(db: &Connection, subject: &str, metadata: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in metadata {
        change(db, "INSERT INTO usage_labels VALUES (?, ?, ?)", (subject, name, value))?;
    }
    Ok(())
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

/// Gives the usage of each group, dearest first.
pub fn sum(db: &Connection, query: &UsageQuery) -> Result<Vec<UsageRow>> {
    let column = match query.grouping {
        Grouping::Subject => "usage.subject",
        Grouping::Key => "key",
        Grouping::Org => "org",
        Grouping::Label(_) => "value",
    };
    let label = if let Grouping::Label(name) = &query.grouping { Some(name) } else { None };
    let sql = format!(
        "SELECT {column}, sum(cpu), sum(memory), sum(storage), sum(egress), sum(ingress), sum(cost)
         FROM usage LEFT JOIN usage_labels ON usage_labels.subject = usage.subject AND name = ?
         WHERE at >= ? AND at < ? AND coalesce(org = ?, 1) GROUP BY 1 ORDER BY 7 DESC, 2 DESC, 1 LIMIT ?"
    );
    let org = query.org.as_ref().map(OrgId::as_str);
    rows(db, &sql, (label, Time(query.since), Time(query.until), org, query.limit as i64), read_sum)
}

fn read_sum(row: &rusqlite::Row<'_>) -> rusqlite::Result<UsageRow> {
    let sum = |column| row.get::<_, i64>(column).map(|sum| sum as u64);
    let usage = Usage {
        cpu_ms: sum(1)?,
        memory_mib_seconds: sum(2)?,
        storage_mib_seconds: sum(3)?,
        egress_bytes: ByteCount(sum(4)?),
        ingress_bytes: ByteCount(sum(5)?),
        cost_micros: Micros(sum(6)?),
    };
    Ok(UsageRow { group: row.get(0)?, usage })
}
