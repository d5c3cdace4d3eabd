//! The table `kept`, which has a row for each [`Item`].

use std::collections::HashMap;

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Mib, OrgId, SandboxId, limits, wire_name};
use serde_json::{Value, json};

use crate::model::item::{Allowance, Class, Item, State, StorageQuota, not_found};
use crate::model::versions;

impl Item {
    /// Records the event `CLASS.what`, with the item's owner and expiry.
    pub(crate) fn log(&self, db: &Connection, act: &Act, what: &str, mut detail: Value) -> Result<()> {
        if self.is_copy {
            return Ok(());
        }
        let class = if self.class == Class::Hibernated { "sandbox".into() } else { self.kind() };
        detail["owner"] = json!(self.owner);
        detail["expires_at"] = json!(self.expires_at());
        act.record_in(db, &self.org, &format!("{class}.{what}"), &self.name, detail)
    }

    /// Refuses a name that is taken.
    pub(crate) fn insert(&self, db: &Connection) -> Result<()> {
        let class = wire_name(&self.class);
        if find_undeleted(db, &self.org, self.class, &self.name)?.is_some() {
            return Err(Code::Conflict.with(format!("there is a {class} {:?} already", self.name)).into());
        }
        let source = self.source.as_ref().map(SandboxId::as_str);
        let row = (&self.id, self.org.as_str(), class, &self.name, source, wire_name(&self.state), Json(self));
        change(db, "INSERT INTO kept VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        Ok(())
    }

    pub(crate) fn update(&self, db: &Connection) -> Result<()> {
        let row = (wire_name(&self.state), Json(self), &self.id);
        change(db, "UPDATE kept SET state = ?, record = ? WHERE id = ?", row)?;
        Ok(())
    }

    pub(crate) fn rename(&mut self, db: &Connection, name: String) -> Result<()> {
        self.name = name;
        change(db, "UPDATE kept SET name = ?, record = ? WHERE id = ?", (&self.name, Json(&*self), &self.id))?;
        Ok(())
    }

    /// Takes over the shares of the item whose place this one takes. They would otherwise go with that item's row.
    pub(crate) fn inherit_shares(&self, db: &Connection, from: &str) -> Result<()> {
        change(db, "UPDATE shares SET thing = ? WHERE thing = ?", [&self.id, from])?;
        Ok(())
    }

    pub(crate) fn remove(&self, db: &Connection) -> Result<()> {
        Vault::destroy_key(db, &self.id)?;
        change(db, "DELETE FROM kept WHERE id = ?", [&self.id])?;
        Ok(())
    }
}

fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<Item>> {
    rows(db, &format!("SELECT record FROM kept WHERE {condition}"), parameters, |row| {
        let Json(item) = row.get(0)?;
        Ok(item)
    })
}

pub fn by_id(db: &Connection, id: &str) -> Result<Option<Item>> {
    Ok(select(db, "id = ?", [id])?.pop())
}

pub fn ready_by_id(db: &Connection, id: &str) -> Result<Option<Item>> {
    Ok(by_id(db, id)?.filter(|item| item.state == State::Ready))
}

/// Changes an item, if it is still there.
pub fn amend(db: &Connection, id: &str, change: impl FnOnce(&mut Item)) -> Result<()> {
    let Some(mut item) = by_id(db, id)? else { return Ok(()) };
    change(&mut item);
    item.update(db)
}

fn find_undeleted(db: &Connection, org: &OrgId, class: Class, name: &str) -> Result<Option<Item>> {
    let condition = "org = ? AND kind = ? AND name = ? AND state != 'deleting'";
    Ok(select(db, condition, (org.as_str(), wire_name(&class), name))?.pop())
}

/// Finds an item that is ready. Another organization's item is not found.
pub fn find(db: &Connection, org: &OrgId, class: Class, name: &str) -> Result<Item> {
    match find_undeleted(db, org, class, name)? {
        Some(item) if item.state == State::Ready => Ok(item),
        _ => Err(not_found(class, name).into()),
    }
}

pub fn find_being_deleted(db: &Connection, org: &OrgId, class: Class, name: &str) -> Result<Option<Item>> {
    let condition = "org = ? AND kind = ? AND name = ? AND state = 'deleting'";
    Ok(select(db, condition, (org.as_str(), wire_name(&class), name))?.pop())
}

/// Lists the ready items of one organization or of all, oldest first.
pub fn ready(db: &Connection, org: Option<&OrgId>) -> Result<Vec<Item>> {
    select(db, "state = 'ready' AND coalesce(org = ?, 1) ORDER BY rowid", [org.map(OrgId::as_str)])
}

/// Lists all ready items, with those of each organization together.
pub fn ready_by_org(db: &Connection) -> Result<Vec<Item>> {
    select(db, "state = 'ready' ORDER BY org, rowid", [])
}

/// Lists the items that are being made or deleted.
pub fn unfinished(db: &Connection) -> Result<Vec<Item>> {
    select(db, "state != 'ready'", [])
}

/// Lists the volumes of every organization, in whatever state.
pub fn all_volumes(db: &Connection) -> Result<Vec<Item>> {
    select(db, "kind = 'volume'", [])
}

pub fn in_bucket(db: &Connection) -> Result<Vec<Item>> {
    select(db, "record ->> 'remote' IS NOT NULL", [])
}

pub fn hibernated_state_of(db: &Connection, sandbox: &SandboxId) -> Result<Option<Item>> {
    Ok(select(db, "source = ? AND kind = 'hibernated'", [sandbox.as_str()])?.pop())
}

pub fn snapshots_of(db: &Connection, org: &OrgId, sandbox: &SandboxId) -> Result<Vec<Item>> {
    let condition = "source = ? AND org = ? AND kind = 'snapshot' AND state = 'ready' ORDER BY rowid";
    select(db, condition, [sandbox.as_str(), org.as_str()])
}

/// Lists a database's volume and backups, in whatever state, oldest first.
pub fn of_database(db: &Connection, database: &str) -> Result<Vec<Item>> {
    select(db, "record ->> 'database' = ? ORDER BY rowid", [database])
}

/// Lists the snapshots that have this name, or whose ids begin with this, newest first.
pub fn snapshots_called(db: &Connection, org: &OrgId, text: &str) -> Result<Vec<Item>> {
    let condition = "org = ?1 AND kind = 'snapshot' AND state = 'ready'
                     AND record ->> 'database' IS NULL
                     AND (record ->> 'label' = ?2 OR substr(id, 1, length(?2)) = ?2) ORDER BY rowid DESC";
    select(db, condition, [org.as_str(), text])
}

/// Lists the volumes whose names come after `name`, in the order of their names.
pub fn volumes_after(db: &Connection, org: &OrgId, name: &str) -> Result<Vec<Item>> {
    select(db, "org = ? AND kind = 'volume' AND state = 'ready' AND name > ? ORDER BY name", [org.as_str(), name])
}

pub fn templates(db: &Connection, org: &OrgId) -> Result<Vec<Item>> {
    select(db, "org = ? AND kind = 'template' AND state = 'ready'", [org.as_str()])
        .map(versions::by_name_and_newest_first)
}

/// Lists the ready versions that `NAME`, `NAME:TAG` or `NAME@DIGEST` stands for, the current one first.
pub fn ready_versions(db: &Connection, org: &OrgId, named: &str) -> Result<Vec<Item>> {
    // The first comparison lets SQLite use the partial index on names.
    versions(db, org, named, "state != 'deleting' AND state = 'ready'")
}

pub fn versions_being_deleted(db: &Connection, org: &OrgId, named: &str) -> Result<Vec<Item>> {
    versions(db, org, named, "state = 'deleting'")
}

fn versions(db: &Connection, org: &OrgId, named: &str, state: &str) -> Result<Vec<Item>> {
    let condition = format!("org = ? AND kind = 'template' AND name >= ?2 AND name < ?2 || '~' AND {state}");
    let prefix = format!("{}@", versions::name_in(named));
    let all = select(db, &condition, (org.as_str(), prefix))?;
    Ok(versions::meant_by(named, all))
}

/// Gives what each of these items, if it is ready, is on record as holding.
pub fn held_by_id(db: &Connection, ids: &[String]) -> Result<HashMap<String, ByteCount>> {
    let sql = "SELECT id, record ->> 'held' FROM kept WHERE id IN (SELECT value FROM json_each(?)) AND state = 'ready'";
    let held = rows(db, sql, [Json(ids)], |row| Ok((row.get(0)?, ByteCount(row.get::<_, i64>(1)? as u64))))?;
    Ok(held.into_iter().collect())
}

/// Gives what an organization or one `owner` in it keeps, as a quota counts it.
pub fn kept_mb(db: &Connection, org: &OrgId, owner: Option<&str>) -> Result<Mib> {
    let sql = "SELECT total(record ->> '$.space.size_mb') + total(record ->> 'held') / 1048576
               FROM kept WHERE org = ?1 AND state != 'deleting' AND record ->> 'is_copy' IS NULL
               AND (?2 IS NULL OR record ->> 'owner' = ?2)";
    let total: f64 = db.query_row(sql, (org.as_str(), owner), |row| row.get(0))?;
    Ok(Mib(total.ceil() as u64))
}

impl Allowance {
    /// Refuses `more` if it would pass the quota. `class` is given for a new item, and is `None` for one that grows.
    pub(crate) fn admit(&self, db: &Connection, org: &OrgId, class: Option<Class>, more: ByteCount) -> Result<()> {
        if let Some(class) = class.as_ref().map(wire_name) {
            let sql = "SELECT count(*) FROM kept WHERE org = ? AND kind = ? AND state != 'deleting'";
            let count: i64 = db.query_row(sql, (org.as_str(), &class), |row| row.get(0))?;
            if count >= limits::KEPT_PER_ORG as i64 {
                let why = format!("the organization has {} {class}s already: delete some", limits::KEPT_PER_ORG);
                return Err(Code::Conflict.with(why).into());
            }
        }
        self.of_org.admit(db, org, None, more)?;
        self.of_owner.admit(db, org, Some(&self.owner), more)
    }
}

impl StorageQuota {
    fn admit(self, db: &Connection, org: &OrgId, owner: Option<&str>, more: ByteCount) -> Result<()> {
        let Some(Mib(limit)) = self.limit else { return Ok(()) };
        let after = self.running.0 + kept_mb(db, org, owner)?.0 + more.0.div_ceil(1 << 20);
        if after > limit {
            let whose = owner.unwrap_or("the organization");
            let over = format!("{whose}'s quota of `storage_mb` is {limit}, and this would make it {after}");
            return Err(Code::QuotaExceeded.with(format!("{over}: delete something first")).into());
        }
        Ok(())
    }
}
