//! Decides whether the host and the organization have room for one more sandbox, before anything is started.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use mayfly_catalog::Promise;
use mayfly_types::config::Config;
use mayfly_types::{Code, Error, Mib, OrgId, Quota, Result, Shape};
use mayfly_util::lock;

/// Whose quota it is, in a refusal, unless it is an owner's.
pub const THE_ORGANIZATION: &str = "the organization";

/// What the host has now.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub processors: u64,
    pub slots: u64,
    pub memory: Mib,
    pub memory_available: Mib,
    pub disk: Mib,
    pub disk_available: Mib,
}

/// What has been promised to sandboxes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Promised {
    pub sandboxes: u64,
    pub memory: Mib,
    pub disk: Mib,
}

impl Promised {
    pub fn plus(self, shape: Shape) -> Self {
        let memory = Mib(self.memory.0 + shape.memory_mb.0);
        let disk = Mib(self.disk.0 + shape.disk_mb.0);
        Self { sandboxes: self.sandboxes + 1, memory, disk }
    }

    fn minus(self, shape: Shape) -> Self {
        let memory = Mib(self.memory.0 - shape.memory_mb.0);
        let disk = Mib(self.disk.0 - shape.disk_mb.0);
        Self { sandboxes: self.sandboxes - 1, memory, disk }
    }
}

/// Checks that the host has room for a sandbox beside what has been `promised`. What is left of the disk's budget is
/// for the disk's own account to check.
///
/// A size that could never fit is the caller's mistake; one that does not fit now is worth trying again.
pub fn check(config: &Config, room: Room, promised: Promised, shape: Shape) -> Result<()> {
    let memory = budget(room.memory, config.reserve_memory_mb, config.memory_overcommit);
    let disk = budget(room.disk, config.reserve_disk_mb, config.disk_overcommit);
    let largest_memory = memory.min(budget(room.memory, config.reserve_memory_mb, 1.0));
    require_at_most("cpu", shape.cpu, room.processors)?;
    require_at_most("memory_mb", shape.memory_mb, largest_memory)?;
    require_at_most("disk_mb", shape.disk_mb, disk)?;

    let after = promised.plus(shape);
    let why = if after.sandboxes > room.slots {
        format!("all {} network slots are in use", room.slots)
    } else if after.memory > memory {
        format!("too little is left of the {memory} of memory that may be promised")
    } else if room.memory_available < config.reserve_memory_mb {
        format!("only {} of memory is available, less than the reserve", room.memory_available)
    } else if room.disk_available <= config.reserve_disk_mb {
        format!(
            "the data directory's disk has only {} free, and {} is reserved",
            room.disk_available, config.reserve_disk_mb
        )
    } else {
        return Ok(());
    };
    Err(Code::HostFull.with(format!("the host is full: {why}; destroy a sandbox or try again later")))
}

/// Gives how much of a total may be promised.
pub fn budget(total: Mib, reserve: Mib, overcommit: f64) -> Mib {
    let unreserved = total.0.saturating_sub(reserve.0);
    Mib((unreserved as f64 * overcommit) as u64)
}

fn require_at_most<T: PartialOrd + Display>(field: &str, asked: T, most: T) -> Result<()> {
    if asked > most {
        let why = format!("`{field}` is {asked}, but this host can give one sandbox at most {most}");
        return Err(Code::ImpossibleSize.with(why));
    }
    Ok(())
}

/// Checks that a sandbox is within `whose` quota, beside what they have `held` already.
pub fn check_quota(whose: &str, quota: Quota, held: Promised, shape: Shape) -> Result<()> {
    check_limit(whose, "sandboxes", quota.sandboxes, held.sandboxes, 1)?;
    check_limit(whose, "memory_mb", quota.memory_mb.map(|limit| limit.0), held.memory.0, shape.memory_mb.0)?;
    check_limit(whose, "storage_mb", quota.storage_mb.map(|limit| limit.0), held.disk.0, shape.disk_mb.0)
}

fn check_limit(whose: &str, name: &str, limit: Option<u64>, held: u64, needed: u64) -> Result<()> {
    let Some(limit) = limit else { return Ok(()) };
    let after = held + needed;
    if after <= limit {
        return Ok(());
    }

    let quota = format!("{whose}'s quota of `{name}` is {limit}");
    if needed > limit {
        return Err(Code::ImpossibleSize.with(format!("{quota}, and this sandbox alone needs {needed}")));
    }
    Err(Code::QuotaExceeded.with(format!("{quota}, and this sandbox would make it {after}: destroy one first")))
}

/// Against whose quotas a sandbox counts.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Holder {
    pub org: OrgId,
    pub owner: String,
}

/// What has been promised to a holder's organization, and to the owner alone.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub by_org: Promised,
    pub by_owner: Promised,
}

#[derive(Default)]
struct Accounts {
    host: Promised,
    orgs: HashMap<OrgId, Promised>,
    owners: HashMap<Holder, Promised>,
}

impl Accounts {
    fn held_by(&self, holder: &Holder) -> Held {
        Held {
            by_org: self.orgs.get(&holder.org).copied().unwrap_or_default(),
            by_owner: self.owners.get(holder).copied().unwrap_or_default(),
        }
    }

