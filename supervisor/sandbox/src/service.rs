//! The supervisor's sandboxes, as the front doors see them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mayfly_ledger::lock;
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::config::OnStop;
use mayfly_types::{
    Accelerator, ChangeLifecycle, Code, Error, Lifecycle, Metrics, NetworkPolicy, OrgId, Ready, Reason, Receipt,
    Result, Sandbox, SandboxFilter, SandboxId, Shape, Status, limits, metadata_filter,
};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Access;
use crate::admission::{Admission, Room};
use crate::bake::Bakes;
use crate::console::Console;
use crate::entry::{Change, Entry, Request};
use crate::host::Host;
use crate::stats::Stats;
use crate::templates::{self, Template};
use crate::{drain, job, records};

pub struct Sandboxes {
    pub(crate) host: Arc<Host>,
    pub(crate) base: Arc<Template>,
    pub(crate) accelerator: Accelerator,
    pub(crate) fallback: Option<String>,
    pub(crate) bakes: Arc<Bakes>,
    pub(crate) admission: Arc<Admission>,
    /// Every sandbox that is not confirmed destroyed.
    entries: Mutex<HashMap<SandboxId, Arc<Entry>>>,
    pub(crate) stats: Stats,
    pub(crate) draining: AtomicBool,
    pub(crate) repairing: tokio::sync::Mutex<()>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
}

