//! Who has a volume: one writer, or any number of readers.
//!
//! The ledger decides that. The kernel enforces it too: a VMM inherits a lock with the file, so one that survives its
//! release still keeps the next out.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_chunks::sparse;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::{Connection, Result, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Describe, Mib, Mount, OrgId, SandboxId};
use mayfly_util::KeyedGuard;

use crate::catalogue::{self, Class, Item, State, by_id, find};
use crate::{Catalog, kind, volumes};
use mayfly_util::blocking;

/// How long a lock may be another's. A copy of a large volume holds it for the longest.
const LOCK_TIMEOUT: Duration = Duration::from_secs(600);
/// A VMM that is being forked has every descriptor of the supervisor's for a moment.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);
/// Where ext4's superblock has its magic number, then its state, and 40 bytes on its features.
const SUPERBLOCK: u64 = 1024 + 0x38;
const CLEAN_EXT4: [u8; 4] = [0x53, 0xef, 1, 0];
const NEEDS_REPLAY: u8 = 0x4;

/// Running sandboxes, as far as a copy of their volumes needs them.
#[async_trait]
pub trait Writers: Send + Sync {
    /// Flushes and stops a sandbox until the result is dropped. `None` if it has no machine now.
    async fn hold_still(&self, sandbox: &SandboxId) -> Option<Box<dyn Send>>;
}

/// A volume's file, locked for a machine.
pub struct Opened {
    pub file: File,
    /// The size that the guest is to grow its filesystem to.
    pub grow_to: Option<Mib>,
    /// Whether its last writer ended without flushing it. A reader cannot mend that.
    pub needs_replay: bool,
    /// Whether there is every reason to think that it mounts: it has before, and was left clean.
    pub is_routine: bool,
}

/// Each sandbox, and whether it only reads.
pub(crate) fn of(db: &Connection, volume: &str) -> Result<Vec<(SandboxId, bool)>> {
    let sql = "SELECT sandbox, read_only FROM attachments WHERE volume = ? ORDER BY rowid";
    rows(db, sql, [volume], |row| Ok((row.get::<_, String>(0)?.into(), row.get(1)?)))
}

pub(crate) fn require_detached(db: &Connection, item: &Item) -> Result<()> {
    of(db, &item.id)?.first().map_or(Ok(()), |(sandbox, _)| {
        Err(Code::Conflict.with(format!("volume {:?} is attached to sandbox {sandbox}", item.name)).into())
    })
}

/// A sandbox's volumes, as they will be once it has let go of them.
pub(crate) fn as_if_detached(db: &Connection, sandbox: &SandboxId, now: Timestamp) -> Result<Vec<Item>> {
    let sql =
        "SELECT detail ->> 'volume' FROM resources WHERE holder = ? AND kind = ? AND closed_at IS NULL ORDER BY id";
    let mut items = Vec::new();
    for id in rows(db, sql, [sandbox.as_str(), kind::ATTACHMENT], |row| row.get::<_, String>(0))? {
        let since = (of(db, &id)?.len() == 1).then_some(now);
        items.extend(by_id(db, &id)?.map(|item| Item { term: crate::term::Term { since, ..item.term }, ..item }));
    }
    Ok(items)
}

