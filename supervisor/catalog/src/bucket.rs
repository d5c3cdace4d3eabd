//! The S3 bucket. It holds packs: encrypted streams, each in numbered objects under `PREFIX/INSTANCE/PACK/`.
//!
//! A pack is not one multipart upload, because one of those that a crash cut short is billed and listed nowhere.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::Context;
use bytes::{Buf, Bytes};
use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_types::{Code, Error, InstanceId, Result};
use mayfly_util::failpoint;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

const PART_BYTES: usize = 8 << 20;
const TAG_BYTES: usize = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const LIST_TIMEOUT: Duration = Duration::from_secs(20);

/// Each key is used for one pack only, so a part's number can be its nonce.
pub type Key = [u8; 32];

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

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
        let client = outbound.for_operator(server)?.connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        let objects = AmazonS3Builder::new()
            .with_endpoint(server)
            .with_bucket_name(name)
            .with_region(&config.s3_region)
            .with_access_key_id(credential("access_key_id", &config.s3_access_key_id)?)
            .with_secret_access_key(credential("secret_access_key", &config.s3_secret_access_key)?)
            .with_allow_http(true)
            .with_retry(RetryConfig { max_retries: 2, retry_timeout: CONNECT_TIMEOUT, ..RetryConfig::default() })
            .with_http_connector(Connector(client.http1_only().build()?))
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

    async fn list(&self, prefix: &Path) -> Result<Vec<Path>> {
        let mut objects = self.objects.list(Some(prefix));
        let mut paths = Vec::new();
        while let Some(object) =
            tokio::time::timeout(LIST_TIMEOUT, objects.next()).await.map_err(|_| failed("it does not answer"))?
        {
            paths.push(object.map_err(failed)?.location);
        }
        Ok(paths)
    }

    /// Lists the URL of each pack. Any other object under the prefix counts as a pack by itself.
    pub async fn packs(&self) -> Result<BTreeSet<String>> {
        let pack = |path: &Path| Some(self.url_of(path.as_ref().strip_prefix(&self.prefix)?.split('/').nth(1)?));
        let prefix = Path::parse(&self.prefix).map_err(Error::internal)?;
        Ok(self.list(&prefix).await?.iter().filter_map(pack).collect())
    }

    pub async fn parts(&self, url: &str) -> Result<Vec<Path>> {
        let path = self.path_of(url)?;
        match (self.list(&path).await?, self.objects.head(&path).await) {
            (parts, Ok(_)) if parts.is_empty() => Ok(vec![path]),
            (parts, Ok(_) | Err(object_store::Error::NotFound { .. })) => Ok(parts),
            (_, Err(error)) => Err(failed(error)),
        }
    }

    /// Deletes a pack, and confirms that it is gone. Tells whether there was anything to delete.
    pub async fn delete(&self, url: &str) -> Result<bool> {
        let parts = self.parts(url).await?;
        let deletions = self.objects.delete_stream(futures_util::stream::iter(parts.clone()).map(Ok).boxed());
        deletions.try_for_each(|_| std::future::ready(Ok(()))).await.map_err(failed)?;
        if !parts.is_empty() && !self.parts(url).await?.is_empty() {
            return Err(Error::internal("its objects are still listed after their deletion"));
        }
        Ok(!parts.is_empty())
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

/// The parts of one pack, of which all but the last are full. Its methods block.
struct Pack {
    objects: AmazonS3,
    path: Path,
    cipher: XChaCha20Poly1305,
    next: u64,
    runtime: Handle,
}

impl Pack {
    fn advance(&mut self) -> (Path, chacha20poly1305::XNonce) {
        self.next += 1;
        (Path::from(format!("{}/{:08}", self.path, self.next)), nonce(self.next))
    }

    fn put(&mut self, plain: &[u8]) -> Result<()> {
        let (path, nonce) = self.advance();
        let sealed =
            self.cipher.encrypt(&nonce, plain).map_err(|error| Error::internal(format!("cannot encrypt: {error}")))?;
        self.runtime.block_on(failpoint::step("upload"))?;
        self.runtime.block_on(self.objects.put(&path, sealed.into())).map_err(failed)?;
        Ok(())
    }

    fn get(&mut self) -> Result<Vec<u8>> {
        let (path, nonce) = self.advance();
        let get = async {
            failpoint::step("download").await?;
            let object = self.objects.get(&path).await.map_err(failed)?;
            if object.meta.size > (PART_BYTES + TAG_BYTES) as u64 {
                return Err(failed(format!("{path} is too large")));
            }
            object.bytes().await.map_err(failed)
        };
        let sealed = self.runtime.block_on(get)?;
        self.cipher.decrypt(&nonce, &*sealed).map_err(|_| failed(format!("{path} is corrupt")))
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
        self.bytes += (self.part.len() + TAG_BYTES) as u64;
        self.pack.put(&std::mem::take(&mut self.part))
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
            self.part = self.pack.get().map_err(io::Error::other)?.into();
            self.is_last = self.part.len() < PART_BYTES;
        }
        (&mut self.part).reader().read(buffer)
    }
}
