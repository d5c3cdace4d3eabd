//! The content-addressed store: files as lists of compressed chunks, named by SHA-256.
//!
//! ```text
//! chunks/DIGEST      one chunk, compressed with zstd; the digest is of its plain bytes
//! manifests/DIGEST   a file's size and chunks; the digest is of the manifest, and names the file
//! images/DIGEST      the file unpacked, sparse and read-only; a cache
//! ```
//!
//! Everything appears by rename, after all that it refers to is durable. Every call blocks.

mod manifest;
pub mod sparse;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mayfly_types::ByteCount;
use tempfile::NamedTempFile;

pub use manifest::Digest;
use manifest::Manifest;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is corrupt: {why}", path.display())]
    Corrupt { path: PathBuf, why: String },
}

pub type Result<T> = std::result::Result<T, Error>;

fn cannot<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |cause| Error::Io { action, path: path.into(), cause }
}

/// One scope's store. Scopes share nothing.
pub struct Store {
    chunks: PathBuf,
    manifests: PathBuf,
    images: PathBuf,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
        let directory = |name| {
            let path = root.join(name);
            fs::create_dir_all(&path).map_err(cannot("create", &path)).map(|()| path.clone())
        };
        Ok(Self { chunks: directory("chunks")?, manifests: directory("manifests")?, images: directory("images")? })
    }

    /// The name that `source` has or would have in a store.
    pub fn digest(source: &Path) -> Result<Digest> {
        Ok(Digest::of(&Manifest::describe(source, |_, _| Ok(()))?.encode()))
    }

    /// Stores `source` durably. A damaged chunk that it shares with an earlier file is repaired on the way.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let manifest = Manifest::describe(source, |digest, bytes| {
            if self.chunk(digest, bytes.len()).is_ok() {
                return Ok(());
            }
            let path = self.chunks.join(digest.to_string());
            let compressed = zstd::bulk::compress(bytes, 1).map_err(cannot("compress", &path))?;
            publish(&path, |mut file| file.write_all(&compressed).map_err(cannot("write", &path)))
        })?;
        sync_directory(&self.chunks)?;
        let encoded = manifest.encode();
        let digest = Digest::of(&encoded);
        let path = self.manifests.join(digest.to_string());
        publish(&path, |mut file| file.write_all(&encoded).map_err(cannot("write", &path)))?;
        sync_directory(&self.manifests)?;
        Ok(digest)
    }

    /// The path of the file, unpacked and verified. A cached copy is verified too, and replaced if it is damaged.
    pub fn unpack(&self, digest: Digest) -> Result<PathBuf> {
        let manifest = self.manifest(digest)?;
        let path = self.images.join(digest.to_string());
        if path.exists() {
            match Self::digest(&path) {
                Ok(found) if found == digest => return Ok(path),
                found => tracing::warn!("{} is damaged and is being unpacked again: {found:?}", path.display()),
            }
        }
        publish(&path, |file| {
            file.set_len(manifest.size).map_err(cannot("write", &path))?;
            for (offset, length, chunk) in manifest.extents() {
                for (at, run) in sparse::data_runs(&self.chunk(chunk, length)?) {
                    file.write_all_at(run, offset + at as u64).map_err(cannot("write", &path))?;
                }
            }
            Ok(())
        })?;
        Ok(path)
    }

    /// The compressed size of these files' chunks, each counted once.
    pub fn size(&self, files: &[Digest]) -> Result<ByteCount> {
        let sizes = self.chunks_of(files)?.into_iter().map(|chunk| {
            let path = self.chunks.join(chunk.to_string());
            fs::metadata(&path).map(|metadata| metadata.len()).map_err(cannot("measure", &path))
        });
        sizes.sum::<Result<u64>>().map(ByteCount)
    }

    /// Removes all that `keep` does not need, half-written files included. Nothing may be writing meanwhile.
    pub fn collect(&self, keep: &[Digest]) -> Result<()> {
        let (files, chunks) = (keep.iter().copied().collect(), self.chunks_of(keep)?);
        for (directory, needed) in [(&self.images, &files), (&self.manifests, &files), (&self.chunks, &chunks)] {
            for entry in fs::read_dir(directory).map_err(cannot("list", directory))? {
                let path = entry.map_err(cannot("list", directory))?.path();
                let digest = path.file_name().and_then(|name| name.to_str()?.parse().ok());
                if !digest.is_some_and(|digest| needed.contains(&digest)) {
                    fs::remove_file(&path).map_err(cannot("remove", &path))?;
                }
            }
        }
        Ok(())
    }

    fn chunks_of(&self, files: &[Digest]) -> Result<HashSet<Digest>> {
        let mut chunks = HashSet::new();
        for file in files {
            chunks.extend(self.manifest(*file)?.extents().map(|(_, _, chunk)| chunk));
        }
        Ok(chunks)
    }

    fn manifest(&self, digest: Digest) -> Result<Manifest> {
        let path = self.manifests.join(digest.to_string());
        let bytes = fs::read(&path).map_err(cannot("read", &path))?;
        verify(&path, &bytes, digest)?;
        Manifest::decode(&bytes).map_err(|why| Error::Corrupt { path, why })
    }

    fn chunk(&self, digest: Digest, length: usize) -> Result<Vec<u8>> {
        let path = self.chunks.join(digest.to_string());
        let compressed = fs::read(&path).map_err(cannot("read", &path))?;
        let bytes = zstd::bulk::decompress(&compressed, length)
            .map_err(|error| Error::Corrupt { path: path.clone(), why: error.to_string() })?;
        verify(&path, &bytes, digest).map(|()| bytes)
    }
}

