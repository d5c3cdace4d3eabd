//! Organizations and their quotas.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_types::{Code, CreateOrg, Error, Org, OrgId, Quota, Result, Retention, Visibility, limits};
use serde_json::json;

use crate::events::Act;
use crate::{Caller, IdempotencyKey, Need, Tenancy};

const MAX_NAME_BYTES: usize = 63;

fn org(row: &rusqlite::Row<'_>) -> rusqlite::Result<Org> {
    Ok(Org {
        id: row.get::<_, String>("id")?.into(),
        name: row.get("name")?,
        operator: row.get("operator")?,
        quota: row.get::<_, Json<_>>("quota")?.0,
        retention: row.get::<_, Json<_>>("retention")?.0,
        previews: row.get::<_, Json<_>>("previews")?.0,
        created_at: row.get::<_, Time>("created_at")?.0,
    })
}

pub fn find(db: &Connection, name_or_id: &str) -> mayfly_ledger::Result<Option<Org>> {
    Ok(rows(db, "SELECT * FROM orgs WHERE id = ?1 OR name = ?1", [name_or_id], org)?.pop())
}

pub(crate) fn operator(db: &Connection) -> mayfly_ledger::Result<Option<Org>> {
    Ok(rows(db, "SELECT * FROM orgs WHERE operator", [], org)?.pop())
}

pub(crate) fn insert(
    db: &Connection,
    name: &str,
    operator: bool,
    quota: Quota,
    now: Timestamp,
) -> mayfly_ledger::Result<Org> {
    if name == OrgId::system().as_str() || find(db, name)?.is_some() {
        return Err(Code::Conflict.with(format!("the name {name:?} is taken")).into());
    }
    let id = OrgId::generate();
    change(
        db,
        "INSERT INTO orgs (id, name, operator, quota, created_at) VALUES (?, ?, ?, ?, ?)",
        (id.as_str(), name, operator, Json(quota), Time(now)),
    )?;
    Ok(Org {
        id,
        name: name.into(),
        operator,
        quota,
        retention: Retention::default(),
        previews: Visibility::default(),
        created_at: now,
    })
}

impl Tenancy {
    /// The organization that a request means: the caller's own, unless an operator names another.
    pub async fn org_for(&self, caller: &Caller, named: Option<String>) -> Result<Org> {
        let Some(name) = named.filter(|name| *name != caller.org.name && name != caller.org.id.as_str()) else {
            return Ok(caller.org.clone());
        };
        caller.require(Need::Operate)?;
        limits::text("org", &name, limits::NAME_BYTES)?;
        let absent = Code::NotFound.with(format!("there is no organization {name:?}"));
        self.ledger.read(move |db| find(db, &name)).await?.ok_or(absent)
    }

    pub async fn orgs(&self) -> Result<Vec<Org>> {
        Ok(self.ledger.read(|db| rows(db, "SELECT * FROM orgs ORDER BY name", [], org)).await?)
    }

    pub async fn create_org(
        &self,
        caller: &Caller,
        CreateOrg { name, quota }: CreateOrg,
        idempotency_key: IdempotencyKey,
    ) -> Result<Org> {
        limits::filled("name", &name, MAX_NAME_BYTES)?;
        if !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            return Err(Error::invalid("`name` may have only lower-case letters, digits and hyphens"));
        }
        let act = Act::by(caller, (self.clock)());
        let create = move |db: &Connection| {
            let org = insert(db, &name, false, quota, act.at)?;
            act.record_in(db, &org.id, "org.created", org.id.as_str(), json!({"name": name, "quota": quota}))?;
            idempotency_key.remember(db, org)
        };
        Ok(self.ledger.write("org", create).await?)
    }

    /// Sets one of an organization's columns, and records the event `org.COLUMN_changed`.
    async fn set(&self, caller: &Caller, name: String, column: &'static str, value: serde_json::Value) -> Result<Org> {
        let Org { id, .. } = self.org_for(caller, Some(name)).await?;
        let act = Act::by(caller, (self.clock)());
        let set = move |db: &Connection| {
            change(db, &format!("UPDATE orgs SET {column} = ? WHERE id = ?"), (Json(&value), id.as_str()))?;
            let detail = if value.is_object() { value } else { json!({column: value}) };
            act.record_in(db, &id, &format!("org.{column}_changed"), id.as_str(), detail)?;
            Ok(find(db, id.as_str())?.ok_or_else(|| Error::internal("the organization has gone"))?)
        };
        Ok(self.ledger.write(column, set).await?)
    }

    /// What it keeps already is not affected.
    pub async fn set_retention(&self, caller: &Caller, name: String, retention: Retention) -> Result<Org> {
        retention.validate()?;
        self.set(caller, name, "retention", json!(retention)).await
    }

    /// The sandboxes that it has already are not affected.
    pub async fn set_previews(&self, caller: &Caller, name: String, previews: Visibility) -> Result<Org> {
        self.set(caller, name, "previews", json!(previews)).await
    }

    /// What it holds already stays, even if that is now over the quota.
    pub async fn set_quota(&self, caller: &Caller, name: String, quota: Quota) -> Result<Org> {
        self.set(caller, name, "quota", json!(quota)).await
    }
}
