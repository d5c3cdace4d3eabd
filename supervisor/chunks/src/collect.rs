//! Garbage collection, by marking and sweeping, while others read and write.
//!
//! A writer pins each chunk before it looks for it, and lets go only after the ledger names its files. A collection
//! begins before it reads the ledger, and from then on honours every pin, released or not. So whatever the ledger
//! names too late for it is pinned. It only ever removes garbage, so a crash may stop it anywhere.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_types::{ByteCount, OrgId};
use mayfly_util::{allocated_bytes, lock};

use crate::area::Area;
use crate::digest::Digest;
use crate::disk;
use crate::error::{Result, cannot};
use crate::inventory::Inventory;
use crate::store::Store;

/// Files that something needs.
#[derive(Debug, Clone)]
pub struct Root {
    pub name: String,
    pub scope: OrgId,
    pub files: Vec<Digest>,
    /// Whether the chunks that are its scope's own are kept elsewhere.
    pub is_remote: bool,
}

#[derive(Debug, Default)]
pub struct Swept {
    /// For each root, the size of the scope's chunks that no earlier root needs.
    pub held: Vec<ByteCount>,
    pub freed: ByteCount,
    /// Whether something was left only because it is pinned.
    pub spared: bool,
}

/// What the roots need of one scope.
#[derive(Default)]
struct Marks {
    /// The files that must be whole on this host.
    files: HashSet<Digest>,
    /// Those files, and the ones whose chunks are kept elsewhere.
    manifests: HashSet<Digest>,
    /// Whether each chunk of the inventory is needed.
    chunks: Vec<bool>,
}

impl Marks {
    fn has_chunk(&self, id: usize) -> bool {
        self.chunks.get(id) == Some(&true)
    }
}

/// A collection that is under way. While it exists, no pin is forgotten.
pub struct Collection {
    store: Arc<Store>,
}

impl Store {
    /// Begins a collection, which must happen before its roots are read.
    pub fn begin_collection(self: &Arc<Self>) -> Collection {
        lock(&self.pins).begin_collection();
        Collection { store: self.clone() }
    }
}

impl Store {
    /// Makes the next sweep of each scope look at the disk itself, and so find what was put there from outside.
    pub fn distrust_inventories(&self) {
        lock(&self.inventories).forget_all();
    }
}

impl Drop for Collection {
    fn drop(&mut self) {
        lock(&self.store.pins).end_collection();
    }
}

fn digest_in_name(path: &Path) -> Option<Digest> {
    path.file_name()?.to_str()?.parse().ok()
}

/// Adds a file of the chunks' directory to an inventory.
fn list_chunk(inventory: &mut Inventory, path: PathBuf) -> Result<()> {
    let Some(digest) = digest_in_name(&path) else {
        inventory.strays.push(path);
        return Ok(());
    };
    match fs::metadata(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => inventory.add_own(digest, found.map_err(cannot("measure", &path))?.len()),
    }
    Ok(())
}

impl Collection {
    /// Removes all in `scope` that is not needed. For the system's scope, `roots` must be those of every scope.
    pub fn sweep(self, scope: &OrgId, roots: &[Root]) -> Result<Swept> {
        let mut inventory = self.inventory(scope)?;
        let mut swept = Swept::default();
        let mut marks = Marks::default();
        for root in roots {
            let held = self.mark(scope, root, &mut inventory, &mut marks)?;
            swept.held.push(held);
        }
        let pinned_chunks = self.chunks_of_pinned_files(scope, &marks)?;

        // In this order, nothing outlasts what it is made from.
        let mut paths = disk::list(&self.store.directory(scope, Area::Images))?;
        paths.retain(|path| !digest_in_name(path).is_some_and(|digest| marks.files.contains(&digest)));
        self.remove_all(scope, Area::Images, &paths, &pinned_chunks, &mut swept)?;

        let unneeded = inventory.manifests.extract_if(.., |manifest| !marks.manifests.contains(manifest));
        let paths: Vec<_> = unneeded.map(|manifest| self.store.path(scope, Area::Manifests, manifest)).collect();
        let spared = self.remove_all(scope, Area::Manifests, &paths, &pinned_chunks, &mut swept)?;
        inventory.manifests.extend(spared.iter().filter_map(|path| digest_in_name(path)));

        let mut paths = std::mem::take(&mut inventory.strays);
        for (id, entry) in inventory.entries.iter_mut().enumerate() {
            if !marks.has_chunk(id) && entry.own_bytes.take().is_some() {
                paths.push(self.store.path(scope, Area::Chunks, entry.digest));
            }
        }
        let spared = self.remove_all(scope, Area::Chunks, &paths, &pinned_chunks, &mut swept)?;
        for path in spared {
            list_chunk(&mut inventory, path)?;
        }

        let needed_chunks = marks.chunks.iter().filter(|is_needed| **is_needed).count();
        lock(&self.store.inventories).keep(scope, inventory, &marks.files, needed_chunks);
        self.remove_scope_if_empty(scope)?;
        Ok(swept)
    }