fn verify(path: &Path, bytes: &[u8], expected: Digest) -> Result<()> {
    match Digest::of(bytes) {
        found if found == expected => Ok(()),
        found => Err(Error::Corrupt { path: path.into(), why: format!("its content hashes to {found}") }),
    }
}

/// Makes `path` appear whole and read-only, or not at all.
fn publish(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let failed = cannot("write", path);
    let file = NamedTempFile::new_in(path.parent().unwrap_or(path)).map_err(failed)?;
    fill(file.as_file())?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o444)).map_err(failed)?;
    file.as_file().sync_all().map_err(failed)?;
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(cannot("sync", path))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn write(path: &Path, size: u64, pieces: &[(u64, Vec<u8>)]) {
        let file = File::create(path).unwrap();
        pieces.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
        file.set_len(size).unwrap();
    }

    fn damage(path: &Path, bytes: &[u8]) {
        fs::remove_file(path).unwrap();
        fs::write(path, bytes).unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]
        #[test]
        fn any_sparse_file_comes_back_the_same(
            size in 0..1_500_000u64,
            pieces in prop::collection::vec((0..1_500_000u64, prop::collection::vec(0..3u8, 0..9000)), 0..6),
        ) {
            let directory = tempfile::tempdir().unwrap();
            let (source, copy) = (directory.path().join("source"), directory.path().join("copy"));
            write(&source, size, &pieces);
            let store = Store::open(directory.path()).unwrap();
            let digest = store.import(&source).unwrap();
            store.collect(&[digest]).unwrap();
            sparse::copy(&File::open(store.unpack(digest).unwrap()).unwrap(), &File::create(&copy).unwrap()).unwrap();
            prop_assert!(fs::read(&copy).unwrap() == fs::read(&source).unwrap());
            // Holes and written zeros are the same content.
            fs::write(&copy, fs::read(&source).unwrap()).unwrap();
            prop_assert_eq!(Store::digest(&copy).unwrap(), digest);
        }
    }

    #[test]
    fn damage_is_named_and_never_served() {
        let directory = tempfile::tempdir().unwrap();
        let source = directory.path().join("source");
        fs::write(&source, b"precious").unwrap();
        let store = Store::open(directory.path()).unwrap();
        let digest = store.import(&source).unwrap();

        damage(&store.unpack(digest).unwrap(), b"tampered");
        assert_eq!(fs::read(store.unpack(digest).unwrap()).unwrap(), b"precious");

        fs::remove_file(store.unpack(digest).unwrap()).unwrap();
        let chunk = Digest::of(b"precious").to_string();
        damage(&store.chunks.join(&chunk), &zstd::bulk::compress(b"tampered", 1).unwrap());
        let error = store.unpack(digest).unwrap_err().to_string();
        assert!(error.contains(&chunk) && error.contains("corrupt"), "{error}");
        assert_eq!(fs::read_dir(&store.images).unwrap().count(), 0);

        store.import(&source).unwrap();
        assert_eq!(fs::read(store.unpack(digest).unwrap()).unwrap(), b"precious");
    }

    #[test]
    fn shared_chunks_are_stored_once_and_outlive_one_of_their_files() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let source = directory.path().join("source");
        let [first, second] = [1, 2].map(|tail| {
            write(&source, 1 << 21, &[(0, vec![9; 100]), (1 << 20, vec![tail])]);
            store.import(&source).unwrap()
        });
        let stored = || fs::read_dir(&store.chunks).unwrap().count();
        assert_eq!(stored(), 3);
        store.collect(&[second]).unwrap();
        assert_eq!(stored(), 2);
        assert!(store.unpack(first).is_err());
        assert!(fs::read(store.unpack(second).unwrap()).unwrap() == fs::read(&source).unwrap());
    }
}
