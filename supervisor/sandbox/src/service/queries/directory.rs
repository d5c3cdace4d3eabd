//! Finds the sandboxes that a caller may see.

use std::sync::Arc;

use mayfly_ledger::Connection;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Reference, Result, Sandbox, SandboxFilter, SandboxId, Status, complete_id, limits};

use crate::db::sandboxes::{self, SandboxRow};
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
        self.registry.get(id).filter(|handle| handle.is_visible_to(caller))
    }

    /// Gives the id that a name or the start of an id stands for, or the text itself if the caller knows of no such sandbox.
    ///
    /// A name that no living sandbox has stands for the last that had it, which may have a receipt.
    pub async fn resolve(&self, caller: &Caller, text: &str) -> Result<SandboxId> {
        let reference = Reference::of_sandbox(text);
        if reference == Reference::Id {
            return Ok(text.to_owned().into());
        }
        let org = caller.org.id.clone();
        let wanted = text.to_owned();
        let find = move |db: &Connection| match reference {
            Reference::Name => sandboxes::last_named(db, &org, &wanted).map(Vec::from_iter),
            _ => sandboxes::with_prefix(db, &org, &wanted),
        };
        let mut rows = self.host.ledger.read(find).await?;
        rows.retain(|row| is_visible(caller, &row.org, &row.record.sandbox));
        let mut ids = rows.into_iter().map(|row| row.record.sandbox.id.to_string());
        match reference {
            Reference::Name => Ok(ids.next().unwrap_or(text.into()).into()),
            _ => Ok(complete_id(text, ids)?.into()),
        }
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
        let owner = handle.with_record(|record| record.sandbox.owner.clone());
        mayfly_tenancy::client::note_entry(caller, id, &owner);
        Ok(handle)
    }

    /// Reads a sandbox's row from the ledger, whether or not the sandbox has ended.
    pub async fn row(&self, caller: &Caller, id: &SandboxId) -> Result<SandboxRow> {
        let row = self.host.sandbox_row(id).await?;
        row.filter(|row| is_visible(caller, &row.org, &row.record.sandbox)).ok_or_else(|| no_such_sandbox(id))
    }

    /// Gives one page of the caller's sandboxes, in the order of creation.
    pub async fn list(&self, caller: &Caller, filter: SandboxFilter) -> Result<Vec<Sandbox>> {
        let metadata = MetadataFilter::parse(&filter.metadata)?;
        let limit = limits::page(filter.limit)?;
        let after = match filter.after {
            Some(id) => Some(self.row(caller, &self.resolve(caller, &id).await?).await?.record.sandbox),
            None => None,
        };
        let listing = Listing { status: filter.status, metadata, after, limit };

        let mut handles = self.registry.all();
        handles.retain(|handle| handle.is_visible_to(caller));
        Ok(listing.select(handles.iter().map(|handle| handle.view()).collect()))
    }
}
