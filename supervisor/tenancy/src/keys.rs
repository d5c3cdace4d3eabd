//! API keys, of which only hashes are stored.

use std::time::Duration;

use async_trait::async_trait;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::{Connection, Json, Ledger, Time, change, rows};
use mayfly_types::{
    Code, CreateKey, Error, Key, KeyId, NewKey, OrgId, Quota, Result, Role, SandboxId, limits, new_secret,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::events::Act;
use crate::{Caller, IdempotencyKey, Need, Tenancy, orgs};

pub const KIND: &str = "api_key";
const ISSUED_SETTING: &str = "issued_admin_key";

fn hash(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}

fn key(row: &rusqlite::Row<'_>) -> rusqlite::Result<Key> {
    let time = |column| row.get::<_, Option<Time>>(column).map(|time| time.map(|Time(time)| time));
    Ok(Key {
        id: row.get::<_, String>("id")?.into(),
        org: row.get::<_, String>("org")?.into(),
        name: row.get("name")?,
        role: row.get::<_, Json<_>>("role")?.0,
        sandbox: row.get::<_, Option<String>>("sandbox")?.map(Into::into),
        created_at: row.get::<_, Time>("created_at")?.0,
        expires_at: time("expires_at")?,
        revoked_at: time("revoked_at")?,
    })
}

fn mint(act: &Act, org: OrgId, request: CreateKey, sandbox: Option<SandboxId>) -> Result<NewKey> {
    let name = request.name.unwrap_or_default();
    limits::text("name", &name, limits::NAME_BYTES)?;
    limits::seconds("expires_in_seconds", request.expires_in_seconds)?;
    let expires_at = request.expires_in_seconds.map(|seconds| act.at + Duration::from_secs(seconds));
    let id = KeyId::generate();
    let role = request.role.unwrap_or(Role::Member);
    let record = Key { id, org, name, role, sandbox, created_at: act.at, expires_at, revoked_at: None };
    Ok(NewKey { record, key: new_secret() })
}

fn insert(db: &Connection, act: &Act, new: &NewKey) -> mayfly_ledger::Result<()> {
    insert_hashed(db, act, &new.record, hash(&new.key))
}

fn insert_hashed(db: &Connection, act: &Act, record: &Key, hash: [u8; 32]) -> mayfly_ledger::Result<()> {
    let Key { id, org, name, role, sandbox, created_at, expires_at, .. } = record;
    let sandbox = sandbox.as_ref().map(SandboxId::as_str);
    let (limit, scope) =
        if sandbox.is_some() { (limits::KEYS_PER_SANDBOX, "sandbox") } else { (limits::KEYS_PER_ORG, "organization") };
    let live = "SELECT count(*) FROM keys WHERE org = ? AND sandbox IS ? AND revoked_at IS NULL AND coalesce(expires_at > ?, 1)";
    if db.query_row(live, (org.as_str(), sandbox, Time(act.at)), |row| row.get::<_, i64>(0))? >= limit as i64 {
        return Err(Code::Conflict.with(format!("the {scope} has {limit} keys already: revoke some")).into());
    }
    let sql =
        "INSERT INTO keys (id, org, name, role, sandbox, hash, created_at, expires_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    change(
        db,
        sql,
        (id.as_str(), org.as_str(), name, Json(role), sandbox, hash, Time(*created_at), expires_at.map(Time)),
    )?;
    act.record_in(db, org, "key.created", id.as_str(), json!({"name": name, "role": role, "sandbox": sandbox}))
}

fn revoke_issued(db: &Connection, act: &Act) -> mayfly_ledger::Result<()> {
    if let Some((last, org)) = mayfly_ledger::setting(db, ISSUED_SETTING)?.zip(orgs::operator(db)?)
        && change(db, "UPDATE keys SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", (Time(act.at), &last))?
    {
        act.record_in(db, &org.id, "key.revoked", &last, json!({}))?;
    }
    Ok(())
}

impl Tenancy {
    /// A key of the organization that operates the host, which is made too if this is the first.
    async fn mint_admin(&self, name: &str) -> Result<(Act, NewKey)> {
        let now = (self.clock)();
        let org = match self.ledger.read(orgs::operator).await? {
            Some(org) => org,
            None => {
                self.ledger.write("org", move |db| orgs::insert(db, "default", true, Quota::default(), now)).await?
            }
        };
        let act = Act::by_supervisor(OrgId::system(), now);
        let request = CreateKey { name: Some(name.into()), role: Some(Role::Admin), ..CreateKey::default() };
        mint(&act, org.id, request, None).map(|new| (act, new))
    }

    /// Records a configured admin key, unless it is known. So one that has been revoked stays revoked.
    /// `replace` is called first if it is new, and tells whether to revoke the key that `issue_admin_key` last made.
    pub async fn admit_admin_key(&self, hash: [u8; 32], replace: impl FnOnce() -> Result<bool>) -> Result<()> {
        if !self
            .ledger
            .read(move |db| rows(db, "SELECT 1 FROM keys WHERE hash = ?", [hash], |_| Ok(())))
            .await?
            .is_empty()
        {
            return Ok(());
        }
        let (act, new) = self.mint_admin("configured").await?;
        let replaces = replace()?;
        let admit = move |db: &Connection| {
            if replaces {
                revoke_issued(db, &act)?;
            }
            insert_hashed(db, &act, &new.record, hash)
        };
        Ok(self.ledger.write_even_if_full("key", admit).await?)
    }

