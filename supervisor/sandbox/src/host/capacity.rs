//! How much room the host has, how much of it is promised, and whether it takes new sandboxes at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use mayfly_catalog::{Allowance, StorageQuota};
use mayfly_ledger::{Connection, set_setting};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Error, Mib, Org, OrgId, Result, Sandbox, Shape};
use nix::unistd::{SysconfVar, sysconf};
use procfs::Current;
use serde_json::json;

use crate::host::context::Host;
use crate::host::fleet::{Claim, MachineClaim};
use crate::model::admission::{self, Admission, Held, Holder, Promised, Room, THE_ORGANIZATION, Ticket};
use crate::model::footprint::footprint;

const DRAINING_SETTING: &str = "draining";

/// Keeps the host's promises to sandboxes, and its drain mode.
///
/// In drain mode the host takes no new sandboxes, while those that run are left to end.
pub struct Capacity {
    host: Arc<Host>,
    admission: Arc<Admission>,
    draining: AtomicBool,
}

impl Capacity {
    pub async fn open(host: Arc<Host>) -> Result<Self> {
        let setting = host.ledger.setting(DRAINING_SETTING).await?;
        let draining = AtomicBool::new(setting.as_deref() == Some("true"));
        Ok(Self { host, admission: Arc::default(), draining })
    }

    /// Measures what the host has now.
    pub fn room(&self) -> anyhow::Result<Room> {
        let memory = procfs::Meminfo::current().context("cannot read /proc/meminfo")?;
        let disk = self.host.catalog.disk.filesystem()?;
        Ok(Room {
            processors: sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1) as u64,
            slots: self.host.network.capacity() as u64,
            memory: ByteCount(memory.mem_total).whole_mib(),
            memory_available: ByteCount(memory.mem_available.unwrap_or(memory.mem_free)).whole_mib(),
            disk: disk.size.whole_mib(),
            disk_available: disk.free.whole_mib(),
        })
    }

    /// Gives what has been promised to all sandboxes together.
    pub fn promised(&self) -> Promised {
        self.admission.promised()
    }

    pub fn held_by(&self, holder: &Holder) -> Held {
        self.admission.held_by(holder)
    }

    /// Gives the storage quotas that hold for a caller, and how much of them the running sandboxes take.
    pub fn allowance(&self, caller: &Caller) -> Allowance {
        let holder = Holder { org: caller.org.id.clone(), owner: caller.name() };
        let held = self.held_by(&holder);
        let elsewhere =
            self.host.fleet.as_ref().map(|fleet| fleet.stored_elsewhere(&caller.key.id)).unwrap_or_default();
        let by_org = Mib(held.by_org.disk.0 + elsewhere.by_org.0);
        let by_owner = Mib(held.by_owner.disk.0 + elsewhere.by_owner.0);
        Allowance {
            of_org: StorageQuota { limit: caller.org.quota.storage_mb, running: by_org },
            owner: holder.owner,
            of_owner: StorageQuota { limit: caller.own_quota().storage_mb, running: by_owner },
        }
    }

    /// Refuses a size that could not be admitted even on an empty host.
    pub fn require_possible(&self, org: &Org, shape: Shape) -> Result<()> {
        let room = self.room().map_err(Error::internal)?;
        let nothing = Promised::default();
        let fits = admission::check_quota(THE_ORGANIZATION, org.quota, nothing, shape)
            .and_then(|()| admission::check(&self.host.config, room, nothing, shape));
        match fits {
            Err(error) if error.code == Code::ImpossibleSize => Err(error),
            _ => Ok(()),
        }
    }

    /// Refuses a sandbox that would not be admitted beside what has been `promised`, spares included.
    pub fn require_room(&self, promised: Promised, shape: Shape) -> Result<()> {
        admission::check(&self.host.config, self.room()?, promised, shape)?;
        let spares_disk = promised.disk.0.saturating_sub(self.promised().disk.0);
        self.host.catalog.disk.require_promisable(Mib(spares_disk + shape.disk_mb.0))
    }

    /// Promises a share if the host has room for it, and `check_quota` accepts what the holder has already.
    ///
    /// `scratch` is the size of the sandbox's scratch drives, which take room on the host but count against no quota.
    pub fn reserve(
        &self,
        holder: Holder,
        shape: Shape,
        scratch: Mib,
        check_quota: impl FnOnce(Held) -> Result<()>,
    ) -> Result<Ticket> {
        let room = self.room().map_err(Error::internal)?;
        let share = self.admission.admit(holder, shape, |promised, held| {
            check_quota(held)?;
            admission::check(&self.host.config, room, promised, shape)
        })?;
        let disk = self.host.catalog.disk.promise(Mib(shape.disk_mb.0 + scratch.0))?;
        Ok(Ticket::new(share, disk))
    }

    /// Counts the share of a sandbox that exists already, whether or not it fits.
    pub fn reserve_unchecked(&self, org: &OrgId, sandbox: &Sandbox) -> Result<Ticket> {
        let holder = Holder { org: org.clone(), owner: sandbox.owner.clone() };
        let shape = footprint(sandbox);
        let share = self.admission.admit(holder, shape, |_, _| Ok(()))?;
        let ticket = Ticket::new(share, self.host.catalog.disk.promise_unchecked(shape.disk_mb));
        let Some(fleet) = &self.host.fleet else { return Ok(ticket) };
        Ok(ticket.with_claim(fleet.adopt(Claim::of_machine(org, sandbox, MachineClaim::of(sandbox)))))
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    /// Refuses while the host is draining.
    pub fn require_open(&self) -> Result<()> {
        if self.is_draining() {
            return Err(Code::HostDraining.with("the host is draining for maintenance, and takes no new sandboxes"));
        }
        Ok(())
    }

    /// Turns drain mode on or off. The choice survives a restart.
    pub async fn set_draining(&self, act: Act, draining: bool) -> Result<()> {
        let save = move |db: &Connection| {
            set_setting(db, DRAINING_SETTING, &draining.to_string())?;
            act.record(db, "host.drain_changed", "host", json!({"draining": draining}))
        };
        self.host.ledger.write_even_if_full("drain", save).await?;
        self.draining.store(draining, Ordering::Relaxed);
        Ok(())
    }

    /// Turns drain mode on without recording it, so the next start is not affected.
    pub fn drain_until_restart(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }
}
