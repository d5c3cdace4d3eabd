//! Saving a guest as it is at one instant.
//!
//! While it is stopped, only what it has changed is copied aside. Hashing and compressing come after it has gone on.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use mayfly_catalog::{Contents, SavedVolume, Writing};
use mayfly_chunks::{Digest, Intake, Store, sparse};
use mayfly_types::platform::Platform;
use mayfly_types::{ByteCount, Code, Mib, Mount, OrgId};
use mayfly_util::blocking;
use mayfly_util::{KeyedGuard, KeyedMutex, failpoint};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::instance::handle::Entry;
use crate::host::context::Host;
use crate::machine::plan::{self, Machine};
use crate::host::paths;
use crate::db::sandboxes::Record;
use crate::service::front::Sandboxes;

/// A stopped guest's state, in files that have no name.
pub struct Taken {
    memory: File,
    changed: Vec<Range<u64>>,
    devices: File,
    disk: File,
}

/// A guest in the store, held there until this is dropped.
pub struct Captured {
    pub contents: Contents,
    pub added: ByteCount,
    writing: Writing,
    _boot: (Writing, mayfly_chunks::Hold),
}

impl Captured {
    /// A hold on all its files that can outlast this.
    pub fn share(&self) -> Arc<mayfly_chunks::Hold> {
        self.writing.hold.pin(&self.contents.files());
        self.writing.hold.clone()
    }
}

/// Turns at saving a guest, which takes a processor and room on the disk.
pub struct Saving {
    room: Semaphore,
    /// An organization has half as many, so that its hung guests hold up no other's.
    lanes: (KeyedMutex, u64),
}

impl Saving {
    pub fn new(processors: usize) -> Self {
        let at_once = processors.clamp(2, 8);
        Self { room: Semaphore::new(at_once), lanes: (KeyedMutex::default(), at_once as u64 / 2) }
    }

    async fn turn(&self, entry: &Entry) -> Result<(KeyedGuard, SemaphorePermit<'_>)> {
        let (turns, count) = &self.lanes;
        let lane = entry.id.as_str().bytes().map(u64::from).sum::<u64>() % count;
        Ok((turns.lock(&format!("{} {lane}", entry.org)).await, self.room.acquire().await?))
    }
}

/// What the guest may go on to change is copied, which costs nothing where the filesystem can share blocks.
fn set_aside(store: &Store, file: File, may_change: bool) -> Result<File> {
    if !may_change {
        return Ok(file);
    }
    let copy = store.scratch()?;
    sparse::copy(&file, &copy).context("cannot copy a disk").map(|()| copy)
}

impl Taken {
    /// The machine is paused, and stays so unless it `will_run`.
    pub async fn from(host: &Host, machine: &Machine, size: Mib, will_run: bool) -> Result<Self> {
        failpoint::step("capture").await?;
        let store = host.catalog.store.clone();
        let memory = store.scratch()?;
        let devices = store.scratch()?;
        let written = machine.vm.save_devices(&devices).await.context("cannot save the guest's devices")?;
        let launcher = host.launcher.clone();
        let name = machine.name.clone();
        let disk = machine.directory.join(paths::DISK);
        blocking(move || {
            let changed = match written {
                Some(written) => {
                    sparse::copy(&written, &memory).and_then(|()| sparse::extents(&memory, size.bytes().0))?
                }
                None => launcher.memory_of(&name, size.bytes())?.copy_changes(&memory)?,
            };
            memory.set_len(size.bytes().0)?;
            anyhow::Ok(Self { memory, changed, devices, disk: set_aside(&store, File::open(disk)?, will_run)? })
        })
        .await
    }

    /// Gives the memory, the devices and the disk. `base` is the memory that the machine was started from. Blocks.
    pub fn store(&self, intake: &mut Intake<'_>, base: Option<Digest>) -> mayfly_chunks::Result<[Digest; 3]> {
        Ok([intake.amended(base, &self.memory, &self.changed)?, intake.file(&self.devices)?, intake.file(&self.disk)?])
    }
}

