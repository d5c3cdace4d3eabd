//! What is kept, as far as it concerns sandboxes: its listing, its bill, its expiry, and who is writing to it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_catalog::{Allowance, Catalog, Class, Item, Writers, explain};
use mayfly_ledger::{Connection, Json, change, rows};
use mayfly_tenancy::Caller;
use mayfly_types::config::Config;
use mayfly_types::platform::{Platform, Software};
use mayfly_types::{Durable, Error, Org, OrgId, Result, Sandbox, SandboxId, Tidied, Tier, limits, wire_name};
use tokio::sync::oneshot;

use crate::instance::handle::Request;
use crate::model::state_machine::Wish;
use crate::db::sandboxes as records;
use crate::service::front::Sandboxes;
use crate::model::accumulator::{self, Reading, Tally};
use crate::db::usage::{self, Spender};

/// For what it has held since it was last billed. A sleeper's goes to its sandbox, and so on its receipt.
pub fn bill(db: &Connection, item: &Item, prices: &Config, now: Timestamp) -> mayfly_ledger::Result<()> {
    let reading = Reading { stored: Some((item.billed(), now)), ..Reading::default() };
    let subject = match item.class {
        Class::Hibernated => return records::add_reading(db, &item.name.clone().into(), &reading, prices, now),
        Class::Volume | Class::Template => format!("{} {}", item.id, item.name),
        Class::Snapshot => item.id.clone(),
    };
    let sql = "SELECT tally FROM kept LEFT JOIN kept_tallies USING (id) WHERE id = ?";
    let Some(known) = rows(db, sql, [&item.id], |row| row.get::<_, Option<Json<Tally>>>(0))?.pop() else {
        return Ok(());
    };
    let mut tally = known.map_or(Tally::starting(item.created_at), |Json(tally)| tally);
    usage::add(
        db,
        Spender { org: &item.org, subject: &subject, key: Some(&item.key) },
        now,
        tally.advance(&reading, prices),
    )?;
    change(db, "REPLACE INTO kept_tallies VALUES (?, ?)", (&item.id, Json(tally))).map(drop)
}

impl Sandboxes {
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.host.catalog
    }

    pub fn platform(&self) -> Platform {
        self.platform.clone()
    }

    pub fn allowance(&self, org: &Org) -> Allowance {
        Allowance { quota: org.quota.storage_mb, running: self.admission.held_by(&org.id).disk }
    }

    /// The snapshots, sleepers, volumes and templates of one organization, or of all.
    pub async fn kept(&self, org: Option<OrgId>) -> Result<Vec<Durable>> {
        let describe = |item: Item| Durable {
            kind: wire_name(&item.class),
            created_at: Some(item.created_at),
            last_used_at: Some(item.used_at),
            remote: item.remote_url(),
            size_bytes: item.billed(),
            monthly_cost_micros: tally::monthly_cost(item.billed(), &self.host.config),
            expires_at: item.expires_at(),
            name: item.name,
            org: item.org,
            owner: item.owner,
        };
        Ok(self.host.catalog.items(org).await?.into_iter().map(describe).collect())
    }

    pub(crate) async fn meter_kept(&self) -> Result<()> {
        let items = self.host.catalog.items(None).await?;
        let prices = self.host.config.clone();
        let now = self.host.now();
        if items.is_empty() {
            return Ok(());
        }
        Ok(self
            .host
            .ledger
            .write("usage", move |db| items.iter().try_for_each(|item| bill(db, item, &prices, now)))
            .await?)
    }

    /// Deletes a snapshot, a volume or a template's version, once it has been billed up to now.
    pub async fn delete(&self, caller: &Caller, class: Class, name: &str, abandon: bool) -> Result<()> {
        let host = &self.host;
        let prices = self.host.config.clone();
        let now = self.host.now();
        if let Ok(item) = host.catalog.find(&caller.org.id, class, name).await {
            host.ledger.write_even_if_full("usage", move |db| bill(db, &item, &prices, now)).await?;
        }
        host.catalog.delete(caller, class, name, abandon).await
    }

    /// A snapshot or a template is in use while a sandbox that was made from it lives, or it has a pool.
    pub(crate) async fn expire_kept(&self) -> Result<()> {
        let origin = |Sandbox { from_snapshot, template, template_digest, .. }| {
            from_snapshot.or(template_digest.map(|digest| format!("{template}@{digest}")))
        };
        let mut in_use: HashSet<_> =
            self.entries().iter().filter_map(|entry| Some((entry.org.clone(), origin(entry.view())?))).collect();
        in_use.extend(self.pools.versions());
        let (sleepers, outcome) =
            self.host.catalog.expire(|item| in_use.contains(&(item.org.clone(), item.name.clone()))).await;
        sleepers.iter().filter_map(|item| self.entry(&item.name)).for_each(|entry| entry.tell(Request::Expire));
        outcome
    }

    /// `is_asked` unless it is the timer's round.
    pub async fn tier(&self, Tier { unused_seconds }: Tier, is_asked: bool) -> Result<Tidied> {
        let seconds = unused_seconds.unwrap_or(self.host.config.tier_after_seconds);
        limits::within("unused_seconds", seconds, 0..=*limits::SECONDS.end())?;
        self.host.catalog.tier(Duration::from_secs(seconds), is_asked, &self.stopping).await
    }

    pub async fn collect(&self) -> Result<Tidied> {
        Ok(Tidied { moved: Vec::new(), freed_bytes: self.host.catalog.collect_due(true).await.map_err(explain)? })
    }

    /// The sandboxes that a reboot would leave hibernated and that this host can resume, with what each is saved with.
    pub async fn sleepers(&self) -> Result<Vec<(SandboxId, Software)>> {
        let asleep = self.host.catalog.items(None).await?.into_iter().filter(|item| item.class == Class::Hibernated);
        let asleep = asleep.filter_map(|item| Some((item.source?, item.contents?.platform.software)));
        let awake = self.entries().into_iter().map(|entry| entry.record()).filter(|record| record.sandbox.persistent);
        let all = asleep.chain(awake.filter_map(|record| Some((record.sandbox.id, record.origin?.software))));
        Ok(all.filter(|(_, software)| *software == self.platform.software).collect())
    }
}

#[async_trait]
impl Writers for Sandboxes {
    async fn hold_still(&self, sandbox: &SandboxId) -> Option<Box<dyn Send>> {
        let entry = self.entry(sandbox.as_str())?;
        let clock = self.host.clock.clone();
        let (tell, told) = oneshot::channel();
        let own = entry.clone();
        let hold = move |_| async move {
            let (record, machine) = own.running().ok_or_else(|| own.refusal())?;
            if record.paused.is_none() {
                machine.flush_if_it_can().await;
            }
            let paused = machine.vm.pause().await;
            if paused.is_ok() {
                // Nothing is ever sent: the wait ends when the receiver is dropped.
                let (mut held, guard) = oneshot::channel::<()>();
                mayfly_util::answer_if_awaited(tell, guard);
                held.closed().await;
            }
            if record.paused.is_none() {
                drop(machine.go_on(&clock, Vec::new()).await.map_err(Error::internal)?);
            }
            paused.map_err(Error::internal)
        };
        tokio::spawn(async move {
            if let Err(error) = entry.perform(Wish::HoldStill, hold).await {
                tracing::debug!(sandbox = %entry.id, "it did not hold still: {error}");
            }
        });
        Some(Box::new(told.await.ok()?))
    }
}
