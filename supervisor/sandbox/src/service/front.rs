//! The supervisor's sandboxes, as the front doors see them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::config::{OnStop, Pooling};
use mayfly_types::platform::Platform;
use mayfly_types::{
    Code, Error, Metrics, OrgId, Ready, Reason, Receipt, Result, Sandbox, SandboxFilter, SandboxId, Snapshots, Status,
    limits, metadata_filter,
};
use mayfly_util::{KeyedMutex, lock};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::guest::access::Access;
use crate::model::admission::{Admission, Room};
use crate::images::bakes::Bakes;
use crate::images::built_in::BuiltIn;
use crate::lifecycle::saver::Saving;
use crate::instance::console::Console;
use crate::instance::handle::{Asked, Entry};
use crate::host::context::Host;
use crate::model::state_machine::Wish;
use crate::pool::pools::Pools;
use crate::model::index::{Label, Roster};
use crate::host::stats::Stats;
use crate::service::drain;
use crate::machine::job;
use crate::host::platform;
use crate::db::sandboxes as records;

pub struct Sandboxes {
    pub(crate) host: Arc<Host>,
    pub(crate) built_in: Arc<BuiltIn>,
    pub(crate) platform: Platform,
    pub(crate) fallback: Option<String>,
    pub(crate) bakes: Arc<Bakes>,
    pub(crate) admission: Arc<Admission>,
    /// Every sandbox that is not confirmed destroyed.
    entries: Mutex<Roster<Arc<Entry>>>,
    pub(crate) pools: Pools,
    pub(crate) stats: Stats,
    pub(crate) draining: AtomicBool,
    pub(crate) repairing: tokio::sync::Mutex<()>,
    pub(crate) saving: Saving,
    /// One for each shape of each of the organizations' templates.
    pub(crate) baking: KeyedMutex,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
}

/// How long a stop waits for disposals. Whatever is left, the next start finishes.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const LEFTOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Another organization's sandbox is no different from none.
pub(crate) fn is_visible(caller: &Caller, org: &OrgId, id: &SandboxId) -> bool {
    caller.org.id == *org && caller.sees(id)
}

pub(crate) fn no_such_sandbox(id: &str) -> Error {
    Code::NotFound.with(format!("there is no sandbox {:?}", format!("{id:.64}")))
}

impl Sandboxes {
    /// Returns once `base` can be created and whatever an earlier supervisor left has an owner again.
    pub async fn start(host: Arc<Host>, interrupted: &CancellationToken) -> anyhow::Result<Arc<Self>> {
        let built_in = BuiltIn::open(&host).await?;
        host.network.refill().await?;
        let (accelerator, fallback) = job::choose_accelerator(&host, &built_in.base, interrupted).await?;
        let tasks = TaskTracker::new();
        let stopping = CancellationToken::new();
        let platform = platform::of_this_host(host.driver.software(), accelerator)?;
        let saving = Saving::new(std::thread::available_parallelism()?.get());
        let bakes = Bakes::new(host.clone(), built_in.clone(), &platform, tasks.clone(), stopping.clone())?;
        let (admission, entries, stats, repairing) = Default::default();
        let draining = AtomicBool::new(host.ledger.setting(drain::SETTING).await?.as_deref() == Some("true"));
        let service = Arc::new(Self {
            host,
            built_in,
            platform,
            baking: KeyedMutex::default(),
            saving,
            fallback,
            bakes,
            admission,
            entries,
            pools: Pools::default(),
            stats,
            draining,
            repairing,
            tasks,
            stopping,
        });
        service.recover().await?;
        service.release_abandoned_jobs().await?;
        if let Err(error) = service.bakes.collect().await {
            tracing::error!("cannot collect the store: {error:#}");
        }
        if service.host.config.pool != Pooling::Off {
            service.keep_pools();
        }
        let tick = Duration::from_secs(service.host.config.meter_seconds);
        service.every(tick, "record usage", |service| async move { service.meter_all().await });
        let round = Duration::from_secs(service.host.config.reconcile_seconds);
        service.every(round, "reconcile", |service| async move { service.reconcile().await });
        service.every(round, "release what is left over", |service| async move { service.release_leftovers().await });
        if service.host.catalog.has_bucket() {
            service.every(round, "tier", |service| async move {
                Ok(service.tier(Default::default(), false).await.map(drop)?)
            });
        }
        // Most leftovers are gone at once. Those in a bucket that is down must not hold up the start.
        let first = service.clone();
        let leftovers = service.tasks.spawn(async move {
            let released = first.release_leftovers().await;
            if let Err(error) = released.and(first.host.catalog.collect_due(false).await) {
                tracing::error!("cannot release what is left over: {error:#}");
            }
        });
        tokio::time::timeout(LEFTOVER_TIMEOUT, leftovers).await.unwrap_or(Ok(()))?;
        Ok(service)
    }

