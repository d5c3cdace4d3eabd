//! Admits a sandbox that is about to get a machine, and makes the spares give way to it if they must.

use std::sync::Arc;

use mayfly_catalog::Catalog;
use mayfly_types::{Code, Mib, Org, Result, Sandbox};

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::model::admission::{self, Promised, Ticket};
use crate::model::footprint::footprint;
use crate::pool::pools::Pools;

/// Checks a sandbox against its organization's quota and the host's capacity, and reserves its share.
#[derive(Clone)]
pub struct Admitter {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub pools: Arc<Pools>,
}

impl Admitter {
    /// Admits a new sandbox. What its organization keeps in storage counts against the quota too.
    pub async fn admit_new(&self, org: &Org, sandbox: &Sandbox) -> Result<Ticket> {
        self.admit_with_scratch(org, sandbox, Mib(0)).await
    }

    /// Admits a new sandbox that may also write `scratch` to its scratch drives.
    pub async fn admit_with_scratch(&self, org: &Org, sandbox: &Sandbox, scratch: Mib) -> Result<Ticket> {
        self.require_runnable(sandbox)?;
        let mut kept = Mib(0);
        if org.quota.storage_mb.is_some() {
            let id = org.id.clone();
            kept = self.host.ledger.read(move |db| Catalog::kept_mb(db, &id)).await?;
        }
        self.reserve(org, sandbox, kept, scratch).await
    }

    /// Admits a hibernated sandbox. What its organization keeps in storage never stops it from waking.
    pub async fn admit_waking(&self, org: &Org, sandbox: &Sandbox) -> Result<Ticket> {
        self.require_runnable(sandbox)?;
        self.reserve(org, sandbox, Mib(0), Mib(0)).await
    }

    /// Refuses a sandbox while the host is draining, or if the VMM cannot run it.
    fn require_runnable(&self, sandbox: &Sandbox) -> Result<()> {
        self.capacity.require_open()?;
        let read_only_volumes = sandbox.volumes.iter().filter(|mount| mount.read_only).count();
        match self.host.vmm.obstacle(sandbox.shape, read_only_volumes) {
            Some(why) => Err(Code::Unsupported.with(why)),
            None => Ok(()),
        }
    }

    async fn reserve(&self, org: &Org, sandbox: &Sandbox, kept: Mib, scratch: Mib) -> Result<Ticket> {
        let shape = footprint(sandbox);
        let check_quota = |held: Promised| {
            let with_kept = Promised { disk: Mib(held.disk.0 + kept.0), ..held };
            admission::check_quota(org.quota, with_kept, shape)
        };

        // A create that will be refused anyway must not cost the other organizations their spares.
        check_quota(self.capacity.held_by(&org.id))?;
        let needs_room_of_spares = self.pools.are_in_use()
            && self.capacity.require_possible(org, shape).is_ok()
            && !self.pools.have_room_beside(shape);
        if needs_room_of_spares {
            self.pools.give_up(None).await;
        }

        self.capacity.reserve(&org.id, shape, scratch, check_quota)
    }
}
