//! What a fleet asks of one of its hosts: to describe its sandboxes, and to take them in and give them up.

use std::sync::Arc;

use mayfly_catalog::{Catalog, ChunkSource, Item, PortableItem, Standing, State};
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, KeyId, Mib, OrgId, Reason, Receipt, Result, Sandbox, SandboxId, Snapshots, Status};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::Instrument;

use crate::db::moves::{self, PortableSandbox};
use crate::db::{kept, receipts, sandboxes};
use crate::host::fleet::Fleet;
use crate::instance::disposal::Disposal;
use crate::instance::driver::{InitialState, StateDriver};
use crate::model::record::Ending;
use crate::model::redact::Redactor;
use crate::model::state_machine::{Event, RequestKind, StateMachine};
use crate::service::front::Sandboxes;

/// All that another host needs in order to take something in, apart from its files.
#[derive(Serialize, Deserialize)]
pub struct Portable {
    pub saved: PortableItem,
    /// This is set if `saved` is the state of a hibernated sandbox.
    pub sandbox: Option<PortableSandbox>,
}

/// A sandbox as the ledger has it.
pub struct Described {
    pub org: OrgId,
    pub sandbox: Sandbox,
    /// Before the sandbox's end, this has its usage and its resources so far.
    pub receipt: Option<Receipt>,
    pub has_ended: bool,
    /// Whether it could go to another host once it is hibernated.
    pub is_self_contained: bool,
    /// This is set while it is hibernated and self-contained.
    pub portable: Option<Portable>,
    /// What its saved state counts for in a quota.
    pub stored: Mib,
}

/// How much a host has, and how much of that is promised.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    pub processors: u64,
    pub memory_mb: Mib,
    pub promised_memory_mb: Mib,
    pub sandboxes: u64,
    /// The templates that have spare machines.
    pub warm: Vec<String>,
    /// Whether it loses its data at a reboot.
    pub is_volatile: bool,
    /// The largest volume that it is sure to have room for.
    pub volume_room_mb: Mib,
}

impl Sandboxes {
    pub fn fleet(&self) -> Option<&Arc<dyn Fleet>> {
        self.host.fleet.as_ref()
    }

    pub fn load(&self) -> Result<Load> {
        let room = self.capacity.room()?;
        let promised = self.capacity.promised();
        let mut warm: Vec<_> = self.pools.list().into_iter().map(|spare| spare.template).collect();
        warm.dedup();
        Ok(Load {
            processors: room.processors,
            memory_mb: room.memory,
            promised_memory_mb: promised.memory,
            sandboxes: promised.sandboxes,
            warm,
            is_volatile: self.host.config.volatile,
            volume_room_mb: self.host.catalog.room_for_volume()?,
        })
    }

    pub fn describe(&self, db: &Connection, id: &SandboxId) -> mayfly_ledger::Result<Option<Described>> {
        let Some(mut row) = sandboxes::find(db, id)? else { return Ok(None) };
        let has_ended = row.ending.is_some();
        let status = if row.confirmed_at.is_some() {
            Status::Destroyed
        } else if has_ended {
            Status::Draining
        } else {
            row.record.status()
        };
        let sandbox = Sandbox { status, ..row.record.sandbox.clone() };

        let is_self_contained = !has_ended && moves::is_self_contained(db, &sandbox)?;
        let state = Catalog::hibernated_state_of(db, id)?;
        let stored = state.as_ref().map_or(Mib(0), |item| item.held.whole_mib());
        let mut portable = None;
        if let Some(item) = state.filter(|_| is_self_contained) {
            let saved = self.host.catalog.portable(db, item)?;
            portable = Some(Portable { saved, sandbox: Some(moves::export(db, &self.host.vault, &row)?) });
        }

        let org = row.org.clone();
        row.ending.get_or_insert_with(|| Ending {
            at: self.host.now(),
            reason: Reason::ResourceLost,
            console_tail: String::new(),
            notes: Vec::new(),
            kept: Vec::new(),
        });
        let receipt = receipts::of(db, row)?;
        Ok(Some(Described { org, sandbox, receipt, has_ended, is_self_contained, portable, stored }))
    }

    pub fn has(&self, id: &SandboxId) -> bool {
        self.registry.get(id).is_some()
    }

