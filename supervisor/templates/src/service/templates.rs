//! [`Templates`], and how it starts and stops.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::Result;
use mayfly_util::{KeyedMutex, Shares};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::db::builds;
use crate::dependencies::Dependencies;
use crate::work::job::{Live, Shared};
use crate::work::turns::Turns;

/// Builds of templates, and the repositories that they are built from.
pub struct Templates {
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) host: Arc<Dependencies>,
    pub(super) tenancy: Arc<Tenancy>,
    /// The builds that are queued or running.
    pub(super) live: Mutex<HashMap<String, Arc<Live>>>,
    /// This is held for a template's name from when a build is in `live` until it is in the ledger too.
    /// So a caller who shares that build never gets an id that cannot be read, or that a crash would lose.
    pub(super) submissions: KeyedMutex,
    pub(super) turns: Turns,
    pub(super) shared: Arc<Shared>,
    /// This is held while an environment is looked for and made, or is sent its source.
    pub(super) environments: KeyedMutex,
    /// The bytes of webhooks whose signatures have yet to be checked.
    pub(super) unchecked_hooks: Shares,
    pub(super) tasks: TaskTracker,
    pub(super) stopping: CancellationToken,
}

impl Templates {
    /// Fails the builds that an earlier supervisor left. The disposal of their sandboxes has begun already.
    pub async fn open(host: Dependencies) -> Result<Arc<Self>> {
        let now = host.now();
        host.ledger.write_even_if_full("builds_interrupted", move |db| builds::interrupt_all(db, now)).await?;
        Ok(Arc::new(Self {
            sandboxes: host.sandboxes.clone(),
            tenancy: host.tenancy.clone(),
            turns: Turns::new(host.config.builds_at_once as u32),
            host: Arc::new(host),
            live: Mutex::default(),
            submissions: KeyedMutex::default(),
            shared: Arc::default(),
            environments: KeyedMutex::default(),
            unchecked_hooks: Shares::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }))
    }

    /// Fails every build, and waits for the disposal of its sandboxes.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
