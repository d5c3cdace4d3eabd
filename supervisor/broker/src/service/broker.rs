//! [`Broker`] and what it is handed.

use std::sync::Arc;

use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_sandbox::Sandboxes;
use mayfly_util::Clock;

/// What a [`Broker`] needs from the rest of the supervisor.
pub struct BrokerParts {
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub outbound: Arc<Outbound>,
    pub sandboxes: Arc<Sandboxes>,
}

pub struct Broker {
    pub(super) ledger: Ledger,
    pub(super) vault: Vault,
    pub(super) clock: Clock,
    pub(super) outbound: Arc<Outbound>,
    pub(super) sandboxes: Arc<Sandboxes>,
}

impl Broker {
    pub fn from_parts(parts: BrokerParts) -> Arc<Self> {
        let BrokerParts { ledger, vault, clock, outbound, sandboxes } = parts;
        Arc::new(Self { ledger, vault, clock, outbound, sandboxes })
    }
}
