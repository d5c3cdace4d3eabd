//! The JSON that the ledger holds for sandboxes and their usage.
//!
//! Released versions read and write these bytes, so a field is never renamed, reordered or removed, and a new one
//! needs a default. The conversions name every field, so a field that is added to an API type does not compile until
//! it is given a place here.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_chunks::Digest;
use mayfly_ledger::vault::Sealed;
use mayfly_net::Traffic;
use mayfly_types::platform::Software;
use mayfly_types::{
    Accelerator, BootMode, ByteCount, Grant, GuestUsage, Kept, KeyId, Lease, MachineId, Metrics, Micros, Mount,
    NetworkPolicy, Reason, RunAs, Sandbox, SandboxDatabase, SandboxId, Shape, Source, Stall, Status, Usage, Visibility,
};
use mayfly_util::convert::{each, one, optional};
use mayfly_util::convert_fields;
use serde::{Deserialize, Serialize};

use crate::model::accumulator::UsageAccumulator;
use crate::model::record::{Ending, MachineRecord, Origin, Paused, Record, Woken};

/// The column `sandboxes.record`.
#[derive(Serialize, Deserialize)]
pub struct StoredRecord {
    sandbox: StoredSandbox,
    key: KeyId,
    machine: MachineId,
    traffic_before: Traffic,
    #[serde(default)]
    cpu_ms_before: u64,
    host_boot_id: String,
    secrets: Option<Sealed>,
    reply: Option<String>,
    variables: Option<Sealed>,
    origin: Option<StoredOrigin>,
    /// While the sandbox is paused, this says whether its guest had flushed.
    paused: Option<bool>,
    /// When the sandbox last woke, and what it had used by then.
    woken: Option<(Timestamp, StoredUsage)>,
    #[serde(default)]
    console_tail: String,
}

impl From<Record> for StoredRecord {
    fn from(record: Record) -> Self {
        let Record { sandbox, key, machine, secrets, variables, reply, origin, paused, woken, console_tail } = record;
        let MachineRecord { id, traffic_before, cpu_ms_before, host_boot_id } = machine;
        Self {
            sandbox: sandbox.into(),
            key,
            machine: id,
            traffic_before,
            cpu_ms_before,
            host_boot_id,
            secrets,
            reply,
            variables,
            origin: optional(origin),
            paused: paused.map(|Paused { is_flushed }| is_flushed),
            woken: woken.map(|Woken { at, usage }| (at, usage.into())),
            console_tail,
        }
    }
}

