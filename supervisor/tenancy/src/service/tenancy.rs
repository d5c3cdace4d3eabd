//! The type behind all that this crate does.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_util::{Clock, KeyedMutex};
use tokio::sync::watch;

use crate::service::feeds::Feeds;
use crate::service::revocations::Revocations;

pub struct Tenancy {
    pub(super) ledger: Ledger,
    pub(super) vault: Vault,
    pub(super) clock: Clock,
    pub(super) feeds: Arc<Feeds>,
    pub(super) revocations: Revocations,
    /// This is sent to whenever a change of shares has committed.
    pub(super) share_changes: watch::Sender<()>,
    /// An idempotency key is locked here while its request is under way.
    pub(super) in_flight: KeyedMutex,
}

impl Tenancy {
    pub fn new(ledger: Ledger, vault: Vault, clock: Clock) -> Self {
        let feeds = Feeds::new(ledger.clone());
        Self {
            ledger,
            vault,
            clock,
            feeds,
            revocations: Revocations::default(),
            share_changes: watch::Sender::new(()),
            in_flight: KeyedMutex::default(),
        }
    }

    /// Ends what depended on keys and shares that another host of the fleet has taken away.
    pub fn announce_changes(&self, ended_keys: Vec<mayfly_types::KeyId>) {
        for key in ended_keys {
            self.revocations.announce(key);
        }
        self.share_changes.send_replace(());
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
