//! The cache of unpacked files. Each is verified when this process first uses it, and again if it has been touched.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use crate::{Digest, Hold, IMAGES, MANIFESTS, Result, Store, cannot, list, lock, remove, sparse};

/// What tells that a file is still the one that was verified.
type Stamp = (u64, u64, Option<SystemTime>);

/// Locked while its image is being verified or unpacked.
type Verified = Arc<Mutex<Option<Stamp>>>;

/// With the time of each image's last use.
pub(crate) type Cache = HashMap<PathBuf, (Verified, Instant)>;

/// A read-only file. The cache does not evict it while this exists.
#[derive(Debug, Clone)]
pub struct Image {
    pub path: PathBuf,
    _in_use: Option<Verified>,
    _open: Option<Arc<File>>,
}

impl Image {
    /// For a file that is kept elsewhere.
    pub fn outside(path: PathBuf) -> Self {
        Self { path, _in_use: None, _open: None }
    }

    /// The same, for one whose name may come to mean another file.
    pub fn pinned(file: File) -> Self {
        Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), _in_use: None, _open: Some(Arc::new(file)) }
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|found| (found.ino(), found.len(), found.modified().ok()))
}

impl Hold {
    /// `file` must be held.
    pub fn image(&self, file: Digest) -> Result<Image> {
        let store = &self.store;
        let path = store.path(&store.home(&self.scope, MANIFESTS, file), IMAGES, file);
        let in_use = {
            let mut cache = lock(&store.images);
            let (verified, used) = cache.entry(path.clone()).or_insert_with(|| (Verified::default(), Instant::now()));
            *used = Instant::now();
            verified.clone()
        };
        let mut verified = lock(&in_use);
        if verified.is_none() || *verified != stamp(&path) {
            if !Store::digest(&path).is_ok_and(|found| found == file) {
                self.unpack(file, &path)?;
                store.evict_images()?;
            }
            *verified = stamp(&path);
        }
        drop(verified);
        Ok(Image { path, _in_use: Some(in_use), _open: None })
    }

    /// It is not synced: what a power cut spoils fails its next verification.
    fn unpack(&self, file: Digest, path: &Path) -> Result<()> {
        let manifest = self.manifest(file)?;
        let failed = cannot("write", path);
        let image = self.store.named_scratch()?;
        image.as_file().set_len(manifest.size).map_err(failed)?;
        for (offset, length, chunk) in manifest.extents() {
            let bytes = self.chunk(chunk)?;
            sparse::write(image.as_file(), offset, &bytes[..length.min(bytes.len())]).map_err(failed)?;
        }
        image.as_file().set_permissions(Permissions::from_mode(0o444)).map_err(failed)?;
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(failed)?;
        image.persist(path).map(drop).map_err(|error| failed(error.error))
    }
}

impl Store {
    /// Brings the images that nothing is using within the limit, least recently used first.
    pub fn evict_images(&self) -> Result<()> {
        let mut cache = lock(&self.images);
        cache.retain(|path, (verified, _)| Arc::strong_count(verified) > 1 || path.exists());
        let mut idle = Vec::new();
        for scope in self.scopes()? {
            for path in list(&self.directory(&scope, IMAGES))? {
                let known = cache.get(&path);
                if let Ok(found) = fs::metadata(&path)
                    && known.is_none_or(|(verified, _)| Arc::strong_count(verified) == 1)
                {
                    idle.push((known.map(|(_, used)| *used), found.blocks() * 512, path));
                }
            }
        }
        idle.sort_unstable();
        let mut kept = 0;
        for (_, bytes, path) in idle.into_iter().rev() {
            kept += bytes;
            if kept > self.cache_limit.0 {
                remove(&path)?;
            }
        }
        Ok(())
    }

    /// Makes each image's next use read all of it again.
    pub fn distrust_images(&self) {
        let all: Vec<_> = lock(&self.images).values().map(|(verified, _)| verified.clone()).collect();
        all.iter().for_each(|verified| *lock(verified) = None);
    }
}
