//! What is uploaded for a build. It goes into files that have no name, and only a guest looks inside them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mayfly_catalog::{Catalog, UploadShare};
use mayfly_chunks::Digest;
use mayfly_types::{ByteCount, CONTEXT_PART, Code, Error, IMAGE_PART, OrgId, Result, limits};
use mayfly_util::{at_low_priority, lock, run_blocking};
use sha2::{Digest as _, Sha256};

const BLOCK: u64 = 512;
const PIECE: u64 = 1 << 20;
/// Zeros after a drive's content: they end a tar, and make the drive a whole number of blocks.
const PADDING: u64 = 1 << 20;

/// Bytes for a guest's drive.
#[derive(Clone)]
pub struct Spool {
    pub file: Arc<File>,
    pub bytes: u64,
    pub digest: Digest,
    _share: Arc<Mutex<UploadShare>>,
}

impl Spool {
    /// Streams the file's content from its start.
    pub fn pieces(&self) -> impl Stream<Item = Result<Bytes>> + use<> {
        let file = self.file.clone();
        let bytes = self.bytes;
        stream::iter((0..bytes).step_by(PIECE as usize)).then(move |at| {
            let file = file.clone();
            let mut piece = vec![0; PIECE.min(bytes - at) as usize];
            async move { run_blocking(move || file.read_exact_at(&mut piece, at).map(|()| piece.into())).await }
        })
    }
}

/// Cuts a drive's file down to its content.
pub fn trim(file: &File, bytes: u64) -> Result<()> {
    limits::within("the size", bytes, 0..=limits::BUILD_BYTES)?;
    Ok(file.set_len(bytes.next_multiple_of(PADDING) + PADDING)?)
}

/// A file that a guest may fill. It is smaller than a build's limit only on a host that could not promise so much.
pub fn blank(catalog: &Catalog) -> Result<Arc<File>> {
    let file = catalog.store.scratch()?;
    trim(&file, catalog.disk.modest_size(ByteCount(limits::BUILD_BYTES).whole_mib())?.bytes().0)?;
    Ok(Arc::new(file))
}

async fn write(file: &Arc<File>, at: u64, bytes: Bytes) -> Result<()> {
    let file = file.clone();
    run_blocking(move || file.write_all_at(&bytes, at)).await
}

async fn hash_and_write(mut hash: Sha256, file: &Arc<File>, at: u64, piece: Bytes) -> Result<Sha256> {
    let file = file.clone();
    let work = move || {
        hash.update(&piece);
        file.write_all_at(&piece, at).map(|()| hash)
    };
    Ok(at_low_priority(work).await??)
}

/// Gives the size, the digest, and the first four bytes.
async fn receive(
    share: &Mutex<UploadShare>,
    file: &Arc<File>,
    at: u64,
    pieces: impl Stream<Item = Result<Bytes>>,
) -> Result<(u64, Digest, Vec<u8>)> {
    let mut pieces = std::pin::pin!(pieces);
    let mut size = 0;
    let mut hash = Sha256::new();
    let mut start = Vec::new();
    while let Some(piece) = pieces.try_next().await? {
        let length = piece.len() as u64;
        if at + size + length > limits::BUILD_BYTES {
            return Err(Code::TooLarge.with(format!("the upload is over the limit of {} bytes", limits::BUILD_BYTES)));
        }
        lock(share).grow(ByteCount(length))?;
        start.extend(piece.iter().take(4 - start.len()));
        hash = hash_and_write(hash, file, at + size, piece).await?;
        size += length;
    }
    Ok((size, Digest::of(&hash.finalize()), start))
}

/// Files that come one by one, and become a tar.
struct Loose {
    file: Arc<File>,
    bytes: u64,
    /// The digest of each name, with that of its content. The order of the uploads then does not matter.
    digests: BTreeMap<Digest, Digest>,
    share: Arc<Mutex<UploadShare>>,
}

