//! Pausing and resuming, hibernating and waking. Each has one commit that decides it.
//!
//! Until a wake has committed, its guest does not run. So a crash finds either a sleeper whose volumes are as it left
//! them, or a running sandbox.

use std::sync::Arc;

use anyhow::{Context, Result};
use mayfly_catalog::{Catalog, Class, Item, explain, kind};
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{BootMode, Code, KeyId, SandboxId, Status};
use mayfly_util::lock;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::instance::handle::Entry;
use crate::model::state_machine::{Task, Wish};
use crate::machine::plan::{Plan, unless_cancelled};
use crate::db::sandboxes::{self, Record};
use crate::service::front::Sandboxes;
use crate::images::sources::{Saved, cannot_resume};
use crate::model::accumulator::Reading;
use crate::host::external;
use crate::machine::meter;

const INSTEAD: &str = "wake it with `cold`";
/// Of the console log, how much a sleeper keeps in the ledger.
const CONSOLE_BYTES: usize = 4096;

/// Whether it goes with a machine, rather than stay while its sandbox sleeps.
pub fn is_of_machine(resource: &Resource) -> bool {
    let lasting = [external::KIND, mayfly_tenancy::KEY_KIND, kind::ATTACHMENT, kind::SAVED_STATE, kind::REMOTE_OBJECT];
    !lasting.contains(&&*resource.kind)
}

impl Sandboxes {
    async fn ask_to(&self, caller: &Caller, id: &SandboxId, wish: Wish, cold: bool) -> mayfly_types::Result<()> {
        self.find(caller, id).await?.ask_to(wish, Some(caller.key.id.clone()), cold).await
    }

    pub async fn pause(&self, caller: &Caller, id: &SandboxId) -> mayfly_types::Result<()> {
        self.ask_to(caller, id, Wish::Pause, false).await
    }

    /// Resumes a paused sandbox, or wakes a hibernated one.
    pub async fn wake(&self, caller: &Caller, id: &SandboxId, cold: bool) -> mayfly_types::Result<()> {
        if cold && self.find(caller, id).await?.status() != Status::Hibernated {
            return Err(Code::Conflict.with(format!("sandbox {id} is not hibernated, so it cannot be booted `cold`")));
        }
        self.ask_to(caller, id, Wish::Run, cold).await
    }

    pub async fn hibernate(&self, caller: &Caller, id: &SandboxId) -> mayfly_types::Result<()> {
        self.ask_to(caller, id, Wish::Hibernate, false).await
    }

    /// The same, but it will boot from its disk.
    pub async fn hibernate_cold(&self, caller: &Caller, id: &SandboxId) -> mayfly_types::Result<()> {
        self.ask_to(caller, id, Wish::Hibernate, true).await
    }

    /// The work of a task of the sandbox's owner.
    pub(crate) async fn change_state(
        self: Arc<Self>,
        entry: Arc<Entry>,
        task: Task,
        actor: Option<KeyId>,
        cold: bool,
        cancel: CancellationToken,
    ) -> mayfly_types::Result<()> {
        let act = Act { org: entry.org.clone(), actor, at: self.host.now() };
        let (verb, outcome) = match task {
            Task::Pause => ("pause", self.stop_processors(&entry, &act).await),
            Task::Hibernate => ("hibernate", self.put_to_sleep(&entry, &act, cold, &cancel).await),
            Task::Wake => ("wake", self.bring_back(&entry, &act, cold || entry.view().wakes_cold, &cancel).await),
            _ => ("resume", self.start_processors(&entry, &act).await),
        };
        let Err(error) = outcome else { return Ok(()) };
        if cancel.is_cancelled() {
            return Err(entry.refusal());
        }
        let error = explain(error.context(format!("cannot {verb} sandbox {}", entry.id)));
        if task == Task::Hibernate {
            let id = entry.id.clone();
            let detail = json!({"error": error.error});
            let log = move |db: &Connection| act.record(db, "sandbox.hibernate_failed", id.as_str(), detail);
            if let Err(error) = self.host.ledger.write("event", log).await {
                tracing::error!("cannot record an event: {error}");
            }
        }
        Err(error)
    }

    async fn set_paused(&self, entry: &Entry, act: &Act, paused: Option<bool>) -> Result<()> {
        let record = Record { paused, ..entry.record() };
        let act = act.clone();
        let what = if paused.is_some() { "paused" } else { "resumed" };
        let save = move |db: &Connection| {
            records::update(db, &record)?;
            act.record(db, &format!("sandbox.{what}"), record.sandbox.id.as_str(), json!({})).map(|()| record)
        };
        lock(&entry.published).record = self.host.ledger.write_even_if_full(what, save).await?;
        Ok(())
    }

