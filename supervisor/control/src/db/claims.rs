//! The table `claims`: what the machines on all hosts take of each quota.

use mayfly_fleet::protocol::calls::{Claims, MakeClaim};
use mayfly_sandbox::Promised;
use mayfly_types::{Mib, OrgId, Result};

use crate::db::connection::{Db, change, figure, signed, texts, the_row};

pub async fn insert(db: &impl Db, host: &str, MakeClaim { session, number, claim }: &MakeClaim) -> Result<()> {
    let machine = claim.machine.as_ref();
    let owner = machine.map(|machine| &machine.owner);
    let count = i64::from(machine.is_some());
    let memory_mb = machine.map_or(0, |machine| signed(machine.shape.memory_mb.0));
    let disk_mb = machine.map_or(0, |machine| signed(machine.shape.disk_mb.0));
    let sql = "INSERT INTO claims SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9
               WHERE NOT EXISTS (SELECT 1 FROM things WHERE id = $5 AND host IS DISTINCT FROM $1) ON CONFLICT DO NOTHING";
    let org = claim.org.as_str();
    change(db, sql, &[&host, session, number, &org, &claim.subject, &owner, &count, &memory_mb, &disk_mb])
        .await
        .map(drop)
}

/// Sums what an organization, or one owner in it, holds. With `counts_kept`, what is in storage counts as disk.
pub async fn held(db: &impl Db, org: &OrgId, owner: Option<&str>, counts_kept: bool) -> Result<Promised> {
    let sql = "SELECT coalesce(sum(sandboxes), 0)::bigint AS sandboxes, coalesce(sum(memory_mb), 0)::bigint AS memory,
                   (coalesce(sum(disk_mb), 0) + (SELECT coalesce(sum(stored_mb), 0) FROM things
                       WHERE $3 AND org = $1 AND confirmed_at IS NULL AND coalesce(owner = $2, true)))::bigint AS disk
               FROM claims WHERE org = $1 AND coalesce(owner = $2, true)";
    let sums = the_row(db, sql, &[&org.as_str(), &owner, &counts_kept]).await?;
    Ok(Promised {
        sandboxes: figure(&sums, "sandboxes"),
        memory: Mib(figure(&sums, "memory")),
        disk: Mib(figure(&sums, "disk")),
    })
}

/// Deletes the claims that a host no longer holds, and gives their subjects.
pub async fn delete_ended(db: &impl Db, host: &str, session: i64, claims: &Claims) -> Result<Vec<String>> {
    let sql =
        "DELETE FROM claims WHERE host = $1 AND (session < $2 OR session = $2 AND number < $3 AND number != ALL($4))
               RETURNING subject";
    texts(db, sql, &[&host, &session, &claims.next, &claims.held]).await
}

pub async fn delete_all_of(db: &impl Db, host: &str) -> Result<()> {
    change(db, "DELETE FROM claims WHERE host = $1", &[&host]).await.map(drop)
}