/// Gives all that a tar has ahead of a file's content. Its length does not depend on the size or the mode.
fn headers(path: &str, size: u64, mode: u32) -> Result<Bytes> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000_000);
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_data(&mut header, path, std::io::empty())
        .map_err(|error| Error::invalid(format!("{path:?}: {error}")))?;
    Ok(std::mem::take(tar.get_mut()).into())
}

/// The files of a build's form.
pub struct Uploads {
    catalog: Arc<Catalog>,
    org: OrgId,
    loose: Option<Loose>,
    tar: Option<Spool>,
    pub(crate) image: Option<Spool>,
}

impl Uploads {
    pub(crate) fn new(catalog: Arc<Catalog>, org: OrgId) -> Self {
        Self { catalog, org, loose: None, tar: None, image: None }
    }

    pub async fn spool(&self, pieces: impl Stream<Item = Result<Bytes>>) -> Result<Spool> {
        let file = Arc::new(self.catalog.store.scratch()?);
        let share = Arc::new(Mutex::new(self.catalog.disk.begin_upload(&self.org)));
        let (bytes, digest, _) = receive(&share, &file, 0, pieces).await?;
        trim(&file, bytes)?;
        Ok(Spool { file, bytes, digest, _share: share })
    }

    pub async fn add(&mut self, name: &str, pieces: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let twice = || Error::invalid(format!("the form has the file {:?} twice", format!("{name:.200}")));
        match name {
            CONTEXT_PART | IMAGE_PART => {
                let spool = self.spool(pieces).await?;
                let place = if name == IMAGE_PART { &mut self.image } else { &mut self.tar };
                place.replace(spool).map_or(Ok(()), |_| Err(twice()))
            }
            _ if self.has(name) => Err(twice()),
            _ => self.add_loose(name, pieces).await,
        }
    }

    async fn add_loose(&mut self, path: &str, pieces: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        limits::filled("a context file's name", path, limits::PATH_BYTES)?;
        if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(Error::invalid(format!("{path:?} is not a plain path within the context")));
        }
        let loose = match &mut self.loose {
            Some(loose) => loose,
            none => {
                let file = Arc::new(self.catalog.store.scratch()?);
                let share = Arc::new(Mutex::new(self.catalog.disk.begin_upload(&self.org)));
                none.insert(Loose { file, bytes: 0, digests: BTreeMap::new(), share })
            }
        };
        limits::at_most("the context", loose.digests.len() + 1, limits::CONTEXT_FILES, "files")?;
        let content = loose.bytes + headers(path, 0, 0)?.len() as u64;
        let (size, digest, start) = receive(&loose.share, &loose.file, content, pieces).await?;
        // A form carries no modes.
        let mode = if start.starts_with(b"#!") || start == b"\x7fELF" { 0o755 } else { 0o644 };
        write(&loose.file, loose.bytes, headers(path, size, mode)?).await?;
        loose.bytes = content + size.next_multiple_of(BLOCK);
        loose.digests.insert(Digest::of(path.as_bytes()), digest);
        Ok(())
    }

    pub(crate) fn has(&self, path: &str) -> bool {
        self.loose.as_ref().is_some_and(|loose| loose.digests.contains_key(&Digest::of(path.as_bytes())))
    }

    /// The context, as a tar.
    pub(crate) fn context(&self) -> Result<Option<Spool>> {
        match (&self.loose, &self.tar) {
            (Some(_), Some(_)) => Err(Error::invalid(format!("give either {CONTEXT_PART} or single files"))),
            (Some(Loose { file, bytes, digests, share }), None) => {
                let add = |hash: Sha256, (name, content)| hash.chain_update(format!("{name}{content}"));
                let digest = Digest::of(&digests.iter().fold(Sha256::new(), add).finalize());
                trim(file, *bytes)?;
                Ok(Some(Spool { file: file.clone(), bytes: *bytes, digest, _share: share.clone() }))
            }
            (None, tar) => Ok(tar.clone()),
        }
    }

    /// Tells two forms' files apart.
    pub fn digests(&self) -> Result<[Option<Digest>; 2]> {
        Ok([self.context()?, self.image.clone()].map(|spool| Some(spool?.digest)))
    }
}
