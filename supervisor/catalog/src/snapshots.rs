//! Saved guests in the catalogue: snapshots, and the state of hibernated sandboxes.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_chunks::Hold;
use mayfly_ledger::resource::{self, Resource};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::platform::Platform;
use mayfly_types::{ByteCount, Error, Keep, Kept, KeyId, Location, OrgId, Sandbox, SandboxId, Snapshot, Snapshots};
use serde_json::json;

use crate::catalogue::{self, Allowance, Class, Item, find, select};
use crate::{Catalog, Contents, Environment, Rule, attachments, kind, references};

impl Item {
    /// `source` is alive, so its time has not begun to run.
    pub fn snapshot(caller: &Caller, source: SandboxId, keep: Keep, now: Timestamp) -> Self {
        let mut item = Self::new(Class::Snapshot, &caller.org.id, &caller.key.id, caller.name(), now);
        item.term.rule = Rule::after(caller.org.retention.snapshot_seconds);
        item.term.since = None;
        item.keep(keep);
        Self { source: Some(source), ..item }
    }

    pub fn sleeper(org: &OrgId, key: &KeyId, sandbox: &Sandbox, now: Timestamp) -> Self {
        let mut item = Self::new(Class::Hibernated, org, key, sandbox.owner.clone(), now);
        item.term.rule = Rule::after(sandbox.keep_hibernated_seconds);
        Self { name: sandbox.id.to_string(), source: Some(sandbox.id.clone()), ..item }
    }

    /// `added` is what its files added to the store.
    pub fn with(self, contents: Contents, added: ByteCount) -> Self {
        Self { contents: Some(contents), added, held: added, ..self }
    }

    /// `here` is this host.
    pub fn describe_snapshot(&self, here: &Platform) -> Result<Snapshot, Error> {
        let contents = self.saved()?;
        Ok(Snapshot {
            id: self.id.clone(),
            name: self.label.clone(),
            sandbox_id: self.source.clone().unwrap_or(String::new().into()),
            template: contents.template.clone(),
            shape: contents.shape,
            size_bytes: self.added,
            held_bytes: self.billed(),
            created_at: self.created_at,
            last_used_at: self.used_at,
            owner: self.owner.clone(),
            expires_at: self.expires_at(),
            location: if self.remote.is_some() { Location::Remote } else { Location::Local },
            pause_ms: contents.pause_ms,
            synced: contents.synced,
            volumes: contents.mounts(),
            cannot_resume: contents.platform.obstacle(here),
        })
    }

    /// Its files must be held until this has committed.
    pub fn insert_saved(&self, db: &Connection) -> Result<()> {
        self.insert(db)?;
        let reference = Resource::new(kind::SAVED_STATE, &self.id);
        references::add(db, &self.org, self.holder(), reference, &self.saved()?.files())
    }
}

impl Catalog {
    pub fn insert_snapshot(
        &self,
        db: &Connection,
        act: &Act,
        allowance: Allowance,
        item: &mut Item,
        environment: &Environment,
    ) -> Result<()> {
        allowance.admit(db, &item.org, Some(Class::Snapshot), item.added)?;
        item.environment = Some(self.vault.seal(db, &item.id, environment)?);
        item.insert_saved(db)?;
        item.log(db, act, "created", json!({"sandbox": item.source, "size_bytes": item.added}))
    }

    /// Refuses ahead of the work what `insert_snapshot` would refuse whatever its size.
    pub async fn admit_snapshot(&self, org: &OrgId, allowance: Allowance) -> Result<(), Error> {
        self.require_durable("snapshots")?;
        self.require_disk()?;
        let org = org.clone();
        Ok(self.ledger.read(move |db| allowance.admit(db, &org, Some(Class::Snapshot), ByteCount(1))).await?)
    }

    /// Finds a saved guest, and holds its files on this host.
    pub async fn open_saved(self: &Arc<Self>, org: &OrgId, class: Class, name: &str) -> Result<(Item, Hold), Error> {
        let first = self.find(org, class, name).await?;
        let hold = self.store.hold(org);
        hold.pin(&first.saved()?.files());
        // Only what the ledger names after the pin is sure to be whole.
        let item = Some(self.find(org, class, name).await?).filter(|item| item.id == first.id);
        let item = item.ok_or_else(|| catalogue::absent(class, name))?;
        Ok((if item.remote.is_some() { self.recall(item).await? } else { item }, hold))
    }

    pub async fn environment(&self, item: &Item) -> Result<Environment, Error> {
        let (vault, Item { id, org, environment, .. }): (Vault, _) = (self.vault.clone(), item.clone());
        let open = move |db: &Connection| {
            find(db, &org, Class::Snapshot, &id)?;
            environment.map_or(Ok(Environment::default()), |sealed| vault.open(db, &id, &sealed))
        };
        Ok(self.ledger.read(open).await?)
    }

    pub fn touch(db: &Connection, id: &str, now: Timestamp) -> Result<()> {
        catalogue::amend(db, id, |item| item.used_at = now)
    }

    /// A sandbox's state, while it is hibernated.
    pub fn sleep_of(db: &Connection, sandbox: &SandboxId) -> Result<Option<Item>> {
        Ok(select(db, "source = ? AND kind = 'hibernated'", [sandbox.as_str()])?.pop())
    }

    /// Gives a sleeper's state the owner and expiry that its sandbox has now.
    pub fn follow(db: &Connection, sandbox: &Sandbox) -> Result<()> {
        Self::sleep_of(db, &sandbox.id)?.map_or(Ok(()), |mut item| {
            item.owner = sandbox.owner.clone();
            item.term.rule = Rule::after(sandbox.keep_hibernated_seconds);
            item.update(db)
        })
    }

    /// For a sandbox that has woken or ended. What its state occupies is retired.
    pub fn end_sleep(db: &Connection, sandbox: &SandboxId) -> Result<()> {
        let Some(item) = Self::sleep_of(db, sandbox)? else { return Ok(()) };
        let is_of_sleep = |resource: &Resource| [kind::SAVED_STATE, kind::REMOTE_OBJECT].contains(&&*resource.kind);
        resource::retire(db, sandbox.as_str(), is_of_sleep).and_then(|()| item.remove(db))
    }

    /// For the commit in which a sandbox ends. Gives what outlives it. Snapshots that are to be deleted become
    /// resources of the sandbox, and so are on its receipt.
    pub fn outlive(db: &Connection, act: &Act, sandbox: &SandboxId, snapshots: Snapshots) -> Result<Vec<Kept>> {
        Self::end_sleep(db, sandbox)?;
        let mut kept = Vec::new();
        for mut item in Self::snapshots_of(db, &act.org, sandbox)? {
            if snapshots == Snapshots::Delete {
                resource::hand_over(db, &item.id, sandbox.as_str())?;
                item.remove(db)?;
                item.log(db, act, "deleted", json!({"reason": "with_sandbox"}))?;
            } else {
                item.term.since = item.term.since.or(Some(act.at));
                item.update(db)?;
                kept.push(item);
            }
        }
        kept.extend(attachments::as_if_detached(db, sandbox, act.at)?);
        let line = |item: Item| Kept {
            kind: mayfly_types::wire_name(&item.class),
            expires_at: item.expires_at(),
            name: item.name,
        };
        Ok(kept.into_iter().map(line).collect())
    }

    pub fn snapshots_of(db: &Connection, org: &OrgId, sandbox: &SandboxId) -> Result<Vec<Item>> {
        let condition = "source = ? AND org = ? AND kind = 'snapshot' AND state = 'ready' ORDER BY rowid";
        select(db, condition, [sandbox.as_str(), org.as_str()])
    }
}
