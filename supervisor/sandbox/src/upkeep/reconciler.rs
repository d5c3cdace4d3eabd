//! The round that runs on a timer, and the repair that runs when asked. Neither takes any input but the host's state.
//!
//! A draining sandbox is retried by its own task. The timer never removes an orphan: one is a fault worth seeing.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use mayfly_ledger::{Connection, resource};
use mayfly_tenancy::events::{self, Act};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, Error, OrgId, Outcome, Reason, Repair, ResourceOutcome, Result};
use mayfly_util::lock;
use serde_json::json;

use crate::service::front::Sandboxes;
use crate::machine::job;
use crate::db::sandboxes as records;
use crate::db::usage;

/// Rows deleted in one commit, so that no create waits long behind it.
const EXPIRY_BATCH: u32 = 500;

impl Sandboxes {
    /// One part's failure does not hold up the others.
    pub(crate) async fn reconcile(&self) -> anyhow::Result<()> {
        let parts = [
            self.restore_firewall().await.map(drop),
            self.release_abandoned_jobs().await,
            self.report_findings().await,
            self.meter_kept().await.context("cannot meter what is kept"),
            self.expire_kept().await.context("cannot delete what has expired"),
            self.bakes.collect_if_due().await.context("cannot collect the store"),
            self.host.catalog.collect_due(false).await.map(drop).context("cannot collect the store"),
            self.expire().await.context("cannot delete old records"),
            self.host.ledger.replenish().await.context("cannot reserve space in the ledger"),
            self.meter_store().await.context("cannot meter the store"),
        ];
        let failures: Vec<_> = parts.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
        anyhow::ensure!(failures.is_empty(), failures.join("; "));
        Ok(())
    }

    /// Tells whether it had to. Guests must not wait for an operator to be fenced in again.
    async fn restore_firewall(&self) -> anyhow::Result<bool> {
        let firewall = &self.host.network.firewall;
        let Err(error) = firewall.verify().await else { return Ok(false) };
        tracing::error!("loading the firewall table {} again: {error:#}", firewall.name());
        firewall.install().await.map(|()| true)
    }

    /// Bakes and probes that a crash interrupted, or whose release failed.
    pub(crate) async fn release_abandoned_jobs(&self) -> anyhow::Result<()> {
        let open = self.host.ledger.read(resource::all_open).await?;
        for holder in
            open.into_iter().filter(|row| row.org == OrgId::system()).map(|row| row.holder).collect::<BTreeSet<_>>()
        {
            if lock(&self.host.jobs).insert(holder.clone()) {
                job::release(&self.host, &holder).await;
            }
        }
        Ok(())
    }

    /// What a holder that lives on has finished with.
    pub(crate) async fn release_retired(&self, holder: &str) -> anyhow::Result<()> {
        let host = &self.host;
        let name = holder.to_owned();
        if host.kinds.release_retired(&host.ledger, holder, || host.now()).await? == resource::Left::Nothing {
            return Ok(());
        }
        let survivors = host.ledger.read(move |db| resource::retired(db, &name)).await?.into_iter();
        let describe = |row: resource::Row| {
            format!("{} {}: {}", row.resource.kind, row.resource.name, row.error.unwrap_or_default())
        };
        Err(Code::Draining.with(survivors.map(describe).collect::<Vec<_>>().join("; ")).into())
    }

    /// Tries again all that was retired, half made or half deleted. The bucket may make this slow.
    pub(crate) async fn release_leftovers(&self) -> anyhow::Result<()> {
        let open = self.host.ledger.read(resource::all_open).await?;
        let mut outcome = Ok(());
        for holder in open.into_iter().filter(|row| row.retired).map(|row| row.holder).collect::<BTreeSet<_>>() {
            // A sandbox that has ended, or is between two machines, sees to its own.
            let is_busy = self.entry(&holder).is_some_and(|entry| !lock(&entry.published).is_settled);
            if !is_busy && !self.stopping.is_cancelled() {
                outcome = outcome.and(self.release_retired(&holder).await);
            }
        }
        outcome.and(self.host.catalog.release_unfinished().await.map_err(Into::into))
    }

    async fn report_findings(&self) -> anyhow::Result<()> {
        let found = self.compare(false).await?;
        for orphan in &found.orphans {
            tracing::warn!(
                kind = orphan.kind,
                name = orphan.name,
                "found an orphan; `mayfly audit --repair` removes it"
            );
        }
        for row in &found.missing {
            tracing::warn!(
                sandbox = row.holder,
                kind = row.resource.kind,
                name = row.resource.name,
                "a resource is missing"
            );
        }
        anyhow::ensure!(found.unobserved.is_empty(), "cannot list {:?}", found.unobserved);
        Ok(())
    }

    async fn expire(&self) -> anyhow::Result<()> {
        let config = &self.host.config;
        let now = self.host.now();
        let cutoff = |days: f64| now - Duration::from_secs_f64(days * 86_400.0);
        let [receipts, events, usage] =
            [config.keep_receipts_days, config.keep_events_days, config.keep_usage_days].map(cutoff);
        let expire = move |db: &Connection| {
            Ok(records::expire(db, receipts, EXPIRY_BATCH)?
                | events::expire(db, events, EXPIRY_BATCH)?
                | usage::expire(db, usage, EXPIRY_BATCH)?
                | IdempotencyKey::expire(db, now, EXPIRY_BATCH)?)
        };
        while !self.stopping.is_cancelled()
            && self.host.catalog.may_delete()
            && self.host.ledger.write_even_if_full("expiry", expire).await?
        {}
        Ok(())
    }

    /// Retries all that is draining, removes orphans, and ends sandboxes that have lost a resource.
    pub async fn repair(&self, caller: &Caller) -> Result<Repair> {
        let _alone = self.repairing.lock().await;
        join_all(self.entries().iter().map(|entry| entry.retry())).await;
        self.release_abandoned_jobs().await.map_err(Error::internal)?;
        let firewall_restored = self.restore_firewall().await.map_err(Error::internal)?;
        if let Err(error) = self.release_leftovers().await {
            tracing::warn!("the repair left something: {error:#}");
        }
        let found = self.compare(true).await?;
        let mut removed = Vec::new();
        for orphan in found.orphans {
            let (outcome, error) = self.host.kinds.release(&orphan).await;
            tracing::info!(kind = orphan.kind, name = orphan.name, ?outcome, error, "repairing an orphan");
            removed.push(ResourceOutcome { kind: orphan.kind, name: orphan.name, outcome, error });
        }
        // Objects also look missing when `s3_url` is wrong, and that must not cost a sleeper its life.
        let lost = found.missing.into_iter().filter(|row| row.resource.kind != mayfly_catalog::kind::REMOTE_OBJECT);
        let holders: BTreeSet<_> = lost.map(|row| row.holder).collect();
        let broken: Vec<_> = holders.iter().filter_map(|holder| self.entry(holder)).collect();
        join_all(broken.iter().map(|entry| entry.end(Reason::ResourceLost, None))).await;
        let ended: Vec<_> = broken.iter().map(|entry| entry.id.clone()).collect();

        let released = removed.iter().filter(|orphan| orphan.outcome != Outcome::Failed).count();
        let act = Act::by(caller, self.host.now());
        let detail = json!({"orphans_removed": released, "sandboxes_ended": ended.len()});
        self.host
            .ledger
            .write_even_if_full("repair", move |db| act.record(db, "host.repaired", "host", detail))
            .await?;
        Ok(Repair { audit: self.audit().await?, removed, ended, firewall_restored })
    }
}
