//! Organizations, their keys, the log of who did what, and requests that must take effect only once.

mod caller;
pub mod events;
mod idempotency;
mod keys;
mod orgs;

use std::sync::Arc;

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Clock, Ledger};

pub use caller::{Caller, Need};
pub use idempotency::{Attempt, Once};
pub use keys::SandboxKeys;

pub struct Tenancy {
    ledger: Ledger,
    vault: Vault,
    clock: Clock,
    in_flight: Arc<idempotency::InFlight>,
}

impl Tenancy {
    pub fn new(ledger: Ledger, vault: Vault, clock: Clock) -> Self {
        Self { ledger, vault, clock, in_flight: Arc::default() }
    }
}
