//! Moving saved guests to the bucket and back. Each is in one place: its pack is deleted when it comes back.
//!
//! A pack has the chunks that are its organization's own. Its manifests and the system's chunks stay on the host.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_chunks::Hold;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::vault::Vault;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Describe, Error, Result, Tidied, new_id, random_bytes};
use mayfly_util::{detached, lock, run_blocking};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::archive::{self, Header};
use crate::bucket::index::Index;
use crate::bucket::{Bucket, Download};
use crate::db::{items, references};
use crate::model::item::{Item, LOAN_PREFIX, Remote, not_found};
use crate::model::kind;
use crate::service::catalog::Catalog;

/// How long an item that could not be moved is left alone. Otherwise one with a damaged chunk would be sent, up to
/// that chunk, in every round.
const RETRY_AFTER: Duration = Duration::from_secs(6 * 3600);

pub(super) fn is_pack_or_loan(Resource { kind, name, .. }: &Resource) -> bool {
    kind == kind::REMOTE_OBJECT || kind == kind::SHARED_STATE && name.starts_with(LOAN_PREFIX)
}

pub(super) fn retire(db: &Connection, holder: &str, url: &str) -> mayfly_ledger::Result<()> {
    resource::retire(db, holder, |resource| is_pack_or_loan(resource) && resource.name == url)
}

/// Retires the packs whose upload a crash cut short. This runs at start-up.
pub fn retire_unfinished(db: &Connection) -> mayfly_ledger::Result<()> {
    let finished: HashSet<_> = items::in_bucket(db)?.iter().filter_map(Item::remote_url).collect();
    for row in resource::all_open(db)? {
        if row.resource.kind == kind::REMOTE_OBJECT
            && !finished.contains(&row.resource.name)
            && !references::is_fetching(db, &row.holder)?
        {
            retire(db, &row.holder, &row.resource.name)?;
        }
    }
    Ok(())
}

/// Records that all of an item is on this host, and retires its pack.
pub(super) fn mark_local(db: &Connection, mut item: Item, now: Timestamp) -> mayfly_ledger::Result<Item> {
    if let Some(remote) = item.remote.take() {
        retire(db, item.holder(), &remote.url)?;
    }
    item.used_at = now;
    item.update(db)?;
    references::set_remote(db, &item.id, false)?;
    Ok(item)
}

/// Reads an item again, and fails with `not_found` if it is no longer ready.
fn still_ready(db: &Connection, item: &Item) -> mayfly_ledger::Result<Item> {
    Ok(items::ready_by_id(db, &item.id)?.ok_or_else(|| not_found(item.class, &item.name))?)
}

impl Catalog {
    pub fn has_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    pub(super) fn require_not_restoring_from(&self, pack: &str) -> anyhow::Result<()> {
        ensure!(!lock(&self.packs_in_use).contains(pack), "a sandbox is still being restored from it");
        Ok(())
    }

    pub(crate) fn bucket(&self) -> Result<&Bucket> {
        self.bucket.as_ref().ok_or_else(|| Code::Unsupported.with("this host has no bucket: set `s3_url`"))
    }

    /// Moves out all that has not been used for `unused`, until `stop`. What has failed lately is left, unless `again`.
    pub async fn tier(self: &Arc<Self>, unused: Duration, again: bool, stop: &CancellationToken) -> Result<Tidied> {
        let cutoff = self.now() - unused;
        let mut done = Tidied::default();
        let mut outcome = Ok(());
        self.bucket()?;
        lock(&self.unmovable).retain(|_, failed_at| !again && *failed_at + RETRY_AFTER > self.now());
        for item in self.items(None).await? {
            if lock(&self.unmovable).contains_key(&item.id) {
                continue;
            }
            // A database's backup goes at once.
            let is_due = item.used_at <= cutoff || item.database.is_some();
            if item.contents.is_some() && item.remote.is_none() && is_due && !stop.is_cancelled() {
                let catalog = self.clone();
                let id = item.id.clone();
                let name = item.name.clone();
                let cancel = stop.child_token();
                match detached(async move { catalog.move_out(item, cancel).await }).await {
                    Ok(Some(freed)) => {
                        done.moved.push(name);
                        done.freed_bytes.0 += freed.0;
                    }
                    Ok(None) => {}
                    Err(error) if error.code == Code::BucketFailed => return Err(error),
                    Err(error) if error.code == Code::NotFound => {}
                    Err(error) => {
                        lock(&self.unmovable).insert(id, self.now());
                        outcome = Err(error.code.with(format!("cannot move {name} to the bucket: {error}")));
                    }
                }
            }
        }
        outcome?;
        Ok(done)
    }

