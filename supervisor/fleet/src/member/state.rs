//! [`Member`], which holds what the parts of a host's side share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::{BoxFuture, Shared};
use mayfly_api::Services;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;

use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::Result;
use mayfly_types::config::Config;
use mayfly_util::KeyedMutex;
use tokio::sync::{Notify, watch};

use crate::member::link::Link;
use crate::member::shared_state::SharedStates;

/// What a [`Member`] is made from.
pub struct MemberParts {
    pub config: Arc<Config>,
    pub link: Arc<Link>,
    pub shared_states: Arc<SharedStates>,
    pub ledger: Ledger,
    pub vault: Vault,

    pub catalog: Arc<Catalog>,
    pub tenancy: Arc<Tenancy>,
    pub sandboxes: Arc<Sandboxes>,
    pub services: Arc<Services>,
}

/// How far the exchanges with the control planes have come.
pub(crate) struct Progress {
    pub sequence: i64,
    /// The last number of the outbox that the control planes have.
    pub sent: i64,
    pub epoch: i64,
    /// This is `None` until the first reply.
    pub homes: Option<Vec<String>>,
    pub lease_seconds: u64,
    /// Whether the last exchange left the control planes knowing all that this host did then.
    pub outcome: Result<()>,
}

/// An order that this supervisor has begun.
pub(crate) struct Begun {
    pub subject: String,
    pub at: Instant,
    pub outcome: Shared<BoxFuture<'static, Result<()>>>,
}

/// A host of a fleet, with all its services running.
pub struct Member {
    pub(crate) parts: MemberParts,
    /// This is held during an exchange.
    pub(crate) progress: tokio::sync::Mutex<Progress>,
    /// How many rounds of exchanges have begun.
    pub(crate) rounds: AtomicU64,
    /// The version of the definitions that the ledger has.
    pub(crate) definitions: AtomicI64,
    /// The orders that the last reply had, by their ids.
    pub(crate) orders: Mutex<HashMap<i64, Begun>>,
    pub(crate) order_ended: Notify,
    /// Orders about one subject are carried out one after another.
    pub(crate) lock_per_subject: KeyedMutex,
    /// The items that the control planes want in the bucket.
    pub(crate) unsaved: watch::Sender<Vec<String>>,
}
