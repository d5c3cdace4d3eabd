//! A volume's move to another host of a fleet.
//!
//! The volume is **frozen** first: its file is added to the store, from where it is uploaded, and nothing can attach it.
//! It arrives frozen too. Only the host that the fleet confirms as its owner may thaw it, so it never has two writers.

use std::fs::File;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_chunks::{Digest, Extent, sparse};
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Describe, Error, Mib, Result, new_id};
use mayfly_util::{allocated_bytes, failpoint, lock, run_blocking};
use serde_json::json;

use crate::bucket::source::ChunkSource;
use crate::db::{attachments, items, references};
use crate::model::item::{Frozen, Item, State};
use crate::model::kind;
use crate::service::attachments::try_lock;
use crate::service::catalog::Catalog;
use crate::service::fetching::{FETCHES_AT_ONCE, fetch_manifest};
use crate::service::volume_file;

/// Tells whether a sandbox has a copy of a volume, which it may yet save in that volume's place.
pub type IsCopied = fn(&Connection, &Item) -> mayfly_ledger::Result<bool>;

/// Finds a volume that is ready, and that is not attached, copied or frozen.
fn ready_to_freeze(db: &Connection, id: &str, is_copied: IsCopied) -> mayfly_ledger::Result<Option<Item>> {
    let Some(volume) = items::ready_by_id(db, id)? else { return Ok(None) };
    let is_free = Catalog::is_detached(db, id)? && !is_copied(db, &volume)? && !volume.is_frozen();
    Ok(is_free.then_some(volume))
}

async fn write_file(target: Arc<File>, file: Digest, source: &dyn ChunkSource) -> Result<()> {
    let manifest = fetch_manifest(source, file).await?;
    target.set_len(manifest.size)?;
    let write = |Extent { offset, length, chunk }| {
        let target = target.clone();
        async move {
            let mut bytes = source.fetch(chunk).await?;
            bytes.truncate(length);
            run_blocking(move || sparse::write(&target, offset, &bytes)).await
        }
    };
    let extents = Vec::from_iter(manifest.extents());
    stream::iter(extents).map(write).buffer_unordered(FETCHES_AT_ONCE).try_collect().await
}

impl Item {
    /// Ends a volume's freeze, and retires the copies of its contents. The caller stores the item.
    pub(super) fn thaw(&mut self, db: &Connection) -> mayfly_ledger::Result<()> {
        let Some(frozen) = self.space.frozen.take() else { return Ok(()) };
        resource::retire(db, &self.id, |resource| resource.name == frozen.name)
    }
}

impl Catalog {
    pub fn is_detached(db: &Connection, volume: &str) -> mayfly_ledger::Result<bool> {
        Ok(attachments::of_volume(db, volume)?.is_empty())
    }

    /// Gives the size of a volume that this host is sure to have room for.
    pub fn room_for_volume(&self) -> Result<Mib> {
        if self.config.volatile { Ok(Mib(0)) } else { self.disk.least_unpromised() }
    }

    /// Freezes a volume, unless a sandbox has it or takes it meanwhile.
    pub async fn freeze_volume(self: &Arc<Self>, id: &str, is_copied: IsCopied) -> Result<()> {
        let wanted = id.to_owned();
        let Some(seen) = self.ledger.read(move |db| ready_to_freeze(db, &wanted, is_copied)).await? else {
            return Ok(());
        };
        let path = volume_file::path(&self.config.data_dir, id);
        let file = File::open(&path).describe("cannot open the volume's file")?;
        if !try_lock(&file, false)? {
            return Ok(());
        }

        let _room = self.disk.claim(ByteCount(allocated_bytes(&file.metadata()?)))?;
        let writing = self.writing(&seen.org);
        let hold = writing.hold.clone();
        let stored = run_blocking(move || hold.import(&path)).await?;
        let frozen = Frozen { name: new_id(&format!("{id}.")), file: stored };
        let freeze = move |db: &Connection| {
            let is_untouched = |volume: &Item| volume.space.attached_at == seen.space.attached_at;
            let Some(mut volume) = ready_to_freeze(db, &seen.id, is_copied)?.filter(is_untouched) else {
                return Ok(());
            };
            references::add(db, &volume.org, &volume.id, Resource::new(kind::SAVED_STATE, &frozen.name), &[stored])?;
            volume.space.frozen = Some(frozen);
            volume.update(db)
        };
        Ok(self.ledger.write("frozen", freeze).await?)
    }

