//! The traits of `crate::admin`, for this host.

use async_trait::async_trait;
use mayfly_ledger::Ledger;
use mayfly_tenancy::Caller;
use mayfly_types::platform::Software;
use mayfly_types::{Audit, Check, Drain, Ready, Reason, Repair, Result, SandboxId, Tidied, Tier, Verification};

use crate::admin::{HostAdmin, ResourceRecords};
use crate::local::host::LocalHost;

#[async_trait]
impl HostAdmin for LocalHost {
    fn ready(&self) -> Ready {
        self.sandboxes.ready()
    }

    fn require_open(&self) -> Result<()> {
        self.sandboxes.require_open()
    }

    async fn doctor(&self) -> Vec<Check> {
        self.sandboxes.doctor().await
    }

    fn scrape(&self) -> Result<String> {
        self.sandboxes.scrape()
    }

    fn drain_state(&self) -> Drain {
        self.sandboxes.drain_state()
    }

    async fn set_draining(&self, caller: &Caller, draining: bool) -> Result<Drain> {
        self.sandboxes.set_draining(caller, draining).await
    }

    async fn end_all(&self, reason: Reason) {
        self.sandboxes.end_all(reason).await;
    }

    async fn resumable_after_reboot(&self) -> Result<Vec<(SandboxId, Software)>> {
        self.sandboxes.resumable_after_reboot().await
    }

    async fn audit(&self) -> Result<Audit> {
        self.sandboxes.audit().await
    }

    async fn repair(&self, caller: &Caller) -> Result<Repair> {
        self.sandboxes.repair(caller).await
    }

    async fn verify_store(&self) -> Result<Verification> {
        self.catalog.verify().await
    }

    async fn collect_store(&self) -> Result<Tidied> {
        self.sandboxes.collect().await
    }

    async fn tier_store(&self, request: Tier) -> Result<Tidied> {
        let is_asked = true;
        self.sandboxes.tier(request, is_asked).await
    }

    async fn empty_bucket(&self, caller: &Caller) -> Result<()> {
        self.catalog.delete_remote(caller).await
    }
}

#[async_trait]
impl ResourceRecords for Ledger {
    async fn external_resources_left(&self) -> Result<usize> {
        mayfly_sandbox::outside_resources_left(self).await
    }
}