    /// Gives a scope's inventory as it is now. It is made from the disk if no earlier sweep has left one.
    fn inventory(&self, scope: &OrgId) -> Result<Inventory> {
        let (kept, added) = lock(&self.store.inventories).take(scope);
        let Some(mut inventory) = kept else { return self.inventory_from_disk(scope) };
        for chunk in added.chunks {
            list_chunk(&mut inventory, self.store.path(scope, Area::Chunks, chunk))?;
        }
        for manifest in added.manifests {
            if !inventory.manifests.contains(&manifest) {
                inventory.manifests.push(manifest);
            }
        }
        Ok(inventory)
    }

    fn inventory_from_disk(&self, scope: &OrgId) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        for path in disk::list(&self.store.directory(scope, Area::Chunks))? {
            list_chunk(&mut inventory, path)?;
        }
        for path in disk::list(&self.store.directory(scope, Area::Manifests))? {
            match digest_in_name(&path) {
                Some(manifest) => inventory.manifests.push(manifest),
                None => inventory.strays.push(path),
            }
        }
        Ok(inventory)
    }

    /// Removes files of one area durably, and gives those that are left because they are pinned.
    fn remove_all(
        &self,
        scope: &OrgId,
        area: Area,
        paths: &[PathBuf],
        pinned_chunks: &HashSet<Digest>,
        swept: &mut Swept,
    ) -> Result<Vec<PathBuf>> {
        let mut spared = Vec::new();
        for path in paths {
            match self.remove_unless_pinned(scope, path, pinned_chunks)? {
                Some(freed) => swept.freed.0 += freed.0,
                None => spared.push(path.clone()),
            }
        }
        if spared.len() < paths.len() {
            disk::sync_directory(&self.store.directory(scope, area))?;
        }
        swept.spared |= !spared.is_empty();
        Ok(spared)
    }

    /// Marks what a root needs, and gives the size of those of `scope`'s chunks that were not marked before.
    fn mark(&self, scope: &OrgId, root: &Root, inventory: &mut Inventory, marks: &mut Marks) -> Result<ByteCount> {
        marks.manifests.extend(&root.files);
        if root.is_remote && root.scope == *scope {
            return Ok(ByteCount(0));
        }

        let mut held = 0;
        for file in &root.files {
            if !marks.files.insert(*file) {
                continue;
            }
            // An empty list may be that of a manifest which was absent, so it is read again.
            if inventory.files.get(file).is_none_or(|chunks| chunks.is_empty()) {
                let chunks =
                    self.chunks_of(&root.scope, *file)?.into_iter().map(|chunk| inventory.id_of(chunk)).collect();
                inventory.files.insert(*file, chunks);
            }
            marks.chunks.resize(inventory.entries.len(), false);
            for id in inventory.files[file].iter().map(|id| *id as usize) {
                if !marks.chunks[id] {
                    marks.chunks[id] = true;
                    held += inventory.entries[id].own_bytes.unwrap_or(0);
                }
            }
        }
        Ok(ByteCount(held))
    }

    /// A file that is absent needs nothing. One that cannot be read stops the collection: it may need anything.
    fn chunks_of(&self, scope: &OrgId, file: Digest) -> Result<Vec<Digest>> {
        match self.store.manifest(scope, file) {
            Ok(manifest) => Ok(manifest.chunks().collect()),
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    fn chunks_of_pinned_files(&self, scope: &OrgId, marks: &Marks) -> Result<HashSet<Digest>> {
        // The manifests are read afterwards, so that the pins are not locked meanwhile.
        let mut unmarked = Vec::new();
        for pinned in lock(&self.store.pins).reaching(scope) {
            for file in pinned.files.difference(&marks.files) {
                unmarked.push((pinned.scope.clone(), *file));
            }
        }
        let mut chunks = HashSet::new();
        for (scope, file) in unmarked {
            chunks.extend(self.chunks_of(&scope, file)?);
        }
        Ok(chunks)
    }

    /// Gives the room that the removal made, which is never zero, or `None` if the file is pinned.
    fn remove_unless_pinned(
        &self,
        scope: &OrgId,
        path: &Path,
        pinned_chunks: &HashSet<Digest>,
    ) -> Result<Option<ByteCount>> {
        // While the file is open its removal is quick, so nobody waits long for the pins.
        let open = File::open(path);
        let pins = lock(&self.store.pins);
        if let Some(digest) = digest_in_name(path)
            && (pinned_chunks.contains(&digest) || pins.has(scope, digest))
        {
            return Ok(None);
        }
        disk::remove(path)?;
        drop(pins);
        let metadata = open.and_then(|file| file.metadata());
        let freed = metadata.as_ref().map_or(0, allocated_bytes);
        Ok(Some(ByteCount(freed.max(1))))
    }

    fn remove_scope_if_empty(&self, scope: &OrgId) -> Result<()> {
        let pins = lock(&self.store.pins);
        if *scope == OrgId::system() || pins.reaching(scope).next().is_some() {
            return Ok(());
        }
        for area in [Area::Images, Area::Manifests, Area::Chunks] {
            disk::remove_directory_if_empty(&self.store.directory(scope, area))?;
        }
        disk::remove_directory_if_empty(&self.store.scope_directory(scope))
    }
}
