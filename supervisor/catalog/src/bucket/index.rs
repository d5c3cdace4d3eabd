//! Reads single chunks of a pack, by an index that is the pack's object number 0.

use std::collections::HashMap;
use std::ops::Range;

use async_trait::async_trait;
use chacha20::XChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use mayfly_chunks::Digest;
use mayfly_types::{Error, Result};
use mayfly_util::{failpoint, run_blocking};
use object_store::ObjectStoreExt;

use super::source::ChunkSource;
use super::{Bucket, Key, PART_BYTES, Pack, Upload, failed, nonce};
use crate::archive;

const INDEX_PART: u64 = 0;
/// The cipher uses its first block for the tag's key.
const KEYSTREAM_START: u64 = 64;

/// Where each chunk is in its pack's stream.
pub type Index = HashMap<Digest, Range<u64>>;

impl Upload {
    /// Sends the index, and tells whether it did. A pack of one part needs none, and a huge one cannot have one.
    pub fn add_index(&mut self, index: &Index) -> Result<bool> {
        let json = serde_json::to_vec(index).map_err(Error::internal)?;
        let compressed = zstd::bulk::compress(&json, 3)?;
        let is_sent = self.bytes > 0 && compressed.len() <= PART_BYTES;
        if is_sent {
            self.bytes += self.pack.put(INDEX_PART, &compressed)?;
        }
        Ok(is_sent)
    }
}

pub struct IndexedPack {
    pack: Pack,
    key: Key,
    index: Index,
}

impl Bucket {
    pub async fn open_indexed(&self, url: &str, key: Key) -> Result<IndexedPack> {
        let pack = self.pack(url, key)?;
        let compressed = pack.get(INDEX_PART).await?;
        let index = serde_json::from_slice(&zstd::decode_all(&*compressed)?).map_err(Error::internal)?;
        Ok(IndexedPack { pack, key, index })
    }
}

#[async_trait]
impl ChunkSource for IndexedPack {
    /// A part's tag covers only the whole part, so it is the chunk's digest that verifies it.
    async fn fetch(&self, digest: Digest) -> Result<Vec<u8>> {
        let range = self.index.get(&digest).ok_or_else(|| failed(format!("{} lacks {digest}", self.pack.path)))?;
        let part_bytes = PART_BYTES as u64;
        let mut frame = Vec::new();
        for earlier_parts in range.start / part_bytes..range.end.div_ceil(part_bytes) {
            let start = earlier_parts * part_bytes;
            let within = range.start.saturating_sub(start)..part_bytes.min(range.end - start);
            frame.extend(self.read(earlier_parts + 1, within).await?);
        }

        let corrupt = failed(format!("{} is corrupt", self.pack.path));
        run_blocking(move || {
            archive::read_alone(&frame).ok().filter(|bytes| Digest::of(bytes) == digest).ok_or(corrupt)
        })
        .await
    }
}

impl IndexedPack {
    async fn read(&self, part: u64, range: Range<u64>) -> Result<Vec<u8>> {
        failpoint::step("download").await?;
        let mut cipher = XChaCha20::new(&self.key.into(), &nonce(part));
        cipher.seek(KEYSTREAM_START + range.start);
        let mut bytes = self.pack.objects.get_range(&self.pack.path_of(part), range).await.map_err(failed)?.to_vec();
        cipher.apply_keystream(&mut bytes);
        Ok(bytes)
    }
}
