//! The exchange with the control planes, and the tasks that a member runs in the background.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, stream};
use mayfly_ledger::Connection;
use mayfly_types::{Code, Describe, Result};
use mayfly_util::detached;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::db::{definitions, membership, outbox};
use crate::member::batch::{self, Batch};
use crate::member::enrolment;
use crate::member::state::{Member, MemberParts, Progress};
use crate::protocol::calls::{Exchange, ExchangeReply, Report};
use crate::protocol::changes::Definitions;

/// How many exchanges a host attempts within one lease, when it has nothing to tell.
const HEARTBEATS_PER_LEASE: u32 = 8;
/// How long a change waits for others to go with it. A request that has made one sends it at once.
const GATHERING: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const UPLOAD_PAUSE: Duration = Duration::from_secs(5);
const UPLOADS_AT_ONCE: usize = 2;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(12 * 3600);

/// Whether an exchange is made even if the host has nothing to tell.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    OnlyToTell,
    AlsoToHear,
}

impl Member {
    /// Starts the exchanges, which go on until `stop`. Every sandbox must have been adopted by now.
    pub async fn start(parts: MemberParts, stop: &CancellationToken) -> anyhow::Result<Arc<Self>> {
        let stored = parts.ledger.read(membership::find).await?.context("the ledger is of no fleet")?;
        let progress = Progress {
            sequence: 0,
            sent: 0,
            epoch: stored.epoch,
            homes: None,
            lease_seconds: parts.config.lease_seconds,
            outcome: Err(Code::NotReady.with("this host has not reached a control plane yet")),
        };
        let member = Arc::new(Self {
            parts,
            progress: progress.into(),
            rounds: Default::default(),
            definitions: stored.definitions.into(),
            orders: Default::default(),
            order_ended: Default::default(),
            lock_per_subject: Default::default(),
            unsaved: Default::default(),
        });

        let running = member.clone();
        let tasks =
            async move { tokio::join!(running.keep_in_touch(), running.keep_uploading(), running.keep_renewing()) };
        tokio::spawn(stop.clone().run_until_cancelled_owned(tasks));
        Ok(member)
    }

    /// Returns once the control planes have all that this host has committed so far.
    pub async fn flush(self: &Arc<Self>) -> Result<()> {
        self.exchange(Need::OnlyToTell).await
    }

    /// Callers who come during a round of exchanges share the next.
    pub(crate) async fn exchange(self: &Arc<Self>, need: Need) -> Result<()> {
        let seen = self.rounds.load(Ordering::SeqCst);
        let member = self.clone();
        detached(async move {
            let mut progress = member.progress.lock().await;
            let is_served = member.rounds.load(Ordering::SeqCst) > seen;
            if is_served || need == Need::OnlyToTell && !member.has_news(&progress).await? {
                return progress.outcome.clone();
            }

            member.rounds.fetch_add(1, Ordering::SeqCst);
            let outcome = member.exchange_all(&mut progress).await;
            match (&progress.outcome, &outcome) {
                (Err(_), Ok(())) => tracing::info!("in touch with the fleet"),
                (before, Err(error)) if *before != outcome => tracing::warn!("out of touch with the fleet: {error}"),
                _ => {}
            }
            progress.outcome = outcome.clone();
            outcome
        })
        .await
    }

    async fn has_news(&self, progress: &Progress) -> Result<bool> {
        if progress.outcome.is_err() || self.parts.link.claims.has_news() || !self.done_orders().is_empty() {
            return Ok(true);
        }
        let sent = progress.sent;
        Ok(self.parts.ledger.read(move |db| outbox::has_more(db, sent)).await?)
    }

    async fn exchange_all(self: &Arc<Self>, progress: &mut Progress) -> Result<()> {
        while !self.exchange_once(progress).await? {}
        Ok(())
    }

    /// Sends one batch, and tells whether that reached the end of the outbox.
    async fn exchange_once(self: &Arc<Self>, progress: &mut Progress) -> Result<bool> {
        let link = &self.parts.link;
        // These are read first, so that whatever ended a claim or an order is in the outbox by the time that is read.
        let claims = link.claims.list(link.session);
        let done = self.done_orders();
        let member = self.clone();
        let sent = progress.sent;
        let Batch { entries, through, reaches_end } =
            self.parts.ledger.read(move |db| batch::read(db, &member.parts, sent)).await?;

        progress.sequence += 1;
        let next_claim = claims.next;
        let request = Exchange {
            session: link.session,
            sequence: progress.sequence,
            report: self.report()?,
            entries,
            claims: reaches_end.then_some(claims),
            done,
            failed: self.failed_orders(),
            definitions: self.definitions.load(Ordering::SeqCst),
        };
        let ExchangeReply { is_lost, epoch, definitions, orders, unsaved, homes, lease_seconds } =
            link.control.call(&request).await?;

        progress.lease_seconds = lease_seconds;
        if !is_lost {
            progress.sent = through;
            if reaches_end {
                link.claims.mark_told(next_claim);
            }
        }
        self.take_orders(orders);
        self.take_definitions(definitions, progress.sent).await?;
        self.take_homes(homes, progress).await?;
        if is_lost {
            return Err(Code::NotReady.with("this host has been declared lost, and is cleaning up"));
        }
        self.unsaved.send_replace(unsaved);

        if epoch == progress.epoch {
            return Ok(reaches_end);
        }
        let tell_again =
            move |db: &Connection| outbox::add_all_things(db).and_then(|()| membership::set_epoch(db, epoch));
        self.parts.ledger.write_even_if_full("epoch", tell_again).await?;
        progress.epoch = epoch;
        Ok(false)
    }