impl Sandboxes {
    /// Saves a sandbox, for its owner. If it `goes_on`, it is left as it was found, and the result has a copy of each
    /// of its volumes. If not, it is left stopped, whatever happens.
    pub(crate) async fn capture(&self, entry: &Entry, goes_on: bool, cancel: &CancellationToken) -> Result<Captured> {
        let host = &self.host;
        let (record, machine) = entry.running().context("it has no machine")?;
        let too_old = "it was created by a version of Mayfly that could not save sandboxes";
        let origin = record.origin.clone().ok_or(Code::Unsupported.with(too_old))?;
        let _turn = machine::unless_cancelled(cancel, self.saving.turn(entry)).await?;
        let boot = self.built_in.keep(host, &entry.org, &origin).await?;

        let synced = match record.paused {
            Some(synced) => synced,
            None => machine.flush_if_it_can().await,
        };
        let began = Instant::now();
        let will_run = goes_on && record.paused.is_none();
        let taken = async {
            machine.vm.pause().await?;
            let taken = Taken::from(host, &machine, record.sandbox.shape.memory_mb, will_run).await?;
            anyhow::Ok((taken, self.take_volumes(&entry.org, &record, &machine, goes_on, will_run).await?))
        }
        .await;
        let pause_ms = began.elapsed().as_millis() as u64;
        failpoint::passed("captured");
        let going = if will_run { Some(machine.go_on(&host.clock, Vec::new()).await?) } else { None };
        let (taken, mut volumes) = taken?;

        failpoint::step("store").await?;
        let writing = host.catalog.writing(&entry.org);
        let sandbox = record.sandbox;
        let platform = Platform { software: origin.software, accelerator: origin.accelerator, ..self.platform.clone() };
        let store = blocking(move || {
            let mut intake = writing.hold.intake();
            let [memory, devices, disk] = taken.store(&mut intake, origin.memory)?;
            for (volume, file) in &mut volumes {
                volume.copy = file.as_ref().map(|file| intake.file(file)).transpose()?;
            }
            let added = intake.finish()?;
            let volumes = volumes.into_iter().map(|(volume, _)| volume).collect();
            let template = sandbox.template;
            let shape = sandbox.shape;
            let network = sandbox.network;
            let contents = Contents {
                template,
                shape,
                network,
                run_as: sandbox.run_as,
                platform,
                boot: origin.boot,
                memory,
                devices,
                disk,
                volumes,
                synced,
                pause_ms,
            };
            // What it shares with older files has not been read, and must at least be there.
            writing.hold.size(&contents.files())?;
            anyhow::Ok(Captured { contents, added, writing, _boot: boot })
        });
        let (captured, gone_on) =
            tokio::join!(store, futures_util::future::OptionFuture::from(going.filter(|_| synced)));
        if let Some(Err(error)) = gone_on {
            tracing::warn!("after it was saved: {error:#}");
        }
        captured
    }

    /// Each with the file that is to be stored for it.
    async fn take_volumes(
        &self,
        org: &OrgId,
        record: &Record,
        machine: &Arc<Machine>,
        copies_all: bool,
        will_run: bool,
    ) -> Result<Vec<(SavedVolume, Option<File>)>> {
        let catalog = &self.host.catalog;
        let mut volumes = Vec::new();
        for (index, mount) in record.sandbox.volumes.iter().cloned().enumerate() {
            let file = match mount.copy {
                true => File::open(machine::volume_copy(&machine.directory, index))?,
                false => catalog.read_volume(org, &mount.name, false).await?,
            };
            if mount.copy || copies_all {
                let store = catalog.store.clone();
                let may_change = will_run && !mount.read_only;
                let file = blocking(move || set_aside(&store, file, may_change)).await?;
                volumes.push((SavedVolume { mount: Mount { copy: true, ..mount }, copy: None, writes: 0 }, Some(file)));
            } else {
                blocking(move || file.sync_all())
                    .await
                    .with_context(|| format!("cannot flush volume {:?}", mount.name))?;
                let writes = catalog.writes(org, &mount.name).await?;
                volumes.push((SavedVolume { mount, copy: None, writes }, None));
            }
        }
        Ok(volumes)
    }
}
