//! Brings the files of an item that is in a bucket into the store, chunk by chunk.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_chunks::{Digest, Hold, Manifest};
use mayfly_ledger::Connection;
use mayfly_types::{ByteCount, Code, Error, Result};
use mayfly_util::run_blocking;

use crate::bucket::source::ChunkSource;
use crate::model::item::{Item, Remote};
use crate::service::catalog::Catalog;

pub(super) const FETCHES_AT_ONCE: usize = 8;
/// How many fetched chunks are made durable together.
const BATCH: usize = 64;

pub(super) async fn fetch_manifest(source: &dyn ChunkSource, file: Digest) -> Result<Manifest> {
    Manifest::decode(&source.fetch(file).await?).map_err(Error::internal)
}

/// Stores the manifests of files, without their chunks.
pub(super) async fn fetch_manifests(hold: &Arc<Hold>, files: &[Digest], source: &dyn ChunkSource) -> Result<()> {
    let mut manifests = Vec::new();
    for file in files {
        manifests.push(fetch_manifest(source, *file).await?);
    }
    let hold = hold.clone();
    run_blocking(move || {
        let mut intake = hold.intake();
        for manifest in &manifests {
            intake.manifest(manifest);
        }
        intake.finish().map(drop)
    })
    .await
}

/// Lists the chunks of these files of which this host has no sound copy. `hold` keeps the others.
pub(super) async fn missing_chunks(hold: &Arc<Hold>, files: Vec<Digest>) -> Result<Vec<Digest>> {
    let hold = hold.clone();
    run_blocking(move || {
        let mut chunks = hold.chunks_of(&files)?;
        chunks.retain(|chunk| !hold.keep_if_sound(*chunk));
        Ok::<_, Error>(chunks)
    })
    .await
}

impl Catalog {
    /// Opens the pack or the loan of the item with this id. A pack must have an index.
    pub(super) async fn open_remote(&self, item: &str, remote: &Remote) -> Result<Arc<dyn ChunkSource>> {
        let url = remote.url.clone();
        let Some(sealed) = remote.key.clone() else {
            let bucket = self.fleet_bucket.as_ref().ok_or_else(|| Error::internal("this host is in no fleet"))?;
            return bucket.borrow(item, &url).await;
        };
        let vault = self.vault.clone();
        let key = self.ledger.read(move |db: &Connection| vault.open(db, &url, &sealed)).await?;
        let pack = self.bucket()?.open_indexed(&remote.url, key).await;
        Ok(Arc::new(pack.map_err(|error| Code::BucketFailed.with(error))?))
    }

    /// Brings all of a saved guest that is on loan into the store, for as long as `hold` keeps it.
    pub(super) async fn fetch_loan(&self, hold: &Arc<Hold>, item: &Item, loan: &Remote) -> Result<()> {
        let missing = missing_chunks(hold, item.files()).await?;
        if missing.is_empty() {
            return Ok(());
        }
        self.fetch_chunks(hold, missing, &*self.open_remote(&item.id, loan).await?).await
    }

    pub(super) async fn fetch_chunks(
        &self,
        hold: &Arc<Hold>,
        wanted: Vec<Digest>,
        source: &dyn ChunkSource,
    ) -> Result<()> {
        for batch in wanted.chunks(BATCH) {
            let fetches = stream::iter(batch.to_vec()).map(|digest| source.fetch(digest));
            let chunks: Vec<_> = fetches.buffer_unordered(FETCHES_AT_ONCE).try_collect().await?;
            self.disk.require_room(ByteCount(chunks.iter().map(|bytes| bytes.len() as u64).sum()))?;
            let hold = hold.clone();
            run_blocking(move || {
                let mut intake = hold.intake();
                for bytes in &chunks {
                    intake.chunk(bytes)?;
                }
                intake.finish()
            })
            .await?;
        }
        Ok(())
    }
}
