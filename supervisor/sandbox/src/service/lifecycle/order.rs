//! An order: a sandbox that has been drafted and admitted, and what its machine is to start from.

use std::sync::Arc;
use std::time::Instant;

use mayfly_catalog::Environment;
use mayfly_chunks::Digest;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, CreateSandbox, OnIdle, Result, Sandbox, UseDatabase};

use crate::host::context::Host;
use crate::images::built_in::Template;
use crate::images::saved::Saved;
use crate::machine::recipe::Files;
use crate::model::admission::Ticket;
use crate::model::boot_files::BootFiles;
use crate::model::draft::{CallerDefaults, Draft, InheritedSettings};
use crate::service::lifecycle::databases::ProvidedDatabase;

/// What a new sandbox's machine is started from.
pub enum Start {
    /// The bake of a built-in template, which is made if there is none for the sandbox's shape.
    Bake(Arc<Template>),
    /// A snapshot, the source of a fork, or the bake of an organization's template.
    Saved(Saved),
    /// A cold boot.
    Boot { files: Box<Files>, digests: BootFiles<Digest> },
}

/// A create that has been admitted.
pub struct Order {
    pub caller: Caller,
    pub sandbox: Sandbox,
    pub environment: Environment,
    pub start: Start,
    pub ticket: Ticket,
    /// The sandbox's `boot_ms` counts from here.
    pub began: Instant,
    pub idempotency_key: IdempotencyKey,
    /// The database that the sandbox asks for, until it has been provided.
    pub wanted_database: Option<UseDatabase>,
    pub provided_database: Option<ProvidedDatabase>,
}

impl Order {
    /// Makes an order that has no idempotency key.
    pub fn new(caller: &Caller, draft: Draft, start: Start, ticket: Ticket, began: Instant) -> Self {
        Self {
            caller: caller.clone(),
            sandbox: draft.sandbox,
            environment: draft.environment,
            start,
            ticket,
            began,
            idempotency_key: IdempotencyKey::default(),
            wanted_database: draft.database,
            provided_database: None,
        }
    }
}

/// Drafts the sandbox that a valid request asks for. A persistent one is refused on a host that could not keep it.
pub fn draft(host: &Host, caller: &Caller, request: CreateSandbox, inherited: InheritedSettings) -> Result<Draft> {
    caller.check_new_owner(request.owner.as_deref())?;
    if request.on_idle()? == OnIdle::Hibernate {
        host.catalog.require_durable("hibernated sandboxes")?;
    }
    require_labels(host, &request)?;
    let mut draft = Draft::new(request, inherited, CallerDefaults::of(caller), host.now())?;
    draft.sandbox.host = host.fleet.as_ref().map(|fleet| fleet.host_name().to_owned());
    Ok(draft)
}

/// Refuses labels that a host which stands alone lacks. In a fleet, the control plane has chosen the host by them.
fn require_labels(host: &Host, request: &CreateSandbox) -> Result<()> {
    let own = host.config.host_labels()?;
    let lacking = request.host_labels.iter().find(|(name, value)| own.get(*name) != Some(value));
    match lacking.filter(|_| host.fleet.is_none()) {
        Some((name, value)) => Err(Code::Unsupported.with(format!("this host has no label {name}={value}"))),
        None => Ok(()),
    }
}
