//! Making, checking and revoking API keys, of which only hashes are stored.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_types::{
    Code, CreateKey, Error, Key, KeyId, NewKey, OrgId, Result, Role, SandboxId, limits, new_secret, wire_name,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::db::{keys, orgs, people, shares};
use crate::model::caller::{Caller, Need};
use crate::service::events::Act;
use crate::service::idempotency::IdempotencyKey;
use crate::service::people::present;
use crate::service::tenancy::Tenancy;
use crate::service::{client, sandbox_keys};

/// The setting that has the id of the key that [`Tenancy::issue_admin_key`] made last.
const ISSUED_SETTING: &str = "issued_admin_key";
/// The name of a key whose hash is in the settings. Its row is never deleted, or the next start would admit it again.
const CONFIGURED_NAME: &str = "configured";

fn hash(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}

/// Checks a request, and makes its key without recording it.
fn mint(act: &Act, org: OrgId, request: CreateKey, sandbox: Option<SandboxId>) -> Result<NewKey> {
    let name = request.name.unwrap_or_default();
    limits::text("name", &name, limits::NAME_BYTES)?;
    limits::seconds("expires_in_seconds", request.expires_in_seconds)?;
    let record = Key {
        id: KeyId::generate(),
        org,
        name,
        role: request.role.unwrap_or(Role::Member),
        person: request.person,
        sandbox,
        created_at: act.at,
        expires_at: request.expires_in_seconds.map(|seconds| act.at + Duration::from_secs(seconds)),
        revoked_at: None,
    };
    Ok(NewKey { record, key: new_secret() })
}

/// Records a key and its event, unless its sandbox or organization has too many.
fn add(db: &Connection, act: &Act, key: &Key, hash: [u8; 32]) -> mayfly_ledger::Result<()> {
    let limit = if key.sandbox.is_some() { limits::KEYS_PER_SANDBOX } else { limits::KEYS_PER_ORG };
    if keys::count_valid(db, &key.org, key.sandbox.as_ref(), act.at)? >= limit {
        let scope = if key.sandbox.is_some() { "sandbox" } else { "organization" };
        return Err(Code::Conflict.with(format!("the {scope} has {limit} keys already: revoke some")).into());
    }
    if let Some(person) = key.person.as_ref().filter(|_| key.sandbox.is_none()) {
        let held = keys::valid_of_person(db, &key.org, person, act.at)?;
        let count = held.iter().filter(|key| key.sandbox.is_none()).count();
        if count >= limits::KEYS_PER_PERSON {
            return Err(Code::Conflict.with(format!("{person} has {count} keys already: revoke some")).into());
        }
    }
    keys::insert(db, key, hash)?;
    let detail = json!({"name": key.name, "role": key.role, "person": key.person, "sandbox": key.sandbox});
    act.record_in(db, &key.org, "key.created", key.id.as_str(), detail)
}

/// Makes and records a key of the organization, or of the person that the request names.
pub(super) fn create(db: &Connection, act: &Act, org: OrgId, mut request: CreateKey) -> mayfly_ledger::Result<NewKey> {
    if let Some(name) = &request.person {
        let person = present(db, &org, name)?;
        if *request.role.get_or_insert(person.role) > person.role {
            let role = wire_name(&person.role);
            return Err(Code::Forbidden
                .with(format!("{} is a {role}, and their key cannot be more", person.name))
                .into());
        }
        request.person = Some(person.name);
    }
    let new = mint(act, org, request, None)?;
    add(db, act, &new.record, hash(&new.key))?;
    Ok(new)
}

/// Gives the one person whose keys a caller may manage, or `None` for an admin, who manages them all.
fn only_person(caller: &Caller) -> Result<Option<String>> {
    match caller.require(Need::Administer) {
        Ok(()) => Ok(None),
        Err(refusal) => caller.key.person.clone().map(Some).ok_or(refusal),
    }
}

/// Holds a person's request for a key of their own to the role and the life of the key that asks.
fn limit_to(asking: &Key, request: &mut CreateKey, now: Timestamp) -> Result<()> {
    let is_anothers = request.person.as_ref().is_some_and(|name| Some(name) != asking.person.as_ref());
    if is_anothers || *request.role.get_or_insert(asking.role) > asking.role {
        return Err(Code::Forbidden.with("only an admin makes a key for another person, or with a higher role"));
    }
    request.person = asking.person.clone();
    if let Some(end) = asking.expires_at {
        let left = end.duration_since(now).as_secs().max(0).unsigned_abs();
        if left == 0 || *request.expires_in_seconds.get_or_insert(left) > left {
            return Err(Code::Forbidden.with(format!("the key cannot outlive yours, which expires at {end:.0}")));
        }
    }
    Ok(())
}

fn caller_of(db: &Connection, key: Key) -> mayfly_ledger::Result<Option<Caller>> {
    let Some(org) = orgs::find(db, key.org.as_str())? else { return Ok(None) };
    let person = match &key.person {
        Some(name) => people::find(db, &org.id, name)?,
        None => None,
    };
    let mut caller = Caller::new(org, key, person);
    if caller.is_developer() {
        caller.shared = shares::with_person(db, &caller.org.id, &caller.name())?.into();
    }
    Ok(Some(caller))
}

