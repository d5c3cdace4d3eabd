//! The checks that tell an operator what they should know about this host.

use anyhow::Result;
use mayfly_types::{Accelerator, Check, Shape, Verdict};

use crate::service::upkeep::context::Upkeep;

impl Upkeep {
    pub async fn doctor(&self) -> Vec<Check> {
        vec![
            self.check_accelerator(),
            Check::new("vmm", Verdict::Ok, self.host.vmm.version()),
            Check::new("cgroups", Verdict::Ok, self.host.enclosures.describe()),
            self.check_network().await.unwrap_or_else(|error| Check::new("network", Verdict::Failed, error)),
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

        let tables = network.firewall.obstacles().await?.join(", ");
        if !tables.is_empty() {
            let detail = format!("{tables} drops forwarded packets by default: let it pass those of links named `mf*`");
            return Ok(Check::new("network", Verdict::Warning, detail));
        }
        Ok(Check::new("network", Verdict::Ok, format!("{} slots in {}", network.capacity(), network.range())))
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
