//! [`Runs`], and how it starts and stops.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use mayfly_broker::Broker;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::Result;
use mayfly_types::config::Config;
use mayfly_util::{Clock, KeyedMutex, Shares};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::db::workflows;
use crate::shared::context::Context;
use crate::shared::files::FileStore;
use crate::shared::journal::Journal;
use crate::shared::schemas::SchemaChecker;

/// What [`Runs`] needs from the rest of the supervisor.
pub struct RunsParts {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub outbound: Arc<Outbound>,
    pub catalog: Arc<Catalog>,
    pub sandboxes: Arc<Sandboxes>,
    pub tenancy: Arc<Tenancy>,
    pub broker: Arc<Broker>,
}

/// Agent runs, with their models, credits, files, workflows and schedules.
pub struct Runs {
    pub(super) context: Arc<Context>,
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) tenancy: Arc<Tenancy>,
    pub(super) broker: Arc<Broker>,
    pub(super) file_store: FileStore,
    pub(super) schemas: SchemaChecker,
    pub(super) started_at: Timestamp,
    /// The runs that have not ended, by id.
    pub(super) live: Mutex<HashMap<String, Arc<Journal>>>,
    /// The runs whose callbacks are being sent, by id.
    pub(super) callbacks_being_sent: Mutex<HashSet<String>>,
    pub(super) lock_per_schedule: KeyedMutex,
    /// The bytes of guests' requests to models that are in memory.
    pub(super) request_bytes: Shares,
    pub(super) tasks: TaskTracker,
    pub(super) stopping: CancellationToken,
}

impl Runs {
    /// Ends the runs that an earlier supervisor left, and starts on schedules and callbacks.
    pub async fn open(parts: RunsParts) -> Result<Arc<Self>> {
        let RunsParts { config, ledger, vault, clock, outbound, catalog, sandboxes, tenancy, broker } = parts;
        let deadlines_changed = watch::Sender::default();
        let context = Arc::new(Context { config, ledger, vault, clock, outbound, catalog, deadlines_changed });
        let runs = Arc::new(Self {
            file_store: FileStore::new(context.clone()),
            schemas: SchemaChecker::default(),
            started_at: context.now(),
            context,
            sandboxes,
            tenancy,
            broker,
            live: Mutex::default(),
            callbacks_being_sent: Mutex::default(),
            lock_per_schedule: KeyedMutex::default(),
            request_bytes: Shares::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        });
        runs.recover().await?;
        let vault = runs.context.vault.clone();
        runs.context.ledger.write_even_if_full("workflow_files", move |db| workflows::index_files(db, &vault)).await?;
        runs.start_upkeep();
        Ok(runs)
    }

    /// Looks again at when schedules are due, because the fleet has changed them or their home.
    pub fn reconsider_schedules(&self) {
        self.context.wake_upkeep();
    }

    /// Fails every run, and waits for its settlement.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
