//! The volumes that hold BuildKit's layers and cache mounts. Each builder that runs has one to itself.

use std::time::Duration;

use mayfly_catalog::{BUILD_CACHE_PREFIX, Class, PRIVATE_CACHE_PREFIX};
use mayfly_types::{AttachVolume, Code, CreateVolume, Keep, Mib, Result};

use crate::input::options::Cache;
use crate::work::job::Job;

/// An organization's first cache. A build that runs beside the one that has it takes `-2`, and so on.
const SHARED: &str = BUILD_CACHE_PREFIX;
const SIZE: Mib = Mib(32_768);
/// A host that cannot promise even this builds without a cache.
const LEAST_SIZE: Mib = Mib(4096);
/// Any cache but the first expires this long after its last build.
const UNUSED_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
/// Where a builder has its cache.
pub const PLACE: &str = "/var/lib/containers";

/// Reserves a cache for the job's builder, and makes it if there is none.
pub async fn reserve(job: &Job, cache: Cache) -> Result<Option<AttachVolume>> {
    let name = match cache {
        Cache::None => return Ok(None),
        Cache::Private => format!("{PRIVATE_CACHE_PREFIX}{}", job.name),
        Cache::Shared => {
            // Whoever builds with a cache can read it and write to it, so a developer has their own.
            let first = match job.caller.is_developer() {
                true => format!("{SHARED}.{}", job.caller.identity()),
                false => SHARED.to_owned(),
            };
            let mut name = first.clone();
            let mut number = 1;
            while !job.reserve_cache(&name) {
                number += 1;
                name = format!("{first}-{number}");
            }
            name
        }
    };
    let catalog = &job.host.catalog;
    let expires_at = (name != SHARED).then(|| Some(job.host.now() + UNUSED_LIFE));
    let has_quota = job.caller.org.quota.storage_mb.or(job.caller.own_quota().storage_mb).is_some();
    match catalog.find(&job.caller.org.id, Class::Volume, &name).await {
        // Whoever has a quota of storage decides whether to spend it on this.
        Err(error) if error.code == Code::NotFound && !has_quota => {
            create(job, &name, Keep { owner: None, expires_at }).await?;
        }
        Err(error) => return Err(error),
        Ok(_) if expires_at.is_none() => {}
        Ok(_) => {
            catalog.change_keep(&job.caller, Class::Volume, name.clone(), Keep { owner: None, expires_at }).await?;
        }
    }
    Ok(Some(AttachVolume { name, path: Some(PLACE.into()), ..AttachVolume::default() }))
}

async fn create(job: &Job, name: &str, Keep { owner, expires_at }: Keep) -> Result<()> {
    let catalog = &job.host.catalog;
    let sandboxes = &job.host.sandboxes;
    catalog.disk.require_promisable(LEAST_SIZE)?;
    let size_mb = Some(catalog.disk.modest_size(SIZE)?.max(LEAST_SIZE));
    let volume =
        CreateVolume { name: name.into(), size_mb, from_volume: None, uid: Some(0), gid: None, owner, expires_at };
    let allowance = sandboxes.allowance(&job.caller);
    catalog.create_volume(&job.caller, volume, allowance, sandboxes.clone(), Default::default()).await?;
    Ok(())
}
