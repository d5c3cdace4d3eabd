//! The tables `hosts` and `join_tokens`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_fleet::protocol::calls::{Exchange, Report};
use mayfly_types::{Code, FleetHost, HostState, OrgId, Result};
use serde_json::json;

use crate::db::connection::{Db, Row, Transaction, Values, change, figure, parsed, row, rows, the_row, time};
use crate::model::host::{Candidate, Host};

/// How many hosts a placement compares, beside those that have its files.
const SAMPLE: i64 = 5;

/// The columns that [`read`] needs, of `known_hosts AS host`.
pub const COLUMNS: &str = "host.id AS host_id, host.name AS host_name, host.address, host.is_reachable, host.is_open,
    host.is_draining, host.standing, host.last_contact_at";

pub fn read(row: &Row) -> Host {
    Host {
        id: row.get("host_id"),
        name: row.get("host_name"),
        address: row.get("address"),
        is_reachable: row.get("is_reachable"),
        is_open: row.get("is_open"),
        is_draining: row.get("is_draining"),
        is_lost: row.get::<_, &str>("standing") != "member",
        last_contact_at: row.get::<_, Option<i64>>("last_contact_at").map(time),
    }
}

async fn select(db: &impl Db, rest: &str, values: Values<'_>) -> Result<Vec<Host>> {
    let found = rows(db, &format!("SELECT {COLUMNS} FROM known_hosts AS host WHERE {rest}"), values).await?;
    Ok(found.iter().map(read).collect())
}

/// Finds a host by its name or its id.
pub async fn called(db: &impl Db, name: &str) -> Result<Host> {
    let found = select(db, "standing != 'removed' AND (name = $1 OR id = $1)", &[&name]).await?.pop();
    found.ok_or_else(|| Code::NotFound.with(format!("there is no host {:?}", format!("{name:.128}"))))
}

pub async fn by_id(db: &impl Db, id: &str) -> Result<Option<Host>> {
    Ok(select(db, "id = $1", &[&id]).await?.pop())
}

/// Lists the hosts that have not been declared lost.
pub async fn members(db: &impl Db) -> Result<Vec<Host>> {
    select(db, "standing = 'member' ORDER BY name", &[]).await
}

/// Lists the first few reachable hosts, in an order that all control planes agree on.
pub async fn eldest(db: &impl Db) -> Result<Vec<Host>> {
    select(db, "is_reachable AND NOT is_fenced ORDER BY joined_at, id LIMIT 3", &[]).await
}

/// Lists the hosts that may be asked about any of their sandboxes.
pub async fn serving(db: &impl Db) -> Result<Vec<Host>> {
    select(db, "is_reachable AND NOT is_fenced", &[]).await
}

/// Lists the hosts that have things of a kind, of one organization or of any.
pub async fn having(db: &impl Db, org: Option<&OrgId>, kind: Option<&str>) -> Result<Vec<Host>> {
    let rest =
        "standing = 'member' AND EXISTS (SELECT 1 FROM things WHERE things.host = host.id AND confirmed_at IS NULL
                AND coalesce(org = $1, true) AND coalesce(kind = $2, true)) ORDER BY name";
    select(db, rest, &[&org.map(OrgId::as_str), &kind]).await
}

/// Lists the reachable hosts that keep a volume of an organization until its new host has it.
pub async fn keeping_volumes(db: &impl Db, org: &OrgId) -> Result<Vec<Host>> {
    select(db, "is_reachable AND id IN (SELECT host FROM orders WHERE org = $1 AND verb = 'keep')", &[&org.as_str()])
        .await
}

/// Which hosts a placement may choose from.
pub struct Search<'a> {
    pub labels: &'a BTreeMap<String, String>,
    /// The id of the snapshot, the template's version or the sandbox whose files are wanted.
    pub thing: Option<&'a str>,
    pub not_these: &'a [String],
}

/// Gives a few open hosts at random, and a few that have the files. The work does not grow with the fleet.
pub async fn sample(db: &impl Db, search: &Search<'_>, start: f64) -> Result<Vec<Candidate>> {
    // Without the CASE, PostgreSQL expects almost no host to pass, and so reads them all or plans the query each time.
    let open = format!(
        "SELECT {COLUMNS}, report, host.id IN (SELECT host FROM holders) AS has_files FROM known_hosts AS host
         WHERE CASE WHEN is_open AND labels @> $1::text::jsonb AND host.id != ALL($2)
             AND NOT EXISTS (SELECT 1 FROM orders WHERE orders.host = host.id AND subject = $3 AND verb = 'forget')
         THEN true ELSE false END"
    );
    let sql = format!(
        "WITH holders AS (SELECT host FROM things WHERE id = $3 UNION ALL SELECT host FROM copies WHERE thing = $3)
         (({open} AND place >= $4 ORDER BY place LIMIT {SAMPLE}) UNION ALL ({open} AND place < $4 ORDER BY place LIMIT {SAMPLE})
          LIMIT {SAMPLE})
         UNION ALL ({open} AND host.id = ANY(ARRAY(SELECT host FROM holders)) ORDER BY random() LIMIT {SAMPLE})"
    );
    let labels = json!(search.labels).to_string();
    let found = rows(db, &sql, &[&labels, &search.not_these, &search.thing, &start]).await?;
    found
        .iter()
        .map(|row| Ok(Candidate { host: read(row), report: parsed(row, "report")?, has_files: row.get("has_files") }))
        .collect()
}

