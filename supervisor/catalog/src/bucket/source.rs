//! What the catalog needs of a place from which single chunks can be fetched.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_chunks::Digest;
use mayfly_types::Result;

#[async_trait]
pub trait ChunkSource: Send + Sync {
    /// Fetches the chunk or the manifest that has this digest, and verifies it.
    async fn fetch(&self, digest: Digest) -> Result<Vec<u8>>;
}

/// The bucket that the hosts of a fleet share.
#[async_trait]
pub trait FleetBucket: Send + Sync {
    /// Has the bucket keep an item's chunks until `loan` is released, even if the item is deleted. Safe to repeat.
    async fn borrow(&self, item: &str, loan: &str) -> Result<Arc<dyn ChunkSource>>;

    /// Cuts the upload of an item short, and waits until that holds nothing in the store.
    async fn stop_upload(&self, name: &str);

    /// Deletes what only an item or a loan needs, and tells whether the bucket had it.
    async fn release(&self, name: &str) -> Result<bool>;
}
