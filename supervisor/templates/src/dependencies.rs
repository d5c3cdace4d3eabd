//! What this crate needs from the rest of the supervisor.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use mayfly_util::Clock;

/// The services that [`Templates`](crate::Templates) is made from.
pub struct Dependencies {
    pub sandboxes: Arc<Sandboxes>,
    pub tenancy: Arc<Tenancy>,
    pub catalog: Arc<Catalog>,
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    /// The client through which git servers are called.
    pub outbound: Arc<Outbound>,
    pub clock: Clock,
}

impl Dependencies {
    pub(crate) fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
