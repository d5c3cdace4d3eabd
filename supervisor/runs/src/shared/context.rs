//! What every part of this crate shares.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_util::Clock;

/// The supervisor's facilities that runs use.
pub struct Context {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub outbound: Arc<Outbound>,
    pub catalog: Arc<Catalog>,
}

impl Context {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
