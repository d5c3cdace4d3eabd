//! The two writes of a create. A new machine is made between them, while a create that claims a spare commits both
//! at once.

use std::time::Instant;

use jiff::Timestamp;
use mayfly_catalog::{Catalog, Environment};
use mayfly_ledger::resource::{self, Resource};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::OrgId;
use serde_json::json;

use crate::db::{sandboxes, secrets, spending};
use crate::host::context::Host;
use crate::images::library::Images;
use crate::images::saved::References;
use crate::machine::plan::Plan;
use crate::model::record::{MachineRecord, Record};
use crate::service::lifecycle::order::{Order, Start};

/// Describes a planned machine for its sandbox's record.
pub fn machine_record(host: &Host, plan: &Plan) -> MachineRecord {
    MachineRecord {
        id: plan.id.clone(),
        traffic_before: plan.traffic_before,
        cpu_ms_before: 0,
        host_boot_id: host.boot_id.clone(),
    }
}

/// Gives the record of an ordered sandbox, as it is before its machine has started.
pub fn new_record(host: &Host, order: &Order, plan: &Plan) -> Record {
    Record::new(order.sandbox.clone(), order.caller.key.id.clone(), machine_record(host, plan))
}

/// The write that puts a sandbox, and all that it will have, on record.
pub struct Insertion {
    act: Act,
    caller: Caller,
    vault: Vault,
    environment: Environment,
    resources: Vec<Resource>,
    /// This is set for a machine from a saved guest.
    references: Option<References>,
}

impl Insertion {
    pub fn new(host: &Host, images: &Images, order: &Order, plan: &Plan) -> Self {
        let references = match &order.start {
            Start::Saved(saved) => Some(images.references_for(saved)),
            Start::Bake(_) | Start::Boot { .. } => None,
        };
        let mut resources = plan.resources();
        resources.extend(order.provided_database.iter().flat_map(|provided| provided.resources.clone()));
        Self {
            act: Act::by(&order.caller, order.sandbox.created_at),
            caller: order.caller.clone(),
            vault: host.vault.clone(),
            environment: order.environment.clone(),
            resources,
            references,
        }
    }

    /// Gives the record as it has been stored.
    pub fn write(self, db: &Connection, mut record: Record) -> Result<Record> {
        let act = &self.act;
        let id = record.sandbox.id.clone();

        Catalog::attach(db, act, &self.caller, &id, &mut record.sandbox.volumes)?;
        secrets::seal(db, &self.vault, &mut record, &self.environment)?;
        sandboxes::insert(db, &act.org, &record)?;
        spending::open(db, act, &record.sandbox)?;
        if let Some(references) = &self.references {
            references.add(db, &act.org, &id, &record.machine.id)?;
        }
        resource::record(db, &act.org, id.as_str(), &self.resources)?;

        let sandbox = &record.sandbox;
        if let Some(snapshot) = &sandbox.from_snapshot {
            Catalog::touch(db, snapshot, act.at)?;
        }
        if let Some(digest) = &sandbox.template_digest {
            Catalog::touch_template(db, &act.org, &format!("{}@{digest}", sandbox.template), act.at)?;
        }

        let detail = json!({
            "name": sandbox.name, "owner": sandbox.owner, "template": sandbox.template,
            "shape": sandbox.shape,
            "network": sandbox.network,
            "volumes": sandbox.volumes,
            "from_snapshot": sandbox.from_snapshot,
            "forked_from": sandbox.forked_from,
            "models": sandbox.models,
            "database": sandbox.database.as_ref().map(|database| &database.id),
            "max_cost_micros": sandbox.max_cost_micros,
        });
        act.record(db, "sandbox.created", id.as_str(), detail)?;
        Ok(record)
    }
}

/// The write that records a sandbox as running, after which its create is answered.
pub struct Completion {
    org: OrgId,
    boot_ms: u64,
    at: Timestamp,
    idempotency_key: IdempotencyKey,
}

impl Completion {
    /// Stops the clock of a create that `began` then.
    pub fn now(host: &Host, org: &OrgId, began: Instant, idempotency_key: IdempotencyKey) -> Self {
        Self { org: org.clone(), boot_ms: began.elapsed().as_millis() as u64, at: host.now(), idempotency_key }
    }

    /// Gives the record as it has been stored.
    pub fn write(self, db: &Connection, mut record: Record) -> Result<Record> {
        record.sandbox.boot_ms = Some(self.boot_ms);
        record.reply = self.idempotency_key.name();

        sandboxes::update(db, &record)?;
        sandboxes::set_idle_since(db, &record.sandbox.id, Some(self.at))?;
        Catalog::mounted(db, &self.org, &record.sandbox.volumes)?;
        self.idempotency_key.remember(db, &record.sandbox)?;
        Ok(record)
    }
}
