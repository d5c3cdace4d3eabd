//! A bucket as single named objects, which is how a fleet keeps the chunks that its hosts share.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_types::{Error, InstanceId, Result};
use mayfly_util::failpoint;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::{Bucket, DELETIONS_AT_ONCE, failed, list, may_mean_absent};

/// The objects under `PREFIX/FLEET/`.
#[derive(Clone)]
pub struct Objects(Bucket);

impl Objects {
    pub fn open(config: &Config, fleet: &InstanceId, outbound: &Outbound) -> Result<Self> {
        let bucket = Bucket::open(config, fleet, outbound)?;
        bucket.map(Self).ok_or_else(|| Error::invalid("a fleet needs `s3_url`"))
    }

    fn path_of(&self, name: &str) -> Path {
        Path::from(format!("{}/{name}", self.0.prefix))
    }

    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        failpoint::step("upload").await?;
        self.0.objects.put(&self.path_of(name), bytes.into()).await.map_err(failed)?;
        Ok(())
    }

    pub async fn get(&self, name: &str) -> Result<Bytes> {
        failpoint::step("download").await?;
        let object = self.0.objects.get(&self.path_of(name)).await.map_err(failed)?;
        object.bytes().await.map_err(failed)
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        let prefix = format!("{}/", self.0.prefix);
        let paths = list(&self.0.objects, &prefix).await?;
        Ok(paths.iter().filter_map(|path| path.as_ref().strip_prefix(&prefix)).map(str::to_owned).collect())
    }

    /// Deletes objects, and confirms that each is gone.
    pub async fn delete(&self, names: Vec<String>) -> Result<()> {
        let deletions = stream::iter(names).map(|name| self.delete_one(name));
        deletions.buffer_unordered(DELETIONS_AT_ONCE).try_collect().await
    }

    async fn delete_one(&self, name: String) -> Result<()> {
        let path = self.path_of(&name);
        match self.0.objects.delete(&path).await {
            Err(error) if !may_mean_absent(&error) => return Err(failed(error)),
            _ => {}
        }
        if list(&self.0.objects, path.as_ref()).await?.contains(&path) {
            return Err(failed(format!("{path} is still listed after its deletion")));
        }
        Ok(())
    }
}
