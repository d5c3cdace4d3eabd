//! What one sweep has learnt of a scope's files, kept so that the next need not list and read everything again.
//!
//! A manifest never changes, and a chunk or a manifest appears only through an intake, which reports it. So the
//! inventory stays true.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use mayfly_types::OrgId;

use crate::area::Area;
use crate::digest::Digest;

/// An inventory is made anew once it has this many entries, and over half of them are no longer needed.
const WORTH_COMPACTING: usize = 4096;

/// A chunk's place in an inventory.
pub type ChunkId = u32;

pub struct Entry {
    pub digest: Digest,
    /// The size of the scope's own copy, if it has one.
    pub own_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Inventory {
    ids: HashMap<Digest, ChunkId>,
    /// Every chunk that the scope has or that a known file needs, by its id.
    pub entries: Vec<Entry>,
    /// The chunks of each file whose manifest has been read.
    pub files: HashMap<Digest, Box<[ChunkId]>>,
    /// The manifests that the last sweep left on the disk.
    pub manifests: Vec<Digest>,
    /// What is among the chunks or the manifests although it is not named as one.
    pub strays: Vec<PathBuf>,
}

impl Inventory {
    pub fn id_of(&mut self, digest: Digest) -> ChunkId {
        *self.ids.entry(digest).or_insert_with(|| {
            self.entries.push(Entry { digest, own_bytes: None });
            (self.entries.len() - 1) as ChunkId
        })
    }

    pub fn add_own(&mut self, digest: Digest, bytes: u64) {
        let id = self.id_of(digest);
        self.entries[id as usize].own_bytes = Some(bytes);
    }
}

/// What intakes have added to one scope.
#[derive(Default)]
pub struct Added {
    pub chunks: Vec<Digest>,
    pub manifests: Vec<Digest>,
}

/// The inventories of all scopes, and what has been added since each was brought up to date.
#[derive(Default)]
pub struct Inventories {
    by_scope: HashMap<OrgId, Inventory>,
    added: HashMap<OrgId, Added>,
}

impl Inventories {
    /// Notes a file that has just been given its name.
    pub fn note_added(&mut self, scope: &OrgId, area: Area, digest: Digest) {
        let added = self.added.entry(scope.clone()).or_default();
        match area {
            Area::Chunks => added.chunks.push(digest),
            Area::Manifests => added.manifests.push(digest),
            Area::Images => {}
        }
    }

    /// Hands a scope's inventory to a sweep, with what it lacks. A sweep that fails does not hand it back.
    pub fn take(&mut self, scope: &OrgId) -> (Option<Inventory>, Added) {
        (self.by_scope.remove(scope), self.added.remove(scope).unwrap_or_default())
    }

    /// Keeps an inventory for the next sweep. `files` are those that are still needed, which have `chunks` chunks.
    pub fn keep(&mut self, scope: &OrgId, mut inventory: Inventory, files: &HashSet<Digest>, chunks: usize) {
        let is_mostly_unneeded = inventory.entries.len() > WORTH_COMPACTING.max(2 * chunks);
        // The system's inventory would hold every other one again, and no request waits for its sweep.
        if files.is_empty() || is_mostly_unneeded || *scope == OrgId::system() {
            return;
        }
        inventory.files.retain(|file, _| files.contains(file));
        self.by_scope.insert(scope.clone(), inventory);
    }

    pub fn forget_all(&mut self) {
        self.by_scope.clear();
    }
}
