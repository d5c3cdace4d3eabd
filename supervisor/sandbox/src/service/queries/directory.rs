//! Finds the sandboxes that a caller may see.

use std::sync::Arc;

use mayfly_tenancy::Caller;
use mayfly_types::{Code, Result, Sandbox, SandboxFilter, SandboxId, Status, limits};

use crate::db::sandboxes::SandboxRow;
use crate::host::context::Host;
use crate::instance::handle::SandboxHandle;
use crate::instance::registry::Registry;
use crate::model::filter::{Listing, MetadataFilter, is_visible, no_such_sandbox};
use crate::service::queries::receipts::Receipts;

/// Looks sandboxes up on behalf of a caller, to whom another organization's sandbox is no different from none.
#[derive(Clone)]
pub struct Directory {
    host: Arc<Host>,
    registry: Arc<Registry>,
    receipts: Receipts,
}

impl Directory {
    pub fn new(host: Arc<Host>, registry: Arc<Registry>, receipts: Receipts) -> Self {
        Self { host, registry, receipts }
    }

    /// Gives a sandbox that is not confirmed destroyed, if the caller may know of it.
    pub fn visible(&self, caller: &Caller, id: &SandboxId) -> Option<Arc<SandboxHandle>> {
        self.registry.get(id).filter(|handle| is_visible(caller, &handle.org, id))
    }

    /// Gives a sandbox that the caller may use. For one that has been destroyed, the error says why it ended.
    pub async fn find(&self, caller: &Caller, id: &SandboxId) -> Result<Arc<SandboxHandle>> {
        let Some(handle) = self.visible(caller, id) else {
            let receipt = self.receipts.get(caller, id).await?;
            return Err(Code::NotFound.with(format!("sandbox {id} {}", receipt.reason.describe())));
        };

        let purpose = handle.with_record(|record| record.sandbox.purpose.clone());
        if let Some(purpose) = purpose
            && handle.status() != Status::Draining
        {
            return Err(Code::Forbidden.with(format!("sandbox {id} is the machine of {purpose}")));
        }
        Ok(handle)
    }

    /// Reads a sandbox's row from the ledger, whether or not the sandbox has ended.
    pub async fn row(&self, caller: &Caller, id: &SandboxId) -> Result<SandboxRow> {
        let row = self.host.sandbox_row(id).await?;
        row.filter(|row| is_visible(caller, &row.org, id)).ok_or_else(|| no_such_sandbox(id))
    }

    /// Gives one page of the caller's sandboxes, in the order of creation.
    pub async fn list(&self, caller: &Caller, filter: SandboxFilter) -> Result<Vec<Sandbox>> {
        let metadata = MetadataFilter::parse(&filter.metadata)?;
        let limit = limits::page(filter.limit)?;
        let after = match filter.after {
            Some(id) => Some(self.row(caller, &id.into()).await?.record.sandbox),
            None => None,
        };
        let listing = Listing { status: filter.status, metadata, after, limit };

        let mut handles = self.registry.all();
        handles.retain(|handle| is_visible(caller, &handle.org, &handle.id));
        Ok(listing.select(handles.iter().map(|handle| handle.view()).collect()))
    }
}
