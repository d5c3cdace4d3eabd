//! The one way out, whatever the reason: read, commit, then release.

use std::time::Duration;

use anyhow::Context;
use mayfly_catalog::Catalog;
use mayfly_ledger::resource::Left;
use mayfly_tenancy::IdempotencyKey;
use mayfly_tenancy::events::Act;
use mayfly_types::{KeyId, Mount, Reason, Result, Snapshots};
use mayfly_util::{failpoint, lock};
use serde_json::json;

use crate::instance::handle::Entry;
use crate::host::context::Host;
use crate::machine::plan::Machine;
use crate::db::sandboxes::{self, Ending};
use crate::model::accumulator::Reading;
use crate::model::trace::Trace;
use crate::upkeep::kept;
use crate::machine::meter;

const UNFLUSHED: &str = "its volumes were not flushed, so they may lack what it had not synced";
const CONSOLE_TAIL_BYTES: usize = 2048;
/// For each question to a VMM that is about to be killed anyway.
const VMM_TIMEOUT: Duration = Duration::from_secs(2);

/// How far a sandbox's disposal has come. Each attempt goes on from there.
#[derive(Default)]
pub struct Disposal {
    pub notes: Vec<String>,
    /// What is known without asking the machine.
    pub reading: Reading,
    /// The key that ended it.
    pub actor: Option<KeyId>,
    pub snapshots: Snapshots,
    pub committed: bool,
    /// Of the last attempt.
    pub trace: Trace,
}

fn writes_volumes(mounts: &[Mount]) -> bool {
    mounts.iter().any(|mount| !mount.copy && !mount.read_only)
}

impl Disposal {
    pub async fn attempt(&mut self, host: &Host, entry: &Entry, reason: Reason) -> Result<Left> {
        self.trace = Trace::default();
        if !self.committed {
            let known = lock(&entry.published).ending.clone();
            let (mut ending, at) = match known {
                Some(known) => known,
                None => self.stop(host, entry, reason).await,
            };
            let id = entry.id.clone();
            let reading = self.reading.clone();
            let prices = host.config.clone();
            let act = Act { org: entry.org.clone(), actor: self.actor.clone(), at };
            let void_reply = entry.record().reply.filter(|_| reason == Reason::CreateInterrupted);
            let snapshots = self.snapshots;
            let end = move |db: &_| {
                let asleep = Catalog::sleep_of(db, &id)?;
                let taken = Catalog::snapshots_of(db, &act.org, &id)?;
                asleep.iter().chain(&taken).try_for_each(|item| kept::bill(db, item, &prices, at))?;
                if asleep
                    .and_then(|item| item.contents)
                    .is_some_and(|saved| !saved.synced && writes_volumes(&saved.mounts()))
                {
                    ending.notes.push(UNFLUSHED.into());
                }
                ending.kept = Catalog::outlive(db, &act, &id, snapshots)?;
                void_reply.iter().try_for_each(|name| IdempotencyKey::forget(db, name))?;
                records::add_reading(db, &id, &reading, &prices, at)?;
                records::end(db, &id, &ending, at)?;
                act.record(db, "sandbox.ended", id.as_str(), json!({"reason": reason}))
            };
            host.ledger.write_even_if_full("ending", end).await?;
            self.committed = true;
            self.trace.lap("record");
        }
        let id = entry.id.clone();
        let org = entry.org.clone();
        let confirm = move |db: &_, at| {
            records::confirm(db, &id, at)?;
            Act::by_supervisor(org.clone(), at).record(db, "sandbox.destroyed", id.as_str(), json!({"reason": reason}))
        };
        let left = host.kinds.release_all(&host.ledger, entry.id.as_str(), || host.now(), confirm).await?;
        self.trace.lap("release");
        Ok(left)
    }

    async fn stop(&mut self, host: &Host, entry: &Entry, reason: Reason) -> (Ending, jiff::Timestamp) {
        let record = entry.record();
        let mut is_flushed = false;
        if let Some(machine) = entry.machine() {
            is_flushed = self.read_last(host, entry, &machine, reason).await;
        }
        if record.origin.is_some() && writes_volumes(&record.sandbox.volumes) && !record.paused.unwrap_or(is_flushed) {
            self.notes.push(UNFLUSHED.into());
        }
        let console_tail = entry.console.lock().await.tail(CONSOLE_TAIL_BYTES);
        let mut published = lock(&entry.published);
        published.machine = None;
        published
            .ending
            .insert((Ending { reason, console_tail, notes: self.notes.clone(), kept: Vec::new() }, host.now()))
            .clone()
    }

    /// Nothing here can stop the disposal: what fails becomes a note on the receipt. Tells whether it flushed volumes.
    async fn read_last(&mut self, host: &Host, entry: &Entry, machine: &Machine, reason: Reason) -> bool {
        let record = entry.record();
        let mut is_flushed = false;
        let vmm_is_alive = reason != Reason::VmmDied;
        let has_stopped = matches!(reason, Reason::GuestPanicked | Reason::GuestPoweredOff | Reason::GuestRebooted);

        if vmm_is_alive && !has_stopped {
            if record.sandbox.boot_ms.is_some() && record.paused.is_none() {
                self.reading.guest =
                    self.try_to("take the guest's last figures", meter::read_guest(machine, host.now())).await;
                is_flushed = writes_volumes(&record.sandbox.volumes) && machine.flush_if_it_can().await;
            }
            self.trace.lap("guest");
            let pause = async {
                failpoint::step("pause").await?;
                machine.vm.pause().await
            };
            self.try_to("stop the guest's processors", pause).await;
        }
        self.trace.lap("stop");
        failpoint::passed("paused");
        self.reading = Reading {
            guest: self.reading.guest,
            ..meter::read_host(&record, machine, host.now(), &mut self.notes).await
        };
        if vmm_is_alive {
            self.try_to("read the console", async { entry.console.lock().await.refresh(machine, true).await }).await;
        }
        self.trace.lap("read");
        is_flushed
    }

    async fn try_to<T>(&mut self, what: &str, work: impl Future<Output = anyhow::Result<T>>) -> Option<T> {
        match tokio::time::timeout(VMM_TIMEOUT, work).await.context("no answer came").and_then(|result| result) {
            Ok(value) => Some(value),
            Err(error) => {
                self.notes.push(format!("cannot {what}: {:.500}", format!("{error:#}")));
                None
            }
        }
    }
}
