//! Gives a new sandbox the database that it asks for. Databases are built on sandboxes, so this knows only a trait.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_ledger::resource::Resource;
use mayfly_tenancy::Caller;
use mayfly_types::{Result, Sandbox, SandboxDatabase, UseDatabase};

/// Makes the role, and the branch, that a sandbox is to have.
#[async_trait]
pub trait DatabaseProvider: Send + Sync {
    /// The sandbox is not on record yet.
    async fn provide(
        self: Arc<Self>,
        caller: &Caller,
        sandbox: &Sandbox,
        request: UseDatabase,
    ) -> Result<ProvidedDatabase>;
}

/// What has been made for a sandbox that is not on record yet.
pub struct ProvidedDatabase {
    pub database: SandboxDatabase,
    /// These become the sandbox's own in the commit that puts it on record.
    pub resources: Vec<Resource>,
    /// When this is dropped, the provider releases whatever no sandbox has taken over.
    pub guard: Box<dyn Send + Sync>,
}