/// Gives another open host that has room for a volume, and none of the same name. `only` names the one that is wanted.
///
/// The organization's home comes first, and then the host with the most room.
pub async fn for_volume(db: &impl Db, volume: &str, only: Option<&str>) -> Result<Option<Host>> {
    let sql = format!(
        "SELECT {COLUMNS} FROM known_hosts AS host, things AS volume,
             LATERAL (SELECT (host.report::json #>> '{{load,volume_room_mb}}')::bigint - (
                 SELECT coalesce(sum(stored_mb), 0) FROM orders JOIN things AS arriving ON arriving.id = subject
                 WHERE orders.host = host.id AND verb = 'adopt' AND arriving.kind = 'volume') AS room) AS disk
         WHERE volume.id = $1 AND coalesce(host.id = $2, true) AND host.id != volume.host AND is_open AND room >= stored_mb
         AND NOT EXISTS (SELECT 1 FROM things AS other WHERE other.host = host.id AND other.org = volume.org
                         AND other.kind = 'volume' AND other.name = volume.name)
         ORDER BY host.id IN (SELECT home FROM orgs WHERE orgs.id = volume.org AND home IS NOT NULL) DESC, room DESC LIMIT 1"
    );
    Ok(row(db, &sql, &[&volume, &only]).await?.as_ref().map(read))
}

/// Gives a reachable host, and an open one if there is any.
pub async fn readiest(db: &impl Db) -> Result<Option<Candidate>> {
    let sql =
        format!("SELECT {COLUMNS}, report FROM known_hosts AS host WHERE is_reachable ORDER BY is_open DESC LIMIT 1");
    let Some(found) = row(db, &sql, &[]).await? else { return Ok(None) };
    Ok(Some(Candidate { host: read(&found), report: parsed(&found, "report")?, has_files: false }))
}

/// Describes one host, or all.
pub async fn describe(db: &impl Db, only: Option<&str>) -> Result<Vec<FleetHost>> {
    let sql = format!(
        "SELECT {COLUMNS}, refuses_work, coalesce(report, 'null') AS report, joined_at,
             (SELECT count(*) FROM orders WHERE orders.host = host.id) AS orders,
             (SELECT count(*) FROM directory WHERE directory.host = host.id AND confirmed_at IS NULL AND NOT is_saved
              AND kind IN ('sandbox', 'snapshot', 'template', 'volume', 'database'))
             + (SELECT count(*) FROM orders WHERE orders.host = host.id AND verb = 'keep') AS at_risk
         FROM known_hosts AS host WHERE standing != 'removed' AND coalesce(id = $1, true) ORDER BY name"
    );
    rows(db, &sql, &[&only]).await?.iter().map(read_description).collect()
}

fn read_description(row: &Row) -> Result<FleetHost> {
    let host = read(row);
    let report: Option<Report> = parsed(row, "report")?;
    let load = report.as_ref().map(|report| report.load.clone()).unwrap_or_default();
    let status = if host.is_reachable {
        HostState::Ready
    } else if host.is_lost {
        HostState::Lost
    } else {
        HostState::Unreachable
    };
    Ok(FleetHost {
        id: host.id,
        name: host.name,
        status,
        draining: host.is_draining || row.get("refuses_work"),
        address: host.address,
        version: report.as_ref().map(|report| report.ready.version.clone()),
        accelerator: report.as_ref().map(|report| report.ready.accelerator),
        labels: report.map(|report| report.labels).unwrap_or_default(),
        processors: load.processors,
        memory_mb: load.memory_mb,
        promised_memory_mb: load.promised_memory_mb,
        sandboxes: load.sandboxes,
        at_risk: figure(row, "at_risk"),
        pending_orders: figure(row, "orders"),
        joined_at: time(row.get("joined_at")),
        last_contact_at: host.last_contact_at,
    })
}

/// Finds the host that has this key, unless it has been removed.
pub async fn with_key(db: &impl Db, public_key: &[u8]) -> Result<Option<Host>> {
    Ok(select(db, "public_key = $1 AND standing != 'removed'", &[&public_key]).await?.pop())
}

