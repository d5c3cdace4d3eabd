//! What the host does about a disk that is short of room, before any guest has to wait.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::Pressure;
use mayfly_types::{Check, Describe, Result, Verdict};
use mayfly_util::run_blocking;

use crate::host::pressure::describe;
use crate::model::record::Record;
use crate::model::state_machine::RequestKind;
use crate::service::upkeep::context::Upkeep;

impl Upkeep {
    /// Gives up caches and spares each time that the disk gets shorter of room, and once a `period` while it is short.
    pub(super) async fn relieve_disk(self: Arc<Self>, period: Duration) {
        let stopping = self.tasks.stopping();
        let pressure = &self.host.disk_pressure;
        while stopping.run_until_cancelled(pressure.until(|now| now < Pressure::Ample)).await.is_some() {
            if let Err(error) = self.give_up_caches().await {
                tracing::error!("cannot make room on the disk: {error}");
            }
            let after_relief = pressure.now();
            tokio::select! {
                () = pressure.until(|now| now < after_relief) => {}
                () = tokio::time::sleep(period) => {}
                () = stopping.cancelled() => return,
            }
        }
    }

    async fn give_up_caches(&self) -> Result<()> {
        self.pools.give_up(None).await;
        self.images.bakes.release_unused_images();
        let store = self.host.catalog.store.clone();
        run_blocking(move || store.evict_idle_images()).await?;
        self.collect_due_garbage().await
    }

    /// Puts in the store the disks that a shutdown left in place, and gives the first failure.
    pub(super) async fn store_disks_in_place(&self) -> Result<()> {
        let mut outcome = Ok(());
        for handle in self.registry.all() {
            if handle.with_record(Record::has_disk_in_place) && handle.reason().is_none() && !self.is_stopping() {
                let stored = handle.transition(RequestKind::StoreDisk, None, false).await;
                outcome = outcome.and(stored.describe_with(|| format!("cannot store the disk of {}", handle.id)));
            }
        }
        outcome
    }

    pub(super) fn check_disk(&self) -> Result<Check> {
        let disk = &self.host.catalog.disk;
        let filesystem = disk.filesystem()?;
        let pressure = disk.pressure()?;
        let mut detail = format!(
            "{}: {} of {} is free, and {} of {} is promised",
            describe(pressure),
            filesystem.free.whole_mib(),
            filesystem.size.whole_mib(),
            disk.promised().whole_mib(),
            disk.budget()?
        );
        let stalled = self.registry.count_stalled();
        if stalled > 0 {
            detail += &format!("; sandboxes that wait for room: {stalled}");
        }
        let verdict = match pressure {
            _ if stalled > 0 => Verdict::Failed,
            Pressure::Full => Verdict::Failed,
            Pressure::Critical | Pressure::Short | Pressure::Low => Verdict::Warning,
            Pressure::Ample => Verdict::Ok,
        };
        Ok(Check::new("disk", verdict, detail))
    }
}
