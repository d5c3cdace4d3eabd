//! Saved guests in the catalogue: snapshots, and the state of hibernated sandboxes.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_chunks::Hold;
use mayfly_ledger::resource::{self, Resource};
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Error, Kept, OrgId, Reference, Sandbox, SandboxId, Snapshots, complete_id};
use serde_json::json;

use crate::db::items::{self, find};
use crate::db::references;
use crate::model::contents::Environment;
use crate::model::item::{Allowance, Class, Item, not_found};
use crate::model::kind;
use crate::model::term::Rule;
use crate::service::attachments;
use crate::service::catalog::Catalog;
use crate::service::tier::is_pack_or_loan;

impl Item {
    /// Inserts a saved guest. Its files must be held until this has committed.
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

    /// Gives the id of the snapshot that a name or the start of an id stands for, or the text itself if there is none.
    ///
    /// Of several with one name it takes the caller's own, and then the newest.
    pub async fn snapshot_id(&self, caller: &Caller, text: &str) -> Result<String, Error> {
        let reference = Reference::of_snapshot(text);
        if reference == Reference::Id {
            return Ok(text.into());
        }
        let org = caller.org.id.clone();
        let called = text.to_owned();
        let mut found = self.ledger.read(move |db| items::snapshots_called(db, &org, &called)).await?;
        found.retain(|item| item.is_visible_to(caller));
        if reference == Reference::Prefix {
            return complete_id(text, found.into_iter().map(|item| item.id));
        }
        found.retain(|item| item.label.as_deref() == Some(text));
        let chosen = found.iter().find(|item| item.owner == caller.name()).or(found.first());
        Ok(chosen.map_or(text, |item| &item.id).into())
    }

    /// Refuses a name that one of the organization's snapshots has.
    pub fn require_unused_snapshot_name(db: &Connection, org: &OrgId, name: &str) -> Result<()> {
        if items::snapshots_called(db, org, name)?.iter().any(|item| item.label.as_deref() == Some(name)) {
            return Err(Code::Conflict.with(format!("there is a snapshot {name:?} already")).into());
        }
        Ok(())
    }

    /// Keeps a developer from a name that somebody else's snapshot has, since the newest of a name is the one it means.
    pub fn require_snapshot_name_free_for(db: &Connection, caller: &Caller, name: &str) -> Result<()> {
        let is_anothers = |item: &Item| item.label.as_deref() == Some(name) && !caller.may_own(&item.owner);
        if items::snapshots_called(db, &caller.org.id, name)?.iter().any(is_anothers) {
            return Err(Code::Conflict.with(format!("somebody else has a snapshot {name:?} already")).into());
        }
        Ok(())
    }

    /// Refuses ahead of the work what `insert_snapshot` would refuse whatever its size.
    pub async fn admit_snapshot(&self, org: &OrgId, allowance: Allowance) -> Result<(), Error> {
        self.require_durable("snapshots")?;
        self.disk.require_any_room()?;
        let org = org.clone();
        Ok(self.ledger.read(move |db| allowance.admit(db, &org, Some(Class::Snapshot), ByteCount(1))).await?)
    }

    /// Finds a saved guest, and holds its files on this host.
    pub async fn open_saved(self: &Arc<Self>, org: &OrgId, class: Class, name: &str) -> Result<(Item, Hold), Error> {
        let (mut item, hold) = self.pin_saved(org, class, name).await?;
        if item.remote.is_some() {
            item = self.recall(item).await?;
        }
        Ok((item, hold))
    }

    /// Finds a saved guest, and holds those of its files that are on this host or will be.
    pub(super) async fn pin_saved(&self, org: &OrgId, class: Class, name: &str) -> Result<(Item, Hold), Error> {
        let first = self.find(org, class, name).await?;
        let hold = self.store.hold(org);
        hold.pin(&first.saved()?.files());
        // Only what the ledger names after the pin is sure to be whole.
        let item = self.find(org, class, name).await?;
        if item.id != first.id {
            return Err(not_found(class, name));
        }
        Ok((item, hold))
    }

    pub async fn environment(&self, item: &Item) -> Result<Environment, Error> {
        let vault = self.vault.clone();
        let Item { id, org, environment, .. } = item.clone();
        let open = move |db: &Connection| {
            find(db, &org, Class::Snapshot, &id)?;
            environment.map_or(Ok(Environment::default()), |sealed| vault.open(db, &id, &sealed))
        };
        Ok(self.ledger.read(open).await?)
    }

    pub fn touch(db: &Connection, id: &str, now: Timestamp) -> Result<()> {
        items::amend(db, id, |item| item.used_at = now)
    }

    /// Finds a sandbox's saved state, while it is hibernated.
    pub fn hibernated_state_of(db: &Connection, sandbox: &SandboxId) -> Result<Option<Item>> {
        items::hibernated_state_of(db, sandbox)
    }

    /// Gives a hibernated sandbox's saved state the owner and expiry that the sandbox has now.
    pub fn follow(db: &Connection, sandbox: &Sandbox) -> Result<()> {
        let Some(mut item) = items::hibernated_state_of(db, &sandbox.id)? else { return Ok(()) };
        item.owner = sandbox.owner.clone();
        item.term.rule = Rule::after(sandbox.keep_hibernated_seconds);
        item.update(db)
    }

    /// Removes the saved state of a sandbox that has woken or ended, and retires what that occupies.
    pub fn end_hibernation(db: &Connection, sandbox: &SandboxId) -> Result<()> {
        let Some(item) = items::hibernated_state_of(db, sandbox)? else { return Ok(()) };
        let needs_pack = references::is_fetching(db, sandbox.as_str())?;
        let is_saved_state = |resource: &Resource| {
            if is_pack_or_loan(resource) {
                return !needs_pack;
            }
            [kind::SAVED_STATE, kind::SHARED_STATE].contains(&resource.kind.as_str())
        };
        resource::retire(db, sandbox.as_str(), is_saved_state)?;
        item.remove(db)
    }

    /// Lists what outlives a sandbox, in the commit that ends it.
    ///
    /// Snapshots that are to be deleted become resources of the sandbox, and so are on its receipt.
    pub fn outlive(db: &Connection, act: &Act, sandbox: &SandboxId, snapshots: Snapshots) -> Result<Vec<Kept>> {
        Self::end_hibernation(db, sandbox)?;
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
        items::snapshots_of(db, org, sandbox)
    }
}
