//! Reads a sandbox's usage: the host's counters, and beside them what the guest says.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use jiff::Timestamp;
use mayfly_protocol::{Reply, Request};
use mayfly_types::{ByteCount, GuestUsage, Metrics, Status, Usage};

use crate::machine::Machine;
use crate::records::{self, Record};
use crate::service::Sandboxes;

/// A hung or hostile guest can delay its disposal by no more than this.
pub const GUEST_PATIENCE: Duration = Duration::from_secs(1);
const READ_AT_ONCE: usize = 32;

/// Totals since the sandbox was created.
pub type Reading = Metrics;

pub trait Merge {
    /// The later of each figure. One that could not be read is zero, and changes nothing.
    fn merge(self, other: Self) -> Self;
}

impl Merge for Reading {
    fn merge(self, other: Self) -> Self {
        let (a, b) = (self.usage, other.usage);
        let usage = Usage {
            cpu_ms: a.cpu_ms.max(b.cpu_ms),
            memory_mib_seconds: a.memory_mib_seconds.max(b.memory_mib_seconds),
            egress_bytes: a.egress_bytes.max(b.egress_bytes),
            ingress_bytes: a.ingress_bytes.max(b.ingress_bytes),
        };
        Self { usage, guest: self.guest.into_iter().chain(other.guest).max_by_key(|guest| guest.read_at) }
    }
}

/// Whatever cannot be read is named in `notes`.
pub async fn read_host(record: &Record, machine: &Machine, now: Timestamp, notes: &mut Vec<String>) -> Usage {
    let mut noted = |what, error| notes.push(format!("cannot read the {what}, so its last figure stands: {error:#}"));
    let cpu = machine.cgroup.cpu_time().map_err(|error| noted("CPU counter", error)).unwrap_or_default();
    let traffic = machine.slot.traffic().await.map_err(|error| noted("network counters", error)).unwrap_or_default();
    let traffic = traffic.since(record.traffic_before);
    let sandbox = &record.sandbox;
    // Time spent waiting for the create is not charged.
    let lived = u64::try_from(now.duration_since(sandbox.created_at).as_millis()).unwrap_or_default();
    let ran = sandbox.boot_ms.map_or(0, |boot| lived.saturating_sub(boot));
    Usage {
        cpu_ms: cpu.as_millis() as u64,
        memory_mib_seconds: (sandbox.shape.memory_mb.0 * ran).div_ceil(1000),
        egress_bytes: traffic.egress,
        ingress_bytes: traffic.ingress,
    }
}

pub async fn read_guest(machine: &Machine, now: Timestamp) -> Result<GuestUsage> {
    let Reply::Meters(meters) = machine.ask(&Request::Meters, GUEST_PATIENCE).await? else { bail!("a wrong reply") };
    Ok(GuestUsage {
        cpu_ms: meters.cpu_ms,
        peak_memory_bytes: ByteCount(meters.peak_memory_bytes),
        disk_used_bytes: ByteCount(meters.disk_used_bytes),
        oom_kills: meters.oom_kills,
        read_at: now,
    })
}

impl Sandboxes {
    pub(crate) async fn read_meters(&self, record: &Record, machine: &Machine) -> Reading {
        let guest = read_guest(machine, self.host.now()).await;
        let mut notes: Vec<_> = guest.as_ref().err().map(|error| format!("{error:#}")).into_iter().collect();
        let usage = read_host(record, machine, self.host.now(), &mut notes).await;
        if !notes.is_empty() {
            tracing::debug!(sandbox = %record.sandbox.id, ?notes, "a reading is incomplete");
        }
        Reading { usage, guest: guest.ok() }
    }

    /// Records every running sandbox's usage, in one commit.
    pub(crate) async fn meter_all(&self) -> Result<()> {
        let mut reads = Vec::new();
        for entry in self.entries().into_iter().filter(|entry| entry.status() == Status::Running) {
            if let Some(machine) = entry.machine() {
                let record = entry.record();
                reads.push(async move { (self.read_meters(&record, &machine).await, record.sandbox.id) });
            }
        }
        let readings: Vec<_> = futures_util::stream::iter(reads).buffer_unordered(READ_AT_ONCE).collect().await;
        if !readings.is_empty() {
            let add =
                |db: &_| readings.into_iter().try_for_each(|(reading, id)| records::add_reading(db, &id, reading));
            self.host.ledger.write("usage", add).await?;
        }
        Ok(())
    }
}
