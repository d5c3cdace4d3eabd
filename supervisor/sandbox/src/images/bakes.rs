//! Bakes: a built-in template booted once in a shape and saved, so that every later create is a restore.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use mayfly_chunks::{Digest, Hold, Root};
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Program, Reply, Request};
use mayfly_types::platform::Platform;
use mayfly_types::{Accelerator, BootMode, Durable, INTERPRETER_TEMPLATE, OrgId, ProcessId, Shape};
use mayfly_util::blocking;
use mayfly_util::lock;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::images::built_in::{BuiltIn, Template};
use crate::lifecycle::saver::Taken;
use crate::host::context::Host;
use crate::machine::job::{self, Job};
use crate::machine::plan::{Files, Machine, unless_cancelled};
use crate::machine::interpreter;
use crate::model::accumulator as tally;

/// Emulation on a loaded host is slow.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// A guest tidies up after its last command, and its kernel tunes its clock a second after booting. Every clone would
/// repeat what is undone when it is saved.
const REST: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 2;
/// Leaves the shell in memory for the clones, and makes a mount point cheap to create.
pub const WARM_UP: &str = "env true; mkdir -p /mnt/volume; rmdir /mnt/volume";

#[derive(Serialize, Deserialize)]
struct Record {
    template: String,
    shape: Shape,
    /// Of the memory, the devices and the disk.
    files: [Digest; 3],
    created_at: Option<jiff::Timestamp>,
}

/// A bake's unpacked files. It is not evicted while one of these exists beside the cache's own.
pub struct Bake {
    pub files: Files,
    pub memory: Digest,
    _hold: Hold,
    key: String,
    fresh: bool,
}

