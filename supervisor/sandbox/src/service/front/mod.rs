//! [`Sandboxes`], the one type that the rest of the supervisor calls. Its methods find the sandbox, make a few
//! checks, and pass the call on to the part that owns the work.

pub mod fleet;
mod host;
mod internal;
mod lifecycle;
mod queries;
mod spending;
mod start;
mod stop;
mod storage;

use std::sync::Arc;

use mayfly_tenancy::Caller;
use mayfly_types::{Result, SandboxId};

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::stats::Stats;
use crate::host::tasks::Tasks;
use crate::images::library::Images;
use crate::instance::handle::SandboxHandle;
use crate::instance::registry::Registry;
use crate::pool::pools::Pools;
use crate::service::internal::baker::TemplateBaker;
use crate::service::internal::factory::InternalSandboxFactory;
use crate::service::lifecycle::create::Creator;
use crate::service::lifecycle::destroy::Destroyer;
use crate::service::lifecycle::external::ExternalResources;
use crate::service::lifecycle::forks::Forks;
use crate::service::lifecycle::snapshots::SnapshotTaker;
use crate::service::orders::Orders;
use crate::service::queries::directory::Directory;
use crate::service::queries::receipts::Receipts;
use crate::service::templates::Templates;
use crate::service::upkeep::context::Upkeep;
use crate::service::upkeep::meter::Meter;

/// The sandboxes of this host. [`Sandboxes::start`] makes this, and [`Sandboxes::stop`] must follow.
pub struct Sandboxes {
    pub(super) host: Arc<Host>,
    pub(super) images: Arc<Images>,
    pub(super) registry: Arc<Registry>,
    pub(super) upkeep: Arc<Upkeep>,
    tasks: Tasks,
    stats: Arc<Stats>,
    capacity: Arc<Capacity>,
    pools: Arc<Pools>,
    meter: Arc<Meter>,

    directory: Directory,
    receipts: Receipts,
    orders: Orders,
    creator: Arc<Creator>,
    destroyer: Destroyer,
    forks: Arc<Forks>,
    snapshot_taker: Arc<SnapshotTaker>,
    external: ExternalResources,
    internal: Arc<InternalSandboxFactory>,
    baker: Arc<TemplateBaker>,
    templates: Templates,
}

impl Sandboxes {
    /// Gives a sandbox that the caller may use.
    pub(super) async fn find(&self, caller: &Caller, id: &SandboxId) -> Result<Arc<SandboxHandle>> {
        self.directory.find(caller, id).await
    }
}
