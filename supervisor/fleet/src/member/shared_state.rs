//! The files of snapshots, templates and hibernated sandboxes in the fleet's bucket.
//!
//! Each chunk and each manifest is one encrypted object. The control planes count what needs it, and delete it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_catalog::{Catalog, Objects, kind};
use mayfly_chunks::{Digest, Hold, Manifest};
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_types::{ByteCount, Code, Error, Result};
use mayfly_util::{KeyedMutex, lock, run_blocking};
use tokio_util::sync::CancellationToken;

use crate::member::link::Link;
use crate::protocol::calls::{BeginUpload, BucketAccess, FinishUpload, Object, Parcel, Release};

const TRANSFERS_AT_ONCE: usize = 8;
/// How many fetched chunks are made durable together.
const BATCH: usize = 64;

/// Uploads and fetches items. It is also the resource kind that stands for an item in the bucket.
pub struct SharedStates {
    link: Arc<Link>,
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

impl SharedStates {
    pub fn new(link: Arc<Link>) -> Arc<Self> {
        Arc::new(Self {
            link,
            uploading: KeyedMutex::default(),
            cancellations: Mutex::default(),
            bucket: Mutex::default(),
        })
    }

    fn sealer(&self, parcel: &Parcel, outbound: &Outbound) -> Result<Sealer> {
        let mut opened = lock(&self.bucket);
        let bucket = match &*opened {
            Some((access, bucket)) if *access == parcel.bucket => bucket.clone(),
            _ => Objects::open(&parcel.bucket.config(), &parcel.bucket.fleet, outbound)?,
        };
        *opened = Some((parcel.bucket.clone(), bucket.clone()));
        Ok(Sealer { bucket, own: Vault::new(parcel.own_key), built_in: Vault::new(parcel.built_in_key) })
    }

    /// Sends the chunks of an item that the bucket lacks. A release of the item cuts this short.
    pub(crate) async fn upload(&self, catalog: &Arc<Catalog>, outbound: &Outbound, item: String) -> Result<()> {
        let Some(_only_upload) = self.uploading.try_lock(&item) else { return Ok(()) };
        let cancel = CancellationToken::new();
        lock(&self.cancellations).insert(item.clone(), cancel.clone());
        let outcome = self.send(catalog, outbound, &item, &cancel).await;
        lock(&self.cancellations).remove(&item);
        outcome
    }

    async fn send(
        &self,
        catalog: &Arc<Catalog>,
        outbound: &Outbound,
        item: &str,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let Some((portable, hold)) = catalog.begin_sharing(item.into()).await? else { return Ok(()) };
        let hold = Arc::new(hold);
        let files = portable.files();
        let begin = list_chunks(hold.clone(), files.clone(), item.into()).await?;
        let Some(parcel) = self.link.control.call(&begin).await? else { return Ok(()) };

        // A transfer that has begun is left to finish, or its object might appear after the release.
        let sealer = self.sealer(&parcel, outbound)?;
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

    /// Brings files into the store. Only the chunks that this host lacks are fetched.
    pub(crate) async fn fetch(
        &self,
        catalog: &Catalog,
        outbound: &Outbound,
        hold: &Arc<Hold>,
        files: Vec<Digest>,
        parcel: Parcel,
    ) -> Result<()> {
        let sealer = self.sealer(&parcel, outbound)?;
        let files: HashSet<_> = files.into_iter().collect();
        let (manifests, mut chunks): (Vec<_>, Vec<_>) =
            parcel.objects.into_iter().partition(|one| files.contains(&one.digest));
        let checking = hold.clone();
        let missing = run_blocking(move || {
            chunks.retain(|chunk| !checking.keep_if_sound(chunk.digest));
            Ok::<_, Error>(chunks)
        });

        for batch in missing.await?.chunks(BATCH) {
            let fetches = stream::iter(batch.to_vec()).map(|object| sealer.get(object));
            let fetched: Vec<_> = fetches.buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await?;
            catalog.disk.require_room(ByteCount(fetched.iter().map(|bytes| bytes.len() as u64).sum()))?;
            let hold = hold.clone();
            run_blocking(move || {
                let mut intake = hold.intake();
                fetched.iter().try_for_each(|bytes| intake.chunk(bytes).map(drop))?;
                intake.finish()
            })
            .await?;
        }

        let mut decoded = Vec::new();
        for object in manifests {
            decoded.push(Manifest::decode(&sealer.get(object).await?).map_err(Error::internal)?);
        }
        let hold = hold.clone();
        run_blocking(move || {
            let mut intake = hold.intake();
            for manifest in &decoded {
                intake.manifest(manifest);
            }
            intake.finish()?;
            // This fails if a chunk is missing.
            hold.size(&Vec::from_iter(files)).map(drop)
        })
        .await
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
impl Kind for SharedStates {
    fn name(&self) -> &'static str {
        kind::SHARED_STATE
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// The control planes audit the bucket.
    fn is_listed(&self) -> bool {
        false
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let item = resource.name.clone();
        if let Some(upload) = lock(&self.cancellations).get(&item) {
            upload.cancel();
        }
        let _not_uploading = self.uploading.lock(&item).await;
        let was_there = self.link.control.call(&Release { item }).await?;
        Ok(if was_there { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        Ok(Vec::new())
    }
}
