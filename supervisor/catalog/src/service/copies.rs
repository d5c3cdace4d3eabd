//! A sandbox's own copy of a volume: what it starts from, and how it takes the volume's place.
//!
//! A copy does not attach its volume. So any number of sandboxes can have one, and the volume can be replaced meanwhile.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::Context;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{ByteCount, Code, Describe, Mib, Mount, OrgId, Result, Volume, new_id};
use mayfly_util::detached;

use crate::db::attachments;
use crate::db::items::{self, find};
use crate::model::item::{Allowance, Class, Item, Space, State};
use crate::service::attachments::{LOCK_TIMEOUT, Opened, lock, require_detached};
use crate::service::catalog::Catalog;
use crate::service::volume_file;

/// The file of a sandbox's copy, which its guest does not write to while this exists.
pub struct StoppedCopy {
    pub file: File,
    pub guard: Box<dyn Send>,
}

impl Catalog {
    /// Gives the size of a volume of which a sandbox is to have a copy. One that has a writer is refused.
    pub async fn size_for_copy(&self, caller: &Caller, name: &str) -> Result<Mib> {
        let item = self.find_for(caller, Class::Volume, name).await?;
        item.require_open_to(caller)?;
        let id = item.id.clone();
        let attached = self.ledger.read(move |db| attachments::of_volume(db, &id)).await?;
        if let Some(writer) = attached.iter().find(|attachment| !attachment.read_only) {
            let why = format!("volume {name:?} cannot be copied while sandbox {} writes to it", writer.sandbox);
            return Err(Code::Conflict.with(why));
        }
        Ok(item.space.size_mb)
    }

    /// Opens the volume that a new machine's copy starts as. No writer can have it until the file is closed.
    pub async fn lock_for_copy(&self, org: &OrgId, mount: &Mount) -> Result<Opened> {
        let name = &mount.name;
        let mut missing = None;
        loop {
            let item = self.note_use(org, name).await?;
            item.require_not_frozen()?;
            let file = match File::open(volume_file::path(&self.config.data_dir, &item.id)) {
                // Another volume may have taken its place since it was found.
                Err(error) if error.kind() == ErrorKind::NotFound && missing.as_ref() != Some(&item.id) => {
                    missing = Some(item.id);
                    continue;
                }
                opened => opened.describe_with(|| format!("cannot open volume {name:?}"))?,
            };
            lock(&file, false, LOCK_TIMEOUT).await.with_context(|| format!("cannot lock volume {name:?}"))?;
            if file.metadata()?.len() > mount.size_mb.bytes().0 {
                return Err(Code::Conflict.with(format!("volume {name:?} has grown during the create")));
            }
            let grow_to = Some(mount.size_mb).filter(|size| item.space.formatted_mb < *size);
            return Ok(Opened { file, grow_to, needs_recovery: false, is_routine: false });
        }
    }

    /// Finds a volume, and starts the time after which it expires unused again.
    pub(super) async fn note_use(&self, org: &OrgId, name: &str) -> Result<Item> {
        let org = org.clone();
        let name = name.to_owned();
        let now = self.now();
        let note = move |db: &Connection| {
            let mut item = find(db, &org, Class::Volume, &name)?;
            item.used_at = now;
            item.term.since = item.term.since.map(|_| now);
            item.update(db)?;
            Ok(item)
        };
        Ok(self.ledger.write("kept", note).await?)
    }

    /// Puts a sandbox's copy in the place of the volume with its name. After a crash there is the old or the new, whole.
    ///
    /// `stop` is awaited only once there is room for the new volume.
    pub async fn replace_volume(
        self: &Arc<Self>,
        caller: &Caller,
        mount: Mount,
        allowance: Allowance,
        stop: impl Future<Output = Result<StoppedCopy>> + Send + 'static,
    ) -> Result<Volume> {
        let catalog = self.clone();
        let caller = caller.clone();
        detached(async move {
            let org = &caller.org.id;
            let _one_at_a_time = catalog.locks.lock(&format!("replace {org} {}", mount.name)).await;
            let old = catalog.find_for(&caller, Class::Volume, &mount.name).await?;
            old.require_open_to(&caller)?;
            let checked = old.clone();
            catalog.ledger.read(move |db| require_detached(db, &checked)).await?;

            let act = Act::by(&caller, catalog.now());
            let new = successor(&old, mount.size_mb, &act);
            let size = new.space.size_mb;
            let copier = catalog.clone();
            let fill = move |target: File| async move {
                let StoppedCopy { file, guard: _guard } = stop.await?;
                copier.copy_file(file, &target, size).await
            };
            let replaces = Some(old.id.clone());
            let volume = catalog.make_volume(act, new, replaces, allowance, IdempotencyKey::default(), fill).await?;

            let _guard = catalog.locks.lock(&old.id).await;
            let id = old.id.clone();
            if catalog.ledger.read(move |db| items::by_id(db, &id)).await?.is_some() {
                catalog.release(&old.id).await.describe("the copy is saved, but the old volume is not gone yet")?;
            }
            Ok(volume)
        })
        .await
    }
}

/// Describes the volume that is to replace `old` with a filesystem of `formatted_mb`. Until then its name is its id.
fn successor(old: &Item, formatted_mb: Mib, act: &Act) -> Item {
    let id = new_id("vol");
    let size_mb = old.space.size_mb.max(formatted_mb);
    Item {
        name: id.clone(),
        id,
        state: State::Making,
        created_at: act.at,
        used_at: act.at,
        held: ByteCount(0),
        space: Space { size_mb, formatted_mb, writes: old.space.writes + 1, frozen: None, ..old.space },
        ..old.clone()
    }
}
