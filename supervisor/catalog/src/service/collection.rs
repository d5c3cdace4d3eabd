//! Garbage collection: removes from the store all that no reference keeps.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use mayfly_chunks::{Digest, Hold, Root};
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{ByteCount, Error, MachineId, OrgId, Result, Verification};
use mayfly_util::{detached, failpoint, lock, run_blocking};

use crate::db::items;
use crate::db::references::{self, Deleted};
use crate::model::kind;
use crate::model::sweeps::{Holding, Holdings};
use crate::service::catalog::Catalog;

/// A hold for adding to the store. What nothing has come to need when it is dropped is collected soon after.
pub struct Writing {
    catalog: Arc<Catalog>,
    org: OrgId,
    pub hold: Arc<Hold>,
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.catalog.collect_soon(&self.org);
    }
}

impl Catalog {
    pub fn writing(self: &Arc<Self>, org: &OrgId) -> Writing {
        Writing { catalog: self.clone(), org: org.clone(), hold: Arc::new(self.store.hold(org)) }
    }

    /// Keeps the files that a sandbox's machine was started from, since its next snapshot is made of them.
    pub fn add_machine(
        db: &Connection,
        org: &OrgId,
        holder: &str,
        machine: &MachineId,
        files: &[Digest],
    ) -> mayfly_ledger::Result<()> {
        references::add(db, org, holder, Resource::new(kind::STORE_REFERENCE, machine.as_str()), files)
    }

    pub fn collect_soon(&self, scope: &OrgId) {
        lock(&self.due).insert(scope.clone());
    }

    /// Lists the roots that can keep a scope's chunks. Those of every scope can keep the system's.
    async fn roots(self: &Arc<Self>, scope: &OrgId) -> Result<Vec<Root>> {
        let catalog = self.clone();
        let scope = scope.clone();
        let read = move |db: &Connection| {
            if scope != OrgId::system() {
                return references::roots(db, Some(&scope));
            }
            let mut roots = (catalog.system_roots)(db)?;
            roots.extend(references::roots(db, None)?);
            Ok(roots)
        };
        Ok(self.ledger.read(read).await?)
    }

    /// Removes all in a scope that nothing needs, and gives its size. This goes on if the caller stops waiting.
    pub async fn collect_garbage(self: &Arc<Self>, scope: &OrgId) -> Result<ByteCount> {
        let request = lock(&self.sweeps).request();
        self.sweep_for(scope, request).await
    }

    /// Sweeps a scope, unless a sweep that began after `request` has done so.
    async fn sweep_for(self: &Arc<Self>, scope: &OrgId, request: u64) -> Result<ByteCount> {
        if lock(&self.sweeps).is_served(scope, request) {
            return Ok(ByteCount(0));
        }
        self.collect_soon(scope);
        if !self.may_delete() {
            let why = "nothing is removed from the store until this boot of the host is known to be good";
            return Err(Error::internal(why));
        }
        let catalog = self.clone();
        let scope = scope.clone();
        detached(async move {
            let _only_sweep = catalog.collecting.lock().await;
            if lock(&catalog.sweeps).is_served(&scope, request) {
                return Ok(ByteCount(0));
            }
            lock(&catalog.due).remove(&scope);
            let latest = lock(&catalog.sweeps).latest_request();
            let freed = catalog.sweep(&scope).await.inspect_err(|_| catalog.collect_soon(&scope))?;
            lock(&catalog.sweeps).mark_served(scope, latest);
            Ok(freed)
        })
        .await
    }

    async fn sweep(self: &Arc<Self>, scope: &OrgId) -> Result<ByteCount> {
        let collection = self.store.begin_collection();
        let roots = self.roots(scope).await?;
        let swept_scope = scope.clone();
        failpoint::step("sweep").await?;
        let (swept, roots) =
            run_blocking(move || collection.sweep(&swept_scope, &roots).map(|swept| (swept, roots))).await?;
        failpoint::passed("swept");
        if swept.spared {
            self.collect_soon(scope);
        }
        let mut holdings = Holdings::with_capacity(roots.len());
        for (root, held) in roots.into_iter().zip(swept.held) {
            if root.scope == *scope && !root.is_remote {
                holdings.insert(root.name, Holding { files: root.files, held });
            }
        }
        self.update_held(scope, holdings).await?;
        Ok(swept.freed)
    }

