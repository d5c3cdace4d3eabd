//! Reads a sandbox's usage: the host's counters, and beside them what the guest says.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use jiff::Timestamp;
use mayfly_ledger::{Connection, set_setting, setting};
use mayfly_protocol::{Reply, Request};
use mayfly_types::{ByteCount, Error, GuestUsage, OrgId, Status, Usage};
use mayfly_util::lock;

use crate::machine::plan::{self, Machine};
use crate::host::paths;
use crate::db::sandboxes::{self, Record};
use crate::service::front::Sandboxes;
use crate::model::accumulator::{Reading, Tally};
use crate::db::usage::{self, Spender};

/// A hung or hostile guest can delay its disposal by no more than this.
pub const GUEST_TIMEOUT: Duration = Duration::from_secs(1);
const READ_AT_ONCE: usize = 32;
const STORE_SETTING: &str = "store_tally";

/// Whatever cannot be read is named in `notes`.
pub async fn read_host(record: &Record, machine: &Machine, now: Timestamp, notes: &mut Vec<String>) -> Reading {
    let mut noted = |what, error| notes.push(format!("cannot read the {what}, so its last figure stands: {error:#}"));
    let cpu = machine.enclosure.cpu_time().await.map_err(|error| noted("CPU counter", error)).unwrap_or_default();
    let traffic = machine.slot.traffic().await.map_err(|error| noted("network counters", error)).unwrap_or_default();
    let traffic = traffic.since(record.traffic_before);
    let copies = record.sandbox.volumes.iter().enumerate().filter(|(_, mount)| mount.copy && !mount.read_only);
    let files = copies
        .map(|(index, _)| machine::volume_copy(&machine.directory, index))
        .chain([machine.directory.join(paths::DISK)]);
    let disk: std::io::Result<u64> = files.map(|file| Ok(std::fs::metadata(file)?.blocks() * 512)).sum();
    let disk = disk.map_err(|error| noted("disk's size", error.into())).ok();
    let sandbox = &record.sandbox;
    // Time spent waiting for the create is not charged.
    let created = sandbox.boot_ms.map_or(now, |boot| sandbox.created_at + Duration::from_millis(boot));
    let (since, before) = record.woken.unwrap_or((created, Usage::default()));
    let ran = u64::try_from(now.duration_since(since).as_millis()).unwrap_or_default();
    let usage = Usage {
        cpu_ms: (cpu.as_millis() as u64).saturating_sub(record.cpu_ms_before),
        memory_mib_seconds: (sandbox.shape.memory_mb.0 * ran).div_ceil(1000),
        egress_bytes: traffic.egress,
        ingress_bytes: traffic.ingress,
        ..Usage::default()
    };
    Reading { usage: before + usage, guest: None, stored: disk.map(|disk| (ByteCount(disk), now)) }
}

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

impl Sandboxes {
    pub(crate) async fn read_meters(&self, record: &Record, machine: &Machine) -> Reading {
        let guest = match record.paused {
            Some(_) => Err(anyhow::anyhow!("it is paused")),
            None => read_guest(machine, self.host.now()).await,
        };
        let mut notes: Vec<_> = guest.as_ref().err().map(|error| format!("{error:#}")).into_iter().collect();
        let reading = read_host(record, machine, self.host.now(), &mut notes).await;
        if !notes.is_empty() {
            tracing::debug!(sandbox = %record.sandbox.id, ?notes, "a reading is incomplete");
        }
        if let (Ok(guest), Some(entry)) = (&guest, self.entry(record.sandbox.id.as_str())) {
            lock(&entry.samples).add(record.sandbox.created_at, reading.usage.cpu_ms, *guest);
        }
        Reading { guest: guest.ok(), ..reading }
    }

    /// Records every running sandbox's usage, in one commit.
    pub(crate) async fn meter_all(&self) -> Result<()> {
        let mut reads = Vec::new();
        for entry in
            self.entries().into_iter().filter(|entry| matches!(entry.status(), Status::Running | Status::Paused))
        {
            if let Some((record, machine)) = entry.running() {
                reads.push(async move {
                    let now = self.host.now();
                    let mut notes = Vec::new();
                    let reading = read_host(&record, &machine, now, &mut notes).await;
                    let is_idle = notes.is_empty() && lock(&entry.samples).repeat_if_idle(reading.usage.cpu_ms, now);
                    (if is_idle { reading } else { self.read_meters(&record, &machine).await }, record.sandbox.id)
                });
            }
        }
        let readings: Vec<_> = futures_util::stream::iter(reads).buffer_unordered(READ_AT_ONCE).collect().await;
        if !readings.is_empty() {
            let prices = self.host.config.clone();
            let now = self.host.now();
            let add = move |db: &_| {
                readings.iter().try_for_each(|(reading, id)| records::add_reading(db, id, reading, &prices, now))
            };
            self.host.ledger.write("usage", add).await?;
        }
        Ok(())
    }

    /// Bills the templates and bakes to the host's own organization.
    pub(crate) async fn meter_store(&self) -> Result<()> {
        let bytes = ByteCount(self.bakes.durable().await?.iter().map(|kept| kept.size_bytes.0).sum());
        let prices = self.host.config.clone();
        let now = self.host.now();
        let add = move |db: &Connection| {
            let known = setting(db, STORE_SETTING)?.map(|text| serde_json::from_str::<Tally>(&text));
            let mut tally = known.transpose().map_err(Error::internal)?.unwrap_or_default();
            let added = tally.advance(&Reading { stored: Some((bytes, now)), ..Reading::default() }, &prices);
            usage::add(db, Spender { org: &OrgId::system(), subject: "store", key: None }, now, added)?;
            set_setting(db, STORE_SETTING, &serde_json::json!(tally).to_string())
        };
        Ok(self.host.ledger.write("usage", add).await?)
    }
}