    fn set(&mut self, holder: &Holder, held: Held) {
        self.orgs.insert(holder.org.clone(), held.by_org);
        if held.by_owner.sandboxes == 0 {
            self.owners.remove(holder);
        } else {
            self.owners.insert(holder.clone(), held.by_owner);
        }
    }
}

/// Counts what has been promised: on the whole host, to each organization and to each owner.
#[derive(Default)]
pub struct Admission(Mutex<Accounts>);

/// All that a sandbox has been promised, which is given back when this is dropped.
pub struct Ticket {
    _share: Share,
    _disk: Promise,
    /// In a fleet, this keeps its share of the quotas that hold across hosts.
    _claim: Option<Box<dyn Send + Sync>>,
}

impl Ticket {
    pub fn new(share: Share, disk: Promise) -> Self {
        Self { _share: share, _disk: disk, _claim: None }
    }

    pub fn with_claim(self, claim: Box<dyn Send + Sync>) -> Self {
        Self { _claim: Some(claim), ..self }
    }
}

/// A sandbox's part of what an [`Admission`] counts.
pub struct Share {
    admission: Arc<Admission>,
    holder: Holder,
    shape: Shape,
}

impl Admission {
    pub fn promised(&self) -> Promised {
        lock(&self.0).host
    }

    pub fn held_by(&self, holder: &Holder) -> Held {
        lock(&self.0).held_by(holder)
    }

    /// Promises a share if `fits` agrees. That is shown what has been promised on the host, and to the holder.
    pub fn admit(
        self: &Arc<Self>,
        holder: Holder,
        shape: Shape,
        fits: impl FnOnce(Promised, Held) -> Result<(), Error>,
    ) -> Result<Share> {
        let mut accounts = lock(&self.0);
        let held = accounts.held_by(&holder);
        fits(accounts.host, held)?;
        accounts.host = accounts.host.plus(shape);
        accounts.set(&holder, Held { by_org: held.by_org.plus(shape), by_owner: held.by_owner.plus(shape) });
        Ok(Share { admission: self.clone(), holder, shape })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let shape = self.shape;
        let mut accounts = lock(&self.admission.0);
        let held = accounts.held_by(&self.holder);
        accounts.host = accounts.host.minus(shape);
        accounts.set(&self.holder, Held { by_org: held.by_org.minus(shape), by_owner: held.by_owner.minus(shape) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine sold as 24 GiB, with a 60 GiB disk.
    const ROOM: Room = Room {
        processors: 2,
        slots: 16_384,
        memory: Mib(23_500),
        memory_available: Mib(20_000),
        disk: Mib(60_000),
        disk_available: Mib(50_000),
    };

    fn admit(admission: &Arc<Admission>, room: Room, shape: Shape) -> Result<Share> {
        let config = Config::default();
        admission.admit(Holder { org: OrgId::system(), owner: "ada".into() }, shape, |promised, _| {
            check(&config, room, promised, shape)
        })
    }

    #[test]
    fn by_default_250_guests_fit_in_24_gib_and_each_gives_its_share_back() {
        let admission = Arc::default();
        let tickets: Vec<_> = std::iter::from_fn(|| admit(&admission, ROOM, Shape::default()).ok()).collect();
        assert!((250..280).contains(&tickets.len()), "{}", tickets.len());
        assert_eq!(admit(&admission, ROOM, Shape::default()).err().unwrap().code, Code::HostFull);
        drop(tickets);
        assert_eq!(admission.promised(), Promised::default());
    }

    #[test]
    fn a_quota_tells_what_could_never_fit_from_what_does_not_fit_now() {
        let quota = Quota { memory_mb: Some(Mib(1000)), ..Quota::default() };
        let small = Shape::default();
        let large = Shape { memory_mb: Mib(1024), ..small };
        let nothing = Promised::default();

        assert_eq!(check_quota("ada", quota, nothing, small), Ok(()));
        assert_eq!(check_quota("ada", quota, nothing.plus(small), small).unwrap_err().code, Code::QuotaExceeded);
        assert_eq!(check_quota("ada", quota, nothing, large).unwrap_err().code, Code::ImpossibleSize);
    }

    #[test]
    fn each_refusal_names_what_is_short() {
        let default = Shape::default();
        for (room, shape, code, cause) in [
            (ROOM, Shape { cpu: 3, ..default }, Code::ImpossibleSize, "`cpu`"),
            (ROOM, Shape { memory_mb: Mib(23_000), ..default }, Code::ImpossibleSize, "`memory_mb`"),
            (Room { disk: Mib(1100), ..ROOM }, default, Code::ImpossibleSize, "`disk_mb`"),
            (Room { slots: 0, ..ROOM }, default, Code::HostFull, "network slots"),
            (Room { memory_available: Mib(900), ..ROOM }, default, Code::HostFull, "memory is available"),
            (Room { disk_available: Mib(0), ..ROOM }, default, Code::HostFull, "disk has only"),
        ] {
            let error = admit(&Arc::default(), room, shape).err().unwrap();
            assert!(error.code == code && error.error.contains(cause), "{error}");
        }
    }
}