    /// Not at the first start, nor after the last has been revoked or has expired.
    pub async fn has_admin_key(&self) -> Result<bool> {
        let Some(org) = self.ledger.read(orgs::operator).await? else { return Ok(false) };
        let now = (self.clock)();
        let is_valid =
            |key: &Key| key.role == Role::Admin && key.revoked_at.is_none() && key.expires_at.is_none_or(|at| at > now);
        Ok(self.keys(&org.id).await?.iter().any(is_valid))
    }

    /// Makes an operator's key, and revokes the last that was made this way. `deliver` stores the secret before it is
    /// recorded, so that no crash leaves a key that nobody has.
    pub async fn issue_admin_key(&self, name: &str, deliver: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let (act, new) = self.mint_admin(name).await?;
        deliver(&new.key)?;
        let issue = move |db: &Connection| {
            revoke_issued(db, &act)?;
            mayfly_ledger::set_setting(db, ISSUED_SETTING, new.record.id.as_str())?;
            insert(db, &act, &new)
        };
        Ok(self.ledger.write_even_if_full("key", issue).await?)
    }

    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        self.holder_of("SELECT * FROM keys WHERE hash = ?", hash(secret)).await
    }

    /// Whoever has this key, if it is still valid. For what a key has vouched for earlier.
    pub async fn caller(&self, id: KeyId) -> Result<Caller> {
        self.holder_of("SELECT * FROM keys WHERE id = ?", id.to_string()).await
    }

    async fn holder_of(&self, sql: &'static str, value: impl rusqlite::ToSql + Send + 'static) -> Result<Caller> {
        let find = move |db: &Connection| {
            let Some(key) = rows(db, sql, [value], key)?.pop() else { return Ok(None) };
            Ok(orgs::find(db, key.org.as_str())?.map(|org| Caller { org, key }))
        };
        let why = match self.ledger.read(find).await? {
            None => "is unknown, or its sandbox has been destroyed",
            Some(caller) if caller.key.revoked_at.is_some() => "has been revoked",
            Some(caller) if caller.key.expires_at.is_some_and(|at| at <= (self.clock)()) => "has expired",
            Some(caller) => return Ok(caller),
        };
        Err(Code::Unauthorized.with(format!("the API key {why}")))
    }

    pub async fn keys(&self, org: &OrgId) -> Result<Vec<Key>> {
        let org = org.to_string();
        Ok(self
            .ledger
            .read(move |db| rows(db, "SELECT * FROM keys WHERE org = ? ORDER BY created_at, id", [org], key))
            .await?)
    }

    pub async fn create_key(
        &self,
        caller: &Caller,
        request: CreateKey,
        idempotency_key: IdempotencyKey,
    ) -> Result<NewKey> {
        let org = self.org_for(caller, request.org.clone()).await?;
        let act = Act::by(caller, (self.clock)());
        let new = mint(&act, org.id, request, None)?;
        Ok(self
            .ledger
            .write("key", move |db| insert(db, &act, &new).and_then(|()| idempotency_key.remember(db, new)))
            .await?)
    }

    /// Makes a key that is one of a sandbox's resources, in the caller's transaction.
    pub fn create_sandbox_key(
        db: &Connection,
        act: &Act,
        sandbox: &SandboxId,
        request: CreateKey,
    ) -> mayfly_ledger::Result<NewKey> {
        if request.role == Some(Role::Admin) || request.org.is_some() {
            return Err(Error::invalid("a sandbox's key takes no `org`, and its `role` cannot be admin").into());
        }
        let new = mint(act, act.org.clone(), request, Some(sandbox.clone()))?;
        resource::record(db, &act.org, sandbox.as_str(), &[Resource::new(KIND, new.record.id.as_str())])?;
        insert(db, act, &new).map(|()| new)
    }

    /// Safe to repeat.
    pub async fn revoke_key(&self, caller: &Caller, id: String) -> Result<Key> {
        let act = Act::by(caller, (self.clock)());
        let any_org = caller.require(Need::Operate).is_ok();
        let revoke = move |db: &Connection| {
            let found = rows(db, "SELECT * FROM keys WHERE id = ?", [&id], key)?
                .pop()
                .filter(|key| any_org || key.org == act.org);
            let mut key = found.ok_or_else(|| Code::NotFound.with(format!("there is no key {id:?}")))?;
            if key.revoked_at.is_none() {
                key.revoked_at = Some(act.at);
                change(db, "UPDATE keys SET revoked_at = ? WHERE id = ?", (Time(act.at), &id))?;
                act.record_in(db, &key.org, "key.revoked", &id, json!({}))?;
            }
            Ok(key)
        };
        Ok(self.ledger.write_even_if_full("revocation", revoke).await?)
    }
}

/// The resource kind for keys that are minted for one sandbox. The table of keys is what holds them.
pub struct SandboxKeys(pub Ledger);

#[async_trait]
impl Kind for SandboxKeys {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let id = resource.name.clone();
        let delete = move |db: &Connection| change(db, "DELETE FROM keys WHERE id = ? AND sandbox IS NOT NULL", [id]);
        Ok(if self.0.write_even_if_full("sandbox_key", delete).await? { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let sql = "SELECT id FROM keys WHERE sandbox IS NOT NULL";
        Ok(self.0.read(|db| rows(db, sql, [], |row| Ok(Resource::new(KIND, row.get::<_, String>(0)?)))).await?)
    }
}
