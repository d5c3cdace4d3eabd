//! The S3 bucket. It holds packs: encrypted streams, each in numbered objects under `PREFIX/INSTANCE/PACK/`.
//!
//! A pack is not one multipart upload, because one of those that a crash cut short is billed and listed nowhere.
//!
//! Only four calls are made, which every S3 server has: list, get (also of a range), put, and the deletion of one object. Only a listing
//! shows that an object is absent, because servers differ in what they answer about a missing key.

pub mod index;
pub mod objects;
pub mod source;
mod transport;

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::Context;
use bytes::{Buf, Bytes};
use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use futures_util::{StreamExt, stream};
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_types::{Code, Error, InstanceId, Result};
use mayfly_util::failpoint;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{ObjectStoreExt, RetryConfig};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::transport::Transport;

const PART_BYTES: usize = 8 << 20;
const TAG_BYTES: usize = 16;
/// The time for one page of a listing, with all its attempts.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const DELETIONS_AT_ONCE: usize = 16;

/// Each key is used for one pack only, so a part's number can be its nonce.
pub type Key = [u8; 32];

#[derive(Clone)]
pub struct Bucket {
    objects: AmazonS3,
    /// The path under which this supervisor's objects are.
    prefix: String,
    /// The URL of that path.
    url: String,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Code::BucketFailed.with(format!("the bucket failed: {:.600}", error.to_string()))
}

/// Some servers answer 403 about a missing key, when the right to list is limited to a prefix.
fn may_mean_absent(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. } | object_store::Error::PermissionDenied { .. })
}

/// Lists the objects whose keys start with `prefix`, which need not end at a slash.
async fn list(objects: &AmazonS3, prefix: &str) -> Result<Vec<Path>> {
    let mut paths = Vec::new();
    let mut page_token = None;
    loop {
        let options = PaginatedListOptions { page_token, ..PaginatedListOptions::default() };
        let answer = tokio::time::timeout(LIST_TIMEOUT, objects.list_paginated(Some(prefix), options)).await;
        let page = answer.map_err(|_| failed("it does not answer"))?.map_err(failed)?;
        paths.extend(page.result.objects.into_iter().map(|object| object.location));
        page_token = page.page_token.filter(|token| !token.is_empty());
        if page_token.is_none() {
            return Ok(paths);
        }
    }
}

fn nonce(part: u64) -> chacha20poly1305::XNonce {
    let mut nonce = [0; 24];
    nonce[..8].copy_from_slice(&part.to_le_bytes());
    nonce.into()
}

impl Bucket {
    pub fn open(config: &Config, instance: &InstanceId, outbound: &Outbound) -> anyhow::Result<Option<Self>> {
        let Some([server, name, prefix]) = config.bucket()? else { return Ok(None) };
        // Without both, the client would go asking the metadata address for some.
        let credential = |key: &str, given: &Option<String>| {
            let variable = format!("AWS_{}", key.to_uppercase());
            let found = given.clone().or_else(|| std::env::var(&variable).ok());
            found.with_context(|| format!("`s3_url` needs `s3_{key}`, or the variable {variable}"))
        };
        let transport = Transport::new(outbound.for_operator(server)?, PART_BYTES + TAG_BYTES)?;
        let objects = AmazonS3Builder::new()
            .with_endpoint(server)
            .with_bucket_name(name)
            .with_region(&config.s3_region)
            .with_access_key_id(credential("access_key_id", &config.s3_access_key_id)?)
            .with_secret_access_key(credential("secret_access_key", &config.s3_secret_access_key)?)
            .with_allow_http(true)
            .with_disable_bulk_delete(true)
            // The transport makes the further attempts.
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(transport)
            .build()
            .context("cannot use `s3_url`")?;
        let prefix = format!("{prefix}/{instance}").trim_start_matches('/').to_owned();
        Ok(Some(Self { objects, url: format!("s3://{name}/{prefix}/"), prefix }))
    }

    pub fn url_of(&self, pack: &str) -> String {
        format!("{}{pack}", self.url)
    }

    fn path_of(&self, url: &str) -> Result<Path> {
        let Some(pack) = url.strip_prefix(&self.url) else {
            return Err(Error::internal(format!("`s3_url` now leads to {} instead", self.url)));
        };
        Path::parse(format!("{}/{pack}", self.prefix)).map_err(Error::internal)
    }

    /// Lists the URL of each pack. Any other object under the prefix counts as a pack by itself.
    pub async fn packs(&self) -> Result<BTreeSet<String>> {
        let pack = |path: &Path| Some(self.url_of(path.as_ref().strip_prefix(&self.prefix)?.split('/').nth(1)?));
        let paths = list(&self.objects, &format!("{}/", self.prefix)).await?;
        Ok(paths.iter().filter_map(pack).collect())
    }

    /// Lists the objects of a pack: those below its path, and any that has the path itself.
    pub async fn parts(&self, url: &str) -> Result<Vec<Path>> {
        let pack = self.path_of(url)?;
        let mut paths = list(&self.objects, pack.as_ref()).await?;
        paths.retain(|path| path.prefix_matches(&pack));
        Ok(paths)
    }