    /// Runs `work` on a timer, until the supervisor stops. A round that has begun is finished.
    pub(crate) fn every<F>(self: &Arc<Self>, period: Duration, what: &'static str, work: fn(Arc<Self>) -> F)
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let service = self.clone();
        self.tasks.spawn(async move {
            let mut timer = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
            timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            while service.stopping.run_until_cancelled(timer.tick()).await.is_some() {
                if let Err(error) = work(service.clone()).await {
                    tracing::error!("cannot {what}: {error:#}");
                }
            }
        });
    }

    /// Ends every sandbox. Some may be left draining.
    pub async fn end_all(&self, reason: Reason) {
        futures_util::future::join_all(self.entries().iter().map(|entry| entry.end(reason, None))).await;
    }

    /// Leaves nothing running. A persistent sandbox is hibernated, unless that fails.
    async fn vacate(&self, reason: Reason) {
        let vacate = async |entry: &Arc<Entry>| {
            let stays = entry.view().persistent || entry.status() == Status::Hibernated;
            if stays && let Err(error) = entry.ask_to(Wish::Hibernate, None, false).await {
                tracing::error!(sandbox = %entry.id, "{error}");
            }
            // One that was waking, or falling asleep, has done so by now.
            if entry.ask_to(Wish::Change, None, false).await.is_err() || entry.status() != Status::Hibernated {
                entry.end(reason, None).await;
            }
        };
        // Those that go make room for those that stay.
        let (last, first): (Vec<_>, Vec<_>) = self.entries().into_iter().partition(|entry| entry.view().persistent);
        for entries in [first, last] {
            futures_util::future::join_all(entries.iter().map(&vacate)).await;
        }
    }

    /// Fails if one cannot be hibernated, and leaves that one running.
    pub async fn hibernate_persistent(&self) -> Result<()> {
        self.draining.store(true, Ordering::Relaxed);
        let mut entries = self.entries();
        entries.retain(|entry| entry.view().persistent && entry.reason().is_none());
        let hibernate = async |entry: &Arc<Entry>| match entry.ask_to(Wish::Hibernate, None, false).await {
            Err(error) if entry.status() != Status::Hibernated => Err(error),
            _ => Ok(()),
        };
        futures_util::future::join_all(entries.iter().map(hibernate)).await.into_iter().collect()
    }

    /// An upgrade may replace a root that is used in place, and a sandbox cannot be saved without it.
    async fn store_root(&self, entry: &Entry) -> anyhow::Result<()> {
        let Some((mut record, _)) = entry.running() else { return Ok(()) };
        let Some(origin) = record.origin.as_mut().filter(|origin| !origin.is_stored) else { return Ok(()) };
        let _held = self.built_in.keep(&self.host, &entry.org, origin).await?;
        origin.is_stored = true;
        Ok(self.host.ledger.write("root_stored", move |db| records::update(db, &record)).await?)
    }

