//! The checks that tell an operator what they should know about this host.

use anyhow::Result;
use mayfly_net::{Obstacle, Passage, ReserveError};
use mayfly_types::{Accelerator, Check, Shape, Verdict};

use crate::host::system_limits;
use crate::model::admission;
use crate::service::upkeep::context::Upkeep;

impl Upkeep {
    pub async fn doctor(&self) -> Vec<Check> {
        vec![
            self.check_accelerator(),
            Check::new("vmm", Verdict::Ok, self.host.vmm.version()),
            Check::new("cgroups", Verdict::Ok, self.host.enclosures.describe()),
            self.check_network().await.unwrap_or_else(|error| Check::new("network", Verdict::Failed, error)),
            self.check_egress().await,
            self.check_limits().unwrap_or_else(|error| Check::new("limits", Verdict::Failed, error)),
            self.check_capacity().unwrap_or_else(|error| Check::new("capacity", Verdict::Failed, error)),
            self.check_disk().unwrap_or_else(|error| Check::new("disk", Verdict::Failed, error)),
            self.check_audit().await,
        ]
    }

    fn check_accelerator(&self) -> Check {
        match self.images.platform.accelerator {
            Accelerator::Kvm => Check::new("accelerator", Verdict::Ok, "kvm, proven by booting a guest"),
            Accelerator::Tcg => {
                let why = self.images.fallback.as_deref().unwrap_or("it was configured");
                let detail = format!("tcg: software emulation, which is slow and no security boundary, because {why}");
                Check::new("accelerator", Verdict::Warning, detail)
            }
        }
    }

    async fn check_network(&self) -> Result<Check> {
        let network = &self.host.network;
        network.firewall.verify().await?;
        Ok(Check::new("network", Verdict::Ok, format!("{} slots in {}", network.capacity(), network.range())))
    }

    /// Checks that a guest's packet would get through the host, by sending one.
    async fn check_egress(&self) -> Check {
        let warning = |detail: &str| Check::new("egress", Verdict::Warning, detail);
        match self.host.network.probe().await {
            Ok(Passage::Open) => Check::new("egress", Verdict::Ok, "a packet from a slot passed the host's firewall"),
            Ok(Passage::ForwardingOff) => warning("IPv4 forwarding is off: run `sysctl -w net.ipv4.ip_forward=1`"),
            Ok(Passage::NoRoute) => warning("not tested, because the host has no default route"),
            Ok(Passage::Blocked(obstacles)) => warning(&describe_blockage(&obstacles)),
            Err(ReserveError::Refused(refusal)) => warning(&format!("not tested, because {refusal}")),
            Err(ReserveError::Failed(error)) => Check::new("egress", Verdict::Failed, error),
        }
    }

    /// Checks the system's limits against as many sandboxes of the default shape as the host's memory admits.
    fn check_limits(&self) -> Result<Check> {
        let config = &self.host.config;
        let room = self.capacity.room()?;
        let memory = admission::budget(room.memory, config.reserve_memory_mb, config.memory_overcommit);
        let admitted = room.slots.min(memory.0 / Shape::default().memory_mb.0);
        let sandboxes = admitted.max(self.capacity.promised().sandboxes);

        let shortfalls: Vec<_> =
            system_limits::shortfalls(config, sandboxes)?.iter().map(ToString::to_string).collect();
        if shortfalls.is_empty() {
            return Ok(Check::new("limits", Verdict::Ok, format!("high enough for {sandboxes} sandboxes")));
        }
        let detail = format!("too low for {sandboxes} sandboxes; {}", shortfalls.join("; "));
        Ok(Check::new("limits", Verdict::Warning, detail))
    }

    /// Checks whether the host would take one more sandbox of the default shape.
    fn check_capacity(&self) -> Result<Check> {
        let room = self.capacity.room()?;
        let promised = self.capacity.promised();
        let fits = || self.capacity.require_room(promised, Shape::default());
        if let Err(refusal) = self.capacity.require_open().and_then(|()| fits()) {
            return Ok(Check::new("capacity", Verdict::Warning, refusal));
        }

        let detail = format!(
            "{} sandboxes; {} of memory and {} of disk are free",
            promised.sandboxes, room.memory_available, room.disk_available
        );
        Ok(Check::new("capacity", Verdict::Ok, detail))
    }

    async fn check_audit(&self) -> Check {
        match self.audit().await {
            Ok(audit) if audit.clean => Check::new("audit", Verdict::Ok, "clean"),
            Ok(_) => Check::new("audit", Verdict::Failed, "not clean: see `mayfly audit`"),
            Err(error) => Check::new("audit", Verdict::Failed, error),
        }
    }
}

fn describe_blockage(obstacles: &[Obstacle]) -> String {
    let mut detail = String::from("the host dropped a packet from a slot");
    if obstacles.is_empty() {
        detail += ": let its firewall forward packets to and from links named mf*";
    }
    for obstacle in obstacles {
        detail += &format!("; for {obstacle}, run `{}`", obstacle.remedy());
    }
    detail
}
