//! Sums of the bill, by group and by period.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Result, Time, rows};
use mayfly_types::{ByteCount, Charges, Micros, OrgId, Usage, UsageRow};

/// The first release kept no details. The owner of its usage is then the sandbox's, or else the default: the key's name.
pub const OWNER: &str = "coalesce(details.owner,
    (SELECT nullif(record ->> '$.sandbox.owner', '') FROM sandboxes WHERE id = usage.subject),
    (SELECT nullif(name, '') FROM keys WHERE id = usage.key), usage.key, usage.org)";
/// Without details, the subject of a volume or a template still has the name, after its id and a space.
pub const NAME: &str = "coalesce(details.name,
    CASE WHEN details.kind IS NULL AND instr(usage.subject, ' ')
    THEN substr(usage.subject, instr(usage.subject, ' ') + 1) END)";
/// Without details, the start of the subject's id tells its kind.
pub const KIND: &str = "coalesce(details.kind, CASE WHEN usage.subject = 'store' THEN 'store'
    WHEN usage.subject GLOB 'snap*' THEN 'snapshot' WHEN usage.subject GLOB 'vol*' THEN 'volume'
    WHEN usage.subject GLOB 'tpl*' THEN 'template' ELSE 'sandbox' END)";
const KEY_NAME: &str = "(SELECT nullif(name, '') FROM keys WHERE id = usage.key)";
const ORG_NAME: &str = "(SELECT name FROM orgs WHERE id = usage.org)";

/// What usage is summed by.
pub enum Grouping {
    Subject,
    Owner,
    Name,
    Kind,
    Key,
    Org,
    /// The value that each sandbox or run has for this key of its metadata.
    Label(String),
}

/// Which usage to sum.
#[derive(Clone)]
pub struct Selection {
    /// Without one, the sums cover every organization.
    pub org: Option<OrgId>,
    pub owner: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
}

/// The SQL for the columns that describe a group.
struct GroupColumns {
    group: &'static str,
    name: String,
    kind: String,
}

impl Grouping {
    fn columns(&self) -> GroupColumns {
        let plain = |group| GroupColumns { group, name: "NULL".into(), kind: "NULL".into() };
        match self {
            Self::Subject => {
                GroupColumns { group: "usage.subject", name: format!("max({NAME})"), kind: format!("max({KIND})") }
            }
            Self::Key => GroupColumns { name: KEY_NAME.into(), ..plain("usage.key") },
            Self::Org => GroupColumns { name: ORG_NAME.into(), ..plain("usage.org") },
            Self::Owner => plain(OWNER),
            Self::Name => plain(NAME),
            Self::Kind => plain(KIND),
            Self::Label(_) => plain("labels.value"),
        }
    }
}

/// Gives the usage of up to `limit` groups, dearest first.
pub fn by_group(db: &Connection, selection: &Selection, grouping: &Grouping, limit: usize) -> Result<Vec<UsageRow>> {
    let GroupColumns { group, name, kind } = grouping.columns();
    let sql = format!(
        "SELECT {group} AS grouped, {name} AS group_name, {kind} AS group_kind, sum(cpu) AS cpu_sum,
            sum(memory) AS memory_sum, sum(storage) AS storage_sum, sum(egress) AS egress_sum,
            sum(ingress) AS ingress_sum, sum(cost) AS cost_sum, sum(coalesce(model, 0)) AS model_sum,
            sum(coalesce(tools, 0)) AS tools_sum, sum(coalesce(surcharge, 0)) AS surcharge_sum
         FROM usage
         LEFT JOIN usage_details AS details ON details.subject = usage.subject AND details.period = usage.period
         LEFT JOIN usage_labels AS labels ON labels.subject = usage.subject AND labels.name = ?1
         WHERE at >= ?2 AND at < ?3 AND coalesce(usage.org = ?4, 1) AND (?5 IS NULL OR {OWNER} = ?5)
         GROUP BY grouped ORDER BY cost_sum DESC, cpu_sum DESC, grouped LIMIT ?6"
    );
    let label = if let Grouping::Label(name) = grouping { Some(name) } else { None };
    let Selection { org, owner, since, until } = selection;
    let org = org.as_ref().map(OrgId::as_str);
    rows(db, &sql, (label, Time(*since), Time(*until), org, owner, limit as i64), read_group)
}

