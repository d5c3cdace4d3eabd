//! A file as a complete list of its chunks. Chunks of zeros are left out.

use std::fs::File;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::error::{Result, cannot};
use crate::sparse::{self, CHUNK_BYTES, Piece};

const FORMAT: u32 = 1;

/// A manifest's JSON is hashed to name its file, so no change may alter that JSON.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub size: u64,
    chunk_bytes: u64,
    /// The offset and digest of each chunk, in order.
    chunks: Vec<(u64, Digest)>,
}

/// Where in its file a chunk belongs.
pub struct Extent {
    pub offset: u64,
    pub length: usize,
    pub chunk: Digest,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidManifest {
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
    #[error("this version cannot read format {0}")]
    UnknownFormat(u32),
    #[error("its chunks are not where chunks can be")]
    MisplacedChunks,
}

impl Manifest {
    pub(crate) fn new(size: u64, chunks: Vec<(u64, Digest)>) -> Self {
        Self { format: FORMAT, size, chunk_bytes: CHUNK_BYTES, chunks }
    }

    /// Reads `file`, skipping its holes, and shows each chunk to `visit`. `source` is its name for errors.
    pub(crate) fn describe(
        file: &File,
        source: &Path,
        mut visit: impl FnMut(Digest, &[u8]) -> Result<()>,
    ) -> Result<Self> {
        let failed = cannot("read", source);
        let size = file.metadata().map_err(failed)?.len();
        let mut chunks = Vec::new();
        for piece in sparse::pieces(file, size) {
            let Piece { offset, bytes } = piece.map_err(failed)?;
            let digest = Digest::of(&bytes);
            visit(digest, &bytes)?;
            chunks.push((offset, digest));
        }
        Ok(Self::new(size, chunks))
    }

    pub fn chunks(&self) -> impl Iterator<Item = Digest> {
        self.chunks.iter().map(|(_, digest)| *digest)
    }

    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.chunks.iter().map(|&(offset, chunk)| {
            let length = self.chunk_bytes.min(self.size.saturating_sub(offset));
            Extent { offset, length: length as usize, chunk }
        })
    }

    /// Gives the size of the file without its holes.
    pub fn data_bytes(&self) -> u64 {
        self.extents().map(|extent| extent.length as u64).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers and strings are JSON")
    }

    pub fn decode(bytes: &[u8]) -> std::result::Result<Self, InvalidManifest> {
        let manifest: Self = serde_json::from_slice(bytes)?;
        if manifest.format != FORMAT {
            return Err(InvalidManifest::UnknownFormat(manifest.format));
        }
        if !manifest.is_sound() {
            return Err(InvalidManifest::MisplacedChunks);
        }
        Ok(manifest)
    }

    fn is_sound(&self) -> bool {
        self.chunk_bytes == CHUNK_BYTES
            && self.chunks.is_sorted_by(|(earlier, _), (later, _)| earlier < later)
            && self.chunks.iter().all(|(offset, _)| offset % CHUNK_BYTES == 0 && *offset < self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_is_stored_as_released() {
        let released = r#"{"format":1,"size":262147,"chunk_bytes":262144,"chunks":[[262144,"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]]}"#;
        let manifest = Manifest::new(CHUNK_BYTES + 3, vec![(CHUNK_BYTES, Digest::of(b"abc"))]);
        assert_eq!(manifest.encode(), released.as_bytes());
        assert_eq!(Manifest::decode(released.as_bytes()).unwrap().data_bytes(), 3);
    }
}
