//! The constructor that takes its parts from the sandboxes' host.

use std::sync::Arc;

use mayfly_broker::Broker;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::Result;

use crate::service::front::{Runs, RunsParts};

impl Runs {
    // SHIM: callers should fill `RunsParts` and call `Runs::open`.
    pub async fn start(sandboxes: Arc<Sandboxes>, tenancy: Arc<Tenancy>, broker: Arc<Broker>) -> Result<Arc<Self>> {
        let host = sandboxes.host().clone();
        let parts = RunsParts {
            config: host.config.clone(),
            ledger: host.ledger.clone(),
            vault: host.vault.clone(),
            clock: host.clock.clone(),
            outbound: host.outbound.clone(),
            catalog: host.catalog.clone(),
            sandboxes,
            tenancy,
            broker,
        };
        Self::open(parts).await
    }
}