    /// Deletes a layer cache whose place another host's has taken, unless a build has it.
    pub async fn discard_cache(self: &Arc<Self>, cache: Item) -> Result<()> {
        self.remove(&cache.id, Act::by_supervisor(cache.org, self.now()), "drained", |_| true).await
    }

    /// Lets a frozen volume be used again. The fleet must have confirmed that it is this host's, and will stay so.
    pub async fn thaw_volume(self: &Arc<Self>, id: &str) -> Result<()> {
        let wanted = id.to_owned();
        let thaw = move |db: &Connection| {
            let Some(mut volume) = items::ready_by_id(db, &wanted)? else { return Ok(()) };
            volume.thaw(db)?;
            volume.update(db)
        };
        self.ledger.write_even_if_full("thawed", thaw).await?;
        // The reconciler goes on with what is left, and the audit shows it.
        self.kinds().release_retired(&self.ledger, id, || self.now()).await?;
        Ok(())
    }

    /// Takes in another host's frozen volume, unless that has been done.
    ///
    /// `also` runs in the commit that records the volume, and in the one that makes it ready. It is told the new state.
    pub async fn receive_volume(
        self: &Arc<Self>,
        volume: Item,
        source: &dyn ChunkSource,
        also: impl Fn(&Connection, State) -> mayfly_ledger::Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        self.require_durable("volumes")?;
        let id = volume.id.clone();
        let _guard = self.locks.lock(&id).await;
        let wanted = id.clone();
        match self.ledger.read(move |db| items::by_id(db, &wanted)).await? {
            Some(known) if known.state == State::Ready => return Ok(()),
            Some(_) => self.release(&id).await?,
            None => {}
        }

        let promise = self.disk.promise(volume.space.size_mb)?;
        let planned = Item { state: State::Making, ..volume.clone() };
        let also_when_planned = also.clone();
        let plan = move |db: &Connection| {
            also_when_planned(db, State::Making)?;
            planned.insert(db)?;
            resource::record(db, &planned.org, &planned.id, &[Resource::new(kind::VOLUME, &planned.id)])
        };
        self.ledger.write("volume_plan", plan).await?;
        lock(&self.volume_promises).insert(id.clone(), vec![promise]);

        let received = self.fill_received(volume, source, also).await;
        if received.is_err() {
            self.release_half_made(&id).await;
        }
        received
    }

    async fn fill_received(
        &self,
        volume: Item,
        source: &dyn ChunkSource,
        also: impl FnOnce(&Connection, State) -> mayfly_ledger::Result<()> + Send + 'static,
    ) -> Result<()> {
        let frozen = volume.space.frozen.as_ref().ok_or_else(|| Error::internal("the volume is not frozen"))?;
        failpoint::step("make.volume").await?;
        let path = volume_file::path(&self.config.data_dir, &volume.id);
        let file = Arc::new(File::create_new(&path)?);
        write_file(file.clone(), frozen.file, source).await?;
        run_blocking(move || volume_file::make_durable(&path, &file)).await?;

        let act = Act::by_supervisor(volume.org.clone(), self.now());
        let ready = move |db: &Connection| {
            also(db, State::Ready)?;
            volume.update(db)?;
            // This comes last, because its release would delete the only copy of a volume that is half made.
            volume.record_shared_state(db)?;
            volume.log(db, &act, "moved", json!({}))
        };
        Ok(self.ledger.write("volume_ready", ready).await?)
    }
}
