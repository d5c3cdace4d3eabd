//! Stops the service, and empties the host if that is wanted.

use std::time::Duration;

use mayfly_types::{Code, Error, Reason, Result};

use crate::service::front::Sandboxes;
use crate::service::lifecycle::shutdown;

/// How long a stop waits for disposals. Whatever is left, the next start finishes.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

impl Sandboxes {
    /// Finishes what is half done. Running sandboxes are left to the next supervisor, unless the host is shutting down
    /// or `on_stop` says to destroy them.
    pub async fn stop(&self) -> Result<()> {
        self.capacity.drain_until_restart();
        let reason_to_vacate = shutdown::reason_to_vacate(&self.host).await;
        if let Some(reason) = reason_to_vacate {
            shutdown::vacate(&self.host, &self.registry, reason).await;
        }

        let has_finished = self.tasks.stop(STOP_TIMEOUT).await;
        match self.meter.record_all().await {
            // The counters are totals, so the next supervisor's first reading makes up for this one.
            Err(error) if error.code == Code::HostFull => tracing::warn!("cannot record usage: {error}"),
            recorded => recorded?,
        }
        if has_finished {
            shutdown::store_roots(&self.host, &self.images.built_in, &self.registry, reason_to_vacate.is_some()).await;
        }

        let drain = self.drain_state();
        let left = drain.sandboxes - drain.persistent;
        if !has_finished || (reason_to_vacate.is_some() && left > 0) {
            return Err(Error::internal(format!("{left} sandboxes are not confirmed gone; the next start goes on")));
        }
        Ok(())
    }

    /// Ends every sandbox. Some may be left draining.
    pub async fn end_all(&self, reason: Reason) {
        shutdown::end_all(&self.registry, reason).await;
    }

    /// Refuses new sandboxes, and hibernates the persistent ones. If one cannot be, it is left running and this fails.
    pub async fn hibernate_persistent(&self) -> Result<()> {
        self.capacity.drain_until_restart();
        shutdown::hibernate_persistent(&self.registry).await
    }
}
