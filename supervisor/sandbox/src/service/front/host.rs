//! The host as a whole: its readiness, capacity, drain mode, metrics and gateway.

use std::sync::Arc;

use mayfly_catalog::{Allowance, Pressure};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::platform::Platform;
use mayfly_types::{Drain, Error, Org, Ready, Result, Shape, Status};

use crate::host::stats::Gauges;
use crate::service::front::Sandboxes;
use crate::service::gateway::{Gateway, GatewayBySandbox};

impl Sandboxes {
    pub fn ready(&self) -> Ready {
        Ready {
            accelerator: self.images.platform.accelerator,
            fallback: self.images.fallback.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// Runs a real guest of the host's own. It is disposed of even if the caller stops waiting.
    pub async fn prove(&self) -> Result<()> {
        let bakes = self.images.bakes.clone();
        let proof = self.tasks.spawn(async move { bakes.prove().await });
        proof.await.map_err(Error::internal)?
    }

    /// Gives what a guest that is saved on this host depends on.
    pub fn platform(&self) -> Platform {
        self.images.platform.clone()
    }

    /// Gives an organization's storage quota, and how much of it the running sandboxes take.
    pub fn allowance(&self, caller: &Caller) -> Allowance {
        self.capacity.allowance(caller)
    }

    /// Refuses a size that could not be admitted even on an empty host.
    pub fn require_possible(&self, org: &Org, shape: Shape) -> Result<()> {
        self.capacity.require_possible(org, shape)
    }

    /// Refuses while the host is in drain mode.
    pub fn require_open(&self) -> Result<()> {
        self.capacity.require_open()
    }

    /// Tells whether the host is in drain mode, and counts the sandboxes that are not hibernated.
    pub fn drain_state(&self) -> Drain {
        let mut drain = Drain { draining: self.capacity.is_draining(), sandboxes: 0, persistent: 0 };
        for sandbox in self.registry.all().iter().map(|handle| handle.view()) {
            if sandbox.status != Status::Hibernated {
                drain.sandboxes += 1;
                let outlives_shutdown = sandbox.persistent || sandbox.runs_database();
                drain.persistent += u64::from(outlives_shutdown && sandbox.status != Status::Draining);
            }
        }
        drain
    }

    /// Turns drain mode on or off. The choice survives a restart.
    pub async fn set_draining(&self, caller: &Caller, draining: bool) -> Result<Drain> {
        self.capacity.set_draining(Act::by(caller, self.host.now()), draining).await?;
        if draining {
            self.pools.give_up(None).await;
        }
        Ok(self.drain_state())
    }

    /// Gives every metric in the OpenMetrics text format.
    pub fn scrape(&self) -> Result<String> {
        let disk = &self.host.catalog.disk;
        self.stats.scrape(Gauges {
            statuses: self.registry.all().iter().map(|handle| handle.status()).collect(),
            promised: self.capacity.promised(),
            spares: self.pools.list().len(),
            is_draining: self.capacity.is_draining(),
            disk_free: disk.filesystem()?.free,
            disk_promised: disk.promised(),
            is_disk_low: disk.pressure()? < Pressure::Ample,
            stalled: self.registry.count_stalled(),
        })
    }

    /// Sends the connections that guests make to the gateway's address to `gateway`.
    pub fn open_gateway(&self, gateway: Arc<dyn Gateway>) {
        let registry = Arc::downgrade(&self.registry);
        self.host.network.open_gateway(Arc::new(GatewayBySandbox { registry, gateway }));
    }
}