/// How long a stop waits for disposals. Whatever is left, the next start finishes.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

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
        let base = templates::base(&host).await?;
        host.network.refill().await?;
        let (accelerator, fallback) = job::choose_accelerator(&host, &base, interrupted).await?;
        let (tasks, stopping) = (TaskTracker::new(), CancellationToken::new());
        let bakes = Bakes::new(host.clone(), base.clone(), accelerator, tasks.clone(), stopping.clone())?;
        let (admission, entries, stats, repairing) = Default::default();
        let draining = AtomicBool::new(host.ledger.setting(drain::SETTING).await?.as_deref() == Some("true"));
        let service = Arc::new(Self {
            host,
            base,
            accelerator,
            fallback,
            bakes,
            admission,
            entries,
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
        let tick = Duration::from_secs(service.host.config.meter_seconds);
        service.every(tick, "record usage", |service| async move { service.meter_all().await });
        let round = Duration::from_secs(service.host.config.reconcile_seconds);
        service.every(round, "reconcile", |service| async move { service.reconcile().await });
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

    /// Finishes what is half done. Running sandboxes are kept if they can be, unless configured otherwise.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.draining.store(true, Ordering::Relaxed);
        let is_shutdown = self.host.enclosures.host_is_shutting_down().await.unwrap_or_else(|error| {
            tracing::error!("cannot tell whether the host is shutting down: {error:#}");
            false
        });
        let destroy = is_shutdown || self.host.config.on_stop == OnStop::Destroy;
        if destroy {
            self.end_all(if is_shutdown { Reason::HostShutdown } else { Reason::SupervisorStopped }).await;
        }
        self.stopping.cancel();
        self.tasks.close();
        let finished = tokio::time::timeout(STOP_PATIENCE, self.tasks.wait()).await.is_ok();
        self.meter_all().await?;
        let left = self.entries().len();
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
            accelerator: self.accelerator,
            fallback: self.fallback.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    pub(crate) fn room(&self) -> anyhow::Result<Room> {
        Room::measure(&self.host.config.data_dir, self.host.network.capacity())
    }

    pub(crate) fn template(&self, name: &str) -> Result<&Template> {
        if name == self.base.name || self.base.aliases.iter().any(|alias| alias == name) {
            return Ok(&self.base);
        }
        Err(Code::UnknownTemplate.with(format!("there is no template {name:?}; this host has {:?}", self.base.name)))
    }

    pub fn templates(&self) -> Vec<mayfly_types::Template> {
        let Template { name, aliases, digests: [root, ..], .. } = &*self.base;
        let (name, aliases, digest) = (name.clone(), aliases.clone(), format!("sha256:{root}"));
        vec![mayfly_types::Template { name, aliases, digest, defaults: Shape::default() }]
    }

    pub(crate) fn register(&self, entry: Arc<Entry>) {
        lock(&self.entries).insert(entry.id.clone(), entry);
    }

    pub(crate) fn forget(&self, id: &SandboxId) {
        lock(&self.entries).remove(id);
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().cloned().collect()
    }

    pub(crate) fn entry(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(&id.to_owned().into()).cloned()
    }

    pub(crate) async fn find(&self, caller: &Caller, id: &SandboxId) -> Result<Arc<Entry>> {
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| is_visible(caller, &entry.org, &entry.id)) {
            return Ok(entry);
        }
        let reason = self.receipt(caller, id).await?.reason;
        Err(Code::NotFound.with(format!("sandbox {id} {}", reason.describe())))
    }

    pub async fn get(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        Ok(self.find(caller, id).await?.view())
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
            filter
                .status
                .map_or(matches!(sandbox.status, Status::Running | Status::Draining), |status| status == sandbox.status)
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
    pub async fn destroy(&self, caller: &Caller, id: &SandboxId) -> Result<Receipt> {
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| is_visible(caller, &entry.org, id)) {
            entry.end(Reason::Requested, Some(caller.key.id.clone())).await;
            if entry.status() != Status::Destroyed && lock(&entry.published).ending.is_none() {
                return self
                    .receipt(caller, id)
                    .await
                    .map_err(|_| Code::Draining.with(format!("sandbox {id} is still stopping")));
            }
        }
        self.receipt(caller, id).await
    }

    pub async fn access(&self, caller: &Caller, id: &SandboxId) -> Result<Access> {
        let activity = self.find(caller, id).await?.ask_running(Request::BeginCall).await?;
        Ok(Access::new(activity, self.host.ledger.clone(), Act::by(caller, self.host.now())))
    }

    pub async fn console(&self, caller: &Caller, id: &SandboxId) -> Result<Console> {
        Ok(Console::new(self.find(caller, id).await?))
    }

    pub async fn metrics(&self, caller: &Caller, id: &SandboxId) -> Result<Metrics> {
        let entry = self.find(caller, id).await?;
        let mut tally = self.row(caller, id).await?.tally;
        if let Some(machine) = entry.machine().filter(|_| entry.status() == Status::Running) {
            tally.advance(&self.read_meters(&entry.record(), &machine).await, &self.host.config);
        }
        Ok(tally.metrics)
    }

    pub async fn lifecycle(&self, caller: &Caller, id: &SandboxId) -> Result<Lifecycle> {
        let entry = self.find(caller, id).await?;
        let published = lock(&entry.published);
        let Sandbox { ttl_seconds, expires_at, .. } = published.record.sandbox;
        let idle = published.idle_since.map_or(0, |since| self.host.now().duration_since(since).as_secs());
        Ok(Lifecycle { ttl_seconds, persistent: false, idle_seconds: idle.try_into().unwrap_or(0), expires_at })
    }

    pub async fn change_lifecycle(
        &self,
        caller: &Caller,
        id: &SandboxId,
        change: ChangeLifecycle,
    ) -> Result<Lifecycle> {
        change.validate()?;
        if let Some(seconds) = change.ttl_seconds {
            self.find(caller, id)
                .await?
                .ask_running(|reply| Request::Change(Change::Ttl(seconds), caller.key.id.clone(), reply))
                .await?;
        }
        self.lifecycle(caller, id).await
    }

    /// Holds for open connections too.
    pub async fn set_network(&self, caller: &Caller, id: &SandboxId, policy: NetworkPolicy) -> Result<()> {
        policy.rules()?;
        self.find(caller, id)
            .await?
            .ask_running(|reply| Request::Change(Change::Network(policy), caller.key.id.clone(), reply))
            .await
    }
}
