//! Lists, bills, expires and deletes what is kept: snapshots, hibernated sandboxes, volumes and templates.

use std::collections::HashSet;
use std::time::Duration;

use mayfly_catalog::{Class, Item};
use mayfly_ledger::Connection;
use mayfly_tenancy::Caller;
use mayfly_types::platform::Software;
use mayfly_types::{ByteCount, Durable, OrgId, Result, SandboxId, Tidied, Tier, limits};

use crate::db::kept::{bill, bill_store};
use crate::model::accumulator::monthly_cost;
use crate::model::record::source_of;
use crate::pool::pools::PooledSource;
use crate::service::upkeep::context::Upkeep;

impl Upkeep {
    /// Lists what one organization keeps, or what all do.
    pub async fn kept(&self, org: Option<OrgId>) -> Result<Vec<Durable>> {
        let items = self.host.catalog.items(org).await?;
        Ok(items.into_iter().filter(|item| !item.is_copy).map(|item| self.describe(item)).collect())
    }

    fn describe(&self, item: Item) -> Durable {
        Durable {
            kind: item.kind(),
            created_at: Some(item.created_at),
            last_used_at: Some(item.used_at),
            remote: item.remote_url(),
            size_bytes: item.billed(),
            monthly_cost_micros: monthly_cost(item.billed(), &self.host.config),
            expires_at: item.expires_at(),
            expires_after_seconds: item.seconds_not_yet_running(),
            source: item.source,
            label: item.label,
            name: item.name,
            org: item.org,
            owner: item.owner,
        }
    }

    /// Bills every item in the catalog up to now.
    pub(super) async fn meter_kept(&self) -> Result<()> {
        let items = self.host.catalog.items(None).await?;
        if items.is_empty() {
            return Ok(());
        }

        let prices = self.host.config.clone();
        let now = self.host.now();
        let bill_all = move |db: &Connection| items.iter().try_for_each(|item| bill(db, item, &prices, now));
        Ok(self.host.ledger.write("usage", bill_all).await?)
    }

    /// Bills the built-in templates and their bakes to the host's own organization.
    pub(super) async fn meter_store(&self) -> Result<()> {
        let built_in = self.images.bakes.durable().await?;
        let bytes = ByteCount(built_in.iter().map(|durable| durable.size_bytes.0).sum());

        let prices = self.host.config.clone();
        let now = self.host.now();
        Ok(self.host.ledger.write("usage", move |db| bill_store(db, bytes, &prices, now)).await?)
    }

    /// Bills an item that is about to go, up to now.
    pub async fn settle(&self, caller: &Caller, class: Class, name: &str) -> Result<()> {
        let prices = self.host.config.clone();
        let now = self.host.now();
        // An item that cannot be found may be half deleted. The catalog's `delete` finishes it, or gives the error.
        if let Ok(item) = self.host.catalog.find(&caller.org.id, class, name).await {
            let item = item.seen_by(caller)?;
            self.host.ledger.write_even_if_full("usage", move |db| bill(db, &item, &prices, now)).await?;
        }
        Ok(())
    }

    /// Deletes a snapshot, a volume or a template's version, once it has been billed up to now.
    pub async fn delete(&self, caller: &Caller, class: Class, name: &str, abandon: bool) -> Result<()> {
        self.settle(caller, class, name).await?;
        let org = &caller.org.id;
        if class != Class::Snapshot {
            return self.host.catalog.delete(caller, class, name, abandon).await;
        }
        self.give_up_spares_of(org, name).await;
        let deleted = self.host.catalog.delete(caller, class, name, abandon).await;
        // A create that was under way may have asked for a spare again.
        self.give_up_spares_of(org, name).await;
        deleted
    }

    /// Releases the spares of a snapshot or of a template's version, which hold its memory and its disk.
    pub async fn give_up_spares_of(&self, org: &OrgId, name: &str) {
        self.pools.give_up_where(|pattern| pattern.org == *org && pattern.source_name.as_deref() == Some(name)).await;
    }

    /// Releases the spares that a create has asked for while their snapshot or template was being deleted.
    pub(super) async fn give_up_spares_of_deleted(&self) -> Result<()> {
        let sources = self.pools.sources();
        if sources.is_empty() {
            return Ok(());
        }
        let items = self.host.catalog.items(None).await?;
        for PooledSource { org, name } in sources {
            if !items.iter().any(|item| item.org == org && item.name == name) {
                self.give_up_spares_of(&org, &name).await;
            }
        }
        Ok(())
    }

