//! The type behind all that this crate does.

use jiff::Timestamp;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_util::{Clock, KeyedMutex};

pub struct Tenancy {
    pub(super) ledger: Ledger,
    pub(super) vault: Vault,
    clock: Clock,
    /// An idempotency key is locked here while its request is under way.
    pub(super) in_flight: KeyedMutex,
}

impl Tenancy {
    pub fn new(ledger: Ledger, vault: Vault, clock: Clock) -> Self {
        Self { ledger, vault, clock, in_flight: KeyedMutex::default() }
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
