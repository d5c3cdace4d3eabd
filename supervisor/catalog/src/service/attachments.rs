//! Who has a volume: one writer, or any number of readers.
//!
//! The ledger decides that. The kernel enforces it too: a VMM inherits a lock with the file, so one that survives its
//! release still keeps the next out.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_chunks::sparse;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Describe, Error, Mib, Mount, OrgId, SandboxId};
use mayfly_util::{KeyedGuard, allocated_bytes, blocking, run_blocking};

use crate::db::attachments::{self, Attachment};
use crate::db::items::{self, by_id, find};
use crate::model::item::{Class, Item};
use crate::model::kind;
use crate::model::superblock::{self, Superblock};
use crate::service::catalog::Catalog;
use crate::service::volume_file;

/// How long to wait for a lock that another holds. A copy of a large volume holds it for the longest.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(600);
/// A VMM that is being forked has every descriptor of the supervisor's for a moment.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);

/// Running sandboxes, as far as a copy of their volumes needs them.
#[async_trait]
pub trait Writers: Send + Sync {
    /// Flushes and stops a sandbox until the result is dropped. Gives `None` if it has no machine now.
    async fn quiesce(&self, sandbox: &SandboxId) -> Option<Box<dyn Send>>;
}

/// A volume's file, locked for a machine.
pub struct Opened {
    pub file: File,
    /// The size that the guest is to grow its filesystem to.
    pub grow_to: Option<Mib>,
    /// Whether its last writer left work for the next mount, which a reader cannot do.
    pub needs_recovery: bool,
    /// Whether there is every reason to think that it mounts: it has before, and was left clean.
    pub is_routine: bool,
}

pub fn require_detached(db: &Connection, item: &Item) -> Result<()> {
    if let Some(Attachment { sandbox, .. }) = attachments::of_volume(db, &item.id)?.first() {
        return Err(Code::Conflict.with(format!("volume {:?} is attached to sandbox {sandbox}", item.name)).into());
    }
    Ok(())
}

/// Lists a sandbox's volumes as they will be once it has let go of them.
pub fn as_if_detached(db: &Connection, sandbox: &SandboxId, now: Timestamp) -> Result<Vec<Item>> {
    let mut volumes = Vec::new();
    for id in attachments::volumes_of(db, sandbox)? {
        let Some(mut item) = by_id(db, &id)? else { continue };
        let is_last_user = attachments::of_volume(db, &id)?.len() == 1;
        item.term.since = is_last_user.then_some(now);
        volumes.push(item);
    }
    Ok(volumes)
}