    /// Finishes what is half done. Running sandboxes are kept if they can be, unless configured otherwise.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.draining.store(true, Ordering::Relaxed);
        let is_shutdown = self.host.enclosures.host_is_shutting_down().await.unwrap_or_else(|error| {
            tracing::error!("cannot tell whether the host is shutting down: {error:#}");
            false
        });
        let destroy = is_shutdown || self.host.config.on_stop == OnStop::Destroy;
        if destroy {
            self.vacate(if is_shutdown { Reason::HostShutdown } else { Reason::SupervisorStopped }).await;
        }
        self.stopping.cancel();
        self.tasks.close();
        let finished = tokio::time::timeout(STOP_TIMEOUT, self.tasks.wait()).await.is_ok();
        self.meter_all().await?;
        for entry in self.entries().into_iter().filter(|_| finished && self.built_in.base.stored().is_some()) {
            if let Err(error) = self.store_root(&entry).await {
                tracing::error!(sandbox = %entry.id, "cannot store its root: {error:#}");
            }
        }
        let left = self.drain_state().sandboxes;
        anyhow::ensure!(
            finished && !(destroy && left > 0),
            "{left} sandboxes are not confirmed gone; the next start goes on"
        );
        Ok(())
    }

    /// Runs a real guest of the host's own. It is disposed of even if the caller stops waiting.
    pub async fn prove(&self) -> anyhow::Result<()> {
        let bakes = self.bakes.clone();
        self.tasks.spawn(async move { bakes.prove().await }).await?
    }

    pub fn ready(&self) -> Ready {
        Ready {
            accelerator: self.platform.accelerator,
            fallback: self.fallback.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    pub(crate) fn room(&self) -> anyhow::Result<Room> {
        Room::measure(&self.host.config.data_dir, self.host.network.capacity())
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub(crate) fn register(&self, entry: Arc<Entry>) {
        let labels = Label::all_of(&lock(&entry.published).record);
        lock(&self.entries).insert(&entry.id, entry.clone(), labels);
    }

    /// For a sandbox that has a new machine.
    pub(crate) fn relabel(&self, record: &records::Record) {
        lock(&self.entries).relabel(&record.sandbox.id, Label::all_of(record));
    }

    pub(crate) fn forget(&self, id: &SandboxId) {
        lock(&self.entries).remove(id);
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).all()
    }

    pub(crate) fn labelled(&self, label: Label) -> Vec<Arc<Entry>> {
        lock(&self.entries).labelled(&label)
    }

    pub(crate) fn entry(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(&id.to_owned().into())
    }

    pub(crate) async fn find(&self, caller: &Caller, id: &SandboxId) -> Result<Arc<Entry>> {
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| is_visible(caller, &entry.org, &entry.id)) {
            let purpose = lock(&entry.published).record.sandbox.purpose.clone();
            return match purpose.filter(|_| entry.status() != Status::Draining) {
                Some(purpose) => Err(Code::Forbidden.with(format!("sandbox {id} is the machine of {purpose}"))),
                None => Ok(entry),
            };
        }
        let reason = self.receipt(caller, id).await?.reason;
        Err(Code::NotFound.with(format!("sandbox {id} {}", reason.describe())))
    }

    pub async fn get(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        Ok(self.find(caller, id).await?.view())
    }

    /// When its `ttl_seconds` began to run. `None` while a call keeps that from running.
    pub fn timer(&self, id: &SandboxId) -> Option<jiff::Timestamp> {
        lock(&self.entry(id.as_str())?.published).idle_since
    }

    /// Every sandbox, with the key that made it.
    pub fn creators(&self) -> Vec<(SandboxId, mayfly_types::KeyId)> {
        self.entries().iter().map(|entry| (entry.id.clone(), lock(&entry.published).record.key.clone())).collect()
    }

    pub fn creator(&self, id: &SandboxId) -> Option<mayfly_types::KeyId> {
        Some(lock(&self.entry(id.as_str())?.published).record.key.clone())
    }

    /// Whether a call keeps its idle timer from running.
    pub fn is_busy(&self, id: &SandboxId) -> bool {
        self.entry(id.as_str())
            .is_some_and(|entry| entry.reason().is_none() && lock(&entry.published).idle_since.is_none())
    }

    pub fn is_leased(&self, id: &SandboxId) -> bool {
        self.entry(id.as_str()).is_some_and(|entry| lock(&entry.published).record.sandbox.lease.is_some())
    }

    /// In the order of creation.
    pub async fn list(&self, caller: &Caller, filter: SandboxFilter) -> Result<Vec<Sandbox>> {
        let wanted = metadata_filter(&filter.metadata)?;
        let page = limits::page(filter.limit)?;
        let after = match filter.after {
            Some(id) => Some(
                self.row(caller, &id.into()).await.map(|row| (row.record.sandbox.created_at, row.record.sandbox.id))?,
            ),
            None => None,
        };
        let mut found: Vec<_> = self
            .entries()
            .iter()
            .filter(|entry| is_visible(caller, &entry.org, &entry.id))
            .map(|entry| entry.view())
            .collect();
        found.retain(|sandbox| {
            filter.status.map_or(!matches!(sandbox.status, Status::Creating | Status::Destroyed), |status| {
                status == sandbox.status
            }) && (sandbox.purpose.is_none() || sandbox.status == Status::Draining)
                && wanted.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
                && after.as_ref().is_none_or(|(at, id)| (sandbox.created_at, &sandbox.id) > (*at, id))
        });
        found.sort_unstable_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        found.truncate(page);
        Ok(found)
    }

    pub(crate) async fn row(&self, caller: &Caller, id: &SandboxId) -> Result<records::Row> {
        let name = id.to_string();
        let row = self.host.ledger.read(move |db| records::find(db, &name)).await?;
        row.filter(|row| is_visible(caller, &row.org, id)).ok_or_else(|| no_such_sandbox(id.as_str()))
    }

    /// Tries now, and gives the receipt whatever came of it. Safe to repeat.
    pub async fn destroy(&self, caller: &Caller, id: &SandboxId, snapshots: Snapshots) -> Result<Receipt> {
        if snapshots == Snapshots::Delete {
            caller.require(Need::Manage)?;
        }
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| is_visible(caller, &entry.org, id)) {
            entry.end_with(Reason::Requested, Some(caller.key.id.clone()), snapshots).await;
            if entry.status() != Status::Destroyed && lock(&entry.published).ending.is_none() {
                return self
                    .receipt(caller, id)
                    .await
                    .map_err(|_| Code::Draining.with(format!("sandbox {id} is still stopping")));
            }
        }
        if snapshots == Snapshots::Delete {
            self.receipt(caller, id).await?;
            self.delete_snapshots_of(caller, id).await?;
        }
        self.receipt(caller, id).await
    }

    pub async fn access(&self, caller: &Caller, id: &SandboxId) -> Result<Access> {
        let activity = self.find(caller, id).await?.ask_unless_ended(Asked::Call).await?;
        Ok(Access::new(activity, self.host.ledger.clone(), Act::by(caller, self.host.now())))
    }

    pub async fn console(&self, caller: &Caller, id: &SandboxId) -> Result<Console> {
        Ok(Console::new(self.find(caller, id).await?))
    }

    pub async fn metrics(&self, caller: &Caller, id: &SandboxId) -> Result<Metrics> {
        let entry = self.find(caller, id).await?;
        let mut tally = self.row(caller, id).await?.tally;
        if let Some((record, machine)) =
            entry.running().filter(|_| matches!(entry.status(), Status::Running | Status::Paused))
        {
            tally.advance(&self.read_meters(&record, &machine).await, &self.host.config);
        }
        Ok(tally.metrics)
    }
}