/// Tells whether it has the lock.
fn try_lock(file: &File, alone: bool) -> std::io::Result<bool> {
    match if alone { file.try_lock() } else { file.try_lock_shared() } {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

async fn lock(file: &File, alone: bool, timeout: Duration) -> anyhow::Result<()> {
    let began = Instant::now();
    while !try_lock(file, alone)? {
        ensure!(began.elapsed() < timeout, "a process still has the volume open");
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

impl Catalog {
    /// Records that a sandbox has those of `mounts` that are not its own copies, and fills in their sizes.
    pub fn attach(db: &Connection, act: &Act, sandbox: &SandboxId, mounts: &mut [Mount]) -> Result<()> {
        for mount in mounts.iter_mut().filter(|mount| !mount.copy) {
            let mut item = find(db, &act.org, Class::Volume, &mount.name)?;
            if let Some((other, _)) = of(db, &item.id)?.iter().find(|(_, only_reads)| !(*only_reads && mount.read_only))
            {
                let rule = "it can have one writer, or any number of readers";
                return Err(Code::Conflict
                    .with(format!("volume {:?} is attached to sandbox {other}: {rule}", item.name))
                    .into());
            }
            let name = format!("{} in {sandbox}", item.name);
            change(
                db,
                "INSERT INTO attachments VALUES (?, ?, ?, ?)",
                (&item.id, sandbox.as_str(), &name, mount.read_only),
            )?;
            let detail = serde_json::json!({"volume": item.id});
            resource::record(
                db,
                &act.org,
                sandbox.as_str(),
                &[Resource { detail, ..Resource::new(kind::ATTACHMENT, name) }],
            )?;
            item.term.since = None;
            item.space.attached_at = Some(act.at);
            item.update(db)?;
        }
        Self::resume_use(db, act, mounts)
    }

    /// For the commit after which a machine may use its volumes. Brings their sizes up to date.
    pub fn resume_use(db: &Connection, act: &Act, mounts: &mut [Mount]) -> Result<()> {
        mounts.iter_mut().filter(|mount| !mount.copy).try_for_each(|mount| {
            let mut item = find(db, &act.org, Class::Volume, &mount.name)?;
            item.used_at = act.at;
            mount.size_mb = item.space.size_mb;
            item.space.writes += u64::from(!mount.read_only);
            item.update(db)
        })
    }

    /// For when a guest has mounted these, and grown those that it may write.
    pub fn mounted(db: &Connection, org: &OrgId, mounts: &[Mount]) -> Result<()> {
        mounts.iter().filter(|mount| !mount.copy && !mount.read_only).try_for_each(|mount| {
            let id = find(db, org, Class::Volume, &mount.name)?.id;
            catalogue::amend(db, &id, |item| item.space.formatted_mb = mount.size_mb)
        })
    }

    /// How many writers an attached volume has had.
    pub async fn writes(&self, org: &OrgId, name: &str) -> mayfly_types::Result<u64> {
        Ok(self.find(org, Class::Volume, name).await?.space.writes)
    }

    /// Held while a reader looks whether a volume needs mending, and mends it.
    pub async fn mending_turn(&self, org: &OrgId, name: &str) -> KeyedGuard {
        self.turns.lock(&format!("mend {org} {name}")).await
    }

    /// For a machine of a sandbox that has it attached.
    pub async fn lock_volume(&self, org: &OrgId, name: &str, write: bool) -> mayfly_types::Result<Opened> {
        self.open_volume(org, name, write).await.map_err(crate::explain)
    }

    // SHIM: callers use `lock_volume`, which is typed.
    pub async fn open_volume(&self, org: &OrgId, name: &str, write: bool) -> anyhow::Result<Opened> {
        let file = self.read_volume(org, name, write).await?;
        lock(&file, write, LOCK_TIMEOUT).await.with_context(|| format!("cannot lock volume {name:?}"))?;
        let space = self.find(org, Class::Volume, name).await?.space;
        let length = file.metadata()?.len();
        let grow_to =
            Some(space.size_mb).filter(|size| write && space.formatted_mb < *size && length <= size.bytes().0);
        grow_to.map(|size| file.set_len(size.bytes().0)).transpose()?;
        let mut head = [0; 41];
        file.read_exact_at(&mut head, SUPERBLOCK).with_context(|| format!("cannot read volume {name:?}"))?;
        let needs_replay = head[40] & NEEDS_REPLAY != 0;
        let is_routine = head.starts_with(&CLEAN_EXT4) && !needs_replay && space.formatted_mb == space.size_mb;
        Ok(Opened { file, grow_to, needs_replay, is_routine })
    }

    /// Without a lock, for whoever has stopped its writer.
    pub async fn read_volume(&self, org: &OrgId, name: &str, write: bool) -> mayfly_types::Result<File> {
        let path = volumes::path(&self.config.data_dir, &self.find(org, Class::Volume, name).await?.id);
        File::options().read(true).write(write).open(path).describe_with(|| format!("cannot open volume {name:?}"))
    }

    /// Copies a volume as it is at one instant, and gives how many writers it had had by then, or more.
    pub(crate) async fn copy_volume(&self, id: &str, target: &File, writers: &dyn Writers) -> anyhow::Result<u64> {
        let gone = || Code::NotFound.with("the volume has been deleted");
        let began = Instant::now();
        let wanted = id.to_owned();
        let source = match File::open(volumes::path(&self.config.data_dir, id)) {
            Err(error) => {
                let item = self.ledger.read(move |db| by_id(db, &wanted)).await?;
                ensure!(item.is_some_and(|item| item.state == State::Ready), gone());
                return Err(error).context("cannot open the volume's file");
            }
            Ok(source) => source,
        };
        let stopped = loop {
            if try_lock(&source, false)? {
                break None;
            }
            let id = id.to_owned();
            if let Some((writer, false)) = self.ledger.read(move |db| of(db, &id)).await?.pop()
                && let Some(stopped) = writers.hold_still(&writer).await
            {
                break Some(stopped);
            }
            ensure!(began.elapsed() < LOCK_TIMEOUT, "a process that cannot be stopped is writing to the volume");
            tokio::time::sleep(POLL).await;
        };
        if !sparse::share(&source, target) {
            self.require_room(ByteCount(source.metadata()?.blocks() * 512))?;
            let target = target.try_clone()?;
            blocking(move || sparse::copy(&source, &target)).await.context("cannot copy the volume")?;
        }
        drop(stopped);
        Ok(self.ledger.read(move |db| by_id(db, &wanted)).await?.ok_or_else(gone)?.space.writes)
    }
}

/// The resource kind for attachments. One is gone once its writer is, and what that wrote is on the disk.
pub struct Attachments(pub Arc<Catalog>);

#[async_trait]
impl Kind for Attachments {
    fn name(&self) -> &'static str {
        kind::ATTACHMENT
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let Self(catalog) = self;
        let name = resource.name.clone();
        let sql = "SELECT volume, read_only FROM attachments WHERE name = ?";
        let found =
            catalog.ledger.read(move |db| rows(db, sql, [name], |row| Ok((row.get::<_, String>(0)?, row.get(1)?))));
        let Some((id, only_reads)): Option<(_, bool)> = found.await?.pop() else { return Ok(Gone::AlreadyAbsent) };
        match File::open(volumes::path(&catalog.config.data_dir, &id)) {
            // The audit reports it as missing.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ if only_reads => {}
            opened => {
                let file = opened?;
                lock(&file, false, RELEASE_TIMEOUT).await?;
                blocking(move || file.sync_all()).await.context("cannot flush the volume")?;
            }
        }
        let name = resource.name.clone();
        let now = catalog.now();
        let detach = move |db: &Connection| {
            change(db, "DELETE FROM attachments WHERE name = ?", [name])?;
            let since = of(db, &id)?.is_empty().then_some(now);
            catalogue::amend(db, &id, |item| (item.used_at, item.term.since) = (now, since))
        };
        Ok(catalog.ledger.write_even_if_full("detached", detach).await.map(|()| Gone::Released)?)
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let found = |row: &rusqlite::Row<'_>| Ok(Resource::new(kind::ATTACHMENT, row.get::<_, String>(0)?));
        Ok(self.0.ledger.read(move |db| rows(db, "SELECT name FROM attachments", [], found)).await?)
    }
}
