//! A saved guest's memory as the source of a lazy restore, which starts before that memory has been fetched or unpacked.
//!
//! While its chunks are only in a pack, the machine has a reference to the memory that is marked as remote. That keeps
//! the pack of a sandbox that has woken. A snapshot's pack is kept by the snapshot. A loan from a fleet's
//! bucket counts as a pack here.

use std::sync::Arc;

use mayfly_chunks::partial::ChunkNumber;
use mayfly_chunks::{Digest, Hold};
use mayfly_ledger::Connection;
use mayfly_ledger::resource::Resource;
use mayfly_types::{Describe, MachineId, Mib, OrgId, Result};
use mayfly_util::{lock, run_blocking};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::bucket::source::ChunkSource;
use crate::db::{items, references};
use crate::model::item::{Class, Item, Remote};
use crate::model::kind;
use crate::service::catalog::Catalog;
use crate::service::collection::Writing;
use crate::service::fetching::missing_chunks;
use crate::service::tier::{mark_local, retire};

/// Less memory than this is fetched and unpacked sooner than its pages would be asked for one by one.
const LEAST_LAZY: Mib = Mib(256);

/// Says where a lazy restore gets its memory. With this, a later supervisor can go on with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct MemoryOrigin {
    org: OrgId,
    item: String,
    class: Class,
    /// The holder of the item's resources.
    holder: String,
    pack: Option<Remote>,
    pub file: Digest,
    pub read_first: Vec<ChunkNumber>,
}

pub struct LazyMemory {
    pub origin: MemoryOrigin,
    catalog: Arc<Catalog>,
    writing: Writing,
    source: OnceCell<Arc<dyn ChunkSource>>,
    is_dropped: CancellationToken,
}

/// A saved guest whose files are held. All are on this host, but for the memory if that is `lazy`.
pub struct OpenedSaved {
    pub item: Item,
    pub hold: Hold,
    pub lazy: Option<Arc<LazyMemory>>,
}

fn reference_of(machine: &MachineId) -> String {
    format!("{machine}-memory")
}

impl Catalog {
    /// Holds a saved guest, and brings its files to this host. A large memory is left for later if it `may_be_lazy`.
    ///
    /// Only one restore of a guest is lazy at a time. The others share one unpacked image.
    pub async fn open_for_restore(
        self: &Arc<Self>,
        org: &OrgId,
        class: Class,
        name: &str,
        may_be_lazy: bool,
    ) -> Result<OpenedSaved> {
        let (item, hold) = self.pin_saved(org, class, name).await?;
        let contents = item.saved()?.clone();
        let is_reachable = item.remote.as_ref().is_none_or(|remote| remote.is_indexed);
        let is_worth_it = may_be_lazy && is_reachable && hold.room_to_unpack(contents.memory)? >= LEAST_LAZY.bytes();
        let is_lazy = is_worth_it && self.claim_lazy_restore(&item.id);
        if !is_lazy {
            let item = if item.remote.is_some() { self.recall(item).await? } else { item };
            return Ok(OpenedSaved { item, hold, lazy: None });
        }

        let mut others = contents.files();
        others.retain(|file| *file != contents.memory);
        let lazy = self.lazy_memory(MemoryOrigin {
            org: org.clone(),
            item: item.id.clone(),
            class,
            holder: item.holder().into(),
            pack: item.remote.clone(),
            file: contents.memory,
            read_first: contents.read_first,
        });
        lazy.hold().pin(&others);
        let failed = || format!("cannot fetch {} from the bucket", item.name);
        // The loan must be made before a guest depends on it, even if no chunk is missing yet.
        if let Some(loan) = item.remote.as_ref().filter(|remote| remote.is_loan()) {
            lazy.source(loan).await.describe_with(failed)?;
        }
        lazy.fetch(others).await.describe_with(failed)?;
        Ok(OpenedSaved { item, hold, lazy: Some(lazy) })
    }

    /// Notes that an item is being restored lazily. Gives false if it already was.
    fn claim_lazy_restore(&self, item: &str) -> bool {
        lock(&self.lazily_restored).insert(item.into())
    }

    /// Begins a lazy restore, or goes on with one.
    pub fn lazy_memory(self: &Arc<Self>, origin: MemoryOrigin) -> Arc<LazyMemory> {
        let writing = self.writing(&origin.org);
        writing.hold.pin(&[origin.file]);
        lock(&self.lazily_restored).insert(origin.item.clone());
        if let Some(pack) = origin.pack.as_ref().filter(|_| origin.class == Class::Snapshot) {
            lock(&self.packs_in_use).insert(pack.url.clone());
        }
        Arc::new(LazyMemory {
            origin,
            catalog: self.clone(),
            writing,
            source: OnceCell::new(),
            is_dropped: CancellationToken::new(),
        })
    }
}