    /// Lets a guest go on after a task that stopped it has failed.
    async fn undo(&self, entry: &Entry, outcome: Result<()>) -> Result<()> {
        let stopped = entry.running().filter(|(record, _)| outcome.is_err() && record.paused.is_none());
        if let Some((_, machine)) = stopped
            && let Err(error) = machine.go_on(&self.host.clock, Vec::new()).await
        {
            tracing::error!("cannot let it go on: {error:#}");
        }
        outcome
    }

    async fn stop_processors(&self, entry: &Entry, act: &Act) -> Result<()> {
        let machine = entry.machine().context("it has no machine")?;
        let pause = async {
            let synced = machine.flush_if_it_can().await;
            machine.vm.pause().await?;
            self.set_paused(entry, act, Some(synced)).await
        };
        self.undo(entry, pause.await).await
    }

    async fn start_processors(&self, entry: &Entry, act: &Act) -> Result<()> {
        self.set_paused(entry, act, None).await?;
        entry.machine().context("it has no machine")?.go_on(&self.host.clock, Vec::new()).await?.await
    }

    async fn put_to_sleep(&self, entry: &Entry, act: &Act, cold: bool, cancel: &CancellationToken) -> Result<()> {
        let host = &self.host;
        host.catalog.require_durable("hibernated sandboxes")?;
        let (record, machine) = entry.running().context("it has no machine")?;
        // On a host that is being emptied, anything is better than to lose it.
        if self.require_open().is_ok() {
            host.catalog.require_disk()?;
            if let Some(why) =
                record.origin.as_ref().and_then(|origin| origin.software.obstacle(&self.platform.software))
            {
                return Err(Code::CannotResume.with(format!("this host could not wake it again: {why}")).into());
            }
        }
        let save = async {
            let captured = self.capture(entry, false, cancel).await?;
            let mut console = entry.console.lock().await;
            console.refresh(&machine, true).await.context("cannot read its console")?;
            let console_tail = console.tail(CONSOLE_BYTES);
            let now = host.now();
            let mut notes = Vec::new();
            drop(console);
            let reading = meter::read_host(&record, &machine, now, &mut notes).await;
            notes.iter().for_each(|note| tracing::warn!("{note}"));

            let mut record = Record { paused: None, origin: None, console_tail, ..record.clone() };
            // What it could not flush is only in its memory.
            record.sandbox.status = Status::Hibernated;
            record.sandbox.wakes_cold = cold && captured.contents.synced;
            let item = Item::sleeper(&entry.org, &record.key, &record.sandbox, now);
            let item = item.with(captured.contents.clone(), captured.added);
            let act = Act { at: now, ..act.clone() };
            let prices = host.config.clone();
            let id = entry.id.clone();
            let commit = move |db: &Connection| {
                records::add_reading(db, &id, &reading, &prices, now)?;
                records::update(db, &record)?;
                resource::retire(db, id.as_str(), is_of_machine)?;
                item.insert_saved(db)?;
                let detail = json!({"size_bytes": item.added, "expires_at": item.expires_at()});
                act.record(db, "sandbox.hibernated", id.as_str(), detail).map(|()| record)
            };
            let record = host.ledger.write("hibernated", commit).await?;
            let mut published = lock(&entry.published);
            published.record = record;
            published.machine = None;
            Ok(())
        };
        self.undo(entry, save.await).await?;
        machine.is_gone.cancel();
        let released = self.release_retired(entry.id.as_str()).await;
        lock(&entry.published).ticket = None;
        tracing::info!("hibernated");
        released.context("it is hibernated, but its machine is not all gone yet")
    }

