//! What the bucket holds, and which items need each object.
//!
//! An object is recorded before it is written. Its name is random, so a chunk that comes back after it has become
//! garbage gets another, and no deletion can take it.

use jiff::Timestamp;
use mayfly_fleet::protocol::calls::{BeginUpload, Borrow, Object};
use mayfly_types::{Error, OrgId, Result};

use crate::db::connection::{Db, Row, Transaction, change, row, rows, texts};

const BUILT_IN: &str = "system";

/// Keeps a scope's chunks from being collected until the transaction ends.
async fn share_scope(db: &Transaction<'_>, scope: &str) -> Result<()> {
    rows(db, "SELECT pg_advisory_xact_lock_shared(hashtext('chunks'), hashtext($1))", &[&scope]).await.map(drop)
}

/// Keeps uploads from beginning in a scope until the transaction ends.
async fn lock_scope(db: &Transaction<'_>, scope: &str) -> Result<()> {
    rows(db, "SELECT pg_advisory_xact_lock(hashtext('chunks'), hashtext($1))", &[&scope]).await.map(drop)
}

/// Records the chunks of an item, and gives its organization. Gives `None` unless it is the host's and is not saved yet.
pub async fn begin(db: &Transaction<'_>, host: &str, upload: &BeginUpload, now: Timestamp) -> Result<Option<OrgId>> {
    let item = &upload.item;
    let sql = "INSERT INTO saved SELECT item, org, host FROM things WHERE item = $1 AND host = $2
               ON CONFLICT (item) DO UPDATE SET host = $2 WHERE NOT saved.is_complete RETURNING org";
    let Some(org) = texts(db, sql, &[item, &host]).await?.pop() else { return Ok(None) };

    for (scope, digests) in [(BUILT_IN, &upload.built_in), (&org, &upload.own)] {
        share_scope(db, scope).await?;
        let digests = Vec::from_iter(digests.iter().map(ToString::to_string));
        let sql = "INSERT INTO chunks (scope, digest, object, used_at)
                   SELECT $1, digest, $1 || '/' || gen_random_uuid(), $3 FROM unnest($2::text[]) AS digest ORDER BY digest
                   ON CONFLICT DO NOTHING";
        change(db, sql, &[&scope, &digests, &now.as_millisecond()]).await?;
        let sql = "INSERT INTO saved_chunks SELECT $1, $2, unnest($3::text[]) ON CONFLICT DO NOTHING";
        change(db, sql, &[item, &scope, &digests]).await?;
    }
    Ok(Some(org.into()))
}

/// Keeps a loan from being made and released at once, until the transaction ends.
pub async fn lock_loan(db: &Transaction<'_>, loan: &str) -> Result<()> {
    rows(db, "SELECT pg_advisory_xact_lock(hashtext('loans'), hashtext($1))", &[&loan]).await.map(drop)
}

/// Makes a loan, which needs the same chunks as the item, unless it has been made. Gives its organization.
///
/// Gives `None` if the item is no longer all in the bucket, unless it is the host's own, which may have what is missing.
pub async fn lend(db: &Transaction<'_>, host: &str, Borrow { item, loan }: &Borrow) -> Result<Option<OrgId>> {
    if let Some(org) = texts(db, "SELECT org FROM saved WHERE item = $1 AND host = $2", &[loan, &host]).await?.pop() {
        return Ok(Some(org.into()));
    }
    // The lock on the item's row keeps its release waiting.
    let sql = "SELECT org FROM saved WHERE item = $1 AND (is_complete OR host = $2) FOR SHARE";
    let Some(org) = texts(db, sql, &[item, &host]).await?.pop() else { return Ok(None) };
    change(db, "INSERT INTO saved VALUES ($1, $2, $3, true)", &[loan, &org, &host]).await?;
    change(db, "INSERT INTO saved_chunks SELECT $1, scope, digest FROM saved_chunks WHERE item = $2", &[loan, item])
        .await?;
    Ok(Some(org.into()))
}

/// Lists an item's objects: all, or only those that are not known to be in the bucket.
pub async fn objects(db: &impl Db, item: &str, only_missing: bool) -> Result<Vec<Object>> {
    let sql = "SELECT digest, object, scope = $3 FROM saved_chunks JOIN chunks USING (scope, digest)
               WHERE item = $1 AND NOT (is_stored AND $2)";
    let read = |row: &Row| {
        let digest = row.get::<_, &str>(0).parse().map_err(Error::internal)?;
        Ok(Object { digest, name: row.get(1), is_built_in: row.get(2) })
    };
    rows(db, sql, &[&item, &only_missing, &BUILT_IN]).await?.iter().map(read).collect()
}

pub async fn finish(db: &Transaction<'_>, host: &str, item: &str) -> Result<()> {
    if !change(db, "UPDATE saved SET is_complete = true WHERE item = $1 AND host = $2", &[&item, &host]).await? {
        return Ok(());
    }
    let sql = "UPDATE chunks SET is_stored = true WHERE (scope, digest) IN (
                   SELECT scope, digest FROM chunks JOIN saved_chunks USING (scope, digest) WHERE item = $1 AND NOT is_stored
                   ORDER BY scope, digest FOR UPDATE OF chunks)";
    change(db, sql, &[&item]).await.map(drop)
}