/// Gives the sum of all that is selected.
pub fn total(db: &Connection, selection: &Selection) -> Result<Usage> {
    let orgs = by_group(db, selection, &Grouping::Org, i64::MAX as usize)?;
    Ok(orgs.into_iter().fold(Usage::default(), |sum, row| sum + row.usage))
}

fn read_group(row: &rusqlite::Row<'_>) -> rusqlite::Result<UsageRow> {
    let sum = |column: &str| row.get::<_, i64>(column).map(|sum| sum as u64);
    let usage = Usage {
        cpu_ms: sum("cpu_sum")?,
        memory_mib_seconds: sum("memory_sum")?,
        storage_mib_seconds: sum("storage_sum")?,
        egress_bytes: ByteCount(sum("egress_sum")?),
        ingress_bytes: ByteCount(sum("ingress_sum")?),
        cost_micros: Micros(sum("cost_sum")?),
    };
    let charges = Charges {
        model_micros: Micros(sum("model_sum")?),
        tools_micros: Micros(sum("tools_sum")?),
        surcharge_micros: Micros(sum("surcharge_sum")?),
    };
    Ok(UsageRow {
        group: row.get("grouped")?,
        name: row.get("group_name")?,
        kind: row.get("group_kind")?,
        usage,
        charges,
    })
}

#[cfg(test)]
mod tests {
    use mayfly_ledger::{Ledger, change};

    use super::*;
    use crate::db::usage::{self, Spender};
    use crate::model::examples::at;

    fn costs(db: &Connection, owner: Option<&str>, grouping: Grouping) -> Vec<(String, u64)> {
        let selection = Selection { org: None, owner: owner.map(Into::into), since: at(0), until: at(10_000) };
        let groups = by_group(db, &selection, &grouping, 10).unwrap();
        groups.into_iter().map(|row| (row.group.unwrap_or_default(), row.usage.cost_micros.0)).collect()
    }

    #[tokio::test]
    async fn usage_stays_with_who_owned_it_then_and_the_first_releases_rows_are_summed_too() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let check = |db: &Connection| {
            let org = OrgId::system();
            let spender =
                |owner| Spender { org: &org, subject: "s1", kind: "sandbox", name: Some("web"), owner, key: None };
            usage::add(db, spender("ann"), at(1), Usage { cost_micros: Micros(30), ..Usage::default() })?;
            usage::add_charges(
                db,
                spender("bob"),
                at(1000),
                Charges { model_micros: Micros(20), ..Charges::default() },
            )?;
            change(
                db,
                "INSERT INTO usage VALUES ('vol1 cache', 0, 'org1', 'key1', ?, 0, 0, 9, 0, 0, 7)",
                [Time(at(2))],
            )?;

            assert_eq!(costs(db, None, Grouping::Owner), [("ann".into(), 30), ("bob".into(), 20), ("key1".into(), 7)]);
            assert_eq!(costs(db, None, Grouping::Name), [("web".into(), 50), ("cache".into(), 7)]);
            assert_eq!(costs(db, None, Grouping::Kind), [("sandbox".into(), 50), ("volume".into(), 7)]);
            assert_eq!(costs(db, Some("bob"), Grouping::Subject), [("s1".into(), 20)]);

            assert!(usage::expire(db, at(10_000), 10)?);
            assert!(rows(db, "SELECT 1 FROM usage_details", [], |_| Ok(()))?.is_empty());
            Ok(())
        };
        ledger.write("test", check).await.unwrap();
    }
}
