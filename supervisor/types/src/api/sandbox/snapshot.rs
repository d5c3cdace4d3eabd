//! Snapshots and forks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::network::policy::NetworkPolicy;
use crate::api::sandbox::lifecycle::{CreateSandbox, OnIdle, Sandbox, Shape};
use crate::api::storage::database::UseDatabase;
use crate::api::storage::kept::Location;
use crate::api::storage::volume::Mount;
use crate::base::id::SandboxId;
use crate::base::units::ByteCount;
use crate::base::wire::{or_default, switch, time_or_never};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    /// What it was called through E2B's API.
    pub name: Option<String>,
    /// Its source, which may be gone.
    pub sandbox_id: SandboxId,
    pub template: String,
    #[serde(flatten)]
    pub shape: Shape,
    /// What it added to the store.
    pub size_bytes: ByteCount,
    /// What it is billed for: `size_bytes`, and what it shared with older snapshots that are gone.
    pub held_bytes: ByteCount,
    pub created_at: Timestamp,
    pub last_used_at: Timestamp,
    pub owner: String,
    /// Null if it never expires, or if its time has not begun to run because its source lives.
    pub expires_at: Option<Timestamp>,
    pub location: Location,
    /// How long its source was stopped for.
    pub pause_ms: u64,
    /// False if the guest did not flush its disks in time. Then a cold boot may find them damaged.
    pub synced: bool,
    /// The volumes of which it holds a copy.
    pub volumes: Vec<Mount>,
    /// Why this host cannot resume its memory. It can still be booted `cold`.
    pub cannot_resume: Option<String>,
    /// In a fleet, whether it is in the bucket yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survives_host_loss: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TakeSnapshot {
    /// It serves wherever the id does. No other snapshot of the organization may have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whose it is. By default, the person or the name of the key that made it.
    pub owner: Option<String>,
    /// Null or `never` keeps it until it is deleted. By default the organization's retention holds.
    #[serde(deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SnapshotFilter {
    /// Only the snapshots of this sandbox.
    pub sandbox_id: Option<String>,
    /// The size of a page. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after the snapshot with this id.
    pub after: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteSnapshot {
    /// For an admin: `true` or `1` gives up on its objects in a bucket that cannot be reached.
    #[serde(deserialize_with = "switch")]
    pub abandon: bool,
}

/// A fork has its source's size, labels, variables, idle time and network policy, with these laid over them.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    /// A name for the fork. A set of forks takes none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// How many forks `fork-tree` makes. 1 by default.
    pub count: Option<u64>,
    #[serde(deserialize_with = "or_default")]
    pub metadata: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub env: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub secret_env: BTreeMap<String, String>,
    pub ttl_seconds: Option<u64>,
    /// Unlimited by default.
    pub max_lifetime_seconds: Option<u64>,
    pub network: Option<NetworkPolicy>,
    /// `destroy` by default.
    pub on_idle: Option<OnIdle>,
}

impl Fork {
    /// The request that creates one fork of `source`.
    pub fn of(self, source: &Sandbox) -> CreateSandbox {
        let mut metadata = source.metadata.clone();
        metadata.extend(self.metadata);
        CreateSandbox {
            name: self.name,
            metadata,
            env: self.env,
            secret_env: self.secret_env,
            ttl_seconds: self.ttl_seconds.or(Some(source.ttl_seconds)),
            max_lifetime_seconds: self.max_lifetime_seconds,
            network: self.network.or_else(|| Some(source.network.clone())),
            on_idle: self.on_idle,
            preview_host: source.preview_host.clone(),
            models: source.models.clone(),
            max_cost_micros: source.max_cost_micros,
            database: source.database.as_ref().map(|own| UseDatabase { name: own.id.clone(), branch: own.branch }),
            ..CreateSandbox::default()
        }
    }
}

/// Forks of one instant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ForkTree {
    pub tree_id: String,
    pub children: Vec<Sandbox>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Promote {
    /// Destroys the other forks of its tree.
    pub cleanup_siblings: bool,
    /// If given, it must be the sandbox's own.
    pub tree_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Promotion {
    pub winner: SandboxId,
    pub tree_id: String,
    /// Siblings that are confirmed destroyed.
    pub deleted: Vec<SandboxId>,
    /// Siblings that are draining.
    pub failures: Vec<SandboxId>,
}
