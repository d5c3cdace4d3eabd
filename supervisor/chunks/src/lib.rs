//! The content-addressed store: files as lists of compressed chunks, named by SHA-256.
//!
//! ```text
//! SCOPE/chunks/DIGEST      one chunk, compressed with zstd; the digest is of its plain bytes
//! SCOPE/manifests/DIGEST   a file's size and chunks; the digest is of the manifest, and names the file
//! SCOPE/images/DIGEST      the file unpacked, sparse and read-only; a cache
//! partial/                 what is being written
//! ```
//!
//! A scope is an organization. It sees its own files and the system's, and writes only its own. Everything appears by
//! rename, after all that it refers to is durable. All access is through a [`Hold`]. Every call blocks.

mod collect;
mod hold;
mod images;
mod intake;
mod manifest;
pub mod sparse;
#[cfg(test)]
mod tests;
mod verify;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mayfly_types::{ByteCount, OrgId};
use tempfile::NamedTempFile;

pub use collect::{Collection, Root, Swept};
pub use hold::Hold;
pub use images::Image;
pub use intake::Intake;
pub use manifest::{CHUNK_BYTES, Digest, Manifest};

const CHUNKS: &str = "chunks";
const MANIFESTS: &str = "manifests";
const IMAGES: &str = "images";
const PARTIAL: &str = "partial";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is corrupt: {why}", path.display())]
    Corrupt { path: PathBuf, why: String },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            Self::Corrupt { .. } => None,
        }
    }
}

/// A full disk is `host_full`. Any other failure of the store is `internal`.
impl From<Error> for mayfly_types::Error {
    fn from(error: Error) -> Self {
        match error.io_kind() {
            Some(io::ErrorKind::StorageFull) => mayfly_types::Code::HostFull.with(error),
            _ => Self::internal(error),
        }
    }
}

fn cannot<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |cause| Error::Io { action, path: path.into(), cause }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A directory that is not there is empty.
fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(cannot("list", directory)),
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(cannot("remove", path)(error)),
        _ => Ok(()),
    }
}

fn sync_directory(path: &Path) -> Result<()> {
    match File::open(path).and_then(|directory| directory.sync_all()) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(cannot("sync", path)(error)),
        _ => Ok(()),
    }
}

fn check(path: &Path, bytes: &[u8], expected: Digest) -> Result<()> {
    match Digest::of(bytes) {
        found if found == expected => Ok(()),
        found => Err(Error::Corrupt { path: path.into(), why: format!("its content hashes to {found}") }),
    }
}

pub struct Store {
    root: PathBuf,
    pins: Mutex<hold::Pins>,
    images: Mutex<images::Cache>,
    cache_limit: ByteCount,
}

impl Store {
    /// Clears away what a crash left half written. `cache_limit` bounds the images that nothing is using.
    pub fn open(root: &Path, cache_limit: ByteCount) -> Result<Arc<Self>> {
        let partial = root.join(PARTIAL);
        fs::create_dir_all(&partial).map_err(cannot("create", &partial))?;
        list(&partial)?.iter().try_for_each(|path| remove(path))?;
        Ok(Arc::new(Self { root: root.into(), pins: Mutex::default(), images: Mutex::default(), cache_limit }))
    }

    /// The name that `source` has or would have in a store.
    pub fn digest(source: &Path) -> Result<Digest> {
        let file = File::open(source).map_err(cannot("read", source))?;
        Ok(Digest::of(&Manifest::describe(&file, source, |_, _| Ok(()))?.encode()))
    }

    /// A file on the store's filesystem. It has no name, so no crash leaves it behind.
    pub fn scratch(&self) -> Result<File> {
        let partial = self.root.join(PARTIAL);
        tempfile::tempfile_in(&partial).map_err(cannot("write in", &partial))
    }

    /// The same, for what needs a name. The next start removes it, if nothing else has.
    pub fn named_scratch(&self) -> Result<NamedTempFile> {
        let partial = self.root.join(PARTIAL);
        NamedTempFile::new_in(&partial).map_err(cannot("write in", &partial))
    }

    /// Those that have anything on disk.
    pub fn scopes(&self) -> Result<Vec<OrgId>> {
        let names = list(&self.root)?.into_iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        Ok(names.filter(|name| name != PARTIAL).map(Into::into).collect())
    }

    fn directory(&self, scope: &OrgId, area: &str) -> PathBuf {
        self.root.join(scope.as_str()).join(area)
    }

    fn path(&self, scope: &OrgId, area: &str, digest: Digest) -> PathBuf {
        self.directory(scope, area).join(digest.to_string())
    }

    /// The scope whose copy `scope` reads: its own, unless only the system has one.
    fn home(&self, scope: &OrgId, area: &str, digest: Digest) -> OrgId {
        let has = |scope| self.path(scope, area, digest).exists();
        let system = OrgId::system();
        if !has(scope) && has(&system) { system } else { scope.clone() }
    }

    fn find(&self, scope: &OrgId, area: &str, digest: Digest) -> PathBuf {
        self.path(&self.home(scope, area, digest), area, digest)
    }

    fn manifest(&self, scope: &OrgId, digest: Digest) -> Result<Manifest> {
        let path = self.find(scope, MANIFESTS, digest);
        let bytes = fs::read(&path).map_err(cannot("read", &path))?;
        check(&path, &bytes, digest)?;
        Manifest::decode(&bytes).map_err(|why| Error::Corrupt { path, why })
    }

    fn chunk(&self, scope: &OrgId, digest: Digest) -> Result<Vec<u8>> {
        let path = self.find(scope, CHUNKS, digest);
        let compressed = fs::read(&path).map_err(cannot("read", &path))?;
        let bytes = zstd::bulk::decompress(&compressed, CHUNK_BYTES as usize)
            .map_err(|error| Error::Corrupt { path: path.clone(), why: error.to_string() })?;
        check(&path, &bytes, digest).map(|()| bytes)
    }
}