    /// Deletes what has expired, and has the drivers of hibernated sandboxes that have expired end them.
    pub(super) async fn expire_kept(&self) -> Result<()> {
        let in_use = self.sources_in_use();
        let is_in_use = |item: &Item| in_use.contains(&(item.org.clone(), item.name.clone()));
        let (hibernated, outcome) = self.host.catalog.expire(is_in_use).await;

        for item in hibernated {
            if let Some(handle) = self.registry.holder(&item.name) {
                handle.expire_if_due();
            }
        }
        outcome
    }

    /// Deletes every prebuild of a directory whose last environment has ended.
    pub(super) async fn delete_all_spent_prebuilds(&self) -> Result<()> {
        let mut names = HashSet::new();
        for item in self.host.catalog.items(None).await? {
            if item.class == Class::Template && item.is_private() {
                names.insert((item.org.clone(), item.built()?.name.clone()));
            }
        }
        let mut outcome = Ok(());
        for (org, name) in names {
            outcome = outcome.and(self.delete_spent_prebuilds(&org, &name).await);
        }
        outcome
    }

    /// Deletes a template if it is a prebuild of a directory whose last environment has ended.
    pub async fn delete_spent_prebuilds(&self, org: &OrgId, name: &str) -> Result<()> {
        let spent = self.host.catalog.spent_prebuilds(org, name).await?;
        if spent.is_empty() || !self.host.catalog.may_delete() {
            return Ok(());
        }
        let mut of_org =
            self.registry.all().into_iter().filter(|handle| handle.org == *org && handle.reason().is_none());
        if of_org.any(|handle| handle.with_record(|record| record.sandbox.template == name)) {
            return Ok(());
        }

        self.pools.give_up(Some(org)).await;
        for item in spent {
            let prices = self.host.config.clone();
            let now = self.host.now();
            let billed = item.clone();
            self.host.ledger.write_even_if_full("usage", move |db| bill(db, &billed, &prices, now)).await?;
            self.host.catalog.delete_spent(item).await?;
        }
        Ok(())
    }

    /// Names the snapshots and templates' versions that a living sandbox was made from, or that have a pool.
    fn sources_in_use(&self) -> HashSet<(OrgId, String)> {
        let mut in_use = HashSet::new();
        for handle in self.registry.all() {
            if let Some(source) = handle.with_record(|record| source_of(&record.sandbox)) {
                in_use.insert((handle.org.clone(), source));
            }
        }
        in_use.extend(self.pools.sources().into_iter().map(|source| (source.org, source.name)));
        in_use
    }

    /// Moves what has not been used for a while to the bucket. `is_asked` is false only for the timer's round.
    pub async fn tier(&self, Tier { unused_seconds }: Tier, is_asked: bool) -> Result<Tidied> {
        let seconds = unused_seconds.unwrap_or(self.host.config.tier_after_seconds);
        limits::within("unused_seconds", seconds, 0..=*limits::SECONDS.end())?;
        self.host.catalog.tier(Duration::from_secs(seconds), is_asked, self.tasks.stopping()).await
    }

    /// Collects the garbage of every organization.
    pub async fn collect(&self) -> Result<Tidied> {
        let freed_bytes = self.host.catalog.collect_due_garbage(true).await?;
        Ok(Tidied { moved: Vec::new(), freed_bytes })
    }

    /// Collects the garbage of the organizations that are known to have some.
    pub(super) async fn collect_due_garbage(&self) -> Result<()> {
        self.host.catalog.collect_due_garbage(false).await?;
        Ok(())
    }

    /// Lists the sandboxes that a reboot would leave hibernated and that this host can resume, with their software.
    pub async fn resumable_after_reboot(&self) -> Result<Vec<(SandboxId, Software)>> {
        let mut found = Vec::new();
        for item in self.host.catalog.items(None).await? {
            if item.class == Class::Hibernated
                && let Some(id) = item.source
                && let Some(contents) = item.contents
            {
                found.push((id, contents.platform.software));
            }
        }
        for handle in self.registry.all() {
            let record = handle.record();
            if record.sandbox.persistent
                && let Some(origin) = record.origin
            {
                found.push((record.sandbox.id, origin.software));
            }
        }

        found.retain(|(_, software)| software.obstacle(&self.images.platform.software).is_none());
        Ok(found)
    }
}
