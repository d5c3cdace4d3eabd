//! Reads a machine's usage: the host's counters, which are billed, and the guest's own figures, which add detail.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use mayfly_protocol::{Reply, Request};
use mayfly_types::{ByteCount, GuestUsage, Mount, Usage};
use mayfly_util::allocated_bytes;

use crate::host::paths;
use crate::machine::running::Machine;
use crate::model::accumulator::{DiskReading, Reading};
use crate::model::record::{Record, Woken};

/// A hung or hostile guest can delay its disposal by no more than this.
pub const GUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Reads a sandbox's totals from the host's counters. Whatever cannot be read is named in `notes`.
pub async fn read_host(record: &Record, machine: &Machine, now: Timestamp, notes: &mut Vec<String>) -> Reading {
    let cpu = or_note(machine.enclosure.cpu_time().await, "CPU counter", notes).unwrap_or_default();
    let traffic = or_note(machine.slot.traffic().await, "network counters", notes).unwrap_or_default();
    let traffic = traffic.since(record.machine.traffic_before);
    let disk = or_note(disk_usage(&machine.directory, &record.sandbox.volumes), "disk's size", notes);

    let start = counting_from(record, now);
    let ran_ms = u64::try_from(now.duration_since(start.at).as_millis()).unwrap_or_default();
    let usage = Usage {
        cpu_ms: (cpu.as_millis() as u64).saturating_sub(record.machine.cpu_ms_before),
        memory_mib_seconds: (record.sandbox.shape.memory_mb.0 * ran_ms).div_ceil(1000),
        egress_bytes: traffic.egress,
        ingress_bytes: traffic.ingress,
        ..Usage::default()
    };
    Reading { usage: start.usage + usage, guest: None, stored: disk.map(|bytes| DiskReading { bytes, at: now }) }
}

/// Asks the guest for its own figures.
pub async fn read_guest(machine: &Machine, now: Timestamp) -> Result<GuestUsage> {
    let Reply::Meters(meters) = machine.ask(&Request::Meters, GUEST_TIMEOUT).await? else { bail!("a wrong reply") };
    Ok(GuestUsage {
        cpu_ms: meters.cpu_ms,
        peak_memory_bytes: ByteCount(meters.peak_memory_bytes),
        disk_used_bytes: ByteCount(meters.disk_used_bytes),
        oom_kills: meters.oom_kills,
        memory_used_bytes: ByteCount(meters.memory_used_bytes),
        memory_cached_bytes: ByteCount(meters.memory_cached_bytes),
        read_at: now,
    })
}

fn or_note<T>(figure: Result<T>, what: &str, notes: &mut Vec<String>) -> Option<T> {
    match figure {
        Ok(figure) => Some(figure),
        Err(error) => {
            notes.push(format!("cannot read the {what}, so its last figure stands: {error:#}"));
            None
        }
    }
}

/// Gives the time from which a sandbox's present machine is charged, and what the sandbox had used by then.
fn counting_from(record: &Record, now: Timestamp) -> Woken {
    if let Some(woken) = record.woken {
        return woken;
    }
    // Time spent waiting for the create is not charged.
    let at = match record.sandbox.boot_ms {
        Some(boot_ms) => record.sandbox.created_at + Duration::from_millis(boot_ms),
        None => now,
    };
    Woken { at, usage: Usage::default() }
}

/// Measures what a machine's disk and its writable copies of volumes take on the host.
fn disk_usage(directory: &Path, volumes: &[Mount]) -> Result<ByteCount> {
    let mut bytes = 0;
    for (index, mount) in volumes.iter().enumerate() {
        if mount.copy && !mount.read_only {
            bytes += allocated_bytes(&std::fs::metadata(paths::volume_copy(directory, index))?);
        }
    }
    bytes += allocated_bytes(&std::fs::metadata(directory.join(paths::DISK))?);
    Ok(ByteCount(bytes))
}
