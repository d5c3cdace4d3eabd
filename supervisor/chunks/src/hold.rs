//! A claim on parts of the store, which keeps them from being collected until the ledger names them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::Arc;

use mayfly_types::{ByteCount, OrgId};

use crate::{CHUNKS, Digest, MANIFESTS, Manifest, Result, Store, cannot, lock};

pub(crate) struct Pinned {
    pub scope: OrgId,
    /// With all their chunks.
    pub files: HashSet<Digest>,
    pub chunks: HashSet<Digest>,
    is_released: bool,
}

#[derive(Default)]
pub(crate) struct Pins {
    pub holds: HashMap<u64, Pinned>,
    count: u64,
    /// While there is one, a hold outlasts its release: the collection may have read the ledger too early.
    pub collections: u32,
}

impl Pins {
    pub fn forget_released(&mut self) {
        if self.collections == 0 {
            self.holds.retain(|_, pinned| !pinned.is_released);
        }
    }
}

pub struct Hold {
    pub(crate) store: Arc<Store>,
    pub(crate) scope: OrgId,
    id: u64,
}

impl Store {
    pub fn hold(self: &Arc<Self>, scope: &OrgId) -> Hold {
        let mut pins = lock(&self.pins);
        pins.count += 1;
        let id = pins.count;
        let (files, chunks) = Default::default();
        pins.holds.insert(id, Pinned { scope: scope.clone(), files, chunks, is_released: false });
        Hold { store: self.clone(), scope: scope.clone(), id }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.change(|pinned| pinned.is_released = true);
        lock(&self.store.pins).forget_released();
    }
}

impl Hold {
    pub(crate) fn change(&self, change: impl FnOnce(&mut Pinned)) {
        lock(&self.store.pins).holds.entry(self.id).and_modify(change);
    }

    /// Keeps files whole. That is certain only for those that the ledger is seen to name afterwards.
    pub fn pin(&self, files: &[Digest]) {
        self.change(|pinned| pinned.files.extend(files));
    }

    pub fn has(&self, file: Digest) -> bool {
        self.store.find(&self.scope, MANIFESTS, file).exists()
    }

    pub fn manifest(&self, file: Digest) -> Result<Manifest> {
        self.store.manifest(&self.scope, file)
    }

    /// Its plain bytes, verified.
    pub fn chunk(&self, chunk: Digest) -> Result<Vec<u8>> {
        self.store.chunk(&self.scope, chunk)
    }

    /// Whether the scope has a copy of its own, rather than the system's or none.
    pub fn owns(&self, chunk: Digest) -> bool {
        self.store.path(&self.scope, CHUNKS, chunk).exists()
    }

    /// The chunks of these files, each once, in their order.
    pub fn chunks_of(&self, files: &[Digest]) -> Result<Vec<Digest>> {
        let mut seen = HashSet::new();
        let mut chunks = Vec::new();
        for file in files {
            chunks.extend(self.manifest(*file)?.chunks().filter(|chunk| seen.insert(*chunk)));
        }
        Ok(chunks)
    }

    /// The compressed size of these files' chunks. Fails if one is missing.
    pub fn size(&self, files: &[Digest]) -> Result<ByteCount> {
        let sizes = self.chunks_of(files)?.into_iter().map(|chunk| {
            let path = self.store.find(&self.scope, CHUNKS, chunk);
            fs::metadata(&path).map(|metadata| metadata.len()).map_err(cannot("measure", &path))
        });
        sizes.sum::<Result<u64>>().map(ByteCount)
    }
}
