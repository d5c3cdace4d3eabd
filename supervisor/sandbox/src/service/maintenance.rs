//! The methods of [`Sandboxes`] that look after the host and its storage. They pass each call on to `upkeep`.

use async_trait::async_trait;
use mayfly_catalog::{Class, Writers};
use mayfly_tenancy::Caller;
use mayfly_types::platform::Software;
use mayfly_types::{Audit, Check, Durable, OrgId, Repair, Result, SandboxId, Tidied, Tier};

use crate::service::front::Sandboxes;
use crate::service::upkeep::writers;

impl Sandboxes {
    /// Compares the ledger with what the kernel, the filesystem and the bucket hold.
    pub async fn audit(&self) -> Result<Audit> {
        self.upkeep.audit().await
    }

    /// Checks what an operator should know about this host.
    pub async fn doctor(&self) -> Vec<Check> {
        self.upkeep.doctor().await
    }

    /// Retries all that is draining, removes orphans, and ends sandboxes that have lost a resource.
    pub async fn repair(&self, caller: &Caller) -> Result<Repair> {
        self.upkeep.repair(caller).await
    }

    /// Lists the snapshots, hibernated sandboxes, volumes and templates of one organization, or of all.
    pub async fn kept(&self, org: Option<OrgId>) -> Result<Vec<Durable>> {
        self.upkeep.kept(org).await
    }

    /// Deletes a snapshot, a volume or a template's version, once it has been billed up to now.
    pub async fn delete(&self, caller: &Caller, class: Class, name: &str, abandon: bool) -> Result<()> {
        self.upkeep.delete(caller, class, name, abandon).await
    }

    /// Moves what has not been used for a while to the bucket. `is_asked` is false only for the timer's round.
    pub async fn tier(&self, request: Tier, is_asked: bool) -> Result<Tidied> {
        self.upkeep.tier(request, is_asked).await
    }

    /// Removes all that nothing needs from the store.
    pub async fn collect(&self) -> Result<Tidied> {
        self.upkeep.collect().await
    }

    /// Lists the sandboxes that a reboot would leave hibernated and that this host can resume, with their software.
    pub async fn resumable_after_reboot(&self) -> Result<Vec<(SandboxId, Software)>> {
        self.upkeep.resumable_after_reboot().await
    }
}

#[async_trait]
impl Writers for Sandboxes {
    async fn quiesce(&self, sandbox: &SandboxId) -> Option<Box<dyn Send>> {
        let handle = self.registry.get(sandbox)?;
        let quiesced = writers::quiesce(handle, self.host.clock.clone()).await?;
        Some(Box::new(quiesced))
    }
}
