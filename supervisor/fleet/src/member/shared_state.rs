//! The files of snapshots, templates, hibernated sandboxes and moving volumes in the fleet's bucket.
//!
//! Each chunk and each manifest is one encrypted object. The control planes count what needs it, and delete it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_catalog::{Catalog, ChunkSource, FleetBucket, Objects};
use mayfly_chunks::{Digest, Hold};

use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_types::{Code, Error, Result};
use mayfly_util::{KeyedGuard, KeyedMutex, lock, run_blocking};
use tokio_util::sync::CancellationToken;

use crate::member::link::Link;
use crate::protocol::calls::{BeginUpload, Borrow, BucketAccess, FinishUpload, Object, Parcel, Release};

const TRANSFERS_AT_ONCE: usize = 8;

/// Uploads and fetches items.
pub struct SharedStates {
    link: Arc<Link>,
    outbound: Outbound,
    /// An item's lock is held during its upload.
    uploading: KeyedMutex,
    cancellations: Mutex<HashMap<String, CancellationToken>>,
    /// The bucket's client, with the settings that it was opened with.
    bucket: Mutex<Option<(BucketAccess, Objects)>>,
}

/// The bucket, with the keys of one parcel.
struct Sealer {
    bucket: Objects,
    own: Vault,
    built_in: Vault,
}

impl Sealer {
    fn vault_of(&self, object: &Object) -> Vault {
        if object.is_built_in { self.built_in.clone() } else { self.own.clone() }
    }

    async fn put(&self, object: &Object, read: impl FnOnce() -> Result<Vec<u8>> + Send + 'static) -> Result<()> {
        let vault = self.vault_of(object);
        let name = object.name.clone();
        let seal = move || Ok::<_, Error>(vault.wrap(&name, &zstd::bulk::compress(&read()?, 1)?)?);
        self.bucket.put(&object.name, run_blocking(seal).await?).await
    }

    async fn get(&self, object: Object) -> Result<Vec<u8>> {
        let sealed = self.bucket.get(&object.name).await?;
        let vault = self.vault_of(&object);
        run_blocking(move || {
            let corrupt = || Code::BucketFailed.with(format!("the bucket's object {} is corrupt", object.name));
            let compressed = vault.unwrap_at(&object.name, &sealed).map_err(|_| corrupt())?;
            let plain = zstd::decode_all(&*compressed)?;
            if Digest::of(&plain) == object.digest { Ok(plain) } else { Err(corrupt()) }
        })
        .await
    }
}

/// The objects of one parcel, by their digests.
pub(crate) struct OpenParcel {
    sealer: Sealer,
    objects: HashMap<Digest, Object>,
}

#[async_trait]
impl ChunkSource for OpenParcel {
    async fn fetch(&self, digest: Digest) -> Result<Vec<u8>> {
        let lacking = || Code::BucketFailed.with(format!("the fleet's bucket has no record of {digest}"));
        self.sealer.get(self.objects.get(&digest).ok_or_else(lacking)?.clone()).await
    }
}

impl SharedStates {
    pub fn new(link: Arc<Link>, outbound: Outbound) -> Arc<Self> {
        Arc::new(Self {
            link,
            outbound,
            uploading: KeyedMutex::default(),
            cancellations: Mutex::default(),
            bucket: Mutex::default(),
        })
    }

    fn sealer(&self, parcel: &Parcel) -> Result<Sealer> {
        let mut opened = lock(&self.bucket);
        let bucket = match &*opened {
            Some((access, bucket)) if *access == parcel.bucket => bucket.clone(),
            _ => Objects::open(&parcel.bucket.config(), &parcel.bucket.fleet, &self.outbound)?,
        };
        *opened = Some((parcel.bucket.clone(), bucket.clone()));
        Ok(Sealer { bucket, own: Vault::new(parcel.own_key), built_in: Vault::new(parcel.built_in_key) })
    }

    /// Sends the chunks of an item that the bucket lacks. A release of the item cuts this short.
    pub(crate) async fn upload(&self, catalog: &Arc<Catalog>, item: String) -> Result<()> {
        let Some(_only_upload) = self.uploading.try_lock(&item) else { return Ok(()) };
        let cancel = CancellationToken::new();
        lock(&self.cancellations).insert(item.clone(), cancel.clone());
        let outcome = self.send(catalog, &item, &cancel).await;
        lock(&self.cancellations).remove(&item);
        outcome
    }

    async fn send(&self, catalog: &Arc<Catalog>, item: &str, cancel: &CancellationToken) -> Result<()> {
        let Some((portable, hold)) = catalog.begin_sharing(item.into()).await? else { return Ok(()) };
        let hold = Arc::new(hold);
        let files = portable.files();
        let begin = list_chunks(hold.clone(), files.clone(), item.into()).await?;
        let Some(parcel) = self.link.control.call(&begin).await? else { return Ok(()) };

        // A transfer that has begun is left to finish, or its object might appear after the release.
        let sealer = self.sealer(&parcel)?;
        let wanted = stream::iter(parcel.objects).take_until(cancel.cancelled());
        let transfers = wanted.map(|object| {
            let hold = hold.clone();
            let digest = object.digest;
            let is_manifest = files.contains(&digest);
            let read = move || Ok(if is_manifest { hold.manifest(digest)?.encode() } else { hold.chunk(digest)? });
            let sealer = &sealer;
            async move { sealer.put(&object, read).await }
        });
        transfers.buffer_unordered(TRANSFERS_AT_ONCE).try_collect::<()>().await?;
        if cancel.is_cancelled() {
            return Ok(());
        }
        self.link.control.call(&FinishUpload { item: item.into() }).await
    }

    /// Cuts an item's upload short, and keeps another from beginning while the guard is held.
    async fn exclude_uploads(&self, item: &str) -> KeyedGuard {
        if let Some(upload) = lock(&self.cancellations).get(item) {
            upload.cancel();
        }
        self.uploading.lock(item).await
    }

    pub(crate) fn open(&self, parcel: Parcel) -> Result<OpenParcel> {
        let sealer = self.sealer(&parcel)?;
        Ok(OpenParcel { sealer, objects: parcel.objects.into_iter().map(|object| (object.digest, object)).collect() })
    }
}

async fn list_chunks(hold: Arc<Hold>, files: Vec<Digest>, item: String) -> Result<BeginUpload> {
    run_blocking(move || {
        let (mut own, built_in): (Vec<_>, Vec<_>) =
            hold.chunks_of(&files)?.into_iter().partition(|chunk| hold.owns(*chunk));
        own.extend(files);
        Ok::<_, Error>(BeginUpload { item, own, built_in })
    })
    .await
}

#[async_trait]
impl FleetBucket for SharedStates {
    async fn borrow(&self, item: &str, loan: &str) -> Result<Arc<dyn ChunkSource>> {
        let parcel = self.link.control.call(&Borrow { item: item.into(), loan: loan.into() }).await?;
        Ok(Arc::new(self.open(parcel)?))
    }

    async fn stop_upload(&self, name: &str) {
        drop(self.exclude_uploads(name).await);
    }

    async fn release(&self, name: &str) -> Result<bool> {
        let _not_uploading = self.exclude_uploads(name).await;
        self.link.control.call(&Release { item: name.into() }).await
    }
}
