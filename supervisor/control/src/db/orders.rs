//! The table `orders`. A host has at most one order about each subject.

use mayfly_fleet::protocol::calls::{Order, Task};
use mayfly_types::{OrgId, Result};
use serde_json::json;

use crate::db::connection::{Db, change, parsed, row, rows, texts};

/// The most orders that a host is given at a time.
const AT_ONCE: i64 = 64;

/// Gives a host an order about a thing in the directory. It replaces an earlier one, unless it is the less urgent.
///
/// The thing's own host is never told to copy it.
pub async fn give(db: &impl Db, host: &str, subject: &str, task: &Task) -> Result<()> {
    let replaces = !matches!(task, Task::Touch | Task::Hibernate | Task::Freeze | Task::Thaw | Task::Discard);
    let sql = "INSERT INTO orders (host, subject, verb, task, fences, org, name)
               SELECT host.id, things.id, $3::text::jsonb ->> 'do', $3,
                   NOT is_reachable AND $3::text::jsonb ->> 'do' IN ('forget', 'destroy'), org, things.name
               FROM known_hosts AS host, things WHERE host.id = $1 AND things.id = $2 AND standing != 'removed'
               AND ($3::text::jsonb ->> 'do' != 'copy' OR things.host IS DISTINCT FROM host.id)
               ON CONFLICT (host, subject) DO UPDATE
               SET id = excluded.id, verb = excluded.verb, task = excluded.task, fences = excluded.fences
               WHERE $4";
    change(db, sql, &[&host, &subject, &json!(task).to_string(), &replaces]).await.map(drop)
}

/// Tells whether a host has an order with this verb about a thing.
pub async fn is_waiting(db: &impl Db, host: &str, subject: &str, verb: &str) -> Result<bool> {
    let sql = "SELECT 1 FROM orders WHERE host = $1 AND subject = $2 AND verb = $3";
    Ok(row(db, sql, &[&host, &subject, &verb]).await?.is_some())
}

/// Gives an order to each host that has a copy of a thing, is making one, or keeps it for its move.
pub async fn give_to_copies(db: &impl Db, subject: &str, task: &Task) -> Result<()> {
    let sql = "SELECT host FROM copies WHERE thing = $1 UNION SELECT host FROM orders WHERE subject = $1 AND verb IN ('copy', 'keep')";
    for host in texts(db, sql, &[&subject]).await? {
        give(db, &host, subject, task).await?;
    }
    Ok(())
}

/// Lists the orders that a host should carry out next. Those that a request may be waiting for come first.
pub async fn waiting(db: &impl Db, host: &str) -> Result<Vec<Order>> {
    let sql = "SELECT id, subject, task FROM orders WHERE host = $1 AND verb != 'keep'
               ORDER BY verb IN ('hibernate', 'freeze', 'discard'), id LIMIT $2";
    let found = rows(db, sql, &[&host, &AT_ONCE]).await?;
    found
        .iter()
        .map(|row| Ok(Order { id: row.get("id"), subject: row.get("subject"), task: parsed(row, "task")? }))
        .collect()
}

/// Deletes the orders that have been carried out, and gives the subjects of those to adopt something.
pub async fn delete_done(db: &impl Db, host: &str, done: &[i64]) -> Result<Vec<String>> {
    if done.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "WITH done AS (DELETE FROM orders WHERE host = $1 AND id = ANY($2) RETURNING subject, verb)
               SELECT subject FROM done WHERE verb = 'adopt'";
    texts(db, sql, &[&host, &done]).await
}

/// Withdraws those of the failed orders that are given anew while they are wanted, and gives the subjects of those to
/// adopt something.
pub async fn withdraw_failed(db: &impl Db, host: &str, failed: &[i64]) -> Result<Vec<String>> {
    if failed.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "DELETE FROM orders WHERE host = $1 AND id = ANY($2) AND verb IN ('freeze', 'discard')";
    change(db, sql, &[&host, &failed]).await?;
    texts(db, "SELECT subject FROM orders WHERE host = $1 AND id = ANY($2) AND verb = 'adopt'", &[&host, &failed]).await
}

/// Gives the host that keeps a volume until its new host has it.
pub async fn keeper_of(db: &impl Db, volume: &str) -> Result<Option<String>> {
    Ok(texts(db, "SELECT host FROM orders WHERE subject = $1 AND verb = 'keep'", &[&volume]).await?.pop())
}

pub async fn withdraw(db: &impl Db, host: &str, subject: &str) -> Result<()> {
    change(db, "DELETE FROM orders WHERE host = $1 AND subject = $2", &[&host, &subject]).await.map(drop)
}

/// Lists the subjects of the orders that change what a host understands by a name or an id.
pub async fn about(db: &impl Db, host: &str, org: &OrgId, name: &str) -> Result<Vec<String>> {
    let sql = "SELECT subject FROM orders WHERE host = $1 AND org = $2 AND (name = $3 OR subject = $3)
               AND verb IN ('adopt', 'copy', 'forget', 'destroy')";
    texts(db, sql, &[&host, &org.as_str(), &name]).await
}

/// Lists the subjects of the orders that change which templates of an organization a host has.
pub async fn about_templates(db: &impl Db, host: &str, org: &OrgId) -> Result<Vec<String>> {
    let sql = "SELECT subject FROM orders WHERE host = $1 AND org = $2 AND subject LIKE 'tpl%' AND verb != 'touch'";
    texts(db, sql, &[&host, &org.as_str()]).await
}

/// Lists the volumes of an organization that a host has yet to remove, or has yet to take in while no other can list them.
pub async fn about_unlisted_volumes(db: &impl Db, host: &str, org: &OrgId) -> Result<Vec<String>> {
    let sql = "SELECT subject FROM orders WHERE host = $1 AND org = $2 AND subject LIKE 'vol%' AND verb IN ('adopt', 'forget')
               AND NOT EXISTS (SELECT 1 FROM orders AS keep JOIN known_hosts AS keeper ON keeper.id = keep.host
                               WHERE keep.subject = orders.subject AND keep.verb = 'keep' AND is_reachable)";
    texts(db, sql, &[&host, &org.as_str()]).await
}

/// Withdraws those orders of a lost host that decide nothing about who owns a thing.
pub async fn withdraw_needless(db: &impl Db, host: &str) -> Result<()> {
    change(
        db,
        "DELETE FROM orders WHERE host = $1 AND verb IN ('copy', 'touch', 'hibernate', 'freeze', 'thaw', 'discard')",
        &[&host],
    )
    .await
    .map(drop)
}