pub async fn is_complete(db: &impl Db, item: &str) -> Result<bool> {
    Ok(row(db, "SELECT 1 FROM saved WHERE item = $1 AND is_complete", &[&item]).await?.is_some())
}

/// Lists some of a host's items that are not in the bucket yet. Hibernated sandboxes come first.
pub async fn wanted_from(db: &impl Db, host: &str) -> Result<Vec<String>> {
    let sql = "SELECT item FROM directory WHERE host = $1 AND item IS NOT NULL AND is_at_rest AND NOT is_saved
               ORDER BY kind != 'sandbox', random() LIMIT 8";
    texts(db, sql, &[&host]).await
}

/// Forgets an item that is the host's, and makes garbage of the organization's chunks that only it needed.
///
/// Tells whether it was there. The chunks of built-in templates stay for a while, since the next item will need them.
pub async fn release(db: &Transaction<'_>, host: &str, item: &str, now: Timestamp) -> Result<bool> {
    let sql = "DELETE FROM saved WHERE item = $1 AND host = $2 RETURNING org";
    let Some(org) = texts(db, sql, &[&item, &host]).await?.pop() else { return Ok(false) };
    lock_scope(db, &org).await?;

    let sql = "WITH unneeded AS (
                   DELETE FROM chunks USING saved_chunks AS own
                   WHERE own.item = $1 AND own.scope = $2 AND chunks.scope = $2 AND chunks.digest = own.digest
                   AND NOT EXISTS (SELECT 1 FROM saved_chunks AS other
                                   WHERE other.scope = $2 AND other.digest = own.digest AND other.item != $1)
                   RETURNING object)
               INSERT INTO garbage SELECT object, $1 FROM unneeded";
    change(db, sql, &[&item, &org]).await?;
    let sql = "UPDATE chunks SET used_at = $3 WHERE (scope, digest) IN (
                   SELECT scope, digest FROM chunks JOIN saved_chunks USING (scope, digest)
                   WHERE item = $1 AND scope = $2 AND used_at < $3::bigint - 3600000 FOR UPDATE OF chunks SKIP LOCKED)";
    change(db, sql, &[&item, &BUILT_IN, &now.as_millisecond()]).await?;
    change(db, "DELETE FROM saved_chunks WHERE item = $1", &[&item]).await?;
    Ok(true)
}

/// Makes garbage of the chunks of built-in templates that nothing has needed since `cutoff`.
pub async fn release_built_in(db: &Transaction<'_>, cutoff: Timestamp) -> Result<()> {
    lock_scope(db, BUILT_IN).await?;
    let sql = "WITH unneeded AS (
                   DELETE FROM chunks WHERE scope = $1 AND used_at < $2
                   AND NOT EXISTS (SELECT 1 FROM saved_chunks AS need WHERE need.scope = $1 AND need.digest = chunks.digest)
                   RETURNING object)
               INSERT INTO garbage SELECT object, '' FROM unneeded";
    change(db, sql, &[&BUILT_IN, &cutoff.as_millisecond()]).await.map(drop)
}

/// An item in the bucket.
pub struct SavedItem {
    pub item: String,
    pub host: String,
}

/// Lists the items that are in the bucket for nothing, and whose host has been given up on.
pub async fn left_by_lost_hosts(db: &impl Db) -> Result<Vec<SavedItem>> {
    let sql = "SELECT item, host FROM saved JOIN hosts ON hosts.id = host
               WHERE standing != 'member' AND NOT EXISTS (SELECT 1 FROM things WHERE things.item = saved.item)";
    Ok(rows(db, sql, &[]).await?.iter().map(|row| SavedItem { item: row.get(0), host: row.get(1) }).collect())
}

/// Lists some of the garbage that one item has left, or any.
pub async fn garbage(db: &impl Db, of_item: Option<&str>) -> Result<Vec<String>> {
    texts(db, "SELECT object FROM garbage WHERE coalesce(item = $1, true) LIMIT 1000", &[&of_item]).await
}

pub async fn forget_garbage(db: &impl Db, objects: &[String]) -> Result<()> {
    change(db, "DELETE FROM garbage WHERE object = ANY($1)", &[&objects]).await.map(drop)
}

/// Lists the objects that may be in the bucket.
pub async fn recorded_objects(db: &impl Db) -> Result<Vec<String>> {
    texts(db, "SELECT object FROM chunks UNION ALL SELECT object FROM garbage", &[]).await
}

/// Lists the objects that must be in the bucket.
pub async fn stored_objects(db: &impl Db) -> Result<Vec<String>> {
    texts(db, "SELECT object FROM chunks WHERE is_stored", &[]).await
}

/// Notes that objects are not in the bucket after all, so that the hosts which have their chunks send them again.
pub async fn mark_missing(db: &Transaction<'_>, objects: &[String]) -> Result<()> {
    let sql = "WITH missing AS (UPDATE chunks SET is_stored = false WHERE object = ANY($1) RETURNING scope, digest)
               UPDATE saved SET is_complete = false WHERE item IN (SELECT item FROM saved_chunks JOIN missing USING (scope, digest))";
    change(db, sql, &[&objects]).await.map(drop)
}
