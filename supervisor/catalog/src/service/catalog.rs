//! [`Catalog`], and the checks that all of its subjects share.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use mayfly_chunks::{Root, Store};
use mayfly_ledger::resource::Row;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Ledger};
use mayfly_types::config::Config;
use mayfly_types::{Code, OrgId, Result};
use mayfly_util::{Clock, KeyedMutex};
use tokio_util::sync::CancellationToken;

use crate::bucket::Bucket;
use crate::bucket::source::FleetBucket;
use crate::disk::account::{DiskAccount, Promise};
use crate::model::kind;
use crate::model::sweeps::{Holdings, Sweeps};
use crate::model::watch::Look;

/// Lists the roots that the store must keep although no item needs them, such as the built-in templates.
pub type SystemRoots = Box<dyn Fn(&Connection) -> mayfly_ledger::Result<Vec<Root>> + Send + Sync>;

/// The snapshots, hibernated sandboxes, volumes and templates of this host.
pub struct Catalog {
    pub store: Arc<Store>,
    pub disk: Arc<DiskAccount>,
    pub(super) config: Arc<Config>,
    pub(super) ledger: Ledger,
    pub(super) vault: Vault,
    pub(super) clock: Clock,
    pub(super) bucket: Option<Bucket>,
    pub(super) fleet_bucket: Option<Arc<dyn FleetBucket>>,
    pub(super) system_roots: SystemRoots,
    /// An item's or a pack's lock is held while it is being made or deleted.
    pub(super) locks: KeyedMutex,
    /// Held during a sweep of the store.
    pub(super) collecting: tokio::sync::Mutex<()>,
    /// The scopes that may hold garbage.
    pub(super) due: Mutex<HashSet<OrgId>>,
    pub(super) sweeps: Mutex<Sweeps>,
    /// The holdings that the ledger was known to agree with after each scope's last sweep.
    pub(super) recorded_holdings: Mutex<HashMap<OrgId, Holdings>>,
    /// Cancels each upload that is under way, by the URL of its pack.
    pub(super) uploads: Mutex<HashMap<String, CancellationToken>>,
    /// When each item last could not be moved to the bucket.
    pub(super) unmovable: Mutex<HashMap<String, Timestamp>>,
    /// The room that has been promised to each volume, by its id. A volume has one more promise each time that it grows.
    pub(super) volume_promises: Mutex<HashMap<String, Vec<Promise>>>,
    /// When expiries were last looked at. This is `None` until this supervisor has done so.
    pub(super) last_look: Mutex<Option<Look>>,
    /// The items that are being restored lazily.
    pub(super) lazily_restored: Mutex<HashSet<String>>,
    /// The packs of snapshots that such restores still need.
    pub(super) packs_in_use: Mutex<HashSet<String>>,
    /// Bounds how many packs are fetched at once.
    pub(super) recalls: tokio::sync::Semaphore,
}

impl Catalog {
    /// Tells whether a resource is one of this crate's that should exist now.
    ///
    /// If a sandbox holds the resource, the audit asks that sandbox too.
    pub fn vouches_for(&self, row: &Row) -> bool {
        let is_free = |name| self.locks.try_lock(name).is_some();
        [kind::SAVED_STATE, kind::REMOTE_OBJECT, kind::VOLUME, kind::ATTACHMENT].contains(&&*row.resource.kind)
            && row.error.is_none()
            && is_free(&row.holder)
            && is_free(&row.resource.name)
    }

    /// Gives `survives_host_loss` for what is only ever on this host. Outside a fleet there is no such field.
    pub fn survival_of_local(&self) -> Option<bool> {
        self.fleet_bucket.as_ref().map(|_| false)
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Until an appliance's boot is marked good, the version before may come back, and need all that it left.
    pub fn may_delete(&self) -> bool {
        !self.config.appliance || std::path::Path::new(mayfly_types::appliance::BOOT_IS_GOOD).exists()
    }

    /// Refuses to keep `what` on a host that would lose it at a reboot.
    pub fn require_durable(&self, what: &str) -> Result<()> {
        if self.config.volatile {
            let why = format!("this host keeps its data in memory, so it cannot keep {what}: give it a data disk");
            return Err(Code::Unsupported.with(why));
        }
        Ok(())
    }
}