/// Revokes the key that [`Tenancy::issue_admin_key`] made last, and gives its id if there is one.
fn revoke_issued(db: &Connection, act: &Act) -> mayfly_ledger::Result<Option<KeyId>> {
    let Some(id) = mayfly_ledger::setting(db, ISSUED_SETTING)? else { return Ok(None) };
    let Some(operator) = orgs::operator(db)? else { return Ok(None) };
    if keys::revoke(db, &id, act.at)? {
        act.record_in(db, &operator.id, "key.revoked", &id, json!({}))?;
    }
    Ok(Some(id.into()))
}

impl Tenancy {
    /// Makes an admin's key for the organization that operates the host, without recording it.
    async fn mint_admin(&self, act: &Act, name: &str) -> Result<NewKey> {
        let org = self.operator_org(act.at).await?;
        let request = CreateKey { name: Some(name.into()), role: Some(Role::Admin), ..CreateKey::default() };
        mint(act, org.id, request, None)
    }

    /// Records a configured admin key, unless it is known. So one that has been revoked stays revoked.
    /// `replace` is called first if it is new, and tells whether to revoke the key that `issue_admin_key` last made.
    pub async fn admit_admin_key(&self, hash: [u8; 32], replace: impl FnOnce() -> Result<bool>) -> Result<()> {
        let known = self.ledger.read(move |db| keys::by_hash(db, hash)).await?;
        if known.is_some() {
            return Ok(());
        }
        let act = Act::by_supervisor(OrgId::system(), self.now());
        let new = self.mint_admin(&act, CONFIGURED_NAME).await?;
        let replaces_issued = replace()?;
        let admit = move |db: &Connection| {
            if replaces_issued {
                revoke_issued(db, &act)?;
            }
            add(db, &act, &new.record, hash)
        };
        Ok(self.ledger.write_even_if_full("key", admit).await?)
    }

    /// Whether the host has a valid operator's key. It has none at the first start, or once the last has been revoked
    /// or has expired.
    pub async fn has_admin_key(&self) -> Result<bool> {
        let Some(org) = self.ledger.read(orgs::operator).await? else { return Ok(false) };
        let now = self.now();
        let is_valid =
            |key: &Key| key.role == Role::Admin && key.revoked_at.is_none() && key.expires_at.is_none_or(|at| at > now);
        let all = self.ledger.read(move |db| keys::of_org(db, &org.id, None, None, usize::MAX)).await?;
        // A person's key ends with that person's role, so it does not count.
        Ok(all.iter().any(|key| key.person.is_none() && is_valid(key)))
    }

    /// Makes an operator's key, and revokes the last that was made this way. `deliver` stores the secret before it is
    /// recorded, so that no crash leaves a key that nobody has.
    pub async fn issue_admin_key(&self, name: &str, deliver: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let act = Act::by_supervisor(OrgId::system(), self.now());
        let new = self.mint_admin(&act, name).await?;
        deliver(&new.key)?;
        let issue = move |db: &Connection| {
            let replaced = revoke_issued(db, &act)?;
            mayfly_ledger::set_setting(db, ISSUED_SETTING, new.record.id.as_str())?;
            add(db, &act, &new.record, hash(&new.key))?;
            Ok(replaced)
        };
        if let Some(replaced) = self.ledger.write_even_if_full("key", issue).await? {
            self.revocations.announce(replaced);
        }
        Ok(())
    }

