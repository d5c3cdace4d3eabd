//! An enclosure holds a VMM to its limits. It is a cgroup that the supervisor makes, or a unit that systemd makes.

use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{BoxFuture, FutureExt};
use mayfly_ledger::resource::{Kind, Resource};
use mayfly_types::config::LauncherChoice;
use mayfly_types::{InstanceId, MachineId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub use super::attach::CgroupAttach;
use super::cgroup::{self, Cgroup, Cgroups};
pub use super::limits::Limits;
use super::unit::{self, Units};
use crate::system::cpu_clock::CpuClock;

/// The enclosures of one instance.
pub struct Enclosures {
    cgroups: Arc<Cgroups>,
    /// Set when systemd makes the enclosures.
    units: Option<Arc<Units>>,
}

impl Enclosures {
    pub async fn open(choice: LauncherChoice, instance: &InstanceId, vmm_uids: Range<u32>) -> Result<Self> {
        let cgroups = Arc::new(Cgroups::detect(instance, vmm_uids)?);
        let uses_systemd = match choice {
            LauncherChoice::Child => false,
            LauncherChoice::Systemd => true,
            LauncherChoice::Auto => runs_as_service() && cgroups.version() == 2,
        };
        if !uses_systemd {
            return Ok(Self { cgroups, units: None });
        }
        ensure!(cgroups.version() == 2, "`launcher` is `systemd`, which needs cgroups of version 2");
        let units = Units::connect(instance).await?;
        Ok(Self { cgroups, units: Some(Arc::new(units)) })
    }

    pub fn describe(&self) -> String {
        let maker = if self.units.is_some() { ", by transient units" } else { "" };
        format!("version {}{maker}", self.cgroups.version())
    }

    /// Gives the resource kinds of enclosures. Cgroups are always one, since an earlier supervisor may have made some.
    pub fn kinds(&self) -> Vec<Arc<dyn Kind>> {
        let mut kinds: Vec<Arc<dyn Kind>> = Vec::new();
        if let Some(units) = &self.units {
            kinds.push(units.clone());
        }
        kinds.push(self.cgroups.clone());
        kinds
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        match &self.units {
            Some(units) => units.plan(machine),
            None => self.cgroups.plan(machine),
        }
    }

    /// Finds the enclosure among a machine's resources.
    pub fn among(&self, resources: &[Resource]) -> Result<Enclosure> {
        let is_enclosure = |resource: &&Resource| resource.kind == cgroup::KIND || resource.kind == unit::KIND;
        let resource = resources.iter().find(is_enclosure).context("it has no cgroup")?;
        if resource.kind == cgroup::KIND {
            return Ok(Enclosure { cgroup: Cgroup::of(resource)?, unit: None });
        }
        let units = self.units.clone().context("it is a systemd unit, and `launcher` is not `systemd`")?;
        let cgroup = self.cgroups.of_unit(unit::SLICE, &resource.name);
        Ok(Enclosure { cgroup, unit: Some(Unit { units, name: resource.name.clone(), child: Arc::default() }) })
    }

    /// Tells whether the host is shutting down. Without systemd that cannot be known, and the answer is no.
    pub async fn host_is_shutting_down(&self) -> Result<bool> {
        match &self.units {
            Some(units) => units.is_shutting_down().await,
            None => Ok(false),
        }
    }
}

fn runs_as_service() -> bool {
    ["INVOCATION_ID", "NOTIFY_SOCKET"].iter().all(|name| std::env::var_os(name).is_some())
}

/// The enclosure of one machine.
pub struct Enclosure {
    cgroup: Cgroup,
    /// Set when the cgroup belongs to a systemd unit.
    unit: Option<Unit>,
}

#[derive(Clone)]
struct Unit {
    units: Arc<Units>,
    name: String,
    /// The clock of the VMM, if this supervisor forked it.
    child: Arc<OnceLock<CpuClock>>,
}

/// The two halves of putting a new VMM in its enclosure.
pub struct Opening {
    /// What the VMM's process does.
    pub attach: CgroupAttach,
    /// What the supervisor does. It must be awaited while the VMM is launched, because the launch waits for it.
    pub supervise: BoxFuture<'static, Result<()>>,
}

impl Enclosure {
    /// Makes the enclosure ready for a VMM that is about to be launched.
    pub fn open(&self, limits: Limits) -> Result<Opening> {
        let Some(unit) = self.unit.clone() else {
            self.cgroup.create(&limits)?;
            let attach = CgroupAttach::Direct(self.cgroup.open_attach_files()?);
            return Ok(Opening { attach, supervise: async { Ok(()) }.boxed() });
        };
        let (supervisor_end, child_end) = UnixStream::pair()?;
        supervisor_end.set_nonblocking(true)?;
        let supervisor_end = tokio::net::UnixStream::from_std(supervisor_end)?;
        let supervise = unit.start_around(supervisor_end, limits).boxed();
        Ok(Opening { attach: CgroupAttach::BySystemd(child_end), supervise })
    }

    /// Takes over the enclosure from an earlier supervisor.
    pub async fn adopt(&self) {
        if let Some(unit) = &self.unit {
            unit.units.adopt(&unit.name).await;
        }
    }

    /// Gives the processor time that the enclosure's processes have used, those that have exited included.
    pub async fn cpu_time(&self) -> Result<Duration> {
        let from_cgroup = self.cgroup.cpu_time();
        match &self.unit {
            Some(unit) if from_cgroup.is_err() => unit.last_cpu_time().await,
            _ => from_cgroup,
        }
    }
}

impl Unit {
    /// Gives the processor time of a VMM that has died, and whose cgroup systemd has therefore removed.
    async fn last_cpu_time(&self) -> Result<Duration> {
        match self.child.get() {
            Some(clock) => clock.read(),
            None => self.units.cpu_time(&self.name).await,
        }
    }

    async fn start(&self, limits: &Limits, pid: u32) -> Result<()> {
        let clock = CpuClock::of(pid)?;
        self.child.get_or_init(|| clock);
        self.units.start(&self.name, limits, pid).await
    }

    /// Reads the pid of a forked process, has systemd start the unit around it, and then lets the process go on.
    async fn start_around(self, mut child: tokio::net::UnixStream, limits: Limits) -> Result<()> {
        // If nothing was forked, the launch says why.
        let Ok(pid) = child.read_u32().await else { return Ok(()) };
        let started = self.start(&limits, pid).await;
        let answered = if started.is_ok() { child.write_u8(1).await } else { child.shutdown().await };
        started?;
        Ok(answered?)
    }
}
