//! Receipts: why a sandbox ended, what it used, and what became of each of its resources.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::sandbox::lifecycle::Status;
use crate::base::error::Error;
use crate::base::id::SandboxId;
use crate::base::outcome::ResourceOutcome;
use crate::base::units::{ByteCount, Micros};

/// Why a sandbox ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Requested,
    Idle,
    MaxLifetime,
    /// It was hibernated for as long as it was to be kept.
    Expired,
    CreateFailed,
    /// The caller or the supervisor went away before the create was answered.
    CreateInterrupted,
    GuestPanicked,
    GuestPoweredOff,
    GuestRebooted,
    VmmDied,
    HostRebooted,
    /// The host was shut down or rebooted in good order.
    HostShutdown,
    /// Something that it needed was removed from outside.
    ResourceLost,
    SupervisorStopped,
    /// It was the machine of a build or a bake.
    BuildEnded,
    /// It was the machine of an agent run.
    RunEnded,
}

impl Reason {
    /// Returns the rest of a sentence that begins with "the sandbox".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Requested => "was destroyed on request",
            Self::Idle => "was destroyed because it was idle for its `ttl_seconds`",
            Self::MaxLifetime => {
                "was destroyed because it reached its `max_lifetime_seconds`, its `heartbeat_seconds`, or the end of its lease"
            }
            Self::Expired => "was destroyed because it was hibernated for its `keep_hibernated_seconds`",
            Self::CreateFailed => "was destroyed because it failed to start",
            Self::CreateInterrupted => "was destroyed because its create was interrupted",
            Self::GuestPanicked => "was destroyed because its kernel panicked",
            Self::GuestPoweredOff => "was destroyed because it powered off",
            Self::GuestRebooted => "was destroyed because it tried to reboot",
            Self::VmmDied => "was destroyed because its VMM died",
            Self::HostRebooted => "was destroyed because the host rebooted",
            Self::HostShutdown => "was destroyed because the host shut down",
            Self::ResourceLost => "was destroyed because a resource of its was removed from the host",
            Self::BuildEnded => "was destroyed because the build that held it ended",
            Self::RunEnded => "was destroyed because the run that held it ended",
            Self::SupervisorStopped => "was destroyed because the supervisor stopped",
        }
    }
}

/// What the host measured.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The processor time of the whole VMM.
    pub cpu_ms: u64,
    /// The sandbox's `memory_mb` times how long it ran.
    pub memory_mib_seconds: u64,
    /// What its disk really held, over time.
    pub storage_mib_seconds: u64,
    pub egress_bytes: ByteCount,
    pub ingress_bytes: ByteCount,
    /// The cost, at the prices in force while it ran. That of its calls through its gateway is part of it.
    pub cost_micros: Micros,
}

impl Usage {
    /// Returns each figure with its name, in the order of the fields.
    pub fn figures(self) -> [(&'static str, u64); 6] {
        [
            ("cpu_ms", self.cpu_ms),
            ("memory_mib_seconds", self.memory_mib_seconds),
            ("storage_mib_seconds", self.storage_mib_seconds),
            ("egress_bytes", self.egress_bytes.0),
            ("ingress_bytes", self.ingress_bytes.0),
            ("cost_micros", self.cost_micros.0),
        ]
    }
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpu_ms: self.cpu_ms.saturating_add(other.cpu_ms),
            memory_mib_seconds: self.memory_mib_seconds.saturating_add(other.memory_mib_seconds),
            storage_mib_seconds: self.storage_mib_seconds.saturating_add(other.storage_mib_seconds),
            egress_bytes: ByteCount(self.egress_bytes.0.saturating_add(other.egress_bytes.0)),
            ingress_bytes: ByteCount(self.ingress_bytes.0.saturating_add(other.ingress_bytes.0)),
            cost_micros: Micros(self.cost_micros.0.saturating_add(other.cost_micros.0)),
        }
    }
}

/// What one sandbox has called through its gateway.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spending {
    pub model_calls: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub model_micros: Micros,
    /// The worst case of the calls to models that are under way.
    pub held_micros: Micros,
    /// How often each connection was called.
    pub connection_calls: BTreeMap<String, u64>,
    pub connection_micros: Micros,
    /// What is left of the budget that it shares with its forks. Null with no budget, and once it has ended.
    pub left_micros: Option<Micros>,
}

/// What the guest last said of itself. It may lie.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GuestUsage {
    pub cpu_ms: u64,
    /// The peak of all commands together, their file cache included.
    pub peak_memory_bytes: ByteCount,
    pub disk_used_bytes: ByteCount,
    pub oom_kills: u64,
    /// The memory that was not available to programs.
    #[serde(default)]
    pub memory_used_bytes: ByteCount,
    #[serde(default)]
    pub memory_cached_bytes: ByteCount,
    pub read_at: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Metrics {
    #[serde(flatten)]
    pub usage: Usage,
    pub guest: Option<GuestUsage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Kept {
    pub kind: String,
    pub name: String,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    pub id: SandboxId,
    pub name: Option<String>,
    #[serde(default)]
    pub owner: String,
    /// `destroyed` only once every resource was seen to be gone, or was abandoned.
    pub status: Status,
    pub reason: Reason,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub ended_at: Timestamp,
    pub confirmed_at: Option<Timestamp>,
    /// Its resources, in the order of their release.
    pub resources: Vec<ResourceOutcome>,
    /// Its snapshots and volumes, as they were when it ended.
    pub kept: Vec<Kept>,
    pub usage: Usage,
    pub guest: Option<GuestUsage>,
    /// Null unless it had a budget, or called a connection.
    pub spending: Option<Spending>,
    pub console_tail: String,
    /// What else went wrong, such as a figure that could not be read at the end.
    pub notes: Vec<String>,
    /// In a fleet, the host that had it last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

/// What a destroy does with the sandbox's snapshots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Snapshots {
    #[default]
    Keep,
    Delete,
}

/// The reply to a destroy that left something behind.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PartialDestroy {
    #[serde(flatten)]
    pub error: Error,
    #[serde(flatten)]
    pub receipt: Receipt,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReceiptFilter {
    /// Sandboxes that ended at or after this time.
    pub since: Option<Timestamp>,
    /// Sandboxes that ended before this time.
    pub until: Option<Timestamp>,
    /// `KEY=VALUE`, repeatable. All must match.
    pub metadata: Vec<String>,
    /// The size of a page. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after the receipt with this id.
    pub after: Option<String>,
}
