//! Taking and finding snapshots.

use std::sync::Arc;

use mayfly_catalog::{Catalog, Class, Item, explain};
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Keep, Result, SandboxId, Snapshot, SnapshotFilter, limits};

use crate::model::state_machine::Wish;
use crate::db::sandboxes as records;
use crate::service::front::Sandboxes;

impl Sandboxes {
    /// A destroy that comes meanwhile waits for it, and names it on the receipt.
    pub async fn snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        keep: Keep,
        idempotency_key: IdempotencyKey,
    ) -> Result<Snapshot> {
        self.named_snapshot(caller, id, None, keep, idempotency_key).await
    }

    pub async fn named_snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        name: Option<String>,
        keep: Keep,
        idempotency_key: IdempotencyKey,
    ) -> Result<Snapshot> {
        name.iter().try_for_each(|name| limits::filled("name", name, limits::NAME_BYTES))?;
        let entry = self.find(caller, id).await?;
        keep.validate(self.host.now())?;
        self.host.catalog.admit_snapshot(&caller.org.id, self.allowance(&caller.org)).await?;
        let service = self.clone();
        let caller = caller.clone();
        let own = entry.clone();
        let take = move |cancel| async move {
            let captured = service
                .capture(&own, true, &cancel)
                .await
                .map_err(|error| explain(error.context("cannot take the snapshot")))?;
            let environment = own.record().environment(&service.host).await?;
            let act = Act::by(&caller, service.host.now());
            let mut item =
                Item::snapshot(&caller, own.id.clone(), keep, act.at).with(captured.contents.clone(), captured.added);
            item.label = name;
            let allowance = service.allowance(&caller.org);
            let host = service.host.clone();
            let insert = move |db: &Connection| {
                service.host.catalog.insert_snapshot(db, &act, allowance, &mut item, &environment)?;
                idempotency_key.remember(db, item.describe_snapshot(&service.platform)?)
            };
            let snapshot = host.ledger.write("snapshot", insert).await;
            drop(captured);
            // A second try would find its chunks there, and seem to add nothing.
            if snapshot.is_err()
                && let Err(error) = host.catalog.collect(&own.org).await
            {
                tracing::warn!("cannot clear away a refused snapshot yet: {error:#}");
            }
            Ok(snapshot?)
        };
        entry.perform(Wish::Capture, take).await
    }

    pub async fn get_snapshot(&self, caller: &Caller, id: &str) -> Result<Snapshot> {
        self.host.catalog.find(&caller.org.id, Class::Snapshot, id).await?.describe_snapshot(&self.platform)
    }

    pub async fn change_snapshot(&self, caller: &Caller, id: String, keep: Keep) -> Result<Snapshot> {
        self.host.catalog.change_keep(caller, Class::Snapshot, id, keep).await?.describe_snapshot(&self.platform)
    }

    /// Newest first.
    pub async fn snapshots(&self, caller: &Caller, filter: SnapshotFilter) -> Result<Vec<Snapshot>> {
        let page = limits::page(filter.limit)?;
        let mut items = self.host.catalog.items(Some(caller.org.id.clone())).await?;
        if let Some(after) = &filter.after {
            self.get_snapshot(caller, after).await?;
            items.truncate(items.iter().position(|item| item.id == *after).unwrap_or(0));
        }
        let source = filter.sandbox_id.map(SandboxId::from);
        let wanted = items
            .iter()
            .rev()
            .filter(|item| item.class == Class::Snapshot && (source.is_none() || item.source == source));
        wanted.take(page).map(|item| item.describe_snapshot(&self.platform)).collect()
    }

    /// For a sandbox that had ended before it was asked to take its snapshots with it.
    pub(crate) async fn delete_snapshots_of(&self, caller: &Caller, id: &SandboxId) -> Result<()> {
        let org = caller.org.id.clone();
        let source = id.clone();
        let ledger = &self.host.ledger;
        let mut outcome = Ok(());
        for item in ledger.read(move |db| Catalog::snapshots_of(db, &org, &source)).await? {
            let deleted = self.delete(caller, Class::Snapshot, &item.id, false).await;
            let id = id.clone();
            if deleted.is_ok() {
                ledger.write_even_if_full("unkept", move |db| records::unkeep(db, &id, &item.id)).await?;
            }
            outcome = outcome.and(deleted);
        }
        outcome
    }
}
