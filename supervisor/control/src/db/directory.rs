//! Reads the directory.

use std::collections::HashMap;

use jiff::Timestamp;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_ledger::vault::Vault;
use mayfly_sandbox::{Portable, StoredElsewhere};
use mayfly_types::{Error, Mib, OrgId, Receipt, Result, SHORTEST_PREFIX, Sandbox, Snapshot, wire_name};

use crate::db::connection::{Db, Row, Values, figure, parsed, row, rows, the_row};
use crate::db::hosts::{self, COLUMNS};
use crate::db::things::nanoseconds;
use crate::model::host::Host;

/// How many rows of a list are read at a time.
pub const BATCH: i64 = 500;

/// A thing, and the host that has it.
#[derive(Clone)]
pub struct Located {
    pub id: String,
    pub org: OrgId,
    pub kind: Kind,
    pub name: Option<String>,
    pub owner: String,
    /// This is `None` for a sandbox that ended with its host.
    pub host: Option<Host>,
    /// Whether it is a sandbox that has been claimed, and that its host has not told of yet.
    pub is_unmade: bool,
    pub has_ended: bool,
    /// Whether its files will be in the bucket, if they are not yet.
    pub is_at_rest: bool,
    /// Whether another host can take it in now.
    pub is_saved: bool,
    /// Whether its host has yet to take it in, or to destroy it.
    pub has_order: bool,
    /// Whether it is a volume that no sandbox has.
    pub is_detached: bool,
    pub stored: Mib,
}

fn read(row: &Row) -> Result<Located> {
    Ok(Located {
        id: row.get("id"),
        org: row.get::<_, String>("org").into(),
        kind: serde_json::from_value(row.get::<_, &str>("kind").into()).map_err(Error::internal)?,
        name: row.get("name"),
        owner: row.get("owner"),
        host: row.get::<_, Option<&str>>("host_id").map(|_| hosts::read(row)),
        is_unmade: row.get("is_unmade"),
        has_ended: row.get("has_ended"),
        is_at_rest: row.get("is_at_rest"),
        is_saved: row.get("is_saved"),
        has_order: row.get("has_order"),
        is_detached: row.get("is_detached"),
        stored: Mib(figure(row, "stored_mb")),
    })
}

async fn select(db: &impl Db, rest: &str, values: Values<'_>) -> Result<Vec<Located>> {
    let sql = format!(
        "SELECT thing.id, org, kind, thing.name, owner, ended_at IS NOT NULL AS has_ended, is_at_rest, is_saved, {COLUMNS},
             kind = 'sandbox' AND view IS NULL AS is_unmade, kind = 'volume' AND moves_on_drain AS is_detached, stored_mb,
             EXISTS (SELECT 1 FROM orders WHERE orders.host = thing.host AND subject = thing.id
                     AND verb IN ('adopt', 'destroy')) AS has_order
         FROM directory AS thing LEFT JOIN known_hosts AS host ON host.id = thing.host WHERE {rest}"
    );
    rows(db, &sql, values).await?.iter().map(read).collect()
}

pub async fn by_id(db: &impl Db, id: &str) -> Result<Option<Located>> {
    Ok(select(db, "thing.id = $1", &[&id]).await?.pop())
}

/// Lists the things of a kind that have a name, newest first.
pub async fn named(db: &impl Db, org: &OrgId, kind: Kind, name: &str) -> Result<Vec<Located>> {
    let rest = "org = $1 AND kind = $2 AND thing.name = $3 ORDER BY created_at_ns DESC LIMIT CASE $2 WHEN 'sandbox' THEN 1 END";
    select(db, rest, &[&org.as_str(), &wire_name(&kind), &name]).await
}

/// Lists the things of a kind whose ids begin with `prefix`, unless that is too short to stand for an id.
pub async fn with_prefix(db: &impl Db, org: &OrgId, kind: Kind, prefix: &str) -> Result<Vec<Located>> {
    if prefix.len() < SHORTEST_PREFIX {
        return Ok(Vec::new());
    }
    let rest = "thing.id >= $3 AND thing.id < $3 || '~' AND org = $1 AND kind = $2 LIMIT 100";
    select(db, rest, &[&org.as_str(), &wire_name(&kind), &prefix]).await
}

pub async fn on_host(db: &impl Db, host: &str) -> Result<Vec<Located>> {
    select(db, "thing.host = $1 AND confirmed_at IS NULL ORDER BY thing.id", &[&host]).await
}

pub async fn snapshots_of(db: &impl Db, sandbox: &str) -> Result<Vec<Located>> {
    select(db, "source = $1", &[&sandbox]).await
}

/// Lists some of what should leave a host that is drained or lost. A snapshot stays while its sandbox is there.
pub async fn stranded(db: &impl Db) -> Result<Vec<Located>> {
    let rest = "thing.host = ANY(ARRAY(SELECT id FROM hosts WHERE is_draining OR standing != 'member'))
                AND item IS NOT NULL AND is_saved AND kind != 'template'
                AND NOT EXISTS (SELECT 1 FROM things AS sandbox WHERE sandbox.id = thing.source AND sandbox.host = thing.host
                                AND sandbox.ended_at IS NULL)
                ORDER BY random() LIMIT 16";
    select(db, rest, &[]).await
}

/// Lists a few of the volumes that a drain should freeze now. Each freeze needs room for a copy.
pub async fn volumes_to_drain(db: &impl Db) -> Result<Vec<Located>> {
    let rest = "kind = 'volume' AND moves_on_drain AND item IS NULL AND host.is_draining AND host.is_reachable
                AND NOT EXISTS (SELECT 1 FROM orders WHERE orders.host = thing.host AND subject = thing.id)
                AND (SELECT count(*) FROM orders WHERE orders.host = thing.host AND verb = 'freeze') < 4
                ORDER BY random() LIMIT 4";
    select(db, rest, &[]).await
}

