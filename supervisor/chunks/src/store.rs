//! The store's directory: where each thing is, and reading it back verified.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use mayfly_types::{ByteCount, OrgId};
use tempfile::NamedTempFile;

use crate::area::Area;
use crate::cache::Cache;
use crate::digest::Digest;
use crate::disk;
use crate::error::{Result, cannot, corrupt};
use crate::inventory::Inventories;
use crate::manifest::Manifest;
use crate::pins::Pins;
use crate::sparse::CHUNK_BYTES;

const PARTIAL: &str = "partial";

pub struct Store {
    root: PathBuf,
    pub(crate) pins: Mutex<Pins>,
    pub(crate) cache: Mutex<Cache>,
    pub(crate) cache_limit: ByteCount,
    pub(crate) inventories: Mutex<Inventories>,
}

fn check(path: &Path, bytes: &[u8], expected: Digest) -> Result<()> {
    let found = Digest::of(bytes);
    if found != expected {
        return Err(corrupt(path, format!("its content hashes to {found}")));
    }
    Ok(())
}

impl Store {
    /// Opens a store, and clears away what a crash left half written. `cache_limit` bounds the unused images.
    pub fn open(root: &Path, cache_limit: ByteCount) -> Result<Arc<Self>> {
        let partial = root.join(PARTIAL);
        fs::create_dir_all(&partial).map_err(cannot("create", &partial))?;
        for path in disk::list(&partial)? {
            disk::remove(&path)?;
        }
        Ok(Arc::new(Self {
            root: root.into(),
            pins: Mutex::default(),
            cache: Mutex::default(),
            cache_limit,
            inventories: Mutex::default(),
        }))
    }

    /// Gives the name that `source` has or would have in a store.
    pub fn digest(source: &Path) -> Result<Digest> {
        let file = File::open(source).map_err(cannot("read", source))?;
        let manifest = Manifest::describe(&file, source, |_, _| Ok(()))?;
        Ok(Digest::of(&manifest.encode()))
    }

    /// Makes a temporary file on the store's filesystem. It has no name, so no crash leaves it behind.
    pub fn scratch(&self) -> Result<File> {
        let partial = self.root.join(PARTIAL);
        tempfile::tempfile_in(&partial).map_err(cannot("write in", &partial))
    }

    /// Makes a temporary file that has a name. The next start removes it, if nothing else has.
    pub fn named_scratch(&self) -> Result<NamedTempFile> {
        let partial = self.root.join(PARTIAL);
        NamedTempFile::new_in(&partial).map_err(cannot("write in", &partial))
    }

    /// Lists the scopes that have anything on disk.
    pub fn scopes(&self) -> Result<Vec<OrgId>> {
        let mut scopes = Vec::new();
        for path in disk::list(&self.root)? {
            if let Some(name) = path.file_name().and_then(|name| name.to_str())
                && name != PARTIAL
            {
                scopes.push(name.to_owned().into());
            }
        }
        Ok(scopes)
    }

    pub(crate) fn scope_directory(&self, scope: &OrgId) -> PathBuf {
        self.root.join(scope.as_str())
    }

    pub(crate) fn directory(&self, scope: &OrgId, area: Area) -> PathBuf {
        let name = match area {
            Area::Chunks => "chunks",
            Area::Manifests => "manifests",
            Area::Images => "images",
        };
        self.scope_directory(scope).join(name)
    }

    /// Gives the path of a scope's own copy, whether or not it has one.
    pub(crate) fn path(&self, scope: &OrgId, area: Area, digest: Digest) -> PathBuf {
        self.directory(scope, area).join(digest.to_string())
    }

    /// Gives the scope whose copy `scope` reads: its own, unless only the system has one.
    pub(crate) fn home(&self, scope: &OrgId, area: Area, digest: Digest) -> OrgId {
        let has = |scope| self.path(scope, area, digest).exists();
        let system = OrgId::system();
        if !has(scope) && has(&system) { system } else { scope.clone() }
    }

    /// Gives the path of the copy that `scope` reads.
    pub(crate) fn find(&self, scope: &OrgId, area: Area, digest: Digest) -> PathBuf {
        self.path(&self.home(scope, area, digest), area, digest)
    }

    pub(crate) fn manifest(&self, scope: &OrgId, digest: Digest) -> Result<Manifest> {
        let path = self.find(scope, Area::Manifests, digest);
        let bytes = fs::read(&path).map_err(cannot("read", &path))?;
        check(&path, &bytes, digest)?;
        Manifest::decode(&bytes).map_err(|error| corrupt(&path, error))
    }

    pub(crate) fn chunk(&self, scope: &OrgId, digest: Digest) -> Result<Vec<u8>> {
        let path = self.find(scope, Area::Chunks, digest);
        let compressed = fs::read(&path).map_err(cannot("read", &path))?;
        let bytes = zstd::bulk::decompress(&compressed, CHUNK_BYTES as usize).map_err(|error| corrupt(&path, error))?;
        check(&path, &bytes, digest)?;
        Ok(bytes)
    }
}