/// Adds a host, and tells whether its id, its name and its key were all new.
pub async fn insert(db: &impl Db, id: &str, name: &str, public_key: &[u8], now: Timestamp) -> Result<bool> {
    let sql = "INSERT INTO hosts (id, name, public_key, joined_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
    change(db, sql, &[&id, &name, &public_key, &now.as_millisecond()]).await
}

/// How a host stands at the start of an exchange.
pub struct Contact {
    pub is_lost: bool,
    pub epoch: i64,
    pub received: i64,
}

/// Renews a host's lease, and locks its row. Gives `None` if a later exchange has come first.
pub async fn renew_lease(
    db: &Transaction<'_>,
    id: &str,
    exchange: &Exchange,
    seconds: u64,
    now: Timestamp,
) -> Result<Option<Contact>> {
    let sql = "UPDATE hosts SET session = $2, sequence = $3, report = $4, labels = $5::text::jsonb, address = $6,
                   refuses_work = $7, last_contact_at = $8, lease_until = now() + make_interval(secs => $9),
                   steady_from = CASE WHEN lease_until > now() THEN steady_from ELSE now() + make_interval(secs => $9) END
               WHERE id = $1 AND standing != 'removed' AND (session, sequence) < ($2, $3)
               RETURNING standing = 'lost', epoch, received";
    let Exchange { session, sequence, report, .. } = exchange;
    let text = json!(report).to_string();
    let labels = json!(report.labels).to_string();
    let at = now.as_millisecond();
    let seconds = seconds as f64;
    let found =
        row(db, sql, &[&id, session, sequence, &text, &labels, &report.address, &report.is_draining, &at, &seconds])
            .await?;
    Ok(found.map(|row| Contact { is_lost: row.get(0), epoch: row.get(1), received: row.get(2) }))
}

pub async fn set_received(db: &impl Db, id: &str, number: i64) -> Result<()> {
    change(db, "UPDATE hosts SET received = $2 WHERE id = $1", &[&id, &number]).await.map(drop)
}

/// Keeps a host from being declared lost until the transaction ends, and gives it as it stands then.
pub async fn pin(db: &Transaction<'_>, id: &str) -> Result<Host> {
    rows(db, "SELECT 1 FROM hosts WHERE id = $1 FOR KEY SHARE", &[&id]).await?;
    Ok(read(&the_row(db, &format!("SELECT {COLUMNS} FROM known_hosts AS host WHERE id = $1"), &[&id]).await?))
}

/// Waits for a host's claims and exchanges that are under way, and keeps out later ones until the transaction ends.
pub async fn lock(db: &Transaction<'_>, id: &str) -> Result<Host> {
    rows(db, "SELECT 1 FROM hosts WHERE id = $1 FOR UPDATE", &[&id]).await?;
    pin(db, id).await
}

/// Sets the drain mode of one host, or of all.
pub async fn set_draining(db: &impl Db, only: Option<&str>, is_draining: bool) -> Result<()> {
    change(db, "UPDATE hosts SET is_draining = $2 WHERE coalesce(id = $1, true)", &[&only, &is_draining])
        .await
        .map(drop)
}

pub async fn mark_lost(db: &impl Db, id: &str) -> Result<()> {
    change(db, "UPDATE hosts SET standing = 'lost', epoch = epoch + 1 WHERE id = $1", &[&id]).await.map(drop)
}

/// Makes a lost host a member again, and tells whether it did. It must have no orders left to carry out.
pub async fn readmit(db: &impl Db, id: &str) -> Result<bool> {
    let sql = "UPDATE hosts SET standing = 'member' WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM orders WHERE host = $1 AND verb != 'keep')";
    change(db, sql, &[&id]).await
}

/// The row stays, so that the host cannot join again. Its name is free for another.
pub async fn mark_removed(db: &impl Db, id: &str) -> Result<()> {
    change(db, "UPDATE hosts SET standing = 'removed', name = name || ' (' || id || ')' WHERE id = $1", &[&id]).await?;
    change(db, "DELETE FROM orders WHERE host = $1", &[&id]).await.map(drop)
}

pub async fn insert_token(db: &impl Db, id: &str, hash: &[u8], expires_at: Timestamp) -> Result<()> {
    change(db, "INSERT INTO join_tokens VALUES ($1, $2, $3)", &[&id, &hash, &expires_at.as_millisecond()])
        .await
        .map(drop)
}

pub async fn delete_token(db: &impl Db, id: &str) -> Result<bool> {
    change(db, "DELETE FROM join_tokens WHERE id = $1", &[&id]).await
}

pub async fn is_token_valid(db: &impl Db, hash: &[u8], now: Timestamp) -> Result<bool> {
    let sql = "SELECT 1 FROM join_tokens WHERE hash = $1 AND expires_at > $2";
    Ok(row(db, sql, &[&hash, &now.as_millisecond()]).await?.is_some())
}
