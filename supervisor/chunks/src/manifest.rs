//! A file as a complete list of its chunks. Chunks of zeros are left out.

use std::fs::File;
use std::path::Path;
use std::{fmt, str};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Result, cannot, sparse};

const FORMAT: u32 = 1;
pub const CHUNK_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl str::FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub size: u64,
    chunk_bytes: u64,
    /// Each with its offset.
    chunks: Vec<(u64, Digest)>,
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
            let (offset, bytes) = piece.map_err(failed)?;
            let digest = Digest::of(&bytes);
            visit(digest, &bytes)?;
            chunks.push((offset, digest));
        }
        Ok(Self::new(size, chunks))
    }

    pub fn chunks(&self) -> impl Iterator<Item = Digest> {
        self.chunks.iter().map(|(_, digest)| *digest)
    }

    /// Each chunk's offset, length and digest.
    pub fn extents(&self) -> impl Iterator<Item = (u64, usize, Digest)> {
        let length = |offset| self.chunk_bytes.min(self.size.saturating_sub(offset)) as usize;
        self.chunks.iter().map(move |(offset, digest)| (*offset, length(*offset), *digest))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers and strings are JSON")
    }

    pub fn decode(bytes: &[u8]) -> std::result::Result<Self, String> {
        match serde_json::from_slice::<Self>(bytes).map_err(|error| error.to_string())? {
            Self { format, .. } if format != FORMAT => Err(format!("this version cannot read format {format}")),
            manifest if manifest.is_sound() => Ok(manifest),
            _ => Err("its chunks are not where chunks can be".into()),
        }
    }

    fn is_sound(&self) -> bool {
        self.chunk_bytes == CHUNK_BYTES
            && self.chunks.is_sorted_by(|(earlier, _), (later, _)| earlier < later)
            && self.chunks.iter().all(|(offset, _)| offset % CHUNK_BYTES == 0 && *offset < self.size)
    }
}
