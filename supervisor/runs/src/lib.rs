//! Agent runs: a prompt in, a result out. The loop is here, in the supervisor, and its tools act in a sandbox.
//!
//! The model is taken to be hostile. It holds no credential and no network, and each thing that it asks for is checked
//! and paid for here before it is done. All that a run is told and says is sealed before the ledger sees it.

mod agent;
mod asking;
mod budget;
mod callbacks;
mod context;
mod conversation;
mod credits;
mod cron;
mod definition;
mod desk;
mod dialect;
mod files;
mod journal;
mod life;
mod models;
mod reading;
mod records;
mod schedules;
mod schema;
mod tools;
mod upkeep;
mod workflows;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mayfly_broker::Broker;
use mayfly_catalog::Catalog;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use mayfly_types::{Error, RunFailure};
use mayfly_util::Clock;
use mayfly_util::KeyedMutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use cron::preview;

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

pub struct Runs {
    sandboxes: Arc<Sandboxes>,
    host: Arc<context::Context>,
    tenancy: Arc<Tenancy>,
    broker: Arc<Broker>,
    started_at: jiff::Timestamp,
    /// The runs that have not ended.
    live: Mutex<HashMap<String, Arc<journal::Journal>>>,
    /// For each schedule, and for each organization's use of schemas.
    turns: KeyedMutex,
    /// Tells upkeep that something may be due sooner than it thought.
    nudges: watch::Sender<()>,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

/// Why a run ends without a result.
#[derive(Debug, Clone, PartialEq)]
struct Stop(RunFailure, String);

impl Stop {
    fn of<E: std::fmt::Display>(failure: RunFailure) -> impl Fn(E) -> Self {
        move |cause| Self(failure, format!("{cause:#}"))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self(RunFailure::Internal, error.error)
    }
}

impl Runs {
    /// Ends the runs that an earlier supervisor left, and starts on schedules and callbacks.
    pub async fn open(parts: RunsParts) -> anyhow::Result<Arc<Self>> {
        let RunsParts { config, ledger, vault, clock, outbound, catalog, sandboxes, tenancy, broker } = parts;
        let host = Arc::new(context::Context { config, ledger, vault, clock, outbound, catalog });
        let (live, turns, nudges, tasks, stopping) = Default::default();
        let runs = Arc::new(Self {
            started_at: host.now(),
            sandboxes,
            host,
            tenancy,
            broker,
            live,
            turns,
            nudges,
            tasks,
            stopping,
        });
        runs.recover().await?;
        runs.start_upkeep();
        Ok(runs)
    }

    /// Fails every run, and waits for its settlement.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
