//! What a state driver lends to the one task that it runs at a time, and what it asks of the service.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_types::{KeyId, Result};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::instance::handle::SandboxHandle;
use crate::instance::published::Update;
use crate::model::state_machine::Task;

/// A pause, a resume, a hibernation or a wake.
pub struct Transition {
    pub task: Task,
    /// The key that asked for it. Without one, the supervisor did.
    pub actor: Option<KeyId>,
    /// Whether the guest is to boot from its disk, rather than resume from its memory.
    pub cold: bool,
}

/// The work that a state driver cannot do itself, because it takes the store, the images and the pools.
#[async_trait]
pub trait Transitions: Send + Sync {
    /// Carries out a transition. The sandbox then has the status of the record that was last published.
    async fn run(&self, context: TaskContext, transition: Transition) -> Result<()>;
}

/// An update that waits for the driver to publish it.
pub(super) struct PendingUpdate {
    pub update: Update,
    pub published: oneshot::Sender<()>,
}

/// The right to have a sandbox's state changed. Only its driver can make one, and does so for the task under way.
pub struct TaskContext {
    pub handle: Arc<SandboxHandle>,
    /// This fires if the sandbox ends during the task.
    pub cancel: CancellationToken,
    pub(super) updates: mpsc::UnboundedSender<PendingUpdate>,
}

impl TaskContext {
    /// Hands an update to the driver, and returns once readers can see it.
    pub async fn publish(&self, update: Update) {
        let (published, confirmation) = oneshot::channel();
        let is_sent = self.updates.send(PendingUpdate { update, published }).is_ok();
        if !is_sent || confirmation.await.is_err() {
            tracing::error!(sandbox = %self.handle.id, "its state driver has gone before its task");
        }
    }
}
