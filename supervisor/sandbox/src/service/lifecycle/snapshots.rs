//! Takes snapshots.

use std::sync::Arc;

use mayfly_catalog::{Catalog, Item};
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Describe, Keep, Result, SandboxId, Snapshot, SnapshotName, check_name, limits};
use tokio_util::sync::CancellationToken;

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::images::library::Images;
use crate::instance::handle::SandboxHandle;
use crate::service::lifecycle::instant;
use crate::service::lifecycle::saver::{Afterwards, Saver};
use crate::service::queries::directory::Directory;

/// What a caller asks of a snapshot.
pub struct SnapshotRequest {
    pub caller: Caller,
    pub name: Option<SnapshotName>,
    pub keep: Keep,
    pub idempotency_key: IdempotencyKey,
}

/// Saves sandboxes into the catalog as snapshots.
pub struct SnapshotTaker {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub images: Arc<Images>,
    pub saver: Arc<Saver>,
    pub directory: Directory,
}

impl SnapshotTaker {
    /// Takes a snapshot. A destroy that comes meanwhile waits for it, and names it on the receipt.
    pub async fn take(self: &Arc<Self>, id: &SandboxId, request: SnapshotRequest) -> Result<Snapshot> {
        let caller = &request.caller;
        let handle = self.directory.find(caller, id).await?;
        request.keep.validate(self.host.now())?;
        caller.check_new_owner(request.keep.owner.as_deref())?;
        match request.name.clone() {
            Some(SnapshotName { text, is_exclusive: true }) => {
                check_name(&text)?;
                let org = caller.org.id.clone();
                self.host.ledger.read(move |db| Catalog::require_unused_snapshot_name(db, &org, &text)).await?;
            }
            Some(SnapshotName { text, .. }) => limits::filled("name", &text, limits::NAME_BYTES)?,
            None => {}
        }
        self.host.catalog.admit_snapshot(&caller.org.id, self.capacity.allowance(caller)).await?;

        let caller = request.caller.clone();
        let taker = self.clone();
        let source = handle.clone();
        let work = move |cancel| async move { taker.save_and_record(&source, request, &cancel).await };
        instant::take(&handle, &caller, work).await
    }

    async fn save_and_record(
        &self,
        handle: &SandboxHandle,
        request: SnapshotRequest,
        cancel: &CancellationToken,
    ) -> Result<Snapshot> {
        let SnapshotRequest { caller, name, keep, idempotency_key } = request;
        let host = &self.host;

        let saved = self.saver.save(handle, Afterwards::GoesOn, cancel).await;
        let captured = saved.describe("cannot take the snapshot")?;
        let environment = host.environment_of(&handle.record()).await?;

        let act = Act::by(&caller, host.now());
        let item = Item::snapshot(&caller, handle.id.clone(), keep, act.at);
        let mut item = item.with(captured.contents.clone(), captured.added);
        item.label = name.as_ref().map(|name| name.text.clone());

        let allowance = self.capacity.allowance(&caller);
        let catalog = host.catalog.clone();
        let images = self.images.clone();
        let insert = move |db: &Connection| {
            match &name {
                Some(name) if name.is_exclusive => Catalog::require_unused_snapshot_name(db, &act.org, &name.text)?,
                Some(name) => Catalog::require_snapshot_name_free_for(db, &caller, &name.text)?,
                None => {}
            }
            catalog.insert_snapshot(db, &act, allowance, &mut item, &environment)?;
            idempotency_key.remember(db, item.describe_snapshot(&images.platform)?)
        };
        let snapshot = host.ledger.write("snapshot", insert).await;
        drop(captured);

        // A second try would find the chunks of a refused snapshot in the store, and seem to add nothing.
        if snapshot.is_err()
            && let Err(error) = host.catalog.collect_garbage(&handle.org).await
        {
            tracing::warn!("cannot clear away a refused snapshot yet: {error}");
        }
        Ok(snapshot?)
    }
}
