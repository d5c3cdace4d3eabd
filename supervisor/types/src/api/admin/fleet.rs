//! The hosts of a fleet, and the tokens by which they join it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::admin::health::Accelerator;
use crate::base::units::Mib;

/// The header that sends an operator's request through the fleet's address to one host.
pub const HOST_HEADER: &str = "mayfly-host";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Ready,
    /// Its lease has run out. Its sandboxes may still be running.
    Unreachable,
    /// An operator has given up on it. If it comes back, it cleans up before it serves.
    Lost,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FleetHost {
    /// The instance id of its supervisor.
    pub id: String,
    /// The `host` of its sandboxes.
    pub name: String,
    pub status: HostState,
    pub draining: bool,
    pub labels: BTreeMap<String, String>,
    /// Where the control planes reach it.
    pub address: Option<String>,
    pub version: Option<String>,
    pub accelerator: Option<Accelerator>,
    pub processors: u64,
    pub memory_mb: Mib,
    pub promised_memory_mb: Mib,
    /// How many of its sandboxes have a machine.
    pub sandboxes: u64,
    /// How many sandboxes, snapshots, templates, volumes and databases would be lost with it.
    pub at_risk: u64,
    /// How many destroys, moves and copies it has yet to carry out.
    pub pending_orders: u64,
    pub joined_at: Timestamp,
    pub last_contact_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateJoinToken {
    /// A day by default.
    pub expires_in_seconds: Option<u64>,
}

/// It lets any number of hosts join until it expires or is revoked.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct JoinToken {
    pub id: String,
    /// The value of a host's `join_token`. It is shown only now.
    pub token: String,
    pub expires_at: Timestamp,
}