/// Takes the lock if it is free, and tells whether it was.
pub(super) fn try_lock(file: &File, exclusive: bool) -> std::io::Result<bool> {
    match if exclusive { file.try_lock() } else { file.try_lock_shared() } {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(super) async fn lock(file: &File, exclusive: bool, timeout: Duration) -> anyhow::Result<()> {
    let began = Instant::now();
    while !try_lock(file, exclusive)? {
        ensure!(began.elapsed() < timeout, "a process still has the volume open");
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

impl Catalog {
    /// Records that a sandbox has those of `mounts` that are not its own copies, and fills in their sizes.
    pub fn attach(
        db: &Connection,
        act: &Act,
        caller: &Caller,
        sandbox: &SandboxId,
        mounts: &mut [Mount],
    ) -> Result<()> {
        for mount in mounts.iter_mut().filter(|mount| !mount.copy) {
            let mut item = find(db, &act.org, Class::Volume, &mount.name)?.seen_by(caller)?;
            item.require_open_to(caller)?;
            item.require_not_frozen()?;
            for other in attachments::of_volume(db, &item.id)? {
                if !(other.read_only && mount.read_only) {
                    let taken = format!("volume {:?} is attached to sandbox {}", item.name, other.sandbox);
                    let rule = "it can have one writer, or any number of readers";
                    return Err(Code::Conflict.with(format!("{taken}: {rule}")).into());
                }
            }
            let name = format!("{} in {sandbox}", item.name);
            let attachment =
                Attachment { name, volume: item.id.clone(), sandbox: sandbox.clone(), read_only: mount.read_only };
            attachments::insert(db, &attachment)?;
            let detail = serde_json::json!({"volume": item.id});
            let resource = Resource { detail, ..Resource::new(kind::ATTACHMENT, attachment.name) };
            resource::record(db, &act.org, sandbox.as_str(), &[resource])?;
            item.term.since = None;
            item.space.attached_at = Some(act.at);
            item.update(db)?;
        }
        Self::resume_use(db, act, mounts)
    }

    /// Notes that a machine may use its volumes after this commit, and brings the sizes in `mounts` up to date.
    pub fn resume_use(db: &Connection, act: &Act, mounts: &mut [Mount]) -> Result<()> {
        for mount in mounts.iter_mut().filter(|mount| !mount.copy) {
            let mut item = find(db, &act.org, Class::Volume, &mount.name)?;
            item.used_at = act.at;
            mount.size_mb = item.space.size_mb;
            item.space.writes += u64::from(!mount.read_only);
            item.update(db)?;
        }
        Ok(())
    }

    /// Notes that a guest has mounted these volumes, and has grown the filesystems that it may write.
    pub fn mounted(db: &Connection, org: &OrgId, mounts: &[Mount]) -> Result<()> {
        for mount in mounts.iter().filter(|mount| !mount.copy && !mount.read_only) {
            let mut item = find(db, org, Class::Volume, &mount.name)?;
            item.space.formatted_mb = mount.size_mb;
            item.update(db)?;
        }
        Ok(())
    }

    /// Gives how many writers an attached volume has had.
    pub async fn writes(&self, org: &OrgId, name: &str) -> Result<u64, Error> {
        Ok(self.find(org, Class::Volume, name).await?.space.writes)
    }

    /// Takes the lock that a reader holds while it checks whether a volume needs recovery, and recovers it.
    pub async fn lock_for_recovery(&self, org: &OrgId, name: &str) -> KeyedGuard {
        self.locks.lock(&format!("recover {org} {name}")).await
    }

    /// Opens and locks a volume's file, for a machine of a sandbox that has the volume attached.
    pub async fn lock_volume(&self, org: &OrgId, name: &str, write: bool) -> Result<Opened, Error> {
        let file = self.read_volume(org, name, write).await?;
        lock(&file, write, LOCK_TIMEOUT).await.with_context(|| format!("cannot lock volume {name:?}"))?;
        let space = self.find(org, Class::Volume, name).await?.space;
        let length = file.metadata()?.len();
        let grow_to =
            Some(space.size_mb).filter(|size| write && space.formatted_mb < *size && length <= size.bytes().0);
        if let Some(size) = grow_to {
            file.set_len(size.bytes().0)?;
        }
        let mut superblock = Superblock([0; _]);
        file.read_exact_at(&mut superblock.0, superblock::OFFSET)
            .with_context(|| format!("cannot read volume {name:?}"))?;
        let is_routine = superblock.is_clean() && space.formatted_mb == space.size_mb;
        Ok(Opened { file, grow_to, needs_recovery: superblock.needs_recovery(), is_routine })
    }

    /// Opens a volume's file without a lock. The caller must have stopped its writer.
    pub async fn read_volume(&self, org: &OrgId, name: &str, write: bool) -> Result<File, Error> {
        let path = volume_file::path(&self.config.data_dir, &self.find(org, Class::Volume, name).await?.id);
        File::options().read(true).write(write).open(path).describe_with(|| format!("cannot open volume {name:?}"))
    }

    /// Copies a volume as it is at one instant, and gives how many writers it had had by then, or more.
    ///
    /// `promised` is the room that `target` has been promised, if it is a volume itself.
    pub(crate) async fn copy_volume(
        &self,
        id: &str,
        target: &File,
        promised: Mib,
        writers: &dyn Writers,
    ) -> Result<u64, Error> {
        let gone = || Code::NotFound.with("the volume has been deleted");
        let began = Instant::now();
        let wanted = id.to_owned();
        let source = match File::open(volume_file::path(&self.config.data_dir, id)) {
            Err(error) => {
                self.ledger.read(move |db| items::ready_by_id(db, &wanted)).await?.ok_or_else(gone)?;
                return Err(error).describe("cannot open the volume's file");
            }
            Ok(source) => source,
        };
        let stopped = loop {
            if try_lock(&source, false)? {
                break None;
            }
            let id = id.to_owned();
            if let Some(Attachment { sandbox, read_only: false, .. }) =
                self.ledger.read(move |db| attachments::of_volume(db, &id)).await?.pop()
                && let Some(stopped) = writers.quiesce(&sandbox).await
            {
                break Some(stopped);
            }
            if began.elapsed() >= LOCK_TIMEOUT {
                return Err(Error::internal("a process that cannot be stopped is writing to the volume"));
            }
            tokio::time::sleep(POLL).await;
        };
        self.copy_file(source, target, promised).await?;
        drop(stopped);
        Ok(self.ledger.read(move |db| by_id(db, &wanted)).await?.ok_or_else(gone)?.space.writes)
    }

    /// Copies a file that nothing is writing to. `promised` is the room that `target` has been promised.
    pub(super) async fn copy_file(&self, source: File, target: &File, promised: Mib) -> Result<(), Error> {
        if sparse::share(&source, target) {
            return Ok(());
        }
        let held = ByteCount(allocated_bytes(&source.metadata()?));
        let _claim = self.disk.claim_in_place_of(held, promised.bytes())?;
        let target = target.try_clone()?;
        run_blocking(move || sparse::copy(&source, &target)).await.describe("cannot copy the volume")
    }
}

/// The resource kind for attachments. An attachment is gone once its writer is, and what that wrote is on the disk.
pub struct Attachments(pub Arc<Catalog>);

#[async_trait]
impl Kind for Attachments {
    fn name(&self) -> &'static str {
        kind::ATTACHMENT
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let Self(catalog) = self;
        let name = resource.name.clone();
        let found = catalog.ledger.read(move |db| attachments::find(db, &name)).await?;
        let Some(Attachment { volume: id, read_only, .. }) = found else { return Ok(Gone::AlreadyAbsent) };
        match File::open(volume_file::path(&catalog.config.data_dir, &id)) {
            // The audit reports it as missing.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ if read_only => {}
            opened => {
                let file = opened?;
                lock(&file, false, RELEASE_TIMEOUT).await?;
                blocking(move || file.sync_all()).await.context("cannot flush the volume")?;
            }
        }
        let name = resource.name.clone();
        let now = catalog.now();
        let detach = move |db: &Connection| {
            attachments::delete(db, &name)?;
            let is_unused = attachments::of_volume(db, &id)?.is_empty();
            items::amend(db, &id, |item| {
                item.used_at = now;
                item.term.since = is_unused.then_some(now);
            })
        };
        catalog.ledger.write_even_if_full("detached", detach).await?;
        Ok(Gone::Released)
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let all = self.0.ledger.read(attachments::all).await?;
        Ok(all.into_iter().map(|attachment| Resource::new(kind::ATTACHMENT, attachment.name)).collect())
    }
}
