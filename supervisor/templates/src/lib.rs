//! Templates from a definition: an image, a Dockerfile, or a repository's devcontainer.json.
//!
//! All that a definition brings is fetched, unpacked and run in sandboxes that only the build can enter. The host sees
//! it as bytes on a drive. A build's result is one commit, so a build that fails or is cut short leaves no template.

mod builder;
mod builds;
mod checkout;
mod context;
mod definition;
mod dependencies;
mod dockerfile;
mod environments;
mod features;
mod gateway;
mod git;
mod hooks;
mod job;
mod log;
mod options;
mod prebuild;
mod probe;
mod records;
mod repositories;
mod workspace;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_types::SandboxId;
use mayfly_util::KeyedMutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use context::{Spool, Uploads};
pub use dependencies::Dependencies;

pub struct Templates {
    sandboxes: Arc<Sandboxes>,
    host: Dependencies,
    tenancy: Arc<Tenancy>,
    /// The builds that are queued or running.
    live: Mutex<HashMap<String, Arc<job::Live>>>,
    /// An organization's builds run one at a time, since they share its layer cache.
    turns: KeyedMutex,
    /// The machines that may read a repository through the gateway just now.
    fetching: Mutex<HashMap<SandboxId, git::Remote>>,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Templates {
    /// The machines of builds that an earlier supervisor left have been sent on their way already.
    pub async fn open(host: Dependencies) -> anyhow::Result<Arc<Self>> {
        let sandboxes = host.sandboxes.clone();
        let tenancy = host.tenancy.clone();
        let (live, turns, fetching, tasks, stopping) = Default::default();
        let now = host.now();
        host.ledger.write_even_if_full("builds_interrupted", move |db| records::interrupt_all(db, now)).await?;
        Ok(Arc::new(Self { sandboxes, host, tenancy, live, turns, fetching, tasks, stopping }))
    }

    /// Fails every build, and waits for its machines' disposal.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
