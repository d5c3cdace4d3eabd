//! The catalogue: a row for each thing that is kept.

use jiff::Timestamp;
use mayfly_ledger::vault::Sealed;
use mayfly_ledger::{Connection, Json, Result, change, rows};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Error, Keep, KeyId, Mib, OrgId, SandboxId, limits, new_id, wire_name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::term::{Rule, Term};
use crate::tier::Remote;
use crate::{Blueprint, Catalog, Contents};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Snapshot,
    Hibernated,
    Volume,
    Template,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Making,
    Ready,
    Deleting,
}

/// What a volume has that a saved guest does not.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Space {
    pub size_mb: Mib,
    /// What its filesystem is known to have been grown to.
    pub formatted_mb: Mib,
    /// How many times a machine has been let write to it.
    pub writes: u64,
    pub attached_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Item {
    pub id: String,
    pub org: OrgId,
    pub class: Class,
    /// What users call it: a snapshot's id, a sleeper's sandbox, a volume's name, a template's version.
    pub name: String,
    /// A snapshot's other name, which need not be its own.
    pub label: Option<String>,
    pub source: Option<SandboxId>,
    pub state: State,
    pub owner: String,
    pub key: KeyId,
    pub created_at: Timestamp,
    pub used_at: Timestamp,
    pub(crate) term: Term,
    pub added: ByteCount,
    /// What it holds on the host, or held before it left. The quota counts this.
    pub held: ByteCount,
    pub contents: Option<Contents>,
    pub(crate) blueprint: Option<Blueprint>,
    /// A snapshot's `Environment`, under a key of its own.
    pub(crate) environment: Option<Sealed>,
    pub(crate) remote: Option<Remote>,
    pub(crate) space: Space,
}

/// An organization's `storage_mb`, and how much of it running sandboxes have.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    pub quota: Option<Mib>,
    pub running: Mib,
}

impl Space {
    /// A volume may have grown between the reading of its record and the copying of its file.
    pub fn cover(&mut self, file: &std::fs::Metadata) {
        self.size_mb = self.size_mb.max(Mib(file.len().div_ceil(1 << 20)));
    }
}

impl Item {
    /// It never expires, and its name is its id.
    pub(crate) fn new(class: Class, org: &OrgId, key: &KeyId, owner: String, now: Timestamp) -> Self {
        let id = new_id(match class {
            Class::Snapshot => "snap",
            Class::Hibernated => "sleep",
            Class::Volume => "vol",
            Class::Template => "tpl",
        });
        Self {
            name: id.clone(),
            id,
            org: org.clone(),
            class,
            label: None,
            source: None,
            state: State::Ready,
            owner,
            key: key.clone(),
            created_at: now,
            used_at: now,
            term: Term { rule: Rule::Never, since: Some(now), warned_of: None },
            added: ByteCount(0),
            held: ByteCount(0),
            contents: None,
            blueprint: None,
            environment: None,
            remote: None,
            space: Space::default(),
        }
    }

    pub(crate) fn keep(&mut self, keep: Keep) {
        self.owner = keep.owner.unwrap_or(std::mem::take(&mut self.owner));
        self.term.rule = keep.expires_at.map_or(self.term.rule, Rule::at);
        if let Some(blueprint) = self.blueprint.as_mut().filter(|_| keep.expires_at.is_some()) {
            blueprint.retirement = crate::templates::Retirement::Spares;
        }
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.term.expires_at()
    }

    /// What it occupies where it is.
    pub fn billed(&self) -> ByteCount {
        self.remote.as_ref().map_or(self.held, |remote| remote.bytes)
    }

    pub fn remote_url(&self) -> Option<String> {
        self.remote.as_ref().map(|remote| remote.url.clone())
    }

    /// For a snapshot or a sleeper.
    pub fn saved(&self) -> Result<&Contents, Error> {
        self.contents.as_ref().ok_or_else(|| Error::internal(format!("{} holds no saved guest", self.name)))
    }

    /// Those of the store that it needs.
    pub(crate) fn files(&self) -> Vec<mayfly_chunks::Digest> {
        self.contents.iter().flat_map(Contents::files).chain(self.blueprint.iter().flat_map(Blueprint::files)).collect()
    }

    /// Whose resources it has.
    pub(crate) fn holder(&self) -> &str {
        if self.class == Class::Hibernated { &self.name } else { &self.id }
    }

    /// Records the event `CLASS.what`, with its owner and expiry.
    pub(crate) fn log(&self, db: &Connection, act: &Act, what: &str, mut detail: Value) -> Result<()> {
        let class = if self.class == Class::Hibernated { "sandbox".into() } else { wire_name(&self.class) };
        detail["owner"] = json!(self.owner);
        detail["expires_at"] = json!(self.expires_at());
        act.record_in(db, &self.org, &format!("{class}.{what}"), &self.name, detail)
    }

