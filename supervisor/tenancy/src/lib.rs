//! Organizations, their keys, the log of who did what, and requests that must take effect only once.

mod caller;
pub mod events;
mod idempotency;
mod keys;
pub mod oauth;
mod orgs;

use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_util::{Clock, KeyedMutex};

pub use caller::{Caller, Need};
pub use idempotency::{Attempt, IdempotencyKey};
pub use keys::{KIND as KEY_KIND, SandboxKeys};
pub use orgs::find as find_org;

pub struct Tenancy {
    ledger: Ledger,
    vault: Vault,
    clock: Clock,
    /// For each idempotency key whose request is under way.
    in_flight: KeyedMutex,
}

impl Tenancy {
    pub fn new(ledger: Ledger, vault: Vault, clock: Clock) -> Self {
        Self { ledger, vault, clock, in_flight: KeyedMutex::default() }
    }
}
