//! Opens the catalog, and lists its kinds of resource.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use mayfly_chunks::Store;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{Kind, Kinds};
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_types::InstanceId;
use mayfly_types::config::Config;
use mayfly_util::{Clock, KeyedMutex};

use crate::bucket::Bucket;
use crate::bucket::source::FleetBucket;
use crate::db::items;
use crate::disk::account::DiskAccount;
use crate::model::kind;
use crate::service::attachments::Attachments;
use crate::service::catalog::{Catalog, SystemRoots};
use crate::service::collection::References;
use crate::service::sharing::SharedStates;
use crate::service::tier::{self, RemoteObjects};
use crate::service::volume_file::{self, VolumeFiles};

const RECALLS_AT_ONCE: usize = 4;

/// What a [`Catalog`] is made of.
pub struct Parts {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub system_roots: SystemRoots,
    /// The directory under which machines have their disks.
    pub machines: PathBuf,
    pub fleet_bucket: Option<Arc<dyn FleetBucket>>,
}

impl Catalog {
    pub async fn open(parts: Parts, instance: &InstanceId, outbound: &Outbound) -> anyhow::Result<Arc<Self>> {
        let Parts { config, ledger, vault, clock, system_roots, machines, fleet_bucket } = parts;
        let store = Store::open(&config.data_dir.join("store"), config.image_cache_mb.bytes())?;
        let volumes = config.data_dir.join(volume_file::DIRECTORY);
        std::fs::create_dir_all(&volumes).context("cannot make room for volumes")?;
        let disk = DiskAccount::open(&config, &store, vec![volumes, machines]);
        let mut volume_promises = HashMap::new();
        for volume in ledger.read(items::all_volumes).await? {
            volume_promises.insert(volume.id, vec![disk.promise_unchecked(volume.space.size_mb)]);
        }

        let bucket = Bucket::open(&config, instance, outbound)?;
        ledger.write_even_if_full("uploads", tier::retire_unfinished).await?;
        let due = Mutex::new(store.scopes()?.into_iter().collect());
        Ok(Arc::new(Self {
            store,
            disk,
            config,
            ledger,
            vault,
            clock,
            bucket,
            fleet_bucket,
            system_roots,
            locks: KeyedMutex::default(),
            collecting: tokio::sync::Mutex::default(),
            due,
            sweeps: Mutex::default(),
            recorded_holdings: Mutex::default(),
            uploads: Mutex::default(),
            unmovable: Mutex::default(),
            lazily_restored: Mutex::default(),
            packs_in_use: Mutex::default(),
            volume_promises: Mutex::new(volume_promises),
            last_look: Mutex::default(),
            recalls: tokio::sync::Semaphore::new(RECALLS_AT_ONCE),
        }))
    }

    /// Lists this crate's kinds of resource, in the order in which orphans are removed.
    pub fn kinds(self: &Arc<Self>) -> Kinds {
        let mut kinds: Vec<Arc<dyn Kind>> = vec![
            Arc::new(Attachments(self.clone())),
            Arc::new(VolumeFiles(self.config.data_dir.clone())),
            Arc::new(References { catalog: self.clone(), kind: kind::STORE_REFERENCE }),
            Arc::new(References { catalog: self.clone(), kind: kind::SAVED_STATE }),
            Arc::new(RemoteObjects(self.clone())),
        ];
        if let Some(bucket) = self.fleet_bucket.clone() {
            kinds.push(Arc::new(SharedStates { catalog: self.clone(), bucket }));
        }
        Kinds(kinds)
    }
}