    /// Finds the caller that an API key stands for, if the key is valid.
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let hash = hash(secret);
        self.valid_caller(move |db| keys::by_hash(db, hash)).await
    }

    /// Finds the caller that has the key `id`, if that is still valid. It is for what a key has authorized earlier.
    pub async fn caller(&self, id: KeyId) -> Result<Caller> {
        self.valid_caller(move |db| keys::by_id(db, id.as_str())).await
    }

    /// Checks a key that is not making the present request, and so has no part in its connection.
    pub async fn check_other_key(&self, id: KeyId) -> Result<Caller> {
        self.check_key(move |db| keys::by_id(db, id.as_str())).await
    }

    async fn valid_caller(
        &self,
        find_key: impl FnOnce(&Connection) -> mayfly_ledger::Result<Option<Key>> + Send + 'static,
    ) -> Result<Caller> {
        let caller = self.check_key(find_key).await?;
        client::admit_caller(&caller)?;
        Ok(caller)
    }

    async fn check_key(
        &self,
        find_key: impl FnOnce(&Connection) -> mayfly_ledger::Result<Option<Key>> + Send + 'static,
    ) -> Result<Caller> {
        let find = move |db: &Connection| {
            let Some(key) = find_key(db)? else { return Ok(None) };
            caller_of(db, key)
        };
        let why = match self.ledger.read(find).await? {
            None => "is unknown, or its sandbox has been destroyed",
            Some(caller) if caller.person.as_ref().is_some_and(|person| person.removed_at.is_some()) => {
                "belongs to a person who has been removed"
            }
            Some(caller) if caller.key.revoked_at.is_some() => "has been revoked",
            Some(caller) if caller.key.expires_at.is_some_and(|at| at <= self.now()) => "has expired",
            Some(caller) => return Ok(caller),
        };
        Err(Code::Unauthorized.with(format!("the API key {why}")))
    }

    /// Completes when a key that was valid a moment ago is revoked or expires, with the error for its holder.
    pub fn key_ended(&self, key: &Key) -> impl Future<Output = Error> + Send + use<> {
        self.revocations.key_ended(key, self.clock.clone())
    }

    /// Lists one page of an organization's keys, oldest first. Anybody but an admin gets only their own.
    pub async fn keys(
        &self,
        caller: &Caller,
        org: &OrgId,
        after: Option<String>,
        limit: Option<u64>,
    ) -> Result<Vec<Key>> {
        let person = only_person(caller)?;
        let most = limits::page(limit)?;
        let owner = org.clone();
        let read = move |db: &Connection| {
            let Some(id) = after else { return keys::of_org(db, &owner, person.as_deref(), None, most) };
            let last = keys::by_id(db, &id)?.filter(|key| key.org == owner);
            let last = last.ok_or_else(|| Code::NotFound.with(format!("`after` names no key: {id:.128}")))?;
            keys::of_org(db, &owner, person.as_deref(), Some(&last), most)
        };
        Ok(self.ledger.read_for(org, read).await?)
    }

    /// Deletes up to `most` keys that died before `cutoff` or are past their organization's limit, and tells whether there
    /// were any.
    pub fn expire_dead_keys(
        db: &Connection,
        cutoff: Timestamp,
        now: Timestamp,
        most: u32,
    ) -> mayfly_ledger::Result<bool> {
        keys::expire(db, cutoff, now, limits::DEAD_KEYS_PER_ORG, CONFIGURED_NAME, most)
    }

    pub async fn create_key(
        &self,
        caller: &Caller,
        mut request: CreateKey,
        idempotency_key: IdempotencyKey,
    ) -> Result<NewKey> {
        let org = self.org_for(caller, request.org.clone()).await?;
        let act = Act::by(caller, self.now());
        if only_person(caller)?.is_some() {
            limit_to(&caller.key, &mut request, act.at)?;
        }
        let save = move |db: &Connection| idempotency_key.remember(db, create(db, &act, org.id, request)?);
        Ok(self.ledger.write("key", save).await?)
    }

    /// Makes a key that is one of a sandbox's resources, in the caller's transaction.
    pub fn create_sandbox_key(
        db: &Connection,
        caller: &Caller,
        act: &Act,
        sandbox: &SandboxId,
        mut request: CreateKey,
    ) -> mayfly_ledger::Result<NewKey> {
        if request.role == Some(Role::Admin) || request.org.is_some() || request.person.is_some() {
            return Err(
                Error::invalid("a sandbox's key takes no `org` or `person`, and its `role` cannot be admin").into()
            );
        }
        // It ends with its maker's place in the organization.
        request.person = caller.key.person.clone();
        if request.role == Some(Role::Developer) {
            request.role = Some(Role::Member);
        }
        let new = mint(act, act.org.clone(), request, Some(sandbox.clone()))?;
        let planned = Resource::new(sandbox_keys::KIND, new.record.id.as_str());
        resource::record(db, &act.org, sandbox.as_str(), &[planned])?;
        add(db, act, &new.record, hash(&new.key))?;
        Ok(new)
    }

    /// Revokes a key of the caller's own, of an admin's organization, or any for an operator. It is safe to repeat.
    pub async fn revoke_key(&self, caller: &Caller, id: String) -> Result<Key> {
        let act = Act::by(caller, self.now());
        let is_operator = caller.require(Need::Operate).is_ok();
        let person = only_person(caller)?;
        let own_role = caller.key.role;
        let highest_role = caller.person.as_ref().map_or(Role::Admin, |person| person.role);
        let revoke = move |db: &Connection| {
            let found = keys::by_id(db, &id)?.filter(|key| is_operator || key.org == act.org);
            let found = found.filter(|key| person.is_none() || key.person == person);
            let mut key = found.ok_or_else(|| Code::NotFound.with(format!("there is no key {id:?}")))?;
            if key.role.min(highest_role) > own_role {
                return Err(Code::Forbidden.with("a key cannot revoke one that has a higher role").into());
            }
            if keys::revoke(db, &id, act.at)? {
                key.revoked_at = Some(act.at);
                act.record_in(db, &key.org, "key.revoked", &id, json!({}))?;
            }
            Ok(key)
        };
        let ledger = self.ledger.clone();
        let revocations = self.revocations.clone();
        // A revocation that commits must be announced, even if its client has left.
        mayfly_util::detached(async move {
            let key = ledger.write_even_if_full("revocation", revoke).await?;
            revocations.announce(key.id.clone());
            Ok(key)
        })
        .await
    }
}
