//! What each hold has pinned, which no collection may remove.

use std::collections::{HashMap, HashSet};

use mayfly_types::OrgId;

use crate::digest::Digest;

pub type HoldId = u64;

/// What one hold has pinned.
pub struct Pinned {
    pub scope: OrgId,
    /// A pinned file keeps all of its chunks too.
    pub files: HashSet<Digest>,
    pub chunks: HashSet<Digest>,
    is_released: bool,
}

#[derive(Default)]
pub struct Pins {
    holds: HashMap<HoldId, Pinned>,
    last_id: HoldId,
    /// How many collections are under way. While one is, a hold outlasts its release, because the collection may have
    /// read the ledger too early.
    collections: u32,
}

impl Pins {
    pub fn add_hold(&mut self, scope: &OrgId) -> HoldId {
        self.last_id += 1;
        let pinned = Pinned { scope: scope.clone(), files: HashSet::new(), chunks: HashSet::new(), is_released: false };
        self.holds.insert(self.last_id, pinned);
        self.last_id
    }

    pub fn pin_files(&mut self, hold: HoldId, files: &[Digest]) {
        if let Some(pinned) = self.holds.get_mut(&hold) {
            pinned.files.extend(files);
        }
    }

    pub fn pin_chunk(&mut self, hold: HoldId, chunk: Digest) {
        if let Some(pinned) = self.holds.get_mut(&hold) {
            pinned.chunks.insert(chunk);
        }
    }

    pub fn release(&mut self, hold: HoldId) {
        if let Some(pinned) = self.holds.get_mut(&hold) {
            pinned.is_released = true;
        }
        self.forget_released();
    }

    pub fn begin_collection(&mut self) {
        self.collections += 1;
    }

    pub fn end_collection(&mut self) {
        self.collections -= 1;
        self.forget_released();
    }

    fn forget_released(&mut self) {
        if self.collections == 0 {
            self.holds.retain(|_, pinned| !pinned.is_released);
        }
    }

    /// Gives the holds that can keep something in `scope`. For the system's scope, that is all of them.
    pub fn reaching(&self, scope: &OrgId) -> impl Iterator<Item = &Pinned> {
        let is_shared = *scope == OrgId::system();
        self.holds.values().filter(move |pinned| is_shared || pinned.scope == *scope)
    }

    /// Whether a file or a chunk in `scope` is pinned by its own name.
    pub fn has(&self, scope: &OrgId, digest: Digest) -> bool {
        self.reaching(scope).any(|pinned| pinned.files.contains(&digest) || pinned.chunks.contains(&digest))
    }
}