    async fn bring_back(
        self: &Arc<Self>,
        entry: &Entry,
        act: &Act,
        cold: bool,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let host = &self.host;
        let record = entry.record();
        let org = entry.org.clone();
        let catalog = &host.catalog;
        let id = entry.id.as_str();
        if !cold {
            let item = catalog.find(&org, Class::Hibernated, id).await?;
            self.require_resumable(item.saved()?, "its memory", INSTEAD)?;
            for volume in item.saved()?.volumes.iter().filter(|volume| volume.copy.is_none()) {
                if catalog.writes(&org, &volume.mount.name).await? != volume.writes {
                    let why = format!("volume {:?} has been written to since it was saved", volume.mount.name);
                    return Err(cannot_resume("its memory", &why, INSTEAD).into());
                }
            }
        }
        let owner = host.ledger.read(move |db| mayfly_tenancy::find_org(db, org.as_str())).await?;
        let ticket = self.admit(&owner.context("its organization is gone")?, &record.sandbox, false).await?;
        let open = async { Ok(catalog.open_saved(&entry.org, Class::Hibernated, id).await?) };
        let (item, hold) = unless_cancelled(cancel, open).await?;
        let saved = Saved { contents: Arc::new(item.saved()?.clone()), hold: Arc::new(hold), cold, is_fresh: false };

        let started = self.restart(entry, act, saved, item, cancel).await;
        if started.is_ok() {
            lock(&entry.published).ticket = Some(ticket);
        } else {
            let id = entry.id.clone();
            host.ledger
                .write_even_if_full("unplanned", move |db| resource::retire(db, id.as_str(), is_of_machine))
                .await?;
        }
        let going = match (started, entry.machine()) {
            (Ok(volumes), Some(machine)) if !cold => async { machine.go_on(&host.clock, volumes).await?.await }.await,
            (started, _) => started.map(drop),
        };
        let service = self.clone();
        let id = entry.id.clone();
        let release = self.tasks.spawn(async move {
            // The reconciler goes on with what is left, and the audit shows it.
            if let Err(error) = service.release_retired(id.as_str()).await {
                tracing::warn!(sandbox = %id, "{error:#}");
            }
        });
        // A call that woke it need not wait for the store to be collected.
        if going.is_err() || act.actor.is_some() {
            release.await?;
        }
        going
    }

    /// Up to the commit that makes it a running sandbox again. Gives the volumes that its guest is to mount.
    async fn restart(
        &self,
        entry: &Entry,
        act: &Act,
        saved: Saved,
        item: Item,
        cancel: &CancellationToken,
    ) -> Result<Vec<mayfly_protocol::Volume>> {
        let host = &self.host;
        let mut record = entry.record();
        let cold = saved.cold;
        let files = unless_cancelled(cancel, self.unpack(&saved)).await?;
        let (origin, needed) = self.origin_of(&saved);
        let plan = Plan::new(host).await?;
        let planner = act.clone();
        let id = entry.id.clone();
        let planned = plan.resources();
        let machine = plan.id.clone();
        let insert = move |db: &Connection| {
            Catalog::add_machine(db, &planner.org, id.as_str(), &machine, &needed)?;
            resource::record(db, &planner.org, id.as_str(), &planned)
        };
        if let Err(error) = host.ledger.write("plan", insert).await {
            plan.abandon(host).await;
            return Err(error.into());
        }

        let (machine, volumes) =
            self.make(&entry.org, &record.sandbox, &plan, files, cancel, &mut Default::default()).await?;
        if cold {
            // From here its volumes may change, and no longer fit its saved memory.
            let environment = record.environment(host).await?;
            let user = act.clone();
            let mut mounts = record.sandbox.volumes.clone();
            host.ledger.write("volumes_used", move |db| Catalog::resume_use(db, &user, &mut mounts)).await?;
            unless_cancelled(cancel, self.identify(&machine, &record.sandbox, environment, volumes.clone())).await?;
            record.sandbox.boot_mode = Some(BootMode::Cold);
            record.sandbox.wakes_cold = false;
        }
        let now = host.now();
        record.sandbox.status = Status::Running;
        record.origin = Some(origin);
        record.console_tail = String::new();
        record.machine = plan.id;
        record.traffic_before = plan.traffic_before;
        record.host_boot_id = host.boot_id.clone();
        record.cpu_ms_before = 0;
        let act = Act { at: now, ..act.clone() };
        let prices = host.config.clone();
        let id = entry.id.clone();
        let commit = move |db: &Connection| {
            let asleep = Reading { stored: Some((item.billed(), now)), ..Reading::default() };
            records::add_reading(db, &id, &asleep, &prices, now)?;
            record.woken = records::find(db, id.as_str())?.map(|row| (now, row.tally.metrics.usage));
            Catalog::resume_use(db, &act, &mut record.sandbox.volumes)?;
            Catalog::end_sleep(db, &id)?;
            records::update(db, &record)?;
            records::set_idle_since(db, &id, Some(now))?;
            act.record(db, "sandbox.woke", id.as_str(), json!({"cold": cold})).map(|()| record)
        };
        let record = host.ledger.write("awake", commit).await?;
        self.relabel(&record);
        let mut published = lock(&entry.published);
        published.record = record;
        published.machine = Some(machine);
        tracing::info!(cold, "woke");
        Ok(volumes)
    }

    /// Whether a sleeper has expired, as the ledger has it now.
    pub(crate) async fn has_overslept(&self, entry: &Entry) -> bool {
        let item = self.host.catalog.find(&entry.org, Class::Hibernated, entry.id.as_str()).await;
        item.is_ok_and(|item| item.expires_at().is_some_and(|at| at <= self.host.now()))
    }
}
