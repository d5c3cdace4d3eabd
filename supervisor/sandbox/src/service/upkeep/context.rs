//! What the host's upkeep works with.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::stats::Stats;
use crate::host::tasks::Tasks;
use crate::images::library::Images;
use crate::instance::registry::Registry;
use crate::pool::pools::Pools;
use crate::service::upkeep::meter::Meter;

/// What an [`Upkeep`] is made from.
pub struct UpkeepParts {
    pub host: Arc<Host>,
    pub tasks: Tasks,
    pub stats: Arc<Stats>,
    pub capacity: Arc<Capacity>,
    pub registry: Arc<Registry>,
    pub pools: Arc<Pools>,
    pub images: Arc<Images>,
    pub meter: Arc<Meter>,
}

/// Audits and repairs the host, and bills and expires what is kept on it.
pub struct Upkeep {
    pub(super) host: Arc<Host>,
    pub(super) tasks: Tasks,
    pub(super) stats: Arc<Stats>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) registry: Arc<Registry>,
    pub(super) pools: Arc<Pools>,
    pub(super) images: Arc<Images>,
    pub(super) meter: Arc<Meter>,
    /// This is held during a repair, so that only one runs at a time.
    pub(super) repairing: Mutex<()>,
}

impl Upkeep {
    pub fn new(UpkeepParts { host, tasks, stats, capacity, registry, pools, images, meter }: UpkeepParts) -> Self {
        Self { host, tasks, stats, capacity, registry, pools, images, meter, repairing: Mutex::default() }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.tasks.stopping().is_cancelled()
    }
}
