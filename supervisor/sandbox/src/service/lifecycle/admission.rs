//! Admits a sandbox that is about to get a machine, and makes the spares give way to it if they must.

use std::sync::Arc;

use mayfly_catalog::Catalog;
use mayfly_tenancy::{Caller, Tenancy};
use mayfly_types::{Code, Error, Mib, Org, OrgId, Quota, Result, Sandbox, Shape, Status};

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::fleet::{Claim, MachineClaim};
use crate::model::admission::{self, Held, Holder, Promised, THE_ORGANIZATION, Ticket};
use crate::model::footprint::footprint;
use crate::model::record::Record;
use crate::pool::pools::Pools;

/// The quotas that a sandbox must fit in, and what is kept in storage under each.
struct Quotas<'a> {
    org: &'a Org,
    kept_by_org: Mib,
    of_owner: Quota,
    kept_by_owner: Mib,
}

impl Quotas<'_> {
    fn claim_for(&self, sandbox: &Sandbox) -> Claim {
        let is_waking = sandbox.status == Status::Hibernated;
        let machine = MachineClaim {
            is_waking,
            org_quota: self.org.quota,
            owner_quota: self.of_owner,
            ..MachineClaim::of(sandbox)
        };
        // A fork shares the budget of its source.
        let budget = sandbox.max_cost_micros.filter(|_| !is_waking && sandbox.forked_from.is_none());
        Claim { budget, ..Claim::of_machine(&self.org.id, sandbox, machine) }
    }

    fn check(&self, owner: &str, held: Held, shape: Shape) -> Result<()> {
        let with_kept = |held: Promised, kept: Mib| Promised { disk: Mib(held.disk.0 + kept.0), ..held };
        admission::check_quota(THE_ORGANIZATION, self.org.quota, with_kept(held.by_org, self.kept_by_org), shape)?;
        admission::check_quota(owner, self.of_owner, with_kept(held.by_owner, self.kept_by_owner), shape)
    }
}

/// Checks a sandbox against its quotas and the host's capacity, and reserves its share.
#[derive(Clone)]
pub struct Admitter {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub pools: Arc<Pools>,
}

impl Admitter {
    /// Admits a new sandbox. What is kept in storage counts against the quotas too.
    pub async fn admit_new(&self, caller: &Caller, sandbox: &Sandbox) -> Result<Ticket> {
        self.admit_with_scratch(caller, sandbox, Mib(0)).await
    }

    /// Admits a new sandbox that may also write `scratch` to its scratch drives.
    pub async fn admit_with_scratch(&self, caller: &Caller, sandbox: &Sandbox, scratch: Mib) -> Result<Ticket> {
        self.require_runnable(sandbox)?;
        let org = &caller.org;
        let of_owner = if sandbox.owner == caller.name() { caller.own_quota() } else { Quota::default() };
        let kept_by_org = self.kept_under(org.quota, &org.id, None).await?;
        let kept_by_owner = self.kept_under(of_owner, &org.id, Some(sandbox.owner.clone())).await?;
        self.reserve(Quotas { org, kept_by_org, of_owner, kept_by_owner }, sandbox, scratch).await
    }

    /// Admits a hibernated sandbox. What is kept in storage never stops it from waking.
    pub async fn admit_waking(&self, org: &OrgId, record: &Record) -> Result<Ticket> {
        self.require_runnable(&record.sandbox)?;
        let id = org.clone();
        let org = self.host.ledger.read(move |db| mayfly_tenancy::find_org(db, id.as_str())).await?;
        let org = org.ok_or_else(|| Error::internal("its organization is gone"))?;

        let in_org = org.clone();
        let owner = record.sandbox.owner.clone();
        let made_by = record.key.clone();
        let of_owner = self.host.ledger.read(move |db| Tenancy::quota_of_owner(db, &in_org, &owner, &made_by)).await?;
        let quotas = Quotas { org: &org, kept_by_org: Mib(0), of_owner, kept_by_owner: Mib(0) };
        self.reserve(quotas, &record.sandbox, Mib(0)).await
    }

    /// Gives what an organization or an owner keeps, if their quota limits that.
    async fn kept_under(&self, quota: Quota, org: &OrgId, owner: Option<String>) -> Result<Mib> {
        if quota.storage_mb.is_none() {
            return Ok(Mib(0));
        }
        let org = org.clone();
        Ok(self.host.ledger.read(move |db| Catalog::kept_mb(db, &org, owner.as_deref())).await?)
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

    async fn reserve(&self, quotas: Quotas<'_>, sandbox: &Sandbox, scratch: Mib) -> Result<Ticket> {
        let org = quotas.org;
        let shape = footprint(sandbox);
        let holder = Holder { org: org.id.clone(), owner: sandbox.owner.clone() };
        let check_quota = |held: Held| quotas.check(&sandbox.owner, held, shape);

        // A create that will be refused anyway must not cost the other organizations their spares.
        check_quota(self.capacity.held_by(&holder))?;
        let needs_room_of_spares = self.pools.are_in_use()
            && self.capacity.require_possible(org, shape).is_ok()
            && !self.pools.have_room_beside(shape);
        if needs_room_of_spares {
            self.pools.give_up(None).await;
        }

        let ticket = self.capacity.reserve(holder, shape, scratch, check_quota)?;
        let Some(fleet) = &self.host.fleet else { return Ok(ticket) };
        Ok(ticket.with_claim(fleet.claim(quotas.claim_for(sandbox)).await?))
    }
}
