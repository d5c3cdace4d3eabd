//! Decides whether the host and the organization have room for one more sandbox, before anything is started.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use mayfly_types::config::Config;
use mayfly_types::{ByteCount, Code, Error, Mib, OrgId, Quota, Result, Shape};
use mayfly_util::lock;
use procfs::Current;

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

impl Room {
    pub fn measure(data: &Path, slots: usize) -> anyhow::Result<Self> {
        let memory = procfs::Meminfo::current().context("cannot read /proc/meminfo")?;
        let disk = rustix::fs::statvfs(data).with_context(|| format!("cannot measure {data:?}"))?;
        Ok(Self {
            processors: nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1) as u64,
            slots: slots as u64,
            memory: ByteCount(memory.mem_total).whole_mib(),
            memory_available: ByteCount(memory.mem_available.unwrap_or(memory.mem_free)).whole_mib(),
            disk: ByteCount(disk.f_blocks * disk.f_frsize).whole_mib(),
            disk_available: ByteCount(disk.f_bavail * disk.f_frsize).whole_mib(),
        })
    }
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

/// A size that could never fit is the caller's mistake; one that does not fit now is worth trying again.
pub fn check(config: &Config, room: Room, promised: Promised, shape: Shape) -> Result<()> {
    let impossible = |field, asked: &dyn std::fmt::Display, most: &dyn std::fmt::Display| {
        Err(Code::ImpossibleSize
            .with(format!("`{field}` is {asked}, but this host can give one sandbox at most {most}")))
    };
    if shape.cpu > room.processors {
        return impossible("cpu", &shape.cpu, &room.processors);
    }
    let after = promised.plus(shape);
    let budget =
        |total: Mib, reserve: Mib, factor: f64| Mib((total.0.saturating_sub(reserve.0) as f64 * factor) as u64);
    let memory = budget(room.memory, config.reserve_memory_mb, config.memory_overcommit);
    let disk = budget(room.disk, config.reserve_disk_mb, config.disk_overcommit);
    let largest_memory = memory.min(budget(room.memory, config.reserve_memory_mb, 1.0));
    if shape.memory_mb > largest_memory {
        return impossible("memory_mb", &shape.memory_mb, &largest_memory);
    }
    if shape.disk_mb > disk {
        return impossible("disk_mb", &shape.disk_mb, &disk);
    }
    let why = if after.sandboxes > room.slots {
        format!("all {} network slots are in use", room.slots)
    } else if after.memory > memory {
        format!("too little is left of the {memory} of memory that may be promised")
    } else if after.disk > disk {
        format!("too little is left of the {disk} of disk that may be promised")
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

/// `held` is what the organization has already.
pub fn check_quota(quota: Quota, held: Promised, shape: Shape) -> Result<()> {
    let after = held.plus(shape);
    let alone = Promised::default().plus(shape);
    for (name, limit, after, alone) in [
        ("sandboxes", quota.sandboxes, after.sandboxes, alone.sandboxes),
        ("memory_mb", quota.memory_mb.map(|Mib(limit)| limit), after.memory.0, alone.memory.0),
        ("storage_mb", quota.storage_mb.map(|Mib(limit)| limit), after.disk.0, alone.disk.0),
    ] {
        let Some(limit) = limit.filter(|limit| after > *limit) else { continue };
        let over = format!("the organization's quota of `{name}` is {limit}");
        return Err(match alone > limit {
            true => Code::ImpossibleSize.with(format!("{over}, and this sandbox alone needs {alone}")),
            false => {
                Code::QuotaExceeded.with(format!("{over}, and this sandbox would make it {after}: destroy one first"))
            }
        });
    }
    Ok(())
}

#[derive(Default)]
struct Books {
    host: Promised,
    orgs: HashMap<OrgId, Promised>,
}

#[derive(Default)]
pub struct Admission(Mutex<Books>);

/// A sandbox's share, given back when this is dropped.
pub struct Ticket {
    admission: Arc<Admission>,
    org: OrgId,
    shape: Shape,
}

impl Admission {
    pub fn promised(&self) -> Promised {
        lock(&self.0).host
    }

    pub fn held_by(&self, org: &OrgId) -> Promised {
        lock(&self.0).orgs.get(org).copied().unwrap_or_default()
    }

    /// `fits` is shown what has been promised on the whole host, and to the organization.
    pub fn admit(
        self: &Arc<Self>,
        org: &OrgId,
        shape: Shape,
        fits: impl FnOnce(Promised, Promised) -> Result<(), Error>,
    ) -> Result<Ticket> {
        let Books { host, orgs } = &mut *lock(&self.0);
        let held = orgs.entry(org.clone()).or_default();
        fits(*host, *held)?;
        *host = host.plus(shape);
        *held = held.plus(shape);
        Ok(Ticket { admission: self.clone(), org: org.clone(), shape })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut books = lock(&self.admission.0);
        books.host = books.host.minus(self.shape);
        books.orgs.entry(self.org.clone()).and_modify(|held| *held = held.minus(self.shape));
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

    fn admit(admission: &Arc<Admission>, room: Room, shape: Shape) -> Result<Ticket> {
        let config = Config::default();
        admission.admit(&OrgId::system(), shape, |promised, _| check(&config, room, promised, shape))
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
