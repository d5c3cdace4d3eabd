//! The supervisor's facilities that runs use.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_util::Clock;
use tokio::sync::watch;

use crate::rules::retention::Retention;

pub struct Context {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub outbound: Arc<Outbound>,
    pub catalog: Arc<Catalog>,
    /// Changes whenever a commit may have moved one of upkeep's deadlines.
    pub deadlines_changed: watch::Sender<()>,
}

impl Context {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    pub fn retention(&self) -> Retention {
        Retention::of(&self.config)
    }

    /// Tells upkeep that something may be due sooner than it thought.
    pub fn wake_upkeep(&self) {
        self.deadlines_changed.send_replace(());
    }
}