    /// Takes in what another host had. Its files must be held meanwhile. `also` runs in the same commit.
    pub async fn take_in(
        &self,
        portable: Portable,
        standing: Standing,
        also: impl FnOnce(&Connection) -> mayfly_ledger::Result<()> + Send + 'static,
    ) -> Result<()> {
        let host = self.host.clone();
        let org = portable.saved.item.org.clone();
        let act = Act::by_supervisor(org.clone(), host.now());
        let insert = move |db: &Connection| {
            also(db)?;
            let item = portable.saved.item.id.clone();
            host.catalog.take_in(db, portable.saved, standing)?;
            let Some(sandbox) = portable.sandbox else {
                kept::start_bill(db, &item, act.at)?;
                return Ok(None);
            };
            let name = host.fleet.as_ref().map_or("", |fleet| fleet.host_name());
            let record = moves::import(db, &host.vault, &act.org, sandbox, name)?;
            act.record(db, "sandbox.moved", record.sandbox.id.as_str(), json!({"host": name}))?;
            Ok(Some(record))
        };
        let Some(record) = self.host.ledger.write("taken_in", insert).await? else { return Ok(()) };

        let now = self.host.now();
        let secrets = Vec::from_iter(self.host.environment_of(&record).await?.secrets);
        let mut state = StateMachine::of(&record.sandbox, now).adopted(record.status());
        state.apply(Event::Heartbeat, now);
        let span = tracing::info_span!("sandbox", sandbox = %record.sandbox.id);
        let redactor = Redactor::new(&secrets)?;
        let initial =
            InitialState { org, record, state, machine: None, ticket: None, redactor, disposal: Disposal::default() };
        let driver = StateDriver::register(self.creator.drivers.clone(), initial);
        self.tasks.spawn(driver.run().instrument(span));
        Ok(())
    }

    /// Takes in another host's frozen volume. `also` runs in each commit that gives the volume a state.
    pub async fn take_in_volume(
        &self,
        volume: Item,
        source: &dyn ChunkSource,
        also: impl Fn(&Connection, State) -> mayfly_ledger::Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        let host = self.host.clone();
        let id = volume.id.clone();
        let also_bill = move |db: &Connection, state| {
            if state == State::Ready {
                kept::start_bill(db, &id, host.now())?;
            }
            also(db, state)
        };
        self.host.catalog.receive_volume(volume, source, also_bill).await
    }

    /// Releases all that this host has of a sandbox which is no longer its own, and keeps no receipt.
    pub async fn give_up(&self, id: &SandboxId) -> Result<()> {
        if let Some(handle) = self.registry.get(id) {
            handle.end(Reason::ResourceLost, None).await;
        }
        let forgotten = id.clone();
        if !self.host.ledger.write_even_if_full("given_up", move |db| moves::forget(db, &forgotten)).await? {
            return Err(Code::Draining.with(format!("not all of sandbox {id} is gone from this host yet")));
        }
        Ok(())
    }

    /// Deletes a snapshot, a volume or a version of a template that is not this host's own, with its spares.
    pub async fn give_up_item(&self, item: Item) -> Result<()> {
        self.upkeep.give_up_spares_of(&item.org, &item.name).await;
        self.host.catalog.delete_foreign(item).await
    }

    /// Forgets what an item that has been given up has used here.
    pub async fn forget_usage(&self, id: String) -> Result<()> {
        Ok(self.host.ledger.write_even_if_full("given_up", move |db| moves::forget_usage(db, &id)).await?)
    }

    pub async fn freeze_volume(&self, id: &str) -> Result<()> {
        self.host.catalog.freeze_volume(id, moves::is_copied).await
    }

    /// Carries out a destroy that a control plane accepted while this host was unreachable.
    pub async fn destroy_as_ordered(&self, id: &SandboxId, actor: KeyId, snapshots: Snapshots) {
        if let Some(handle) = self.registry.get(id) {
            handle.end_with(Reason::Requested, Some(actor), snapshots).await;
        }
    }

    pub async fn hibernate_as_ordered(&self, id: &SandboxId) -> Result<()> {
        self.transition_as_ordered(id, RequestKind::Hibernate).await
    }

    pub async fn wake_as_ordered(&self, id: &SandboxId) -> Result<()> {
        self.transition_as_ordered(id, RequestKind::Run).await
    }

    async fn transition_as_ordered(&self, id: &SandboxId, kind: RequestKind) -> Result<()> {
        match self.registry.get(id).filter(|handle| handle.reason().is_none()) {
            Some(handle) => handle.transition(kind, None, false).await,
            None => Ok(()),
        }
    }
}
