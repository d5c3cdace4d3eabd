//! The calls with which builds, agent runs and databases get their internal sandboxes.

use std::sync::{Arc, Weak};

use mayfly_catalog::Blueprint;
use mayfly_chunks::{Digest, Hold};
use mayfly_ledger::Connection;
use mayfly_tenancy::Caller;
use mayfly_types::{CreateSandbox, Micros, OrgId, Reason, Result, Sandbox, Shape};

use crate::db::usage;
use crate::images::templates::{Parent, Root};
use crate::model::recovery::reason_for_internal;
use crate::service::front::Sandboxes;
use crate::service::internal::factory::InternalSandboxSpec;
use crate::service::internal::lines::Log;
use crate::service::internal::sandbox::InternalSandbox;
use crate::service::lifecycle::databases::DatabaseProvider;
use crate::service::lifecycle::saver::Captured;

impl Sandboxes {
    /// Boots an internal sandbox cold. [`Self::close_internal`] must follow, whatever has happened.
    pub async fn open_internal(&self, caller: &Caller, spec: InternalSandboxSpec) -> Result<InternalSandbox> {
        self.internal.boot(caller, spec).await
    }

    /// Restores the internal sandbox of a run from a template. [`Self::close_internal`] must follow.
    ///
    /// With `in_memory`, nothing of its guest is written to the host's disk.
    pub async fn open_internal_for_run(
        &self,
        caller: &Caller,
        run: &str,
        request: CreateSandbox,
        in_memory: bool,
    ) -> Result<InternalSandbox> {
        let order = self.orders.for_template(caller, request, in_memory).await?;
        self.internal.restore(run, order).await
    }

    /// Restores the internal sandbox of a database from a built-in template. [`Self::close_internal_as`] must follow.
    pub async fn open_internal_for_database(
        &self,
        manager: &Caller,
        database: &str,
        request: CreateSandbox,
    ) -> Result<InternalSandbox> {
        let order = self.orders.for_built_in(manager, request).await?;
        self.internal.restore(database, order).await
    }

    /// Has `provider` give new sandboxes the databases that they ask for.
    pub fn serve_databases(&self, provider: Weak<dyn DatabaseProvider>) {
        self.creator.databases.get_or_init(|| provider);
    }

    /// Ends the internal sandboxes that have a purpose, with this reason on their receipts, and gives them.
    pub async fn close_internal_as(&self, purpose: &str, reason: Reason) -> Vec<Sandbox> {
        self.internal.close(purpose, reason).await
    }

    /// Gives what has been billed so far for a purpose: its internal sandboxes, and what it keeps.
    pub fn cost_of_purpose(db: &Connection, org: &OrgId, purpose: &str) -> mayfly_ledger::Result<Micros> {
        usage::cost_of_purpose(db, org, purpose)
    }

    /// Ends the internal sandboxes of a build, a bake or a run.
    pub async fn close_internal(&self, purpose: &str) {
        self.internal.close(purpose, reason_for_internal(purpose)).await;
    }

    /// Bakes a blueprint, whose files must be held. [`Self::close_internal`] must follow.
    pub async fn bake(
        &self,
        caller: &Caller,
        purpose: &str,
        blueprint: &Blueprint,
        hold: &Arc<Hold>,
        shape: Shape,
        log: Log<'_>,
    ) -> Result<Captured> {
        self.baker.bake(caller, purpose, blueprint, hold, shape, log).await
    }

    /// Gives the digest of all that a bake depends on, other than its template and its shape.
    pub fn bake_basis(&self) -> Digest {
        self.images.bakes.basis()
    }

    /// Finds the template that a build starts from, and holds its files.
    pub async fn parent(&self, org: &OrgId, name: &str) -> Result<Parent> {
        self.images.parent(org, name).await
    }

    /// Gives a root filesystem to boot. It must be held, or be that of a built-in template.
    pub async fn root(&self, hold: &Arc<Hold>, digest: Digest) -> Result<Root> {
        self.images.root(hold, digest).await
    }
}
