//! Deleting snapshots, volumes and templates, on request or when they expire.
//!
//! Either way their resources go by the one release.

use std::sync::Arc;

use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Left};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, OrgId, Result};
use mayfly_util::{detached, lock};
use serde_json::json;

use crate::db::items::{self, by_id};
use crate::model::item::{Class, Item, PRIVATE_CACHE_PREFIX, State};
use crate::model::kind;

use crate::service::attachments;
use crate::service::catalog::Catalog;

/// Gives up on the packs of an item, which the bucket will not confirm gone.
fn abandon_packs(db: &Connection, act: &Act, id: &str) -> mayfly_ledger::Result<()> {
    for row in resource::open(db, id)? {
        if row.resource.kind == kind::REMOTE_OBJECT {
            resource::abandon(db, id, &row.resource, "abandoned", act.at)?;
            act.record(db, "resource.abandoned", id, json!({"name": row.resource.name}))?;
        }
    }
    Ok(())
}

impl Catalog {
    /// Returns once all that it occupied is confirmed gone. `abandon` gives up on its objects in the bucket.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, class: Class, name: &str, abandon: bool) -> Result<()> {
        if abandon {
            caller.require(Need::Administer)?;
        }
        // An item whose deletion has failed is found too, so that asking again tries again.
        let act = Act::by(caller, self.now());
        let name = name.to_owned();
        let org = act.org.clone();
        let look = move |db: &Connection| match items::find(db, &org, class, &name) {
            Ok(item) => Ok(item),
            Err(not_found) => items::find_being_deleted(db, &org, class, &name)?.ok_or(not_found),
        };
        let catalog = self.clone();
        let item = self.ledger.read(look).await?.seen_by(caller)?;
        if class == Class::Template {
            caller.require_owner(&item.owner, &item.name)?;
        }
        let id = item.id;
        detached(async move {
            let outcome = catalog.remove(&id, act.clone(), "requested", |_| true).await;
            if outcome.is_ok() || !abandon {
                return outcome;
            }
            let holder = id.clone();
            let actor = act.clone();
            let give_up = move |db: &Connection| abandon_packs(db, &actor, &holder);
            catalog.ledger.write_even_if_full("abandon", give_up).await?;
            catalog.remove(&id, act, "requested", |_| true).await
        })
        .await
    }

    /// Deletes an item, if `still` holds for it in the commit that marks it as being deleted.
    pub(super) async fn remove(
        self: &Arc<Self>,
        id: &str,
        act: Act,
        reason: &'static str,
        still: impl FnOnce(&Item) -> bool + Send + 'static,
    ) -> Result<()> {
        let _guard = self.locks.lock(id).await;
        let wanted = id.to_owned();
        let mark = move |db: &Connection| {
            let Some(mut item) = by_id(db, &wanted)?.filter(still) else { return Ok(false) };
            if item.state == State::Ready {
                attachments::require_detached(db, &item)?;
                item.state = State::Deleting;
                item.update(db)?;
                item.log(db, &act, "deleted", json!({"reason": reason}))?;
                if reason == "requested" {
                    Self::roll_back(db, &item)?;
                }
            }
            Ok(true)
        };
        if self.ledger.write_even_if_full("deleting", mark).await? { self.release(id).await } else { Ok(()) }
    }

    /// Releases the resources of an item that is not ready, and then removes it. The caller must hold its lock.
    pub(crate) async fn release(self: &Arc<Self>, id: &str) -> Result<()> {
        let holder = id.to_owned();
        let name = id.to_owned();
        let conclude = move |db: &Connection, _| {
            resource::forget(db, &holder)?;
            by_id(db, &holder)?.map_or(Ok(()), |item| item.remove(db))
        };
        if self.kinds().release_all(&self.ledger, id, || self.now(), conclude).await? == Left::Nothing {
            lock(&self.volume_promises).remove(id);
            return Ok(());
        }
        let survivors = self.ledger.read(move |db| resource::open(db, &name)).await?.into_iter();
        let causes: Vec<_> =
            survivors.map(|row| format!("{}: {}", row.resource.name, row.error.unwrap_or_default())).collect();
        Err(Code::Draining.with(format!("its deletion will be tried again: not gone: {}", causes.join("; "))))
    }

    /// Finishes what a crash or a failure left half made or half deleted.
    pub async fn release_unfinished(self: &Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for Item { id, .. } in self.ledger.read(items::unfinished).await? {
            let Some(_guard) = self.locks.try_lock(&id) else { continue };
            let again = id.clone();
            if self.ledger.read(move |db| by_id(db, &again)).await?.is_some_and(|item| item.state != State::Ready) {
                outcome = outcome.and(self.release(&id).await);
            }
        }
        outcome
    }

    /// Deletes the snapshots in the bucket, which nothing else would remove once this host has been erased.
    pub async fn delete_remote(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        let mut outcome = Ok(());
        let has_pack = |item: &Item| item.remote.as_ref().is_some_and(|remote| !remote.is_loan());
        for item in self.items(None).await?.iter().filter(|item| item.class == Class::Snapshot && has_pack(item)) {
            outcome = outcome.and(self.remove(&item.id, Act::by(caller, self.now()), "reset", |_| true).await);
        }
        outcome
    }
}

// The prebuilds of a directory hold uncommitted work, so they go once their last environment has ended.
impl Catalog {
    /// Lists what has to go of a template of which no sandbox is left: every version, and its layer cache.
    ///
    /// That is nothing unless the template is a prebuild of a directory. Nor is it while the current version has yet to
    /// be used, since an environment is then about to be made of it.
    pub async fn spent_prebuilds(&self, org: &OrgId, name: &str) -> Result<Vec<Item>> {
        let of_org = org.clone();
        let named = name.to_owned();
        let mut items = self.ledger.read(move |db| Self::versions(db, &of_org, &named)).await?;
        let Some(current) = items.first().filter(|current| current.is_private()) else { return Ok(Vec::new()) };
        if current.used_at <= current.built()?.built_at {
            return Ok(Vec::new());
        }
        match self.find(org, Class::Volume, &format!("{PRIVATE_CACHE_PREFIX}{name}")).await {
            Err(error) if error.code == Code::NotFound => {}
            cache => items.push(cache?),
        }
        // The current version goes last, so that whatever a failure leaves is found again.
        items.reverse();
        Ok(items)
    }

    /// Deletes one of [`Self::spent_prebuilds`], unless it has been used since that listed it.
    pub async fn delete_spent(self: &Arc<Self>, item: Item) -> Result<()> {
        let act = Act::by_supervisor(item.org.clone(), self.now());
        let used_at = item.used_at;
        self.remove(&item.id, act, "environment_ended", move |now| now.used_at == used_at).await
    }
}