/// Lists the volumes that are frozen on hosts which take new work.
pub async fn frozen_on_open_hosts(db: &impl Db) -> Result<Vec<Located>> {
    select(db, "kind = 'volume' AND is_at_rest AND host.is_open", &[]).await
}

/// Lists the templates of one organization, or of all, that are not at its home.
pub async fn templates_away(db: &impl Db, only: Option<&OrgId>) -> Result<Vec<Located>> {
    let rest = "kind = 'template' AND item IS NOT NULL AND confirmed_at IS NULL AND coalesce(org = $1, true)
                AND thing.host != (SELECT home FROM orgs WHERE orgs.id = org)";
    select(db, rest, &[&only.map(OrgId::as_str)]).await
}

pub async fn portable(db: &impl Db, vault: &Vault, id: &str) -> Result<Option<Portable>> {
    let found = row(db, "SELECT portable FROM things WHERE id = $1 AND portable IS NOT NULL", &[&id]).await?;
    let Some(found) = found else { return Ok(None) };
    serde_json::from_slice(&vault.unwrap_at(id, found.get(0))?).map(Some).map_err(Error::internal)
}

/// Gives when each of these things was created.
pub async fn creation_times(db: &impl Db, ids: &[&str]) -> Result<HashMap<String, Timestamp>> {
    let found = rows(db, "SELECT id, created_at_ns FROM things WHERE id = ANY($1)", &[&ids]).await?;
    let at = |row: &Row| Timestamp::from_nanosecond(row.get::<_, i64>(1).into()).unwrap_or_default();
    Ok(found.iter().map(|row| (row.get(0), at(row))).collect())
}

/// Gives the next batch of an organization's sandboxes that are not confirmed destroyed, in the order of creation.
pub async fn sandboxes(db: &impl Db, org: &OrgId, after: Option<&Sandbox>) -> Result<Vec<Sandbox>> {
    let sql = "SELECT view, is_saved, hosts.name FROM directory JOIN hosts ON hosts.id = host
               WHERE org = $1 AND kind = 'sandbox' AND confirmed_at IS NULL AND view IS NOT NULL
               AND (created_at_ns, directory.id) > ($2, $3) ORDER BY created_at_ns, directory.id LIMIT $4";
    let created = after.map_or(0, |last| nanoseconds(last.created_at));
    let id = after.map_or("", |last| last.id.as_str());
    let found = rows(db, sql, &[&org.as_str(), &created, &id, &BATCH]).await?;
    found
        .iter()
        .map(|row| {
            Ok(Sandbox { host: row.get("name"), survives_host_loss: row.get("is_saved"), ..parsed(row, "view")? })
        })
        .collect()
}

/// Lists an organization's snapshots, newest first.
pub async fn snapshots(db: &impl Db, org: &OrgId) -> Result<Vec<Snapshot>> {
    let sql = "SELECT view, is_saved FROM directory WHERE org = $1 AND kind = 'snapshot' AND confirmed_at IS NULL
               ORDER BY created_at_ns DESC, id DESC";
    let found = rows(db, sql, &[&org.as_str()]).await?;
    found.iter().map(|row| Ok(Snapshot { survives_host_loss: row.get("is_saved"), ..parsed(row, "view")? })).collect()
}

/// A place in the order in which sandboxes ended.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct EndingCursor {
    pub ended_at_ms: i64,
    pub id: String,
}

/// Gives the next batch of an organization's receipts, of sandboxes that ended before `until_ms`.
pub async fn receipts(db: &impl Db, org: &OrgId, after: &EndingCursor, until_ms: i64) -> Result<Vec<Receipt>> {
    let sql = "SELECT receipt FROM things WHERE org = $1 AND (ended_at, id) > ($2, $3) AND ended_at < $4
               ORDER BY ended_at, id LIMIT $5";
    let found = rows(db, sql, &[&org.as_str(), &after.ended_at_ms, &after.id, &until_ms, &BATCH]).await?;
    found.iter().map(|row| parsed(row, "receipt")).collect()
}

/// Sums what an organization and an owner in it keep, and what their machines' disks take, on all hosts but one.
pub async fn stored_elsewhere(db: &impl Db, org: &OrgId, owner: &str, host: &str) -> Result<StoredElsewhere> {
    let sql = "SELECT coalesce(sum(size), 0)::bigint AS by_org, coalesce(sum(size) FILTER (WHERE owner = $2), 0)::bigint AS by_owner
               FROM (SELECT owner, stored_mb AS size FROM things WHERE org = $1 AND confirmed_at IS NULL AND host != $3
                     UNION ALL SELECT owner, disk_mb FROM claims WHERE org = $1 AND host != $3) AS sizes";
    let sums = the_row(db, sql, &[&org.as_str(), &owner, &host]).await?;
    Ok(StoredElsewhere { by_org: Mib(figure(&sums, "by_org")), by_owner: Mib(figure(&sums, "by_owner")) })
}

/// Counts the sandboxes that a drain would move.
pub async fn count_moving_on_drain(db: &impl Db) -> Result<u64> {
    let sql = "SELECT count(*) FROM things WHERE kind = 'sandbox' AND moves_on_drain AND confirmed_at IS NULL";
    Ok(figure(&the_row(db, sql, &[]).await?, "count"))
}
