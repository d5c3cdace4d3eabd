//! Adding to the store. A damaged chunk that a new file shares with an old one is repaired on the way.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mayfly_types::{ByteCount, OrgId};
use mayfly_util::lock;
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

use crate::area::Area;
use crate::digest::Digest;
use crate::disk;
use crate::error::{Result, cannot};
use crate::hold::Hold;
use crate::manifest::Manifest;
use crate::sparse::{self, CHUNK_BYTES};

/// How many files go to the disk together, and so share the filesystem's commits.
const BATCH: usize = 64;

/// Adds files to the store. They are durable, and held, once [`Self::finish`] has returned.
pub struct Intake<'a> {
    hold: &'a Hold,
    seen: HashSet<Digest>,
    pending: Vec<Pending>,
    /// Encoded manifests, which are written only after their chunks are durable.
    manifests: Vec<Vec<u8>>,
    added: ByteCount,
}

/// A file that has been written, but not yet synced and given its name.
struct Pending {
    file: NamedTempFile,
    area: Area,
    digest: Digest,
}

impl Hold {
    pub fn intake(&self) -> Intake<'_> {
        Intake { hold: self, seen: HashSet::new(), pending: Vec::new(), manifests: Vec::new(), added: ByteCount(0) }
    }

    /// Stores one file durably.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let file = File::open(source).map_err(cannot("read", source))?;
        let mut intake = self.intake();
        let digest = intake.file(&file)?;
        intake.finish()?;
        Ok(digest)
    }
}

/// Cuts ranges at the bounds of chunks, and groups the parts by their chunk's offset.
fn split_by_chunk(ranges: &[Range<u64>]) -> BTreeMap<u64, Vec<Range<u64>>> {
    let mut parts = BTreeMap::<u64, Vec<Range<u64>>>::new();
    for range in ranges {
        let first_chunk = range.start - range.start % CHUNK_BYTES;
        for offset in (first_chunk..range.end).step_by(CHUNK_BYTES as usize) {
            let part = range.start.max(offset)..range.end.min(offset + CHUNK_BYTES);
            parts.entry(offset).or_default().push(part);
        }
    }
    parts
}

impl Intake<'_> {
    /// Adds a whole file.
    pub fn file(&mut self, source: &File) -> Result<Digest> {
        let name = Path::new("a file for the store");
        let manifest = Manifest::describe(source, name, |digest, bytes| self.put(digest, bytes))?;
        Ok(self.manifest(&manifest))
    }

    /// Adds the file that is `base`, or zeros, with the ranges `changed` taken from `changes`. Only the chunks that
    /// those touch are read. `base` must be held.
    pub fn amended(&mut self, base: Option<Digest>, changes: &File, changed: &[Range<u64>]) -> Result<Digest> {
        let failed = cannot("read", Path::new("a guest's memory"));
        let size = changes.metadata().map_err(failed)?.len();
        let mut chunks = BTreeMap::new();
        if let Some(base) = base {
            let manifest = self.hold.manifest(base)?;
            chunks.extend(manifest.extents().map(|extent| (extent.offset, extent.chunk)));
        }
        for (offset, ranges) in split_by_chunk(changed) {
            let mut bytes = match chunks.remove(&offset) {
                Some(old) => self.hold.chunk(old)?,
                None => Vec::new(),
            };
            bytes.resize(CHUNK_BYTES.min(size - offset) as usize, 0);
            for range in ranges {
                let part = &mut bytes[(range.start - offset) as usize..(range.end - offset) as usize];
                changes.read_exact_at(part, range.start).map_err(failed)?;
            }
            if !sparse::is_all_zeros(&bytes) {
                chunks.insert(offset, self.chunk(&bytes)?);
            }
        }
        let manifest = Manifest::new(size, chunks.into_iter().collect());
        Ok(self.manifest(&manifest))
    }

    /// Adds one chunk.
    pub fn chunk(&mut self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        self.put(digest, bytes)?;
        Ok(digest)
    }

    /// Adds a manifest. Its chunks must be in the store before a root that is not remote names it.
    pub fn manifest(&mut self, manifest: &Manifest) -> Digest {
        let encoded = manifest.encode();
        let digest = Digest::of(&encoded);
        self.hold.pin(&[digest]);
        self.manifests.push(encoded);
        digest
    }

    /// Makes everything durable, and gives the size of the chunks that were new.
    pub fn finish(mut self) -> Result<ByteCount> {
        self.make_durable(Area::Chunks)?;
        for encoded in std::mem::take(&mut self.manifests) {
            let digest = Digest::of(&encoded);
            let is_stored = self.hold.manifest(digest).is_ok();
            if !is_stored {
                self.write(Area::Manifests, digest, &encoded)?;
            }
        }
        self.make_durable(Area::Manifests)?;
        Ok(self.added)
    }

    fn put(&mut self, digest: Digest, bytes: &[u8]) -> Result<()> {
        if !self.seen.insert(digest) {
            return Ok(());
        }
        if self.hold.keep_if_sound(digest) {
            return Ok(());
        }
        let path = self.path(Area::Chunks, digest);
        let compressed = zstd::bulk::compress(bytes, 1).map_err(cannot("compress", &path))?;
        self.added.0 += compressed.len() as u64;
        self.write(Area::Chunks, digest, &compressed)
    }

    fn path(&self, area: Area, digest: Digest) -> PathBuf {
        self.hold.store.path(&self.hold.scope, area, digest)
    }

    fn write(&mut self, area: Area, digest: Digest, bytes: &[u8]) -> Result<()> {
        let path = self.path(area, digest);
        let mut file = self.hold.store.named_scratch()?;
        let failed = cannot("write", &path);
        file.write_all(bytes).map_err(failed)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444)).map_err(failed)?;
        // This starts the writing without waiting for it.
        fadvise(&file, 0, None, Advice::DontNeed).map_err(|error| failed(error.into()))?;
        self.pending.push(Pending { file, area, digest });
        if self.pending.len() >= BATCH {
            self.publish()?;
        }
        Ok(())
    }

    /// Syncs the pending files, and then gives each its name.
    fn publish(&mut self) -> Result<()> {
        for Pending { file, area, digest } in &self.pending {
            file.as_file().sync_all().map_err(cannot("write", &self.path(*area, *digest)))?;
        }
        for Pending { file, area, digest } in std::mem::take(&mut self.pending) {
            let path = self.path(area, digest);
            let failed = cannot("write", &path);
            fs::create_dir_all(path.parent().unwrap_or(&path)).map_err(failed)?;
            file.persist(&path).map_err(|error| failed(error.error))?;
            lock(&self.hold.store.inventories).note_added(&self.hold.scope, area, digest);
        }
        Ok(())
    }

    /// Publishes what is pending, and syncs the directories up to the store's own. The system's are synced too, since a
    /// file that was found there may be that of another writer, which has not come this far.
    fn make_durable(&mut self, area: Area) -> Result<()> {
        self.publish()?;
        for scope in [&self.hold.scope, &OrgId::system()] {
            for directory in self.hold.store.directory(scope, area).ancestors().take(3) {
                disk::sync_directory(directory)?;
            }
        }
        Ok(())
    }
}
