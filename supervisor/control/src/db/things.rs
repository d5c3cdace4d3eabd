//! Writes to the directory.

use std::collections::HashMap;

use jiff::Timestamp;
use mayfly_fleet::protocol::calls::Task;
use mayfly_fleet::protocol::changes::Thing;
use mayfly_ledger::vault::Vault;
use mayfly_sandbox::{Claim, MachineClaim};
use mayfly_types::{Code, Receipt, Result, Sandbox, wire_name};
use serde_json::json;

use crate::db::connection::{Db, Transaction, Values, change, parsed, row, rows, signed, texts};
use crate::db::orders;

/// How the directory stands on a thing that a host is telling of.
pub struct Known {
    pub host: Option<String>,
    pub moves: i64,
    pub revision: Option<String>,
}

/// Locks these things until the transaction ends, and gives those that are there.
pub async fn lock(db: &Transaction<'_>, ids: &[&str]) -> Result<HashMap<String, Known>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let found =
        rows(db, "SELECT id, host, moves, revision FROM things WHERE id = ANY($1) ORDER BY id FOR UPDATE", &[&ids])
            .await?;
    Ok(found
        .iter()
        .map(|row| (row.get(0), Known { host: row.get(1), moves: row.get(2), revision: row.get(3) }))
        .collect())
}

pub fn nanoseconds(at: Timestamp) -> i64 {
    i64::try_from(at.as_nanosecond()).unwrap_or(i64::MAX)
}

/// Records where a sandbox is about to be made, or refuses its name.
pub async fn insert_claimed(db: &impl Db, host: &str, claim: &Claim, machine: &MachineClaim) -> Result<()> {
    let sql = "INSERT INTO things (id, org, kind, name, owner, host, created_at_ns) VALUES ($1, $2, 'sandbox', $3, $4, $5, $6)
               ON CONFLICT DO NOTHING";
    let created = nanoseconds(machine.created_at);
    if !change(db, sql, &[&claim.subject, &claim.org.as_str(), &machine.name, &machine.owner, &host, &created]).await? {
        let name = machine.name.as_ref().unwrap_or(&claim.subject);
        return Err(Code::Conflict.with(format!("there is a sandbox {name:?} already")));
    }
    Ok(())
}

/// Deletes the rows of sandboxes that were claimed and never made.
pub async fn delete_unmade(db: &impl Db, host: &str, subjects: &[String]) -> Result<()> {
    let sql = "DELETE FROM things WHERE id = ANY($2) AND host = $1 AND kind = 'sandbox' AND view IS NULL";
    change(db, sql, &[&host, &subjects]).await.map(drop)
}

/// Records what a host tells of a thing of its own. A sandbox that has ended in the directory stays ended.
pub async fn put(db: &impl Db, vault: &Vault, host: &str, thing: &Thing) -> Result<()> {
    let sql = "INSERT INTO things (id, org, kind, name, owner, host, created_at_ns, stored_mb, source, view, receipt, ended_at,
                   confirmed_at, moves_on_drain, item, revision, portable, parent)
               VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18)
               ON CONFLICT (id) DO UPDATE SET name = $4, owner = $5, stored_mb = $8, view = $10, receipt = $11, ended_at = $12,
                   confirmed_at = $13, moves_on_drain = $14, item = $15, revision = $16, portable = $17, parent = $18
               WHERE things.ended_at IS NULL OR $12 IS NOT NULL";
    let life = thing.life.as_ref();
    let view = life.map(|life| json!(life.sandbox)).or(thing.snapshot.as_ref().map(|snapshot| json!(snapshot)));
    let ended = life.filter(|life| life.has_ended).map(|life| &life.receipt);
    let source = life.and_then(|life| life.sandbox.forked_from.as_ref()).map(|source| source.as_str());
    let parent = life.and_then(|life| life.sandbox.purpose.as_deref()).or(source);
    let movable = thing.movable.as_ref();
    let portable = movable.map(|movable| vault.wrap(&thing.id, movable.portable.to_string().as_bytes())).transpose()?;
    let values: Values<'_> = &[
        &thing.id,
        &thing.org.as_str(),
        &wire_name(&thing.kind),
        &thing.name,
        &thing.owner,
        &host,
        &nanoseconds(thing.created_at),
        &signed(thing.stored.0),
        &thing.snapshot.as_ref().map(|snapshot| snapshot.sandbox_id.as_str()),
        &view.map(|view| view.to_string()),
        &life.map(|life| json!(life.receipt).to_string()),
        &ended.map(|receipt| receipt.ended_at.as_millisecond()),
        &ended.and_then(|receipt| receipt.confirmed_at).map(Timestamp::as_millisecond),
        &life.map_or(thing.is_detached, |life| life.moves_on_drain),
        &movable.map(|movable| &movable.item),
        &movable.map(|movable| &movable.revision),
        &portable,
        &parent,
    ];
    change(db, sql, values).await.map(drop)
}

