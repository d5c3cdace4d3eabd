//! Adding to the store. A damaged chunk that a new file shares with an old one is repaired on the way.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mayfly_types::{ByteCount, OrgId};
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

use crate::{CHUNK_BYTES, CHUNKS, Digest, Hold, MANIFESTS, Manifest, Result, cannot, sparse, sync_directory};

/// Files that go to the disk together, and so share the filesystem's commits.
const BATCH: usize = 64;

/// What it has taken in is durable, and held, once `finish` has returned.
pub struct Intake<'a> {
    hold: &'a Hold,
    seen: HashSet<Digest>,
    pending: Vec<(NamedTempFile, PathBuf)>,
    manifests: Vec<Vec<u8>>,
    added: u64,
}

impl Hold {
    pub fn intake(&self) -> Intake<'_> {
        Intake { hold: self, seen: HashSet::new(), pending: Vec::new(), manifests: Vec::new(), added: 0 }
    }

    /// Stores one file durably.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let mut intake = self.intake();
        let digest = intake.file(&File::open(source).map_err(cannot("read", source))?)?;
        intake.finish().map(|_| digest)
    }
}

impl Intake<'_> {
    pub fn file(&mut self, source: &File) -> Result<Digest> {
        let manifest =
            Manifest::describe(source, "a file for the store".as_ref(), |digest, bytes| self.put(digest, bytes))?;
        Ok(self.manifest(&manifest))
    }

    /// The file that is `base`, or zeros, with the ranges `changed` taken from `changes`. Only the chunks that those
    /// touch are read. `base` must be held.
    pub fn amended(&mut self, base: Option<Digest>, changes: &File, changed: &[Range<u64>]) -> Result<Digest> {
        let failed = cannot("read", "a guest's memory".as_ref());
        let size = changes.metadata().map_err(failed)?.len();
        let base = base.map(|base| self.hold.manifest(base)).transpose()?;
        let mut chunks: BTreeMap<u64, Digest> =
            base.iter().flat_map(Manifest::extents).map(|(offset, _, chunk)| (offset, chunk)).collect();

        let mut touched = BTreeMap::<u64, Vec<Range<u64>>>::new();
        for run in changed {
            for offset in (run.start - run.start % CHUNK_BYTES..run.end).step_by(CHUNK_BYTES as usize) {
                touched.entry(offset).or_default().push(run.start.max(offset)..run.end.min(offset + CHUNK_BYTES));
            }
        }
        for (offset, runs) in touched {
            let mut bytes = chunks.remove(&offset).map(|old| self.hold.chunk(old)).transpose()?.unwrap_or_default();
            bytes.resize(CHUNK_BYTES.min(size - offset) as usize, 0);
            for run in runs {
                let part = &mut bytes[(run.start - offset) as usize..(run.end - offset) as usize];
                changes.read_exact_at(part, run.start).map_err(failed)?;
            }
            if sparse::data_runs(&bytes).next().is_some() {
                chunks.insert(offset, self.chunk(&bytes)?);
            }
        }
        Ok(self.manifest(&Manifest::new(size, chunks.into_iter().collect())))
    }

    pub fn chunk(&mut self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        self.put(digest, bytes).map(|()| digest)
    }

    /// Its chunks must be in the store, or taken in before `finish`.
    pub fn manifest(&mut self, manifest: &Manifest) -> Digest {
        let encoded = manifest.encode();
        let digest = Digest::of(&encoded);
        self.hold.pin(&[digest]);
        self.manifests.push(encoded);
        digest
    }

    fn put(&mut self, digest: Digest, bytes: &[u8]) -> Result<()> {
        if !self.seen.insert(digest) {
            return Ok(());
        }
        // Pinned before it is looked for, so that what is found stays.
        self.hold.change(|pinned| pinned.chunks.extend([digest]));
        if self.hold.chunk(digest).is_ok() {
            return Ok(());
        }
        let path = self.hold.store.path(&self.hold.scope, CHUNKS, digest);
        let compressed = zstd::bulk::compress(bytes, 1).map_err(cannot("compress", &path))?;
        self.added += compressed.len() as u64;
        self.write(path, &compressed)
    }

    fn write(&mut self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        let mut file = self.hold.store.named_scratch()?;
        let failed = cannot("write", &path);
        file.write_all(bytes).map_err(failed)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444)).map_err(failed)?;
        // This starts the writing without waiting for it.
        fadvise(&file, 0, None, Advice::DontNeed).map_err(|error| failed(error.into()))?;
        self.pending.push((file, path));
        if self.pending.len() < BATCH { Ok(()) } else { self.publish() }
    }

    fn publish(&mut self) -> Result<()> {
        self.pending.iter().try_for_each(|(file, path)| file.as_file().sync_all().map_err(cannot("write", path)))?;
        self.pending.drain(..).try_for_each(|(file, path)| {
            fs::create_dir_all(path.parent().unwrap_or(&path)).map_err(cannot("write", &path))?;
            file.persist(&path).map(drop).map_err(|error| cannot("write", &path)(error.error))
        })
    }

    /// Another writer's files may be among those that were found, and it may not have come this far.
    fn settle(&mut self, area: &str) -> Result<()> {
        self.publish()?;
        let Hold { store, scope, .. } = self.hold;
        for directory in [store.directory(scope, area), store.directory(&OrgId::system(), area)] {
            directory.ancestors().take(3).try_for_each(sync_directory)?;
        }
        Ok(())
    }

    /// Gives the size of the chunks that were new.
    pub fn finish(mut self) -> Result<ByteCount> {
        self.settle(CHUNKS)?;
        for encoded in std::mem::take(&mut self.manifests) {
            let digest = Digest::of(&encoded);
            if self.hold.manifest(digest).is_err() {
                self.write(self.hold.store.path(&self.hold.scope, MANIFESTS, digest), &encoded)?;
            }
        }
        self.settle(MANIFESTS).map(|()| ByteCount(self.added))
    }
}
