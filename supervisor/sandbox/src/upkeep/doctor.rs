//! What an operator should know about this host.

use mayfly_types::{Accelerator, Check, Shape, Verdict};

use crate::model::admission;
use crate::service::front::Sandboxes;

impl Sandboxes {
    pub async fn doctor(&self) -> Vec<Check> {
        let host = &self.host;
        vec![
            match (self.platform.accelerator, &self.fallback) {
                (Accelerator::Kvm, _) => Check::new("accelerator", Verdict::Ok, "kvm, proven by booting a guest"),
                (Accelerator::Tcg, why) => {
                    let why = why.as_deref().unwrap_or("it was configured");
                    let detail =
                        format!("tcg: software emulation, which is slow and no security boundary, because {why}");
                    Check::new("accelerator", Verdict::Warning, detail)
                }
            },
            Check::new("vmm", Verdict::Ok, host.driver.version()),
            Check::new("cgroups", Verdict::Ok, host.enclosures.describe()),
            self.check_network().await.unwrap_or_else(|error| Check::new("network", Verdict::Failed, error)),
            self.check_capacity().unwrap_or_else(|error| Check::new("capacity", Verdict::Failed, error)),
            match self.audit().await {
                Ok(audit) if audit.clean => Check::new("audit", Verdict::Ok, "clean"),
                Ok(_) => Check::new("audit", Verdict::Failed, "not clean: see `mayfly audit`"),
                Err(error) => Check::new("audit", Verdict::Failed, error),
            },
        ]
    }

    async fn check_network(&self) -> anyhow::Result<Check> {
        let network = &self.host.network;
        network.firewall.verify().await?;
        Ok(match network.firewall.obstacles().await?.join(", ") {
            none if none.is_empty() => {
                Check::new("network", Verdict::Ok, format!("{} slots in {}", network.capacity(), network.range()))
            }
            tables => {
                let detail =
                    format!("{tables} drops forwarded packets by default: let it pass those of links named `mf*`");
                Check::new("network", Verdict::Warning, detail)
            }
        })
    }

    fn check_capacity(&self) -> anyhow::Result<Check> {
        let room = self.room()?;
        let promised = self.admission.promised();
        Ok(
            match self
                .require_open()
                .and_then(|()| admission::check(&self.host.config, room, promised, Shape::default()))
            {
                Err(refusal) => Check::new("capacity", Verdict::Warning, refusal),
                Ok(()) => {
                    let count = promised.sandboxes;
                    let memory = room.memory_available;
                    let disk = room.disk_available;
                    Check::new(
                        "capacity",
                        Verdict::Ok,
                        format!("{count} sandboxes; {memory} of memory and {disk} of disk are free"),
                    )
                }
            },
        )
    }
}