    /// Moves one item to the bucket, and gives the room that this made. Gives `None` if it was used since it was chosen.
    async fn move_out(self: &Arc<Self>, item: Item, cancel: CancellationToken) -> Result<Option<ByteCount>> {
        let bucket = self.bucket()?;
        let _only_move = self.locks.lock(&format!("move {}", item.id)).await;
        let url = bucket.url_of(&new_id("pack"));
        // A pack that is recorded while the bucket is down could not be confirmed gone until it is back.
        bucket.parts(&url).await?;

        let making = self.locks.lock(&url).await;
        lock(&self.uploads).insert(url.clone(), cancel.clone());
        let uploaded = self.upload(&item, &url, cancel).await;
        lock(&self.uploads).remove(&url);
        if uploaded.is_err() {
            let holder = item.holder().to_owned();
            self.ledger.write_even_if_full("pack_retired", move |db| retire(db, &holder, &url)).await?;
            drop(making);
            self.kinds().release_retired(&self.ledger, item.holder(), || self.now()).await?;
            // An upload that failed because its item has gone is reported as `not_found`.
            let seen = item.clone();
            self.ledger.read(move |db| still_ready(db, &seen)).await?;
        }
        if !uploaded? {
            return Ok(None);
        }
        let freed = if self.may_delete() { self.collect_garbage(&item.org).await? } else { ByteCount(0) };
        Ok(Some(freed))
    }

    /// Records a pack, sends it, and marks the item as remote. Gives false if the item is no longer to be moved.
    async fn upload(self: &Arc<Self>, item: &Item, url: &str, cancel: CancellationToken) -> Result<bool> {
        let writing = self.writing(&item.org);
        let files = item.saved()?.files();
        let key = random_bytes();
        writing.hold.pin(&files);
        let vault = self.vault.clone();
        let seen = item.clone();
        let name = url.to_owned();
        let plan = move |db: &Connection| {
            let item = still_ready(db, &seen)?;
            if item.remote.is_some() || item.used_at != seen.used_at {
                return Ok(None);
            }
            resource::record(db, &item.org, item.holder(), &[Resource::new(kind::REMOTE_OBJECT, &name)])?;
            let sealed = vault.seal(db, &name, &key)?;
            Ok(Some(Remote { key: Some(sealed), url: name, bytes: ByteCount(0), is_indexed: false }))
        };
        let Some(remote) = self.ledger.write_even_if_full("pack_plan", plan).await? else { return Ok(false) };

        let upload = self.bucket()?.upload(url, key, cancel)?;
        let write = move || {
            let mut pack = archive::Writer::new(upload, &Header::Pack)?;
            let hold = &writing.hold;
            let mut index = Index::new();
            for chunk in hold.chunks_of(&files)? {
                let bytes = hold.chunk(chunk)?;
                if hold.owns(chunk) {
                    index.insert(chunk, pack.add_located(&format!("chunks/{chunk}"), &bytes)?);
                }
            }
            let mut upload = pack.finish()?;
            let is_indexed = upload.add_index(&index)?;
            Ok::<_, Error>(Remote { bytes: ByteCount(upload.finish()?), is_indexed, ..remote })
        };
        let remote = run_blocking(write).await?;
        let seen = item.clone();
        let now = self.now();
        let moved = move |db: &Connection| {
            let item = Item { remote: Some(remote), ..still_ready(db, &seen)? };
            item.update(db)?;
            references::set_remote(db, &item.id, true)?;
            item.log(db, &Act::by_supervisor(item.org.clone(), now), "tiered", json!({"remote": item.remote_url()}))
        };
        self.ledger.write_even_if_full("tiered", moved).await?;
        Ok(true)
    }