    /// Deletes a pack, and confirms that it is gone. Tells whether there was anything to delete.
    pub async fn delete(&self, url: &str) -> Result<bool> {
        let parts = self.parts(url).await?;
        if parts.is_empty() {
            return Ok(false);
        }
        let refusal = self.delete_objects(parts).await?;
        if self.parts(url).await?.is_empty() {
            return Ok(true);
        }
        Err(refusal.map_or_else(|| Error::internal("its objects are still listed after their deletion"), failed))
    }

    /// Asks for each object's deletion. Gives a refusal that may mean no more than that its object had gone already.
    async fn delete_objects(&self, paths: Vec<Path>) -> Result<Option<object_store::Error>> {
        let delete = |path| async move { self.objects.delete(&path).await };
        let mut deletions = stream::iter(paths).map(delete).buffer_unordered(DELETIONS_AT_ONCE);
        let mut refusal = None;
        while let Some(outcome) = deletions.next().await {
            match outcome {
                Ok(()) => {}
                Err(error) if may_mean_absent(&error) => refusal = Some(error),
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(refusal)
    }

    fn pack(&self, url: &str, key: Key) -> Result<Pack> {
        let objects = self.objects.clone();
        let cipher = XChaCha20Poly1305::new(&key.into());
        Ok(Pack { objects, path: self.path_of(url)?, cipher, next: 0, runtime: Handle::current() })
    }

    pub fn upload(&self, url: &str, key: Key, cancel: CancellationToken) -> Result<Upload> {
        Ok(Upload { pack: self.pack(url, key)?, cancel, part: Vec::new(), bytes: 0 })
    }

    pub fn download(&self, url: &str, key: Key) -> Result<Download> {
        Ok(Download { pack: self.pack(url, key)?, part: Bytes::new(), is_last: false })
    }
}

/// The parts of one pack, of which all but the last are full.
struct Pack {
    objects: AmazonS3,
    path: Path,
    cipher: XChaCha20Poly1305,
    next: u64,
    runtime: Handle,
}

impl Pack {
    /// Gives the number of the next part. The first is 1.
    fn advance(&mut self) -> u64 {
        self.next += 1;
        self.next
    }

    fn path_of(&self, part: u64) -> Path {
        Path::from(format!("{}/{part:08}", self.path))
    }

    /// Gives the size of the object. Blocks.
    fn put(&self, part: u64, plain: &[u8]) -> Result<u64> {
        let sealed = self.cipher.encrypt(&nonce(part), plain);
        let sealed = sealed.map_err(|error| Error::internal(format!("cannot encrypt: {error}")))?;
        self.runtime.block_on(failpoint::step("upload"))?;
        self.runtime.block_on(self.objects.put(&self.path_of(part), sealed.into())).map_err(failed)?;
        Ok((plain.len() + TAG_BYTES) as u64)
    }

    async fn get(&self, part: u64) -> Result<Vec<u8>> {
        let path = self.path_of(part);
        let sealed = self.fetch(&path).await?;
        self.cipher.decrypt(&nonce(part), &*sealed).map_err(|_| failed(format!("{path} is corrupt")))
    }

    async fn fetch(&self, path: &Path) -> Result<Bytes> {
        failpoint::step("download").await?;
        let error = match self.objects.get(path).await {
            Ok(object) => return object.bytes().await.map_err(failed),
            Err(error) => error,
        };
        if may_mean_absent(&error) && !list(&self.objects, path.as_ref()).await?.contains(path) {
            return Err(failed(format!("{path} is missing")));
        }
        Err(failed(error))
    }
}

pub struct Upload {
    pack: Pack,
    cancel: CancellationToken,
    part: Vec<u8>,
    bytes: u64,
}

impl Upload {
    fn send(&mut self) -> Result<()> {
        if self.cancel.is_cancelled() {
            return Err(Error::internal("it is no longer wanted"));
        }
        let part = self.pack.advance();
        self.bytes += self.pack.put(part, &std::mem::take(&mut self.part))?;
        Ok(())
    }

    /// Sends the last part, and gives the size of the pack's objects.
    pub fn finish(mut self) -> Result<u64> {
        self.send()?;
        Ok(self.bytes)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(PART_BYTES - self.part.len());
        self.part.extend(&bytes[..length]);
        if self.part.len() == PART_BYTES {
            // After a failure the pack has a gap, so nothing more may be sent.
            self.send().inspect_err(|_| self.cancel.cancel()).map_err(io::Error::other)?;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Download {
    pack: Pack,
    part: Bytes,
    is_last: bool,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() && !self.is_last {
            let part = self.pack.advance();
            self.part = self.pack.runtime.block_on(self.pack.get(part)).map_err(io::Error::other)?.into();
            self.is_last = self.part.len() < PART_BYTES;
        }
        (&mut self.part).reader().read(buffer)
    }
}
