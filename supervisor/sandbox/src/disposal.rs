//! The one way out, whatever the reason: read, commit, then release.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use mayfly_ledger::{failpoint, lock};
use mayfly_types::{Reason, Result};

use crate::entry::Entry;
use crate::host::Host;
use crate::machine::Machine;
use crate::meter::{self, Reading};
use crate::records::{self, Ending};

const CONSOLE_TAIL_BYTES: usize = 2048;
/// For each question to a VMM that is about to be killed anyway.
const VMM_PATIENCE: Duration = Duration::from_secs(2);

/// How far a sandbox's disposal has come. Each attempt goes on from there.
#[derive(Default)]
pub struct Disposal {
    pub notes: Vec<String>,
    /// What is known without asking the machine.
    pub reading: Reading,
    ended: Option<(Ending, Timestamp)>,
    pub committed: bool,
}

impl Disposal {
    /// Tells whether everything is confirmed gone.
    pub async fn attempt(&mut self, host: &Host, entry: &Entry, reason: Reason) -> Result<bool> {
        if !self.committed {
            let (ending, at) = match &self.ended {
                Some(ended) => ended.clone(),
                None => {
                    if let Some(machine) = entry.machine() {
                        self.read_last(host, entry, &machine, reason).await;
                    }
                    lock(&entry.published).machine = None;
                    let console_tail = entry.console.lock().await.tail(CONSOLE_TAIL_BYTES);
                    self.ended.insert((Ending { reason, console_tail, notes: self.notes.clone() }, host.now())).clone()
                }
            };
            let (id, reading) = (entry.id.clone(), self.reading.clone());
            let end =
                move |db: &_| records::add_reading(db, &id, reading).and_then(|()| records::end(db, &id, &ending, at));
            host.ledger.write("ending", end).await?;
            self.committed = true;
        }
        let id = entry.id.clone();
        let confirm = move |db: &_, at| records::confirm(db, &id, at);
        Ok(host.kinds.release_all(&host.ledger, entry.id.as_str(), || host.now(), confirm).await?)
    }

    /// Nothing here can stop the disposal: what fails becomes a note on the receipt.
    async fn read_last(&mut self, host: &Host, entry: &Entry, machine: &Machine, reason: Reason) {
        let record = entry.record();
        let vmm_is_alive = reason != Reason::VmmDied;
        let has_stopped = matches!(reason, Reason::GuestPanicked | Reason::GuestPoweredOff | Reason::GuestRebooted);
        if vmm_is_alive && !has_stopped {
            if record.sandbox.boot_ms.is_some() {
                self.reading.guest =
                    self.try_to("take the guest's last figures", meter::read_guest(machine, host.now())).await;
            }
            let pause = async {
                failpoint::step("pause").await?;
                machine.vm.pause().await
            };
            self.try_to("stop the guest's processors", pause).await;
        }
        failpoint::passed("paused");
        self.reading.usage = meter::read_host(&record, machine, host.now(), &mut self.notes).await;
        if vmm_is_alive {
            self.try_to("read the console", async { entry.console.lock().await.refresh(machine).await }).await;
        }
    }

    async fn try_to<T>(&mut self, what: &str, work: impl Future<Output = anyhow::Result<T>>) -> Option<T> {
        match tokio::time::timeout(VMM_PATIENCE, work).await.context("no answer came").and_then(|result| result) {
            Ok(value) => Some(value),
            Err(error) => {
                self.notes.push(format!("cannot {what}: {:.500}", format!("{error:#}")));
                None
            }
        }
    }
}
