//! Reads the meters of running sandboxes, and records their usage.

use std::sync::Arc;

use anyhow::anyhow;
use futures_util::StreamExt;
use mayfly_ledger::Connection;
use mayfly_types::{Result, SandboxId};
use mayfly_util::lock;

use crate::db::sandboxes;
use crate::host::context::Host;
use crate::instance::handle::SandboxHandle;
use crate::instance::published::Running;
use crate::instance::registry::Registry;
use crate::machine::Machine;
use crate::machine::meter::{read_guest, read_host};
use crate::model::accumulator::Reading;
use crate::model::record::Record;

const READS_AT_ONCE: usize = 32;

/// Takes readings of the sandboxes in a registry.
pub struct Meter {
    host: Arc<Host>,
    registry: Arc<Registry>,
}

struct SandboxReading {
    id: SandboxId,
    reading: Reading,
}

impl Meter {
    pub fn new(host: Arc<Host>, registry: Arc<Registry>) -> Self {
        Self { host, registry }
    }

    /// Reads the guest's figures and the host's counters, and adds them to the sandbox's samples.
    pub async fn read(&self, record: &Record, machine: &Machine) -> Reading {
        let sandbox = &record.sandbox;
        let guest = match record.paused {
            Some(_) => Err(anyhow!("it is paused")),
            None => read_guest(machine, self.host.now()).await,
        };

        let mut notes = Vec::new();
        if let Err(error) = &guest {
            notes.push(format!("{error:#}"));
        }
        let reading = read_host(record, machine, self.host.now(), &mut notes).await;
        if !notes.is_empty() {
            tracing::debug!(sandbox = %sandbox.id, ?notes, "a reading is incomplete");
        }

        let Ok(guest) = guest else { return reading };
        if let Some(handle) = self.registry.get(&sandbox.id) {
            lock(&handle.samples).add(sandbox.created_at, reading.usage.cpu_ms, guest);
        }
        Reading { guest: Some(guest), ..reading }
    }

    /// Records the usage of every sandbox that is running or paused, in one commit.
    pub async fn record_all(&self) -> Result<()> {
        let mut reads = Vec::new();
        for handle in self.registry.all() {
            if handle.is_awake()
                && let Some(running) = handle.running()
            {
                reads.push(self.read_sparingly(handle, running));
            }
        }
        let readings: Vec<_> = futures_util::stream::iter(reads).buffer_unordered(READS_AT_ONCE).collect().await;
        if readings.is_empty() {
            return Ok(());
        }

        let prices = self.host.config.clone();
        let now = self.host.now();
        let add = move |db: &Connection| {
            for SandboxReading { id, reading } in &readings {
                sandboxes::add_reading(db, id, reading, &prices, now)?;
            }
            Ok(())
        };
        Ok(self.host.ledger.write("usage", add).await?)
    }

    /// Reads a sandbox without waking its guest, if the host's counters show that the guest is idle.
    async fn read_sparingly(&self, handle: Arc<SandboxHandle>, Running { record, machine }: Running) -> SandboxReading {
        let now = self.host.now();
        let mut notes = Vec::new();
        let mut reading = read_host(&record, &machine, now, &mut notes).await;

        let is_idle = notes.is_empty() && lock(&handle.samples).repeat_if_idle(reading.usage.cpu_ms, now);
        if !is_idle {
            reading = self.read(&record, &machine).await;
        }
        SandboxReading { id: record.sandbox.id, reading }
    }
}