/// A template's name, and a shape.
type Which = (&'static str, Shape);
type Pending = Shared<BoxFuture<'static, Result<Arc<Bake>, String>>>;

pub struct Bakes {
    host: Arc<Host>,
    built_in: Arc<BuiltIn>,
    accelerator: Accelerator,
    /// What every bake here depends on, other than its root and its shape.
    basis: String,
    cache: Mutex<HashMap<Which, Pending>>,
    /// When each was last asked for, until that is written down.
    used: Mutex<HashMap<String, jiff::Timestamp>>,
    turns: Semaphore,
    is_collection_due: AtomicBool,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

fn all(db: &Connection) -> mayfly_ledger::Result<Vec<(String, Record)>> {
    rows(db, "SELECT key, record FROM bakes ORDER BY used_at DESC", [], |row| {
        Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
    })
}

fn describe(Record { template, shape, .. }: &Record) -> String {
    format!("{template} ({} cpu, {}, disk {})", shape.cpu, shape.memory_mb, shape.disk_mb)
}

pub fn roots(db: &Connection) -> mayfly_ledger::Result<Vec<Root>> {
    let root = |(_, record)| Root {
        name: describe(&record),
        scope: OrgId::system(),
        files: record.files.into(),
        is_remote: false,
    };
    Ok(all(db)?.into_iter().map(root).collect())
}

impl Bakes {
    pub fn new(
        host: Arc<Host>,
        built_in: Arc<BuiltIn>,
        platform: &Platform,
        tasks: TaskTracker,
        stopping: CancellationToken,
    ) -> Result<Arc<Self>> {
        let accelerator = platform.accelerator;
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let vmm = host.driver.fingerprint(accelerator);
        let setup = &host.site.setup;
        let basis =
            format!("{:?} {vmm} {platform:?} {kernel} {setup:?} {:?}", &built_in.base.digests[1..], host.site.env);
        let (cache, used, is_collection_due) = Default::default();
        let turns = Semaphore::new(AT_ONCE);
        Ok(Arc::new(Self {
            host,
            built_in,
            accelerator,
            basis,
            cache,
            used,
            turns,
            is_collection_due,
            tasks,
            stopping,
        }))
    }

    pub fn basis(&self) -> Digest {
        Digest::of(self.basis.as_bytes())
    }

    fn key(&self, template: &Template, Shape { cpu, memory_mb, disk_mb }: Shape) -> String {
        Digest::of(format!("{} {} {cpu} {memory_mb} {disk_mb}", self.basis, template.digests[0]).as_bytes()).to_string()
    }

    /// Callers share one bake. Once it has begun, it goes on even if they all leave.
    pub async fn get(self: &Arc<Self>, template: Arc<Template>, shape: Shape) -> Result<(Arc<Bake>, BootMode)> {
        let which = (template.name, shape);
        let start = || {
            let bakes = self.clone();
            let task = self.tasks.spawn(async move {
                let obtained = bakes.obtain(&template, shape).await;
                obtained.map_err(|error| format!("{error:#}")).inspect_err(|_| bakes.forget(which))
            });
            task.map(|joined| joined.map_err(|error| error.to_string())?).boxed().shared()
        };
        let pending = lock(&self.cache).entry(which).or_insert_with(start).clone();
        let waited = pending.peek().is_none();
        let bake = pending.await.map_err(|error| anyhow!("cannot bake the template: {error}"))?;
        lock(&self.used).insert(bake.key.clone(), self.host.now());
        let mode = if waited && bake.fresh { BootMode::Bake } else { BootMode::Snapshot };
        Ok((bake, mode))
    }

    /// Does all that a sandbox of the default shape does, whatever the quotas or drain mode say: a restore, a command,
    /// and a confirmed release.
    pub async fn prove(self: &Arc<Self>) -> Result<()> {
        let (bake, _) =
            unless_cancelled(&self.stopping, self.get(self.built_in.base.clone(), Shape::default())).await?;
        let job = Job::new("proof", bake.files.clone(), Shape::default(), self.accelerator, TIMEOUT);
        let command = async |machine: Machine| {
            let command = tokio::time::timeout(TIMEOUT, run(&machine, Program::Shell("true".into())));
            unless_cancelled(&self.stopping, async { command.await.context("a command hangs")? }).await
        };
        job::run(&self.host, job, &self.stopping, command).await?;
        let open = self.host.ledger.read(mayfly_ledger::resource::all_open).await?;
        match open.into_iter().find(|row| row.holder.starts_with("proof")) {
            Some(row) => Err(anyhow!("its {} survived: {}", row.resource.kind, row.error.unwrap_or_default())),
            None => Ok(()),
        }
    }

    /// Makes the next create read the bake from the store again, and so verify it.
    pub fn forget(&self, which: Which) {
        lock(&self.cache).remove(&which);
    }

    async fn obtain(&self, template: &Template, shape: Shape) -> Result<Arc<Bake>> {
        let key = self.key(template, shape);
        let hold = self.host.catalog.store.hold(&OrgId::system());
        let ledger = &self.host.ledger;
        if let Some((_, record)) = ledger.read(all).await?.into_iter().find(|(known, _)| *known == key) {
            self.host.catalog.pin_unnamed(&hold, &record.files).await;
            match self.unpack(template, hold, record.files, key.clone(), false).await {
                Ok(bake) => return Ok(bake),
                Err(error) => tracing::warn!("baking again, because the stored bake is unusable: {error:#}"),
            }
        }
        let _turn = self.turns.acquire().await?;
        // Otherwise creates that hang up could queue bakes without end, outside every quota.
        let is_wanted =
            lock(&self.cache).get(&(template.name, shape)).is_some_and(|pending| pending.strong_count() > Some(1));
        ensure!(is_wanted, "nobody was waiting for it any more");
        tracing::info!(template = template.name, ?shape, "baking");
        let job = Job::new("bake", template.files(), shape, self.accelerator, TIMEOUT);
        let saved = job::run(&self.host, job, &self.stopping, |machine| self.save(template, machine, key, shape)).await;
        // Also clears away what a failed bake had stored.
        if let Err(error) = self.collect().await {
            tracing::error!("cannot collect the store: {error:#}");
        }
        saved
    }

    async fn save(&self, template: &Template, machine: Machine, key: String, shape: Shape) -> Result<Arc<Bake>> {
        let settle = async {
            let warm_up = Program::Shell(WARM_UP.into());
            for program in [Program::Argv(self.host.site.setup.clone()), warm_up] {
                tokio::time::timeout(TIMEOUT, run(&machine, program))
                    .await
                    .context("a command of the bake hangs")??;
            }
            if template.name == INTERPRETER_TEMPLATE {
                interpreter::start(&machine).await?;
            }
            machine.ask(&Request::Sync, TIMEOUT).await?;
            tokio::time::sleep(REST).await;
            machine.vm.pause().await
        };
        unless_cancelled(&self.stopping, settle).await?;
        let taken = Taken::from(&self.host, &machine, shape.memory_mb, false).await?;
        let hold = self.host.catalog.store.hold(&OrgId::system());
        let store = move || {
            let mut intake = hold.intake();
            let files = taken.store(&mut intake, None)?;
            intake.finish()?;
            anyhow::Ok((files, hold))
        };
        let (files, hold) = blocking(store).await?;
        let record = Json(Record { template: template.name.into(), shape, files, created_at: Some(self.host.now()) });
        let now = Time(self.host.now());
        let sql = "REPLACE INTO bakes VALUES (?, ?, ?, ?)";
        let name = key.clone();
        self.host
            .ledger
            .write("bake", move |db| change(db, sql, (name, OrgId::system().as_str(), record, now)))
            .await?;
        self.unpack(template, hold, files, key, true).await
    }

    async fn unpack(
        &self,
        template: &Template,
        hold: Hold,
        [memory, devices, disk]: [Digest; 3],
        key: String,
        fresh: bool,
    ) -> Result<Arc<Bake>> {
        let template = template.files();
        blocking(move || {
            // A good cached image would hide the loss of a chunk.
            hold.size(&[memory, devices, disk])?;
            let resume = Some([hold.image(memory)?, hold.image(devices)?]);
            let disk = Some(hold.image(disk)?);
            anyhow::Ok(Arc::new(Bake { files: Files { resume, disk, ..template }, memory, _hold: hold, key, fresh }))
        })
        .await
    }

    /// Drops bakes that nothing here can restore or that are past the limit, then all in the store that is not needed.
    /// A running VMM has its files open, so it loses nothing.
    pub async fn collect(&self) -> Result<()> {
        self.is_collection_due.store(true, Ordering::Relaxed);
        if !self.host.catalog.may_delete() {
            return Ok(());
        }
        self.is_collection_due.store(false, Ordering::Relaxed);
        let used = std::mem::take(&mut *lock(&self.used));
        let touch = move |db: &Connection| {
            used.into_iter().try_for_each(|(key, at)| {
                change(db, "UPDATE bakes SET used_at = ? WHERE key = ?", (Time(at), key)).map(drop)
            })?;
            all(db)
        };
        let mut dropped = Vec::new();
        let mut kept = 0;
        for (key, record) in self.host.ledger.write_even_if_full("bakes_used", touch).await? {
            let has_room = kept < self.host.config.max_bakes;
            let wanted = match self.built_in.known().find(|template| template.name == record.template) {
                Some(template) => {
                    key == self.key(template, record.shape) && (has_room || !self.evict((template.name, record.shape)))
                }
                None => has_room,
            };
            if wanted {
                kept += 1;
            } else {
                dropped.push(key);
            }
        }
        if !dropped.is_empty() {
            let delete = move |db: &Connection| {
                dropped.iter().try_for_each(|key| change(db, "DELETE FROM bakes WHERE key = ?", [key]).map(drop))
            };
            self.host.ledger.write_even_if_full("bakes_dropped", delete).await?;
        }
        self.host.catalog.collect(&OrgId::system()).await.map(drop)
    }

    /// Makes up for a collection that was put off.
    pub async fn collect_if_due(&self) -> Result<()> {
        if self.is_collection_due.load(Ordering::Relaxed) { self.collect().await } else { Ok(()) }
    }

    /// Takes it out of the cache, unless a create is using it.
    fn evict(&self, which: Which) -> bool {
        let mut cache = lock(&self.cache);
        let in_use = cache.get(&which).is_some_and(|pending| {
            pending.strong_count() > Some(1)
                || !matches!(pending.peek(), Some(Ok(bake)) if Arc::strong_count(bake) == 1)
        });
        if !in_use {
            cache.remove(&which);
        }
        !in_use
    }

    /// The template and its bakes, for the audit.
    pub async fn durable(&self) -> Result<Vec<Durable>> {
        let hold = self.host.catalog.store.hold(&OrgId::system());
        let pinned = self.host.ledger.read(all).await?;
        pinned.iter().for_each(|(_, record)| hold.pin(&record.files));
        // Only what the ledger names after the pin is sure to be whole.
        let uses = |db: &Connection| {
            rows(db, "SELECT key, used_at FROM bakes", [], |row| Ok((row.get(0)?, row.get::<_, Time>(1)?.0)))
        };
        let mut used: HashMap<String, _> = self.host.ledger.read(uses).await?.into_iter().collect();
        used.iter_mut().for_each(|(key, at)| *at = lock(&self.used).get(key).copied().unwrap_or(*at));

        let first = pinned.iter().filter_map(|(_, record)| record.created_at).min();
        let template = |files| ("template", self.built_in.base.name.into(), files, first, used.values().max().copied());
        let bake = |(key, record): &(String, Record)| {
            Some(("bake", describe(record), record.files, record.created_at, Some(*used.get(key)?)))
        };
        let items: Vec<_> =
            self.built_in.base.stored().map(template).into_iter().chain(pinned.iter().filter_map(bake)).collect();
        let prices = self.host.config.clone();
        let line = move |(kind, name, files, created_at, last_used_at): (&str, _, [Digest; 3], _, _)| {
            let org = OrgId::system();
            let size_bytes = hold.size(&files)?;
            let owner = org.to_string();
            let monthly_cost_micros = tally::monthly_cost(size_bytes, &prices);
            let kind = kind.into();
            let remote = None;
            let expires_at = None;
            anyhow::Ok(Durable {
                kind,
                name,
                org,
                owner,
                created_at,
                last_used_at,
                remote,
                size_bytes,
                monthly_cost_micros,
                expires_at,
            })
        };
        blocking(move || items.into_iter().map(line).collect::<Result<_>>()).await
    }
}

pub async fn run(machine: &Machine, program: Program) -> Result<()> {
    let id = ProcessId::generate().to_string();
    let command = Command::new(program);
    let guest = machine.channel.guest().await?;
    let (_sender, mut call) = guest.open(&Request::Start { id, command, attach: true }).await?;
    loop {
        if let Frame::Message(Reply::Exited(exit)) = call.next().await? {
            ensure!(exit.code == 0, "a command in the guest exited with {}", exit.code);
            return Ok(());
        }
    }
}
