//! A host as a control plane knows it, and which of several should get a sandbox.

use jiff::Timestamp;
use mayfly_fleet::protocol::calls::Report;
use mayfly_sandbox::Load;
use mayfly_types::platform::Platform;
use mayfly_types::{Code, Error, Mib, Result};

/// What a spare machine is worth, in sandboxes for each processor.
const SPARE_WORTH: f64 = 0.25;
/// What it is worth to have the snapshot or the template already, in sandboxes for each processor.
const FILES_WORTH: f64 = 2.0;

#[derive(Debug, Clone)]
pub struct Host {
    pub id: String,
    pub name: String,
    pub address: Option<String>,
    pub is_reachable: bool,
    /// Whether it takes new work.
    pub is_open: bool,
    pub is_draining: bool,
    /// Whether it has been declared lost, or removed.
    pub is_lost: bool,
    pub last_contact_at: Option<Timestamp>,
}

impl Host {
    /// Says why the host cannot be asked, as a sentence about it.
    pub fn absence(&self) -> String {
        match self.last_contact_at {
            _ if self.is_lost => format!("host {} has been declared lost", self.name),
            Some(at) => format!("host {} has been unreachable since {at:.0}", self.name),
            None => format!("host {} has joined, and has not been ready yet", self.name),
        }
    }

    pub fn require_reachable(&self) -> Result<()> {
        if self.is_reachable { Ok(()) } else { Err(Code::NotReady.with(self.absence())) }
    }
}

/// A host that is open, with its last report.
pub struct Candidate {
    pub host: Host,
    pub report: Report,
    /// Whether it has the snapshot or the template that is wanted.
    pub has_files: bool,
}

/// What a sandbox needs of its host, apart from labels.
#[derive(Default)]
pub struct Demand {
    pub template: String,
    pub cpu: u64,
    pub memory_mb: Mib,
    /// What its saved memory depends on.
    pub platform: Option<Platform>,
    /// Whether the host must keep it across a reboot.
    pub needs_disk: bool,
}

impl Demand {
    /// Says why a host could never run the sandbox.
    pub fn obstacle(&self, report: &Report) -> Option<Error> {
        let Load { processors, memory_mb, .. } = report.load;
        if self.cpu > processors {
            return Some(Code::ImpossibleSize.with(format!("`cpu` is {}, and no open host has so many", self.cpu)));
        }
        if self.memory_mb > memory_mb {
            return Some(
                Code::ImpossibleSize.with(format!("`memory_mb` is {}, and no open host has so much", self.memory_mb)),
            );
        }
        if self.needs_disk && report.load.is_volatile {
            return Some(Code::Unsupported.with("no open host has a disk"));
        }
        let why = self.platform.as_ref()?.obstacle(&report.platform)?;
        Some(
            Code::CannotResume.with(format!("no open host can resume it: {why}; give `cold` to boot it from its disk")),
        )
    }

    /// Gives what it costs to use a host. The cheapest is tried first.
    pub fn cost(&self, load: &Load, has_files: bool) -> f64 {
        let per_processor = load.sandboxes as f64 / load.processors.max(1) as f64;
        let memory_promised = load.promised_memory_mb.0 as f64 / load.memory_mb.0.max(1) as f64;
        let mut cost = per_processor + memory_promised;
        if load.warm.contains(&self.template) {
            cost -= SPARE_WORTH;
        }
        if has_files {
            cost -= FILES_WORTH;
        }
        cost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(sandboxes: u64, warm: &[&str]) -> Load {
        let warm = warm.iter().map(|name| name.to_string()).collect();
        Load {
            processors: 16,
            memory_mb: Mib(65_536),
            promised_memory_mb: Mib(512 * sandboxes),
            sandboxes,
            warm,
            ..Load::default()
        }
    }

    #[test]
    fn what_is_warm_wins_until_its_host_is_much_busier() {
        let demand = Demand { template: "base".into(), ..Demand::default() };
        let idle_and_cold = demand.cost(&load(0, &["docker"]), false);
        assert!(demand.cost(&load(2, &["base"]), false) < idle_and_cold);
        assert!(demand.cost(&load(8, &["base"]), false) > idle_and_cold);
        assert!(demand.cost(&load(16, &[]), true) < idle_and_cold);
        assert!(demand.cost(&load(48, &[]), true) > idle_and_cold);
    }
}
