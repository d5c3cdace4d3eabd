//! Watches how short of room the data directory's disk is.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::{DiskAccount, Pressure};
use mayfly_types::Result;
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;

/// A guest whose VMM cannot hold a write must be stopped before the disk is full, so this is short.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps the disk's [`Pressure`] up to date for as long as it exists.
pub struct PressureWatch {
    pressure: watch::Receiver<Pressure>,
    /// Stalled guests go on one at a time, since a VMM may write the guest's memory to the disk for a moment first.
    pub ending_stall: Mutex<()>,
    _task: AbortOnDropHandle<()>,
}

impl PressureWatch {
    pub fn start(disk: Arc<DiskAccount>) -> Result<Self> {
        let (sender, pressure) = watch::channel(disk.pressure()?);
        let task = AbortOnDropHandle::new(tokio::spawn(poll(disk, sender)));
        Ok(Self { pressure, ending_stall: Mutex::new(()), _task: task })
    }

    pub fn now(&self) -> Pressure {
        *self.pressure.borrow()
    }

    /// Waits until the pressure is one of which `is_awaited` holds.
    pub fn until<F>(&self, is_awaited: F) -> impl Future<Output = ()> + use<F>
    where
        F: Fn(Pressure) -> bool,
    {
        let mut pressure = self.pressure.clone();
        async move {
            let has_ended = pressure.wait_for(|pressure| is_awaited(*pressure)).await.is_err();
            if has_ended {
                std::future::pending::<()>().await;
            }
        }
    }
}

async fn poll(disk: Arc<DiskAccount>, sender: watch::Sender<Pressure>) {
    // Only a new low is logged, so a disk that hovers around one level does not flood the log.
    let mut worst_logged = Pressure::Ample;
    loop {
        // A disk that cannot be measured fails every create too, with the cause.
        if let Ok(pressure) = disk.pressure() {
            sender.send_if_modified(|known| std::mem::replace(known, pressure) != pressure);
            if pressure < worst_logged {
                tracing::warn!("{}", describe(pressure));
                worst_logged = pressure;
            } else if pressure == Pressure::Ample && worst_logged != Pressure::Ample {
                tracing::info!("{}", describe(pressure));
                worst_logged = pressure;
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Says what a level of pressure means to an operator.
pub fn describe(pressure: Pressure) -> &'static str {
    match pressure {
        Pressure::Full => "the data directory's disk is full, so guests that write must wait",
        Pressure::Critical | Pressure::Short => "the data directory's disk is nearly full",
        Pressure::Low => "the data directory's disk is low on room, so caches and spares are given up",
        Pressure::Ample => "the data directory's disk has room",
    }
}
