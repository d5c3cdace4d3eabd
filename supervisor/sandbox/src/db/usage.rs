//! Usage in the ledger: a row for each sandbox and quarter-hour, which outlives its receipt.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_ledger::{Connection, Result, Time, change, rows};
use mayfly_types::{ByteCount, Error, KeyId, Micros, OrgId, Usage, UsageFilter, UsageRow, limits};

use crate::service::front::Sandboxes;

/// Every time zone's days and months begin on such a boundary.
const PERIOD_MS: i64 = 15 * 60 * 1000;

/// Whose usage it is.
pub struct Spender<'a> {
    pub org: &'a OrgId,
    pub subject: &'a str,
    pub key: Option<&'a KeyId>,
}

pub fn add(db: &Connection, Spender { org, subject, key }: Spender<'_>, at: Timestamp, added: Usage) -> Result<()> {
    if added == Usage::default() {
        return Ok(());
    }
    let sql = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        cpu = cpu + excluded.cpu, memory = memory + excluded.memory, storage = storage + excluded.storage,
        egress = egress + excluded.egress, ingress = ingress + excluded.ingress, cost = cost + excluded.cost";
    let [cpu, memory, catalog, egress, ingress, cost] =
        added.figures().map(|(_, figure)| i64::try_from(figure).unwrap_or(i64::MAX));
    let period = at.as_millisecond() / PERIOD_MS;
    let key = key.map(KeyId::as_str);
    change(db, sql, (subject, period, org.as_str(), key, Time(at), cpu, memory, catalog, egress, ingress, cost))
        .map(drop)
}

/// Keeps a sandbox's metadata for grouping.
pub fn label(db: &Connection, subject: &str, metadata: &BTreeMap<String, String>) -> Result<()> {
    metadata.iter().try_for_each(|(name, value)| {
        change(db, "INSERT INTO usage_labels VALUES (?, ?, ?)", (subject, name, value)).map(drop)
    })
}

/// Deletes a subject's labels once neither its usage nor its receipt is left.
pub fn unlabel(db: &Connection, subject: &str) -> Result<()> {
    let sql = "DELETE FROM usage_labels WHERE subject = ?1
        AND NOT EXISTS (SELECT 1 FROM usage WHERE subject = ?1) AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = ?1)";
    change(db, sql, [subject]).map(drop)
}

/// Deletes up to `most` rows from before `cutoff`, and tells whether there were any.
pub fn expire(db: &Connection, cutoff: Timestamp, most: u32) -> Result<bool> {
    let sql = "DELETE FROM usage WHERE rowid IN (SELECT rowid FROM usage WHERE at < ? LIMIT ?) RETURNING subject";
    let subjects: Vec<String> = rows(db, sql, (Time(cutoff), most), |row| row.get(0))?;
    subjects.iter().try_for_each(|subject| unlabel(db, subject)).map(|()| !subjects.is_empty())
}

impl Sandboxes {
    /// Dearest first. With no organization, it covers them all.
    pub async fn usage(&self, org: Option<OrgId>, filter: UsageFilter) -> Result<Vec<UsageRow>, Error> {
        let grouping = filter.group_by.as_deref().unwrap_or("sandbox");
        limits::text("group_by", grouping, 2 * limits::NAME_BYTES)?;
        let label = grouping.strip_prefix("metadata.").map(str::to_owned);
        let group = match grouping {
            "sandbox" => "usage.subject",
            "key" => "key",
            "org" => "org",
            _ if label.is_some() => "value",
            _ => {
                return Err(Error::invalid(format!(
                    "`group_by` is {grouping:?}; it must be sandbox, key, org or metadata.KEY"
                )));
            }
        };
        let sql = format!(
            "SELECT {group}, sum(cpu), sum(memory), sum(storage), sum(egress), sum(ingress), sum(cost)
             FROM usage LEFT JOIN usage_labels ON usage_labels.subject = usage.subject AND name = ?
             WHERE at >= ? AND at < ? AND coalesce(org = ?, 1) GROUP BY 1 ORDER BY 7 DESC, 2 DESC, 1 LIMIT ?"
        );
        let since = filter.since.unwrap_or(Timestamp::MIN);
        let until = filter.until.unwrap_or(Timestamp::MAX);
        let parameters =
            (label, Time(since), Time(until), org.map(|org| org.to_string()), limits::USAGE_ROWS as i64 + 1);
        let row = |row: &rusqlite::Row<'_>| {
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
        };
        let found = self.host.ledger.read(move |db| rows(db, &sql, parameters, row)).await?;
        if found.len() > limits::USAGE_ROWS {
            return Err(Error::invalid(format!(
                "there are over {} groups: ask for a shorter time, or group by less",
                limits::USAGE_ROWS
            )));
        }
        Ok(found)
    }
}