/// Deletes a thing, and has its copies removed.
pub async fn delete(db: &impl Db, id: &str) -> Result<()> {
    orders::give_to_copies(db, id, &Task::Forget).await?;
    change(db, "DELETE FROM copies WHERE thing = $1", &[&id]).await?;
    change(db, "DELETE FROM things WHERE id = $1", &[&id]).await.map(drop)
}

pub async fn set_copy(db: &impl Db, host: &str, id: &str, is_present: bool) -> Result<()> {
    let sql = if is_present {
        "INSERT INTO copies SELECT id, $2 FROM things WHERE id = $1 AND host != $2 ON CONFLICT DO NOTHING"
    } else {
        "DELETE FROM copies WHERE thing = $1 AND host = $2"
    };
    change(db, sql, &[&id, &host]).await.map(drop)
}

pub async fn has_copy(db: &impl Db, host: &str, id: &str) -> Result<bool> {
    Ok(row(db, "SELECT 1 FROM copies WHERE thing = $1 AND host = $2", &[&id, &host]).await?.is_some())
}

/// Gives a thing, which must be locked, to another host if it is saved and still on `from`.
///
/// The reply says whether it was running until a drain, or is `None` if it did not move.
pub async fn hand_over(db: &Transaction<'_>, id: &str, from: &str, to: &str) -> Result<Option<bool>> {
    let sql = "UPDATE things SET host = $3, moves = things.moves + 1, wakes_on_move = false FROM directory
               WHERE things.id = $1 AND directory.id = $1 AND things.host = $2 AND is_saved
               RETURNING things.item, directory.wakes_on_move";
    let Some(moved) = row(db, sql, &[&id, &from, &to]).await? else { return Ok(None) };
    change(db, "UPDATE saved SET host = $2 WHERE item = $1", &[&moved.get::<_, &str>(0), &to]).await?;
    set_copy(db, to, id, false).await?;
    Ok(Some(moved.get(1)))
}

/// Undoes the move of a volume, which must be locked, unless its new host has thawed it. Tells whether it did.
pub async fn hand_back(db: &Transaction<'_>, id: &str, from: &str, to: &str) -> Result<bool> {
    let sql = "UPDATE things SET host = $3, moves = things.moves - 1 FROM directory
               WHERE things.id = $1 AND directory.id = $1 AND things.host = $2 AND is_at_rest RETURNING things.item";
    let Some(item) = texts(db, sql, &[&id, &from, &to]).await?.pop() else { return Ok(false) };
    change(db, "UPDATE saved SET host = $2 WHERE item = $1", &[&item, &to]).await?;
    Ok(true)
}

/// Marks the sandboxes that a drain should hibernate now, and lists them.
pub async fn begin_drain_of(db: &impl Db, host: &str) -> Result<Vec<String>> {
    let sql = "UPDATE things SET wakes_on_move = view::json ->> 'status' = 'running'
               WHERE host = $1 AND kind = 'sandbox' AND confirmed_at IS NULL AND ended_at IS NULL AND moves_on_drain
               AND NOT EXISTS (SELECT 1 FROM orders WHERE orders.host = $1 AND subject = things.id) RETURNING id";
    texts(db, sql, &[&host]).await
}

/// A sandbox's row, as a control plane may have to end it.
pub struct SandboxRow {
    pub sandbox: Sandbox,
    pub receipt: Receipt,
    pub has_ended: bool,
}

pub async fn sandbox(db: &impl Db, id: &str) -> Result<Option<SandboxRow>> {
    let sql =
        "SELECT view, receipt, ended_at IS NOT NULL AS has_ended FROM things WHERE id = $1 AND receipt IS NOT NULL";
    let Some(found) = row(db, sql, &[&id]).await? else { return Ok(None) };
    Ok(Some(SandboxRow {
        sandbox: parsed(&found, "view")?,
        receipt: parsed(&found, "receipt")?,
        has_ended: found.get("has_ended"),
    }))
}

/// Ends a sandbox with a receipt that its host did not write. Once that is confirmed, it is no longer the host's.
pub async fn end(db: &impl Db, sandbox: Sandbox, receipt: &Receipt) -> Result<()> {
    let sql = "UPDATE things SET view = $2, receipt = $3, ended_at = $4, confirmed_at = $5, moves_on_drain = false,
                   item = NULL, revision = NULL, portable = NULL, stored_mb = 0,
                   host = CASE WHEN $5::bigint IS NULL THEN host END
               WHERE id = $1";
    let view = json!(Sandbox { status: receipt.status, ..sandbox }).to_string();
    let ended_at = receipt.ended_at.as_millisecond();
    let confirmed_at = receipt.confirmed_at.map(Timestamp::as_millisecond);
    change(db, sql, &[&receipt.id.as_str(), &view, &json!(receipt).to_string(), &ended_at, &confirmed_at])
        .await
        .map(drop)
}

/// Deletes some of the receipts that were confirmed before `cutoff`, and tells whether there were any.
pub async fn expire(db: &impl Db, cutoff: Timestamp) -> Result<bool> {
    let sql = "DELETE FROM things WHERE id IN (SELECT id FROM things WHERE confirmed_at < $1 LIMIT 1000)";
    change(db, sql, &[&cutoff.as_millisecond()]).await
}