    fn report(&self) -> Result<Report> {
        let MemberParts { config, link, sandboxes, .. } = &self.parts;
        let platform = sandboxes.platform();
        let mut labels = config.host_labels()?;
        labels.insert("host".into(), link.enrolment.name.clone());
        labels.insert("processor".into(), platform.processor.clone());
        Ok(Report {
            address: config.fleet_address.clone().unwrap_or_default(),
            ready: sandboxes.ready(),
            is_draining: sandboxes.require_open().is_err(),
            labels,
            platform,
            load: sandboxes.load()?,
        })
    }

    async fn take_definitions(&self, definitions: Definitions, sent: i64) -> Result<()> {
        let version = definitions.version;
        if version <= self.definitions.load(Ordering::SeqCst) {
            return Ok(());
        }
        let has_people = definitions.changed.iter().any(|one| one.table == "people");
        let vault = self.parts.vault.clone();
        let apply = move |db: &Connection| definitions::apply(db, &vault, &definitions, sent);
        let ended_keys = self.parts.ledger.write_even_if_full("definitions", apply).await?;
        self.definitions.store(version, Ordering::SeqCst);

        let services = self.parts.services.clone();
        self.parts.tenancy.announce_changes(ended_keys);
        services.runs.reconsider_schedules();
        if has_people {
            services.databases.close_sessions_of_removed().await?;
        }
        Ok(())
    }

    async fn take_homes(&self, homes: Vec<String>, progress: &mut Progress) -> Result<()> {
        if progress.homes.as_ref() == Some(&homes) {
            return Ok(());
        }
        let stored = homes.clone();
        self.parts.ledger.write_even_if_full("homes", move |db| membership::set_homes(db, &stored)).await?;
        progress.homes = Some(homes);
        self.parts.services.runs.reconsider_schedules();
        Ok(())
    }

    /// Makes an exchange soon after each change, and often enough to keep the lease.
    async fn keep_in_touch(self: &Arc<Self>) {
        let mut commits = self.parts.ledger.commits();
        let mut heartbeat_at = Instant::now();
        let mut removed_through = 0;
        loop {
            tokio::select! {
                () = sleep_until(heartbeat_at) => {}
                Ok(()) = commits.changed() => sleep(GATHERING).await,
                () = self.parts.link.claims.changed.notified() => sleep(GATHERING).await,
                () = self.order_ended.notified() => {}
            }
            let is_heartbeat = heartbeat_at <= Instant::now();
            if self.exchange(if is_heartbeat { Need::AlsoToHear } else { Need::OnlyToTell }).await.is_err() {
                sleep(RETRY_PAUSE).await;
                heartbeat_at = Instant::now();
                continue;
            }
            if !is_heartbeat {
                continue;
            }

            let progress = self.progress.lock().await;
            heartbeat_at = Instant::now() + Duration::from_secs(progress.lease_seconds) / HEARTBEATS_PER_LEASE;
            let sent = progress.sent;
            drop(progress);
            if sent > removed_through {
                match self.parts.ledger.write_even_if_full("outbox", move |db| outbox::remove_through(db, sent)).await {
                    Ok(()) => removed_through = sent,
                    Err(error) => tracing::warn!("cannot empty the outbox: {error}"),
                }
            }
        }
    }

    async fn keep_uploading(self: &Arc<Self>) {
        let mut unsaved = self.unsaved.subscribe();
        while unsaved.changed().await.is_ok() {
            let items = unsaved.borrow_and_update().clone();
            let uploads = stream::iter(items).map(|item| self.clone().upload(item));
            let outcomes: Vec<_> = uploads.buffer_unordered(UPLOADS_AT_ONCE).collect().await;
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                tracing::warn!("{error}");
                sleep(UPLOAD_PAUSE).await;
            }
        }
    }

    async fn upload(self: Arc<Self>, item: String) -> Result<()> {
        let MemberParts { shared_states, catalog, .. } = &self.parts;
        let failed = format!("cannot put {item} in the fleet's bucket");
        shared_states.upload(catalog, item).await.describe(failed)
    }

    async fn keep_renewing(&self) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            if let Err(error) = enrolment::renew(&self.parts.link, &self.parts.ledger, &self.parts.vault).await {
                tracing::warn!("cannot renew this host's certificate: {error:#}");
            }
        }
    }
}