    pub(crate) fn download(&self, db: &Connection, remote: &Remote) -> mayfly_ledger::Result<Download> {
        let sealed = remote.key.as_ref().ok_or_else(|| Error::internal("a loan cannot be read as a pack"))?;
        let key = self.vault.open(db, &remote.url, sealed)?;
        Ok(self.bucket()?.download(&remote.url, key).map_err(|error| Code::BucketFailed.with(error))?)
    }

    /// Brings an item back. It goes on if the caller leaves, so that a client which gave up finds it there next time.
    pub(crate) async fn recall(self: &Arc<Self>, item: Item) -> Result<Item> {
        let catalog = self.clone();
        detached(async move {
            let failed = format!("cannot fetch {} from the bucket", item.name);
            catalog.fetch(item).await.describe(failed)
        })
        .await
    }

    async fn fetch(self: &Arc<Self>, seen: Item) -> Result<Item> {
        let _only_move = self.locks.lock(&format!("move {}", seen.id)).await;
        let item = self.ledger.read(move |db| still_ready(db, &seen)).await?;
        let Some(remote) = item.remote.clone() else { return Ok(item) };
        let _permit = self.recalls.acquire().await.map_err(Error::internal)?;

        let writing = self.writing(&item.org);
        let files = item.saved()?.files();
        writing.hold.pin(&files);
        if remote.is_loan() {
            self.fetch_loan(&writing.hold, &item, &remote).await?;
        } else {
            self.fetch_pack(writing.hold.clone(), item.clone(), remote.clone()).await?;
        }
        // This fails if a chunk is missing.
        let hold = writing.hold.clone();
        run_blocking(move || hold.size(&files)).await?;

        let now = self.now();
        let back = move |db: &Connection| mark_local(db, still_ready(db, &item)?, now);
        let item = self.ledger.write("recalled", back).await?;
        lock(&self.packs_in_use).remove(&remote.url);
        self.kinds().release_retired(&self.ledger, item.holder(), || self.now()).await?;
        Ok(item)
    }

    async fn fetch_pack(self: &Arc<Self>, hold: Arc<Hold>, item: Item, remote: Remote) -> Result<()> {
        let catalog = self.clone();
        let open = move |db: &Connection| {
            still_ready(db, &item)?;
            catalog.download(db, &remote)
        };
        let download = self.ledger.read(open).await?;
        let disk = self.disk.clone();
        run_blocking(move || {
            let mut intake = hold.intake();
            archive::read(download, |_, entries| {
                while let Some(bytes) = entries.take_chunk()? {
                    disk.require_room(ByteCount(bytes.len() as u64))?;
                    intake.chunk(&bytes)?;
                }
                Ok::<_, Error>(())
            })?;
            intake.finish()?;
            Ok::<_, Error>(())
        })
        .await
    }
}

/// The resource kind for packs.
pub struct RemoteObjects(pub Arc<Catalog>);

#[async_trait]
impl Kind for RemoteObjects {
    fn name(&self) -> &'static str {
        kind::REMOTE_OBJECT
    }

    fn is_remote(&self) -> bool {
        true
    }

    async fn release(&self, Resource { name, .. }: &Resource) -> anyhow::Result<Gone> {
        let Self(catalog) = self;
        catalog.require_not_restoring_from(name)?;
        let owner = name.clone();
        if let Some(upload) = lock(&catalog.uploads).get(name) {
            upload.cancel();
        }
        let _not_uploading = catalog.locks.lock(name).await;
        ensure!(
            catalog.may_delete(),
            "nothing is removed from the bucket until this boot of the host is known to be good"
        );
        catalog.ledger.write_even_if_full("pack_key", move |db| Vault::destroy_key(db, &owner)).await?;
        Ok(if catalog.bucket()?.delete(name).await? { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let Some(bucket) = &self.0.bucket else { return Ok(Vec::new()) };
        Ok(bucket.packs().await?.into_iter().map(|url| Resource::new(kind::REMOTE_OBJECT, url)).collect())
    }
}
