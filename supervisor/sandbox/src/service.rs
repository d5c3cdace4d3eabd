//! The supervisor's sandboxes, as the front doors see them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mayfly_ledger::lock;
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
use crate::meter::Merge;
use crate::templates::{self, Template};
use crate::{job, records};

pub struct Sandboxes {
    pub(crate) host: Arc<Host>,
    pub(crate) base: Arc<Template>,
    pub(crate) accelerator: Accelerator,
    pub(crate) fallback: Option<String>,
    pub(crate) bakes: Arc<Bakes>,
    pub(crate) admission: Arc<Admission>,
    /// Every sandbox that is not confirmed destroyed.
    entries: Mutex<HashMap<SandboxId, Arc<Entry>>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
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
        let (admission, entries) = Default::default();
        let service = Arc::new(Self { host, base, accelerator, fallback, bakes, admission, entries, tasks, stopping });
        service.recover().await?;
        service.release_abandoned_jobs().await?;
        if let Err(error) = service.bakes.collect().await {
            tracing::error!("cannot collect the store: {error:#}");
        }
        let tick = Duration::from_secs(service.host.config.meter_seconds);
        service.every(tick, "record usage", |service| async move { service.meter_all().await });
        Ok(service)
    }

    /// Runs `work` now and then on a timer, until the supervisor stops. A round that has begun is finished.
    pub(crate) fn every<F>(self: &Arc<Self>, period: Duration, what: &'static str, work: fn(Arc<Self>) -> F)
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let service = self.clone();
        self.tasks.spawn(async move {
            let mut timer = tokio::time::interval(period);
            timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            while service.stopping.run_until_cancelled(timer.tick()).await.is_some() {
                if let Err(error) = work(service.clone()).await {
                    tracing::error!("cannot {what}: {error:#}");
                }
            }
        });
    }

    /// Bakes and probes that a crash interrupted, or whose release failed.
    pub(crate) async fn release_abandoned_jobs(&self) -> anyhow::Result<()> {
        let open = self.host.ledger.read(mayfly_ledger::resource::all_open).await?;
        let jobs = open.into_iter().filter(|row| row.org == OrgId::system()).map(|row| row.holder);
        for holder in jobs.collect::<std::collections::BTreeSet<_>>() {
            let is_running = lock(&self.host.jobs).contains(&holder);
            if !is_running && let Err(error) = job::release(&self.host, &holder).await {
                tracing::error!(holder, "{error:#}");
            }
        }
        Ok(())
    }

    /// Finishes what is half done. Running sandboxes are kept or destroyed, as configured.
    pub async fn stop(&self) -> anyhow::Result<()> {
        if self.host.config.on_stop == OnStop::Destroy {
            let entries = self.entries();
            let ends =
                entries.iter().map(|entry| entry.ask(|reply| Request::End(Reason::SupervisorStopped, Some(reply))));
            for error in futures_util::future::join_all(ends).await.into_iter().flatten().filter_map(Result::err) {
                tracing::error!("cannot destroy a sandbox: {error}");
            }
        }
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.meter_all().await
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

    /// Another organization's sandbox is no different from none.
    pub(crate) async fn find(&self, org: &OrgId, id: &SandboxId) -> Result<Arc<Entry>> {
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| entry.org == *org) {
            return Ok(entry);
        }
        let reason = self.receipt(org, id).await?.reason;
        Err(Code::NotFound.with(format!("sandbox {id} {}", reason.describe())))
    }

    pub async fn get(&self, org: &OrgId, id: &SandboxId) -> Result<Sandbox> {
        Ok(self.find(org, id).await?.view())
    }

    /// In the order of creation.
    pub async fn list(&self, org: &OrgId, filter: SandboxFilter) -> Result<Vec<Sandbox>> {
        let wanted = metadata_filter(&filter.metadata)?;
        filter.limit.map(|limit| limits::within("limit", limit, limits::PAGE)).transpose()?;
        let after = match filter.after {
            Some(id) => Some(
                self.row(org, &id.into()).await.map(|row| (row.record.sandbox.created_at, row.record.sandbox.id))?,
            ),
            None => None,
        };
        let mut found: Vec<_> =
            self.entries().iter().filter(|entry| entry.org == *org).map(|entry| entry.view()).collect();
        found.retain(|sandbox| {
            filter
                .status
                .map_or(matches!(sandbox.status, Status::Running | Status::Draining), |status| status == sandbox.status)
                && wanted.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
                && after.as_ref().is_none_or(|(at, id)| (sandbox.created_at, &sandbox.id) > (*at, id))
        });
        found.sort_unstable_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        found.truncate(filter.limit.map_or(usize::MAX, |limit| limit as usize));
        Ok(found)
    }

    pub(crate) async fn row(&self, org: &OrgId, id: &SandboxId) -> Result<records::Row> {
        let name = id.to_string();
        let row = self.host.ledger.read(move |db| records::find(db, &name)).await?;
        row.filter(|row| row.org == *org).ok_or_else(|| no_such_sandbox(id.as_str()))
    }

    /// Tries now, and gives the receipt whatever came of it. Safe to repeat.
    pub async fn destroy(&self, org: &OrgId, id: &SandboxId) -> Result<Receipt> {
        if let Some(entry) = self.entry(id.as_str()).filter(|entry| entry.org == *org)
            && let Some(Err(error)) = entry.ask(|reply| Request::End(Reason::Requested, Some(reply))).await
        {
            return Err(
                Code::Draining.with(format!("sandbox {id} is not confirmed gone, and will be tried again: {error}"))
            );
        }
        self.receipt(org, id).await
    }

    pub async fn access(&self, org: &OrgId, id: &SandboxId) -> Result<Access> {
        self.find(org, id).await?.ask_running(Request::BeginCall).await
    }

    pub async fn console(&self, org: &OrgId, id: &SandboxId) -> Result<Console> {
        Ok(Console::new(self.find(org, id).await?))
    }

    pub async fn metrics(&self, org: &OrgId, id: &SandboxId) -> Result<Metrics> {
        let entry = self.find(org, id).await?;
        let known = self.row(org, id).await?.reading;
        Ok(match entry.machine().filter(|_| entry.status() == Status::Running) {
            Some(machine) => known.merge(self.read_meters(&entry.record(), &machine).await),
            None => known,
        })
    }

    pub async fn lifecycle(&self, org: &OrgId, id: &SandboxId) -> Result<Lifecycle> {
        let entry = self.find(org, id).await?;
        let published = lock(&entry.published);
        let Sandbox { ttl_seconds, expires_at, .. } = published.record.sandbox;
        let idle = published.idle_since.map_or(0, |since| self.host.now().duration_since(since).as_secs());
        Ok(Lifecycle { ttl_seconds, persistent: false, idle_seconds: idle.try_into().unwrap_or(0), expires_at })
    }

    pub async fn change_lifecycle(&self, org: &OrgId, id: &SandboxId, change: ChangeLifecycle) -> Result<Lifecycle> {
        change.validate()?;
        if let Some(seconds) = change.ttl_seconds {
            self.find(org, id).await?.ask_running(|reply| Request::Change(Change::Ttl(seconds), reply)).await?;
        }
        self.lifecycle(org, id).await
    }

    /// Holds for open connections too.
    pub async fn set_network(&self, org: &OrgId, id: &SandboxId, policy: NetworkPolicy) -> Result<()> {
        policy.rules()?;
        self.find(org, id).await?.ask_running(|reply| Request::Change(Change::Network(policy), reply)).await
    }
}
