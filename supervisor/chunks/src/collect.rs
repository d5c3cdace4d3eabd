//! Garbage collection, by marking and sweeping, while others read and write.
//!
//! A writer pins each chunk before it looks for it, and lets go only after the ledger names its files. A collection
//! begins before it reads the ledger, and from then on honours every pin, released or not. So whatever the ledger
//! names too late for it is pinned. It only ever removes garbage, so a crash may stop it anywhere.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use mayfly_types::{ByteCount, OrgId};

use crate::{CHUNKS, Digest, IMAGES, MANIFESTS, Result, Store, cannot, list, lock, remove, sync_directory};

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

pub struct Collection(Arc<Store>);

impl Store {
    /// This comes before the roots are read.
    pub fn begin_collection(self: &Arc<Self>) -> Collection {
        lock(&self.pins).collections += 1;
        Collection(self.clone())
    }
}

impl Drop for Collection {
    fn drop(&mut self) {
        let mut pins = lock(&self.0.pins);
        pins.collections -= 1;
        pins.forget_released();
    }
}

impl Collection {
    /// A file that is absent needs nothing. One that cannot be read stops the collection: it may need anything.
    fn chunks(&self, scope: &OrgId, file: Digest) -> Result<Vec<Digest>> {
        match self.0.manifest(scope, file) {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Ok(Vec::new()),
            manifest => Ok(manifest?.chunks().collect()),
        }
    }

    /// Removes all in `scope` that is not needed. For the system's scope, `roots` must be those of every scope.
    pub fn sweep(self, scope: &OrgId, roots: &[Root]) -> Result<Swept> {
        let store = &self.0;
        let mut swept = Swept::default();
        let mut manifests = HashSet::<Digest>::new();
        let mut images = HashSet::new();
        let mut chunks = HashSet::new();
        for root in roots {
            manifests.extend(&root.files);
            let mut held = 0;
            for file in
                root.files.iter().filter(|file| (!root.is_remote || root.scope != *scope) && images.insert(**file))
            {
                for chunk in self.chunks(&root.scope, *file)?.into_iter().filter(|chunk| chunks.insert(*chunk)) {
                    held += fs::metadata(store.path(scope, CHUNKS, chunk)).map_or(0, |found| found.len());
                }
            }
            swept.held.push(ByteCount(held));
        }

        let concerns = |other: &OrgId| other == scope || *scope == OrgId::system();
        let pinned_files: Vec<_> = (lock(&store.pins).holds.values().filter(|pinned| concerns(&pinned.scope)))
            .flat_map(|pinned| pinned.files.iter().map(|file| (pinned.scope.clone(), *file)))
            .collect();
        let mut pinned_chunks = HashSet::new();
        for (scope, file) in pinned_files.into_iter().filter(|(_, file)| !images.contains(file)) {
            pinned_chunks.extend(self.chunks(&scope, file)?);
        }

        for (area, needed) in [(IMAGES, &images), (MANIFESTS, &manifests), (CHUNKS, &chunks)] {
            let directory = store.directory(scope, area);
            let freed_before = swept.freed;
            for path in list(&directory)? {
                let digest: Option<Digest> = path.file_name().and_then(|name| name.to_str()?.parse().ok());
                if digest.is_some_and(|digest| needed.contains(&digest)) {
                    continue;
                }
                // While it is open, its removal is quick, and nobody waits long for the lock.
                let open = fs::File::open(&path);
                let pins = lock(&store.pins);
                let is_pinned = |digest| {
                    let mut holds = pins.holds.values().filter(|pinned| concerns(&pinned.scope));
                    pinned_chunks.contains(&digest)
                        || holds.any(|pinned| pinned.files.contains(&digest) || pinned.chunks.contains(&digest))
                };
                if digest.is_some_and(is_pinned) {
                    swept.spared = true;
                    continue;
                }
                remove(&path)?;
                drop(pins);
                let blocks =
                    open.and_then(|file| file.metadata()).map(|found| std::os::unix::fs::MetadataExt::blocks(&found));
                swept.freed.0 += 512 * blocks.unwrap_or(0).max(1);
            }
            if swept.freed != freed_before {
                sync_directory(&directory)?;
            }
        }
        self.remove_if_empty(scope).map(|()| swept)
    }

    fn remove_if_empty(&self, scope: &OrgId) -> Result<()> {
        let store = &self.0;
        let pins = lock(&self.0.pins);
        if *scope == OrgId::system() || pins.holds.values().any(|pinned| pinned.scope == *scope) {
            return Ok(());
        }
        for directory in [IMAGES, MANIFESTS, CHUNKS, ""].map(|area| store.directory(scope, area)) {
            match fs::remove_dir(&directory) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => {}
                removed => removed.map_err(cannot("remove", &directory))?,
            }
        }
        Ok(())
    }
}
