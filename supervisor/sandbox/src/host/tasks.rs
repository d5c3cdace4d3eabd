//! The tasks that the supervisor waits for when it stops.

use std::time::Duration;

use mayfly_util::ExitOnPanic;
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Spawns tasks, tells them when the supervisor stops, and waits for them. Clones share the same tasks.
#[derive(Clone, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    stopping: CancellationToken,
}

impl Tasks {
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.tracker.spawn(task)
    }

    /// Gives the token that fires when the supervisor stops.
    pub fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    /// Runs `work` on a timer until the supervisor stops. A round that has begun is finished.
    ///
    /// A failure is logged, and `what` completes "cannot …".
    pub fn every<F>(&self, period: Duration, what: &'static str, work: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = mayfly_types::Result<()>> + Send + 'static,
    {
        let stopping = self.stopping.clone();
        self.spawn(async move {
            let _exit_on_panic = ExitOnPanic("a round of upkeep");
            let mut timer = tokio::time::interval_at(Instant::now() + period, period);
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while stopping.run_until_cancelled(timer.tick()).await.is_some() {
                if let Err(error) = work().await {
                    tracing::error!("cannot {what}: {error:#}");
                }
            }
        });
    }

    /// Tells the tasks to stop, and tells whether they all finished within `timeout`.
    pub async fn stop(&self, timeout: Duration) -> bool {
        self.stopping.cancel();
        self.tracker.close();
        tokio::time::timeout(timeout, self.tracker.wait()).await.is_ok()
    }
}
