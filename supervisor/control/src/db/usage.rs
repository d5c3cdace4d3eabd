//! The tables `usage` and `usage_labels`: the bills of all hosts.

use jiff::Timestamp;
use mayfly_fleet::protocol::changes::{Label, UsageEntry};
use mayfly_sandbox::{Grouping, Selection};
use mayfly_types::{ByteCount, Charges, Micros, OrgId, Result, Usage, UsageRow, limits};

use crate::db::connection::{Db, Row, Transaction, change, failed, figure, rows, signed, texts, the_row};

/// Records a host's figures so far. `stay` counts the moves that the subject had made before.
pub async fn put(db: &impl Db, host: &str, stay: i64, entry: &UsageEntry) -> Result<()> {
    let sql = "INSERT INTO usage VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)
               ON CONFLICT (subject, period, host, stay) DO UPDATE SET name = $9, owner = $10, cpu = $11, memory = $12,
                   storage = $13, egress = $14, ingress = $15, cost = $16, model = $17, tools = $18, surcharge = $19";
    let UsageEntry { subject, period, org, key, at, kind, name, owner, usage, charges } = entry;
    let [cpu, memory, storage, egress, ingress, cost] = usage.figures().map(|(_, figure)| signed(figure));
    let [model, tools, surcharge] =
        [charges.model_micros, charges.tools_micros, charges.surcharge_micros].map(|part| signed(part.0));
    let org = org.as_str();
    let at = at.as_millisecond();
    change(
        db,
        sql,
        &[
            subject, period, &host, &stay, &org, key, &at, kind, name, owner, &cpu, &memory, &storage, &egress,
            &ingress, &cost, &model, &tools, &surcharge,
        ],
    )
    .await
    .map(drop)
}

pub async fn put_label(db: &impl Db, Label { subject, name, value }: &Label) -> Result<()> {
    change(db, "INSERT INTO usage_labels VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", &[subject, name, value])
        .await
        .map(drop)
}

/// What has been billed to a sandbox and all its forks, or to a run and its sandbox.
pub struct Billed {
    pub cost: Micros,
    /// The part of `cost` that was paid to others.
    pub charges: Micros,
}

pub async fn billed_with_descendants(db: &impl Db, subject: &str) -> Result<Billed> {
    let sql = r#"WITH RECURSIVE family AS (
                     SELECT $1::text COLLATE "C" AS id UNION SELECT things.id FROM things JOIN family ON parent = family.id)
                 SELECT coalesce(sum(cost), 0)::bigint AS cost, coalesce(sum(model + tools + surcharge), 0)::bigint AS charges
                 FROM usage JOIN family ON family.id = subject"#;
    let sums = the_row(db, sql, &[&subject]).await?;
    Ok(Billed { cost: Micros(figure(&sums, "cost")), charges: Micros(figure(&sums, "charges")) })
}

/// Has all the queries of a transaction see the same rows. It must come before the first.
pub async fn read_at_one_instant(db: &Transaction<'_>) -> Result<()> {
    db.batch_execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY").await.map_err(failed)
}

/// Gives the usage of each group, dearest first. It gives one group more than the limit, if there are so many.
pub async fn by_group(db: &impl Db, selection: &Selection, grouping: &Grouping) -> Result<Vec<UsageRow>> {
    let (group, label) = match grouping {
        Grouping::Subject => ("usage.subject", None),
        Grouping::Owner => ("owner", None),
        Grouping::Name => ("usage.name", None),
        Grouping::Kind => ("kind", None),
        Grouping::Key => ("key", None),
        Grouping::Org => ("org", None),
        Grouping::Label(name) => ("labels.value", Some(name)),
    };
    let sums = ["cpu", "memory", "storage", "egress", "ingress", "cost", "model", "tools", "surcharge"];
    let sums = sums.map(|column| format!("sum({column})::bigint AS {column}")).join(", ");
    let sql = format!(
        "SELECT {group} AS grouped, max(usage.name) FILTER (WHERE $7) AS name, max(kind) FILTER (WHERE $7) AS kind, {sums}
         FROM usage LEFT JOIN usage_labels AS labels ON labels.subject = usage.subject AND labels.name = $1
         WHERE at >= $2 AND at < $3 AND coalesce(org = $4, true) AND coalesce(owner = $5, true)
         GROUP BY 1 ORDER BY cost DESC, cpu DESC, 1 NULLS FIRST LIMIT $6"
    );
    let Selection { org, owner, since, until } = selection;
    let org = org.as_ref().map(OrgId::as_str);
    let limit = limits::USAGE_ROWS as i64 + 1;
    let is_by_subject = matches!(grouping, Grouping::Subject);
    let found = rows(
        db,
        &sql,
        &[&label, &since.as_millisecond(), &until.as_millisecond(), &org, owner, &limit, &is_by_subject],
    )
    .await?;
    Ok(found.iter().map(read_group).collect())
}

fn read_group(row: &Row) -> UsageRow {
    let sum = |column| figure(row, column);
    UsageRow {
        group: row.get("grouped"),
        name: row.get("name"),
        kind: row.get("kind"),
        usage: Usage {
            cpu_ms: sum("cpu"),
            memory_mib_seconds: sum("memory"),
            storage_mib_seconds: sum("storage"),
            egress_bytes: ByteCount(sum("egress")),
            ingress_bytes: ByteCount(sum("ingress")),
            cost_micros: Micros(sum("cost")),
        },
        charges: Charges {
            model_micros: Micros(sum("model")),
            tools_micros: Micros(sum("tools")),
            surcharge_micros: Micros(sum("surcharge")),
        },
    }
}

/// Deletes some of the usage from before `cutoff`, and tells whether there was any.
pub async fn expire(db: &impl Db, cutoff: Timestamp) -> Result<bool> {
    let sql =
        "DELETE FROM usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage WHERE at < $1 LIMIT 1000)) RETURNING subject";
    let subjects = texts(db, sql, &[&cutoff.as_millisecond()]).await?;
    let sql = "DELETE FROM usage_labels AS labels WHERE subject = ANY($1)
               AND NOT EXISTS (SELECT 1 FROM usage WHERE usage.subject = labels.subject)";
    change(db, sql, &[&subjects]).await?;
    Ok(!subjects.is_empty())
}
