//! The administration of a host.

use async_trait::async_trait;
use mayfly_tenancy::Caller;
use mayfly_types::platform::Software;
use mayfly_types::{Audit, Check, Drain, Ready, Reason, Repair, Result, SandboxId, Tidied, Tier, Verification};

/// What an operator or a monitor asks of a host as a whole.
#[async_trait]
pub trait HostAdmin: Send + Sync {
    /// Describes what the host runs sandboxes on.
    fn ready(&self) -> Ready;

    /// Fails if the host takes no new sandboxes.
    fn require_open(&self) -> Result<()>;

    /// Checks the host.
    async fn doctor(&self) -> Vec<Check>;

    /// Gives the host's metrics in the OpenMetrics text format.
    fn scrape(&self) -> Result<String>;

    /// Tells whether the host is in drain mode, and how many sandboxes are left.
    fn drain_state(&self) -> Drain;

    /// Stops or resumes taking new sandboxes.
    async fn set_draining(&self, caller: &Caller, draining: bool) -> Result<Drain>;

    /// Ends every sandbox. Some may be left draining.
    async fn end_all(&self, reason: Reason);

    /// Lists the sandboxes that a reboot would leave hibernated and that this host can resume, each with the software
    /// that it is saved with.
    async fn resumable_after_reboot(&self) -> Result<Vec<(SandboxId, Software)>>;

    /// Compares the ledger with what the kernel and the filesystem hold.
    async fn audit(&self) -> Result<Audit>;

    /// Retries all that is draining, removes orphans, and ends sandboxes that have lost a resource.
    async fn repair(&self, caller: &Caller) -> Result<Repair>;

    /// Reads back every chunk on the host, and names those that are damaged.
    async fn verify_store(&self) -> Result<Verification>;

    /// Removes from the store, now, what nothing needs.
    async fn collect_store(&self) -> Result<Tidied>;

    /// Moves unused snapshots and hibernated sandboxes to the bucket now.
    async fn tier_store(&self, request: Tier) -> Result<Tidied>;

    /// Deletes every snapshot that is in the bucket. One that fails does not stop the others.
    async fn empty_bucket(&self, caller: &Caller) -> Result<()>;
}

/// What a host's ledger can tell even when the host can run no sandbox.
#[async_trait]
pub trait ResourceRecords: Send + Sync {
    /// Counts the external resources and the objects in the bucket that are not yet confirmed gone.
    async fn external_resources_left(&self) -> Result<usize>;
}
