//! What this process remembers of unpacked images: which are in use, when each was last used, and which are verified.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

/// What tells that a file is still the one that was verified.
#[derive(Debug, PartialEq)]
pub struct Stamp {
    inode: u64,
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self { inode: metadata.ino(), length: metadata.len(), modified: metadata.modified().ok() })
    }
}

/// An image's stamp at its last verification. It is locked while the image is being verified or unpacked, and the
/// image is in use while a clone of it exists outside the cache.
pub type Verified = Arc<Mutex<Option<Stamp>>>;

struct Entry {
    verified: Verified,
    used_at: Instant,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.verified) > 1
    }
}

#[derive(Default)]
pub struct Cache(HashMap<PathBuf, Entry>);

impl Cache {
    pub fn begin_use(&mut self, path: &Path) -> Verified {
        let now = Instant::now();
        let entry = self.0.entry(path.into()).or_insert_with(|| Entry { verified: Verified::default(), used_at: now });
        entry.used_at = now;
        entry.verified.clone()
    }

    pub fn is_in_use(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(Entry::is_in_use)
    }

    /// Gives `None` for an image that this process has not used.
    pub fn used_at(&self, path: &Path) -> Option<Instant> {
        self.0.get(path).map(|entry| entry.used_at)
    }

    pub fn forget_removed(&mut self) {
        self.0.retain(|path, entry| entry.is_in_use() || path.exists());
    }

    pub fn all_verified(&self) -> Vec<Verified> {
        self.0.values().map(|entry| entry.verified.clone()).collect()
    }
}