    pub(crate) fn insert(&self, db: &Connection) -> Result<()> {
        if find_any(db, &self.org, self.class, &self.name)?.is_some_and(|other| other.state != State::Deleting) {
            return Err(Code::Conflict
                .with(format!("there is a {} {:?} already", wire_name(&self.class), self.name))
                .into());
        }
        let class = wire_name(&self.class);
        let source = self.source.as_ref().map(SandboxId::as_str);
        let row = (&self.id, self.org.as_str(), class, &self.name, source, wire_name(&self.state), Json(self));
        change(db, "INSERT INTO kept VALUES (?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }

    pub(crate) fn update(&self, db: &Connection) -> Result<()> {
        let sql = "UPDATE kept SET state = ?, record = ? WHERE id = ?";
        change(db, sql, (wire_name(&self.state), Json(self), &self.id)).map(drop)
    }

    pub(crate) fn remove(&self, db: &Connection) -> Result<()> {
        mayfly_ledger::vault::Vault::destroy_key(db, &self.id)?;
        change(db, "DELETE FROM kept WHERE id = ?", [&self.id]).map(drop)
    }
}

pub(crate) fn select(db: &Connection, condition: &str, parameters: impl rusqlite::Params) -> Result<Vec<Item>> {
    let sql = format!("SELECT record FROM kept WHERE {condition}");
    rows(db, &sql, parameters, |row| Ok(row.get::<_, Json<Item>>(0)?.0))
}

pub(crate) fn by_id(db: &Connection, id: &str) -> Result<Option<Item>> {
    Ok(select(db, "id = ?", [id])?.pop())
}

/// Changes the item, if it is still there.
pub(crate) fn amend(db: &Connection, id: &str, change: impl FnOnce(&mut Item)) -> Result<()> {
    by_id(db, id)?.map_or(Ok(()), |mut item| {
        change(&mut item);
        item.update(db)
    })
}

fn find_any(db: &Connection, org: &OrgId, class: Class, name: &str) -> Result<Option<Item>> {
    let condition = "org = ? AND kind = ? AND name = ? AND state != 'deleting'";
    Ok(select(db, condition, (org.as_str(), wire_name(&class), name))?.pop())
}

pub(crate) fn absent(class: Class, name: &str) -> Error {
    Code::NotFound.with(format!("there is no {} {:?}", wire_name(&class), format!("{name:.128}")))
}

/// Another organization's is no different from none.
pub(crate) fn find(db: &Connection, org: &OrgId, class: Class, name: &str) -> Result<Item> {
    let item = find_any(db, org, class, name)?.filter(|item| item.state == State::Ready);
    Ok(item.ok_or_else(|| absent(class, name))?)
}

impl Allowance {
    /// Refuses `more` if it would pass the quota. `class` is for something new, rather than something that grows.
    pub(crate) fn admit(self, db: &Connection, org: &OrgId, class: Option<Class>, more: ByteCount) -> Result<()> {
        if let Some(class) = class.as_ref().map(wire_name) {
            let sql = "SELECT count(*) FROM kept WHERE org = ? AND kind = ? AND state != 'deleting'";
            if db.query_row(sql, (org.as_str(), &class), |row| row.get::<_, i64>(0))? >= limits::KEPT_PER_ORG as i64 {
                let why = format!("the organization has {} {class}s already: delete some", limits::KEPT_PER_ORG);
                return Err(Code::Conflict.with(why).into());
            }
        }
        let Some(Mib(quota)) = self.quota else { return Ok(()) };
        match self.running.0 + Catalog::kept_mb(db, org)?.0 + more.0.div_ceil(1 << 20) {
            after if after > quota => {
                let over =
                    format!("the organization's quota of `storage_mb` is {quota}, and this would make it {after}");
                Err(Code::QuotaExceeded.with(format!("{over}: delete something first")).into())
            }
            _ => Ok(()),
        }
    }
}

impl Catalog {
    /// What an organization keeps, as its quota counts it.
    pub fn kept_mb(db: &Connection, org: &OrgId) -> Result<Mib> {
        let sql = "SELECT total(record ->> '$.space.size_mb') + total(record ->> 'held') / 1048576
                   FROM kept WHERE org = ? AND state != 'deleting'";
        Ok(Mib(db.query_row(sql, [org.as_str()], |row| row.get::<_, f64>(0))?.ceil() as u64))
    }

    pub async fn find(&self, org: &OrgId, class: Class, name: &str) -> Result<Item, Error> {
        let org = org.clone();
        let name = name.to_owned();
        let data = self.config.data_dir.clone();
        Ok(self.ledger.read(move |db| Ok(crate::volumes::measured(&data, find(db, &org, class, &name)?))).await?)
    }

    pub async fn change_keep(&self, caller: &Caller, class: Class, name: String, keep: Keep) -> Result<Item, Error> {
        let act = Act::by(caller, self.now());
        keep.validate(act.at)?;
        let change = move |db: &Connection| {
            let mut item = find(db, &act.org, class, &name)?;
            item.keep(keep);
            item.update(db)?;
            item.log(db, &act, "changed", json!({})).map(|()| item)
        };
        Ok(self.ledger.write("kept", change).await?)
    }

    /// All that is kept, by one organization or by any, oldest first. `held` is up to date for volumes too.
    pub async fn items(&self, org: Option<OrgId>) -> Result<Vec<Item>, Error> {
        let org = org.map(|org| org.to_string());
        let data = self.config.data_dir.clone();
        let read = move |db: &Connection| {
            let items = select(db, "state = 'ready' AND coalesce(org = ?, 1) ORDER BY rowid", [org])?;
            Ok(items.into_iter().map(|item| crate::volumes::measured(&data, item)).collect())
        };
        Ok(self.ledger.read(read).await?)
    }
}