impl MemoryOrigin {
    /// Keeps the memory for a machine of the sandbox `holder`, as [`Catalog::add_machine`] keeps its other files.
    pub fn add_reference(&self, db: &Connection, holder: &str, machine: &MachineId) -> mayfly_ledger::Result<()> {
        let name = reference_of(machine);
        references::add(db, &self.org, holder, Resource::new(kind::STORE_REFERENCE, &name), &[self.file])?;
        references::set_remote(db, &name, self.pack.is_some())
    }

    /// Gives the holder of the pack, if there is one.
    pub fn pack_holder(&self) -> Option<&str> {
        self.pack.as_ref().map(|_| self.holder.as_str())
    }

    /// Tells whether an item is still in the pack that this restore reads. It may have been moved since.
    fn has_pack_of(&self, item: &Item) -> bool {
        self.pack.as_ref().is_some_and(|pack| item.remote_url().as_ref() == Some(&pack.url))
    }

    pub fn is_of_snapshot(&self) -> bool {
        self.class == Class::Snapshot
    }
}

impl LazyMemory {
    pub fn hold(&self) -> &Arc<Hold> {
        &self.writing.hold
    }

    /// Gives a future that completes once this has been dropped, and so keeps nothing in the store.
    pub fn dropped(&self) -> WaitForCancellationFutureOwned {
        self.is_dropped.clone().cancelled_owned()
    }

    /// Gives a verified chunk, from this host if it is here.
    pub async fn chunk(&self, digest: Digest) -> Result<Vec<u8>> {
        let hold = self.hold().clone();
        let here = run_blocking(move || hold.chunk(digest)).await;
        if here.is_ok() {
            return here;
        }
        let Some(remote) = &self.origin.pack else { return here };
        self.source(remote).await?.fetch(digest).await
    }

    async fn source(&self, remote: &Remote) -> Result<&dyn ChunkSource> {
        let open = || self.catalog.open_remote(&self.origin.item, remote);
        Ok(self.source.get_or_try_init(open).await?.as_ref())
    }

    /// Brings the chunks of these files that are only in the pack to this host.
    async fn fetch(&self, files: Vec<Digest>) -> Result<()> {
        let Some(remote) = &self.origin.pack else { return Ok(()) };
        let missing = missing_chunks(self.hold(), files).await?;
        if missing.is_empty() {
            return Ok(());
        }
        self.catalog.fetch_chunks(self.hold(), missing, self.source(remote).await?).await
    }

    /// Brings all the memory to this host, records that, and retires the pack. A snapshot keeps `read_first`.
    pub async fn finish_fetching(self: &Arc<Self>, machine: &MachineId, read_first: Vec<ChunkNumber>) -> Result<()> {
        let catalog = &self.catalog;
        let origin = self.origin.clone();
        self.fetch(vec![origin.file]).await?;
        let _only_move = catalog.locks.lock(&format!("move {}", origin.item)).await;
        let id = origin.item.clone();
        let item = catalog.ledger.read(move |db| items::ready_by_id(db, &id)).await?;
        let mut files = vec![origin.file];
        if let Some(item) = item.filter(|item| origin.has_pack_of(item)) {
            let mut others = item.saved()?.files();
            others.retain(|file| *file != origin.file);
            self.hold().pin(&others);
            self.fetch(others.clone()).await?;
            files.extend(others);
        }
        // The pack may go only if no chunk is missing here.
        let hold = self.hold().clone();
        run_blocking(move || hold.size(&files)).await?;

        let reference = reference_of(machine);
        let now = catalog.now();
        let record = move |db: &Connection| {
            references::set_remote(db, &reference, false)?;
            let Some(mut item) = items::ready_by_id(db, &origin.item)? else {
                return origin.pack.iter().try_for_each(|pack| retire(db, &origin.holder, &pack.url));
            };
            if let Some(contents) = &mut item.contents
                && !read_first.is_empty()
            {
                contents.read_first = read_first;
            }
            if origin.has_pack_of(&item) {
                mark_local(db, item, now)?;
            } else {
                item.update(db)?;
            }
            Ok(())
        };
        catalog.ledger.write("fetched", record).await?;
        self.let_go_of_pack();
        Ok(())
    }

    fn let_go_of_pack(&self) {
        if let Some(pack) = &self.origin.pack {
            lock(&self.catalog.packs_in_use).remove(&pack.url);
        }
    }
}

impl Drop for LazyMemory {
    fn drop(&mut self) {
        self.let_go_of_pack();
        lock(&self.catalog.lazily_restored).remove(&self.origin.item);
        self.is_dropped.cancel();
    }
}
