//! What is kept on purpose: snapshots, hibernated sandboxes, volumes and templates, here and in a bucket.
//!
//! Each is an [`Item`] of one catalogue, with an owner and an expiry. What it occupies is a resource like any other,
//! so it is recorded first, audited, and released by the one path. This crate knows nothing of running guests.

mod archive;
mod attachments;
mod backup;
mod bucket;
mod catalogue;
mod contents;
mod deletion;
mod references;
mod restore;
mod snapshots;
mod templates;
mod term;
mod tier;
mod transfer;
mod volumes;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use mayfly_chunks::{Root, Store};
use mayfly_ledger::resource::{Kind, Kinds, Row};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Ledger};
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_types::{ByteCount, Code, Error, InstanceId, OrgId, Result};
use mayfly_util::{Clock, KeyedMutex};
use tokio_util::sync::CancellationToken;

pub use attachments::{Opened, Writers};
pub use catalogue::{Allowance, Class, Item, State};
pub use contents::{Contents, Environment, SavedVolume};
pub use references::Writing;
pub use restore::unpack_backup;
pub use templates::{Blueprint, Settings, WarmUp, Workspace};
pub use term::Rule;
pub use transfer::{Arrival, Export};

/// The kinds of resource that this crate has.
pub mod kind {
    /// The files of a snapshot, a sleeper or a template.
    pub const SAVED_STATE: &str = "saved_state";
    /// The files that a machine was started from.
    pub const STORE_REFERENCE: &str = "store_reference";
    pub const REMOTE_OBJECT: &str = "remote_object";
    pub const VOLUME: &str = "volume";
    pub const ATTACHMENT: &str = "volume_attachment";
}

/// Reads what else needs files of the system's.
type SystemRoots = Box<dyn Fn(&Connection) -> mayfly_ledger::Result<Vec<Root>> + Send + Sync>;

pub struct Catalog {
    pub store: Arc<Store>,
    config: Arc<Config>,
    ledger: Ledger,
    vault: Vault,
    clock: Clock,
    bucket: Option<bucket::Bucket>,
    system_roots: SystemRoots,
    /// Held for an item or a remote object while it is being made or deleted.
    turns: KeyedMutex,
    collecting: tokio::sync::Mutex<()>,
    /// The scopes that may hold garbage.
    due: Mutex<HashSet<OrgId>>,
    sweeps: Mutex<references::Sweeps>,
    uploads: Mutex<HashMap<String, CancellationToken>>,
    /// When each item last could not be moved to the bucket.
    unmovable: Mutex<HashMap<String, jiff::Timestamp>>,
    recalls: tokio::sync::Semaphore,
}

/// What a [`Catalog`] is made of.
pub struct Parts {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub system_roots: SystemRoots,
}

impl Catalog {
    pub async fn open(parts: Parts, instance: &InstanceId, outbound: &Outbound) -> anyhow::Result<Arc<Self>> {
        let Parts { config, ledger, vault, clock, system_roots } = parts;
        let store = Store::open(&config.data_dir.join("store"), config.image_cache_mb.bytes())?;
        std::fs::create_dir_all(config.data_dir.join(volumes::DIRECTORY)).context("cannot make room for volumes")?;
        let bucket = bucket::Bucket::open(&config, instance, outbound)?;
        ledger.write_even_if_full("uploads", tier::retire_unfinished).await?;
        let due = Mutex::new(store.scopes()?.into_iter().collect());
        let (turns, collecting, sweeps, uploads, unmovable) = Default::default();
        let recalls = tokio::sync::Semaphore::new(tier::RECALLS_AT_ONCE);
        Ok(Arc::new(Self {
            store,
            config,
            ledger,
            vault,
            clock,
            bucket,
            system_roots,
            turns,
            collecting,
            due,
            sweeps,
            uploads,
            unmovable,
            recalls,
        }))
    }

    /// In the order of release.
    pub fn kinds(self: &Arc<Self>) -> Kinds {
        let references = |kind| Arc::new(references::References(self.clone(), kind)) as Arc<dyn Kind>;
        Kinds(vec![
            Arc::new(attachments::Attachments(self.clone())),
            Arc::new(volumes::Files(self.clone())),
            references(kind::STORE_REFERENCE),
            references(kind::SAVED_STATE),
            Arc::new(tier::RemoteObjects(self.clone())),
        ])
    }

    /// Whether the resource is one of this crate's that should exist now. What a sandbox holds, it must vouch for too.
    pub fn vouches_for(&self, row: &Row) -> bool {
        let is_free = |name| self.turns.try_lock(name).is_some();
        [kind::SAVED_STATE, kind::REMOTE_OBJECT, kind::VOLUME, kind::ATTACHMENT].contains(&&*row.resource.kind)
            && row.error.is_none()
            && is_free(&row.holder)
            && is_free(&row.resource.name)
    }

    fn now(&self) -> jiff::Timestamp {
        (self.clock)()
    }

    /// Until an appliance's boot is marked good, the version before may come back, and need all that it left.
    pub fn may_delete(&self) -> bool {
        !self.config.appliance || std::path::Path::new(mayfly_types::appliance::BOOT_IS_GOOD).exists()
    }

    /// For what must not be lost to a reboot.
    pub fn require_durable(&self, what: &str) -> Result<()> {
        if self.config.volatile {
            let why = format!("this host keeps its data in memory, so it cannot keep {what}: give it a data disk");
            return Err(Code::Unsupported.with(why));
        }
        Ok(())
    }

    /// Nothing more is kept once the disk is down to its reserve.
    pub fn require_disk(&self) -> Result<()> {
        self.require_room(ByteCount(0))
    }

    pub fn require_room(&self, needed: ByteCount) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.config.data_dir).map_err(Error::internal)?;
        let free = ByteCount(disk.f_bavail * disk.f_frsize).whole_mib();
        let reserve = self.config.reserve_disk_mb;
        if free.0 <= reserve.0 + needed.whole_mib().0 {
            let why = format!("the host is full: its disk has only {free} free, and {reserve} is reserved");
            return Err(Code::HostFull.with(why));
        }
        Ok(())
    }
}

// SHIM: callers return `mayfly_types::Result` all the way up, and use `?` or `Describe`.
/// What a caller is told of a failure. A refusal anywhere within it keeps its code.
pub fn explain(error: impl Into<anyhow::Error>) -> Error {
    let error = error.into();
    let code = |cause: &(dyn std::error::Error + 'static)| {
        let io = cause.downcast_ref::<std::io::Error>();
        let kind = io.map(std::io::Error::kind).or_else(|| cause.downcast_ref::<mayfly_chunks::Error>()?.io_kind());
        let refusal = cause.downcast_ref::<Error>().or_else(|| io?.get_ref()?.downcast_ref());
        let of_ledger = cause.downcast_ref::<mayfly_ledger::Error>().map(|error| Error::from(error.clone()).code);
        let is_full = kind == Some(ErrorKind::StorageFull);
        refusal.map(|refusal| refusal.code).or(of_ledger).or(is_full.then_some(Code::HostFull))
    };
    error.chain().find_map(code).unwrap_or(Code::Internal).with(error)
}