impl From<StoredRecord> for Record {
    fn from(stored: StoredRecord) -> Self {
        Self {
            sandbox: stored.sandbox.into(),
            key: stored.key,
            machine: MachineRecord {
                id: stored.machine,
                traffic_before: stored.traffic_before,
                cpu_ms_before: stored.cpu_ms_before,
                host_boot_id: stored.host_boot_id,
            },
            secrets: stored.secrets,
            variables: stored.variables,
            reply: stored.reply,
            origin: optional(stored.origin),
            paused: stored.paused.map(|is_flushed| Paused { is_flushed }),
            woken: stored.woken.map(|(at, usage)| Woken { at, usage: usage.into() }),
            console_tail: stored.console_tail,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct StoredSandbox {
    id: SandboxId,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    template: String,
    #[serde(flatten)]
    shape: Shape,
    status: Status,
    created_at: Timestamp,
    metadata: BTreeMap<String, String>,
    boot_ms: Option<u64>,
    boot_mode: Option<BootMode>,
    ttl_seconds: u64,
    expires_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    heartbeat_seconds: Option<u64>,
    network: NetworkPolicy,
    #[serde(default)]
    persistent: bool,
    #[serde(default)]
    owner: String,
    keep_hibernated_seconds: Option<u64>,
    #[serde(default)]
    volumes: Vec<Mount>,
    #[serde(default)]
    previews: Visibility,
    from_snapshot: Option<String>,
    forked_from: Option<SandboxId>,
    tree_id: Option<String>,
    template_digest: Option<String>,
    #[serde(flatten)]
    run_as: RunAs,
    source: Option<StoredSource>,
    purpose: Option<String>,
    #[serde(default)]
    connections: Vec<StoredGrant>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_connection_calls: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    preview_host: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    models: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_cost_micros: Option<Micros>,
    #[serde(default)]
    in_memory: bool,
    lease: Option<Lease>,
    #[serde(default)]
    wakes_cold: bool,
    /// A stall is never stored: the next supervisor finds it out from the VMM.
    #[serde(skip)]
    stall: Option<Stall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    database: Option<StoredDatabase>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    host_labels: BTreeMap<String, String>,
    /// Only a control plane knows this.
    #[serde(skip)]
    survives_host_loss: Option<bool>,
}

convert_fields!(Sandbox <=> StoredSandbox {
    id, name, template, shape, status, created_at, metadata, boot_ms, boot_mode, ttl_seconds, expires_at, network,
    persistent, owner, keep_hibernated_seconds, volumes, previews, from_snapshot, forked_from, tree_id,
    template_digest, run_as, source: optional, purpose, connections: each, in_memory, lease, wakes_cold, stall,
    max_connection_calls, preview_host, models, max_cost_micros, heartbeat_seconds, database: optional,
    host, host_labels, survives_host_loss,
});

#[derive(Serialize, Deserialize)]
struct StoredDatabase {
    id: String,
    branch: bool,
    url: String,
}

convert_fields!(SandboxDatabase <=> StoredDatabase { id, branch, url });

#[derive(Serialize, Deserialize)]
struct StoredSource {
    repository: Option<String>,
    url: String,
    commit: String,
    branch: Option<String>,
    pull_request: Option<u64>,
    trusted: bool,
}

convert_fields!(Source <=> StoredSource { repository, url, commit, branch, pull_request, trusted });

/// An unknown field may be a restriction that a later version added, so it is refused rather than dropped.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredGrant {
    name: String,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
    tools: Option<Vec<String>>,
}

convert_fields!(Grant <=> StoredGrant { name, methods, paths, tools });

#[derive(Serialize, Deserialize)]
struct StoredOrigin {
    /// The root, the kernel and the initramfs.
    boot: [Digest; 3],
    is_stored: bool,
    memory: Option<Digest>,
    software: Software,
    accelerator: Accelerator,
}

impl From<Origin> for StoredOrigin {
    fn from(Origin { boot, is_stored, memory, software, accelerator }: Origin) -> Self {
        Self { boot: boot.into_array(), is_stored, memory, software, accelerator }
    }
}

convert_fields!(StoredOrigin => Origin { boot: one, is_stored, memory, software, accelerator });

/// The column `sandboxes.ending`. The time of the ending has a column of its own.
#[derive(Serialize, Deserialize)]
pub struct StoredEnding {
    reason: Reason,
    console_tail: String,
    notes: Vec<String>,
    #[serde(default)]
    kept: Vec<StoredKept>,
}

impl From<Ending> for StoredEnding {
    fn from(Ending { at: _, reason, console_tail, notes, kept }: Ending) -> Self {
        Self { reason, console_tail, notes, kept: each(kept) }
    }
}

impl StoredEnding {
    pub fn into_ending(self, at: Timestamp) -> Ending {
        Ending { at, reason: self.reason, console_tail: self.console_tail, notes: self.notes, kept: each(self.kept) }
    }
}

#[derive(Serialize, Deserialize)]
struct StoredKept {
    kind: String,
    name: String,
    expires_at: Option<Timestamp>,
}

convert_fields!(Kept <=> StoredKept { kind, name, expires_at });

/// The columns `sandboxes.tally` and `kept_tallies.tally`, and the setting `store_tally`.
#[derive(Serialize, Deserialize)]
pub struct StoredAccumulator {
    metrics: StoredMetrics,
    stored_at: Option<Timestamp>,
    storage_carry: u64,
    cost_carry: u64,
}

convert_fields!(UsageAccumulator <=> StoredAccumulator { metrics: one, stored_at, storage_carry, cost_carry });

#[derive(Serialize, Deserialize)]
struct StoredMetrics {
    #[serde(flatten)]
    usage: StoredUsage,
    guest: Option<StoredGuestUsage>,
}

convert_fields!(Metrics <=> StoredMetrics { usage: one, guest: optional });

#[derive(Serialize, Deserialize)]
struct StoredUsage {
    cpu_ms: u64,
    memory_mib_seconds: u64,
    storage_mib_seconds: u64,
    egress_bytes: ByteCount,
    ingress_bytes: ByteCount,
    cost_micros: Micros,
}

convert_fields!(Usage <=> StoredUsage {
    cpu_ms, memory_mib_seconds, storage_mib_seconds, egress_bytes, ingress_bytes, cost_micros,
});

#[derive(Serialize, Deserialize)]
struct StoredGuestUsage {
    cpu_ms: u64,
    peak_memory_bytes: ByteCount,
    disk_used_bytes: ByteCount,
    oom_kills: u64,
    #[serde(default)]
    memory_used_bytes: ByteCount,
    #[serde(default)]
    memory_cached_bytes: ByteCount,
    read_at: Timestamp,
}

convert_fields!(GuestUsage <=> StoredGuestUsage {
    cpu_ms, peak_memory_bytes, disk_used_bytes, oom_kills, memory_used_bytes, memory_cached_bytes, read_at,
});

#[cfg(test)]
mod tests;