    /// Records what each item holds. The ledger is asked only about those that differ from what the last sweep found.
    async fn update_held(&self, scope: &OrgId, mut holdings: Holdings) -> Result<()> {
        let known = lock(&self.recorded_holdings).remove(scope).unwrap_or_default();
        let doubtful: Holdings = holdings.extract_if(|id, holding| known.get(id) != Some(holding)).collect();
        let ids: Vec<_> = doubtful.keys().cloned().collect();
        let recorded = self.ledger.read(move |db| items::held_by_id(db, &ids)).await?;

        let mut changed = Vec::new();
        for (id, holding) in doubtful {
            // A root that is no item, or whose item is not ready yet, is asked about again next time.
            let Some(recorded) = recorded.get(&id) else { continue };
            if holding.held != *recorded {
                changed.push((id.clone(), holding.held));
            }
            holdings.insert(id, holding);
        }
        if !changed.is_empty() {
            let update = move |db: &Connection| {
                changed.into_iter().try_for_each(|(id, held)| items::amend(db, &id, |item| item.held = held))
            };
            self.ledger.write_even_if_full("held", update).await?;
        }
        if !holdings.is_empty() {
            lock(&self.recorded_holdings).insert(scope.clone(), holdings);
        }
        Ok(())
    }

    /// Sweeps the scopes that may hold garbage, or with `all` every scope. One failure stops no other sweep.
    pub async fn collect_due_garbage(self: &Arc<Self>, all: bool) -> Result<ByteCount> {
        if all {
            self.store.distrust_inventories();
        }
        let mut scopes = if all { self.store.scopes()? } else { lock(&self.due).iter().cloned().collect() };
        scopes.retain(|_| all || self.may_delete());
        let mut freed = ByteCount(0);
        let mut outcome = Ok(());
        for scope in scopes {
            match self.collect_garbage(&scope).await {
                Ok(bytes) => freed.0 += bytes.0,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        let store = self.store.clone();
        let evicted = run_blocking(move || store.evict_images()).await;
        outcome.and(evicted)?;
        Ok(freed)
    }

    /// Pins files that the ledger may not name. Those that are whole afterwards stay so.
    pub async fn pin_unnamed(&self, hold: &Hold, files: &[Digest]) {
        let _no_collection = self.collecting.lock().await;
        hold.pin(files);
    }

    /// Pins the files of `roots`. The caller must have held `collecting` since before it read them.
    pub(super) fn hold_all(&self, roots: &[Root]) -> HashMap<OrgId, Arc<Hold>> {
        let mut holds = HashMap::new();
        for Root { scope, files, .. } in roots {
            holds.entry(scope.clone()).or_insert_with(|| Arc::new(self.store.hold(scope))).pin(files);
        }
        holds
    }

    /// Reads back every chunk on this host that anything needs.
    pub async fn verify(self: &Arc<Self>) -> Result<Verification> {
        let no_collection = self.collecting.lock().await;
        let items = self.items(None).await?;
        let mut roots = self.roots(&OrgId::system()).await?;
        let holds = self.hold_all(&roots);
        drop(no_collection);

        let names: HashMap<_, _> = items.into_iter().map(|item| (item.id, item.name)).collect();
        for root in &mut roots {
            if let Some(name) = names.get(&root.name) {
                root.name = name.clone();
            }
        }
        let store = self.store.clone();
        run_blocking(move || {
            let _holds = holds;
            Ok::<_, Error>(store.verify(&roots))
        })
        .await
    }
}

/// A resource kind for references. A reference is gone once all that only it needed is off the disk.
pub struct References {
    pub catalog: Arc<Catalog>,
    pub kind: &'static str,
}

#[async_trait]
impl Kind for References {
    fn name(&self) -> &'static str {
        self.kind
    }

    /// One sweep serves all the snapshots that go with a sandbox.
    fn shares_release(&self) -> bool {
        self.kind == kind::SAVED_STATE
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let catalog = &self.catalog;
        let name = resource.name.clone();
        let org: OrgId = resource.detail.as_str().context("its record has no organization")?.to_owned().into();
        if let Some(bucket) = catalog.fleet_bucket.as_ref().filter(|_| self.kind == kind::SAVED_STATE) {
            bucket.stop_upload(&name).await;
        }
        let deleted =
            catalog.ledger.write_even_if_full("unreferenced", move |db| references::delete(db, &name)).await?;
        // Deleting a snapshot also moves the bill for the chunks that it shared.
        if deleted != Deleted::SharedFiles || self.kind == kind::SAVED_STATE {
            let request = lock(&catalog.sweeps).request_for(&resource.name);
            catalog.sweep_for(&org, request).await?;
            lock(&catalog.sweeps).forget(&resource.name);
            catalog.collect_soon(&OrgId::system());
        }
        Ok(if deleted == Deleted::Nothing { Gone::AlreadyAbsent } else { Gone::Released })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let kind = self.kind;
        Ok(self.catalog.ledger.read(move |db| references::all_of_kind(db, kind)).await?)
    }
}
