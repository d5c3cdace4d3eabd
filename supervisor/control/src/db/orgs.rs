//! The table `orgs`: the lock of each organization, and its home.

use std::collections::BTreeSet;

use mayfly_types::{OrgId, Result};

use crate::db::connection::{Db, Transaction, change, row, texts};
use crate::db::hosts::{self, COLUMNS};
use crate::model::host::Host;

/// Locks organizations until the transaction ends. A transaction does this before it locks any thing.
pub async fn lock(db: &Transaction<'_>, orgs: BTreeSet<&str>) -> Result<()> {
    if orgs.is_empty() {
        return Ok(());
    }
    let sql =
        "INSERT INTO orgs (id) SELECT unnest($1::text[]) ON CONFLICT (id) DO UPDATE SET id = excluded.id WHERE false";
    change(db, sql, &[&Vec::from_iter(orgs)]).await.map(drop)
}

pub async fn home(db: &impl Db, org: &OrgId) -> Result<Option<Host>> {
    let sql = format!("SELECT {COLUMNS} FROM orgs JOIN known_hosts AS host ON host.id = home WHERE orgs.id = $1");
    Ok(row(db, &sql, &[&org.as_str()]).await?.as_ref().map(hosts::read))
}

/// Gives a home to each organization, or to one, whose own is drained, lost or unreachable, or that has none.
///
/// An unreachable home is replaced only by a host that has kept its own lease meanwhile, since otherwise the control
/// planes may be what was away. A host with a disk comes first, and then the one that has most of the
/// organization's things.
pub async fn replace_homes(db: &impl Db, only: Option<&OrgId>) -> Result<()> {
    let sql = "WITH homeless AS (
                   SELECT orgs.id, old.id IS NULL OR old.is_draining OR old.standing != 'member' AS is_urgent
                   FROM orgs LEFT JOIN known_hosts AS old ON old.id = home
                   WHERE coalesce(orgs.id = $1, true) AND (old.id IS NULL OR old.is_draining OR NOT old.is_reachable)
                   ORDER BY orgs.id FOR UPDATE OF orgs)
               UPDATE orgs SET home = coalesce((
                   SELECT new.id FROM known_hosts AS new WHERE is_open AND (is_urgent OR steady_from <= now())
                   ORDER BY report::json #>> '{load,is_volatile}' = 'true' IS TRUE,
                            (SELECT count(*) FROM things WHERE things.host = new.id AND org = orgs.id AND confirmed_at IS NULL
                             AND kind IN ('volume', 'database', 'template')) DESC, md5(orgs.id || new.id)
                   LIMIT 1), home)
               FROM homeless WHERE homeless.id = orgs.id";
    change(db, sql, &[&only.map(OrgId::as_str)]).await.map(drop)
}

pub async fn ensure(db: &impl Db, org: &OrgId) -> Result<()> {
    change(db, "INSERT INTO orgs (id) VALUES ($1) ON CONFLICT DO NOTHING", &[&org.as_str()]).await.map(drop)
}

pub async fn at_home_on(db: &impl Db, host: &str) -> Result<Vec<String>> {
    texts(db, "SELECT id FROM orgs WHERE home = $1 ORDER BY id", &[&host]).await
}
